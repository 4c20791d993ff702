"""What pyproject.toml asks for, and the lock that pins it."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCK = (ROOT / "constraints.txt").read_text()


def on(python, lines):
    """The requirements that apply to x86-64 Linux with this Python."""
    machine = {"sys_platform": "linux", "platform_machine": "x86_64"}
    machine |= {"python_version": python, "python_full_version": f"{python}.0"}
    return [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(machine)]


def needs(python, *extras):
    for extra in extras:
        for need in on(python, PROJECT["optional-dependencies"][extra]):
            yield from needs(python, *need.extras) if need.name == "kimijax" else [need]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_pins_every_requirement_within_its_bounds(python):
    lines = [line for line in LOCK.splitlines() if not line.startswith("#")]
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in on(python, lines)}
    for need in [*on(python, PROJECT["dependencies"]), *needs(python, "dev", "compile-cuda")]:
        pin = pins.get(canonicalize_name(need.name))
        assert pin and pin in need.specifier, f"{need} is locked at {pin}: run make lock"


def test_the_lock_names_no_index_and_no_libtpu():
    assert "://" not in LOCK
    assert "libtpu" not in LOCK


def test_all_and_dev_bring_no_plugin_of_jax():
    names = {need.name for need in needs("3.12", "all", "dev")}
    assert {"torch", "pytest"} <= names
    assert not [name for name in names if name.startswith(("jax", "libtpu", "nvidia"))]


@pytest.mark.parametrize(
    ("python", "jax", "flax", "imports"),
    [
        ("3.11", "0.10.2", "0.12.0", False),
        ("3.11", "0.10.2", "0.12.8", True),
        ("3.12", "0.11.1", "0.12.8", False),
        ("3.12", "0.11.2", "0.12.9", False),
        ("3.12", "0.11.2", "0.12.10", True),
        ("3.12", "0.12.1", "0.12.12", True),
        ("3.12", "0.12.2", "0.12.12", False),
    ],
)
def test_the_bounds_allow_only_pairs_in_which_flax_imports(python, jax, flax, imports):
    bounds = {need.name: need.specifier for need in on(python, PROJECT["dependencies"])}
    assert (jax in bounds["jax"] and flax in bounds["flax"]) == imports
