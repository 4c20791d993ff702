"""The text of a user's modules: what a file imports from beside it, and what defined a kind."""

import ast
import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kimijax.errors import UserError
from kimijax.storage.text import read_text

NEVER_USERS = sys.stdlib_module_names | {"kimijax", "pallas_kernels"}
PLUGIN_PREFIX = "kimijax_plugin_"


class Source(NamedTuple):
    """`import module` in the folder `root` runs these `files`, given by their paths in it."""

    root: Path
    module: str
    files: dict[str, str]


_of_class: weakref.WeakKeyDictionary[type, Source] = weakref.WeakKeyDictionary()


def remember_source(cls: type) -> None:
    """Read a class's files as it is being imported, since they may be edited while it trains."""
    module, top = cls.__module__, cls.__module__.partition(".")[0]
    if top in NEVER_USERS or top.startswith(("__", PLUGIN_PREFIX)) or "<" in cls.__qualname__:
        return
    if not (file := getattr(sys.modules.get(module), "__file__", None)):
        return
    path, name = Path(file).absolute(), tuple(module.split("."))
    if is_installed(file):
        _of_class[cls] = Source(Path(), module, {})
        return
    location = path.parent if path.stem == "__init__" else path.with_suffix("")
    if location.parts[-len(name) :] != name:  # It was imported by its path, under another name.
        name = (location.name,)
    root = location.parents[len(name) - 1]
    with contextlib.suppress(UserError, OSError):
        if all(map(str.isidentifier, name)) and (files := read_modules([name], root)):
            _of_class[cls] = Source(root, ".".join(name), files)


def source_of(cls: type) -> Source | None:
    """None for a plugin's class, and for one that no import defines, such as a notebook's.

    An installed package's has no `files`.
    """
    return _of_class.get(cls)


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def read_modules(names: Iterable[tuple[str, ...]], folder: Path) -> dict[str, str]:
    """Read the files of a folder that importing these names would run, however indirectly."""
    pending, modules = list(names), dict[str, str]()
    while pending:
        for file in _files_of(pending.pop(), folder):
            if file not in modules:
                modules[file] = read_text(folder / file)
                pending += imports(modules[file], tuple(file.split("/")[:-1]))
    return modules


@functools.lru_cache(1024)
def imports(text: str, package: tuple[str, ...] | None) -> list[tuple[str, ...]]:
    """The dotted names that may be modules. Without a `package`, relative ones are left out."""
    names: list[tuple[str, ...]] = []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # shown if run
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [tuple(alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not (node.level and package is None):
                above = package[: len(package) + 1 - node.level] if package and node.level else ()
                module = node.module.split(".") if node.module else ()
                names += [(*above, *module, alias.name) for alias in node.names]
    return names


def _files_of(name: tuple[str, ...], folder: Path) -> Iterator[str]:
    """What Python would run for this name, if the folder came first on its path."""
    for stem in () if name[0] in NEVER_USERS else itertools.accumulate(name, "{}/{}".format):
        if (folder / stem / "__init__.py").exists():
            yield f"{stem}/__init__.py"
        elif (folder / f"{stem}.py").exists():
            yield f"{stem}.py"
            return
