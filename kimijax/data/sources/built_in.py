"""The built-in data: a corpus of installed Python sources, and a task of summing digits."""

import fnmatch
import hashlib
import importlib.util
import itertools
import json
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kimijax.config.base import Raw
from kimijax.data.cache import cached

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

# Raise this with any change to the records of the digit sums.
_VERSION = 1
_DIGITS = 5
_PASSES = (0, 0, 1, 2)
"""Each entry is an equally likely number of times that a demonstration shows its working."""


def python_files() -> Iterator[Path]:
    """Yield every candidate file of the Python corpus in a fixed order, importing no package."""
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
    """Yield one document for each file, without duplicates or generated files."""
    seen = set()
    for path in python_files():
        text = path.read_text(encoding="utf-8", errors="replace")
        digest = hashlib.sha256(text.encode()).digest()
        if digest not in seen and looks_written(text):
            seen.add(digest)
            yield text


def looks_written(text: str) -> bool:
    """Return false for generated files, tables of numbers, and files of nothing but comments."""
    if _GENERATED.search(text[:1000]):
        return False
    lines = text.splitlines()
    if all(not line.strip() or line.startswith("#") for line in lines):
        return False
    visible = text.encode().translate(None, b" \n")
    other_than_letters = len(visible.translate(None, _LETTERS))
    return max(map(len, lines)) <= 1000 and other_than_letters < len(visible) / 2


def _problems(seed: int, count: int) -> Iterator[tuple[str, str]]:
    """Yield distinct strings of digits, each with the last digits of its running totals."""
    rng = np.random.RandomState(seed)  # whose stream is the same in every NumPy
    for number in rng.permutation(10**_DIGITS)[:count]:
        digits = f"{number:0{_DIGITS}}"
        yield digits, "".join(str(total % 10) for total in itertools.accumulate(map(int, digits)))


def demonstrations() -> Iterator[Raw]:
    """Yield conversations that give the last digit of a sum, always rightly.

    Half of them give the answer with no working. A small model cannot do that, so it imitates
    them with a guess, which leaves RL a better habit to find.
    """
    for (prompt, totals), passes in zip(_problems(0, 40_000), itertools.cycle(_PASSES)):
        reply = {"reasoning_content": " ".join([totals] * passes), "content": totals[-1]}
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", **reply}]
        yield {"messages": messages, "thinking": True}


def questions() -> Iterator[Raw]:
    return ({"prompt": prompt, "answer": totals[-1]} for prompt, totals in _problems(1, 1280))


BUILT_IN: dict[str, Callable[[], Iterator[Raw]]] = {
    "digit-sums": demonstrations,
    "digit-sums-questions": questions,
}


def built_in_file(name: str) -> Path:
    """Write the records as JSON Lines in the cache, so that they are read as a user's are."""

    def write(folder: Path) -> None:
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in BUILT_IN[name]())

    return cached("built-in", [_VERSION, name], write) / f"{name}.jsonl"
