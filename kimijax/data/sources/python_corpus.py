"""The built-in corpus: Python sources that every installation of kimijax already has."""

import fnmatch
import hashlib
import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# Direct dependencies only, so that installing something else never changes the corpus.
_PACKAGES = ("flax", "grain", "jax", "matplotlib", "numpy", "optax", "pydantic", "rich", "scipy")

_LEFT_OUT = (
    # Other people's packages, and files that describe one machine.
    *("site-packages", "dist-packages", "config-*", "_sysconfig*", "__config__.py"),
    *("sitecustomize.py", "__pycache__", ".*"),
    # Parts of the standard library that distributions package apart.
    *("distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle.py", "turtledemo"),
    # Tests and tables are repetitive, which would flatter the loss.
    *("test", "tests", "*_test.py", "internal_test_util", "encodings", "pydoc_data", "*_pb2.py"),
)
_is_left_out = re.compile("|".join(map(fnmatch.translate, _LEFT_OUT))).match
_GENERATED = re.compile(r"auto-?generated|generated (by|from|file)|do not edit", re.IGNORECASE)
_LETTERS = bytes([*range(ord("a"), ord("z") + 1), *range(ord("A"), ord("Z") + 1)])


def python_files() -> Iterator[Path]:
    """Every candidate file, in a fixed order. No package is imported."""
    roots = [sysconfig.get_path("stdlib")]
    for package in _PACKAGES:
        if spec := importlib.util.find_spec(package):
            roots.extend(spec.submodule_search_locations or ())
    for root in roots:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(name for name in subfolders if not _is_left_out(name))
            for name in sorted(names):
                if name.endswith(".py") and not _is_left_out(name):
                    yield Path(folder, name)


def python_documents() -> Iterator[str]:
    """One document per file, without duplicates and without what a program wrote."""
    seen = set()
    for path in python_files():
        text = path.read_text(encoding="utf-8", errors="replace")
        digest = hashlib.sha256(text.encode()).digest()
        if digest not in seen and looks_written(text):
            seen.add(digest)
            yield text


def looks_written(text: str) -> bool:
    """False for generated files, tables of numbers, and files that are only a licence header."""
    if _GENERATED.search(text[:1000]):
        return False
    lines = text.splitlines()
    if all(not line.strip() or line.startswith("#") for line in lines):
        return False
    visible = text.encode().translate(None, b" \n")
    other_than_letters = len(visible.translate(None, _LETTERS))
    return max(map(len, lines)) <= 1000 and other_than_letters < len(visible) / 2
