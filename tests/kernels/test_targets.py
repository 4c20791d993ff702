import importlib.util

import jax
import pytest

from pallas_kernels import chips, targets
from tests.kernels import suite


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("v5e-1", 1),
        ("v5litepod-16", 16),
        ("v5p-1024", 512),
        ("v6e-64", 64),
        ("tpu7x-8", 8),
        ("h100-4", 4),
        ("H100-16", 16),
    ],
)
def test_a_name_gives_its_devices_and_their_chip(name, count):
    suite.require_compiler(name)
    devices = targets.devices(name)
    assert len(devices) == count
    assert chips.find(devices[0].device_kind) == targets.chip(name)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("a100-8", "Unknown hardware"),
        ("v6e", "Unknown hardware"),
        ("v6e-48", "sizes of v6e are 1, 4, 8"),
        ("v5p-9", "count cores"),
        ("v5p-0", "count cores"),
        ("tpu7x-192", "multiples of 128"),
        ("h100-0", "a node has 8"),
        ("h100-12", "a node has 8"),
    ],
)
def test_what_does_not_exist_is_explained(name, complaint):
    with pytest.raises(ValueError, match=complaint):
        targets.devices(name)


@pytest.mark.parametrize("name", ["v6e-128", "h100-2"])
def test_a_missing_compiler_names_the_extra_and_fails_ci(name, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    monkeypatch.setenv("KIMIJAX_CI", "1")
    with pytest.raises(pytest.fail.Exception, match=r"\.\[compile\]"):
        suite.require_compiler(name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("TPU v5p", "v5p"),
        ("cpu", None),
    ],
)
def test_a_chip_is_found_by_its_most_exact_kind(kind, name):
    assert chips.find(kind) == chips.CHIPS.get(name)


def test_the_default_device_decides_what_is_traced_for():
    with jax.default_device("cpu"):
        assert chips.traced_for() == ("cpu", "cpu")
