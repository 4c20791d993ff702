"""The Python files that define a user's own kinds, with the modules beside them that they import.

Each runs from its text as it was read, in a package that is named after all of that text. So the
code that is hashed and copied is the code that runs, and two `utils.py` never meet.
"""

import builtins
import dataclasses
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from more_itertools import map_reduce

from kimijax.config.base import Component, digest
from kimijax.config.sources import PLUGIN_PREFIX, imports, read_modules, source_of
from kimijax.errors import UserError
from kimijax.storage.files import write_atomic
from kimijax.storage.text import read_text

_ENTRY = "__plugin__"
_IMPORTER = "__kinds__.py"


@dataclasses.dataclass(frozen=True, eq=False)
class Plugin:
    path: Path
    text: str
    modules: dict[str, str]
    """The text of those that it imports, however indirectly, by their paths in its folder."""

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        # A plugin may be named after the library that it wraps.
        names = [name for name in imports(text, ()) if name[0] != path.stem]
        return cls(path, text, read_modules(names, path.parent))

    @functools.cached_property
    def digest(self) -> str:
        return digest([self.text, self.modules] if self.modules else self.text)

    @property
    def package(self) -> str:
        return PLUGIN_PREFIX + self.digest

    @property
    def module(self) -> str:
        return f"{self.package}.{_ENTRY}"

    @functools.cached_property
    def beside(self) -> set[str]:
        """The top-level names that its own modules answer to."""
        return {file.partition("/")[0].removesuffix(".py") for file in self.modules}

    def other_imports(self) -> set[str]:
        texts = self.text, *self.modules.values()
        return {name[0] for text in texts for name in imports(text, None)} - self.beside

    def copy_to(self, folder: Path, stem: str) -> str:
        """As STEM.py, or with its modules in STEM/. Gives the plugin's path in the folder."""
        entry = f"{stem}/{self.path.name}" if self.modules else f"{stem}.py"
        for file, text in self.modules.items():
            write_atomic(folder / stem / file, text)
        write_atomic(folder / entry, self.text)
        return entry


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves one plugin's package, and sends that package's imports of its modules into it."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.kinds: list[tuple[str, type[Component]]] = []

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, inside = name.partition(".")
        if package != self.plugin.package:
            return None
        stem, files = inside.replace(".", "/"), self.plugin.modules
        file = next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in files), None)
        is_package = not stem or any(each.startswith(f"{stem}/") for each in files)
        if not (file or is_package or stem == _ENTRY):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=is_package)
        if file or stem == _ENTRY:
            spec.origin = str(self.plugin.path.parent / (file or self.plugin.path.name))
            spec.loader_state = files[file] if file else self.plugin.text
            spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if (spec := module.__spec__) and spec.origin:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(spec.loader_state, spec.origin, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if not level and name.partition(".")[0] in self.plugin.beside:
            globals, level = {"__package__": self.plugin.package}, 1
        return __import__(name, globals, locals, fromlist, level)

    def run(self) -> None:
        sys.meta_path.insert(0, self)
        try:
            importlib.import_module(self.plugin.module)
        except Exception as error:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules if name.startswith(self.plugin.package)]:
                del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f"{f.filename}, line {f.lineno}" for f in frames if self._holds(f.filename)]
            raise UserError(
                f"plugins: {lines[-1] if lines else self.plugin.path}: "
                f"{type(error).__name__}: {error}. Correct the plugin."
            ) from error
        kinds = (item for family in Component.__subclasses__() for item in family.kinds.items())
        self.kinds = [item for item in kinds if item[1].__module__.startswith(self.plugin.package)]

    def select(self) -> None:
        """Its kinds replace those of other plugins, and of its own files imported by hand."""
        for kind, cls in self.kinds:
            module = cls.kinds[kind].__module__
            file = getattr(sys.modules.get(module), "__file__", None)
            if module.startswith(PLUGIN_PREFIX) or self._holds(file):
                cls.kinds[kind] = cls

    def _holds(self, file: str | None) -> bool:
        path = self.plugin.path
        return file in [str(path.parent / name) for name in (path.name, *self.plugin.modules)]


_by_package: dict[str, _Importer] = {}
"""All that have run, the one that was loaded last at the end."""
_by_path: dict[str, Plugin] = {}


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Read them anew, and run each that this process has not yet run with the same text."""
    for path in paths:
        if Path(path).suffix != ".py":
            raise UserError(f"plugins: {path} is not a Python file. List .py files.")
        plugin = Plugin.read(Path(path).absolute())
        if (importer := _by_package.pop(plugin.package, None)) is None:
            (importer := _Importer(plugin)).run()
        _by_package[plugin.package], _by_path[str(path)] = importer, plugin
        importer.select()


def plugin_is_loaded(copy: str) -> bool:
    """Whether this process has run the code of a stored copy, for which that code then stands.

    The first release stored a plugin without its modules.
    """
    stored = Plugin.read(Path(copy))
    loaded = [each.plugin for each in reversed(_by_package.values())]
    same = [each for each in loaded if each.digest == stored.digest]
    if alike := same or [
        each for each in loaded if not stored.modules and each.text == stored.text
    ]:
        _by_path[copy] = alike[0]
    return bool(alike)


def select_plugins(paths: Iterable[object]) -> None:
    """Let kinds mean what these files define, as far as they are loaded. This runs no code."""
    for plugin in filter(None, map(_by_path.get, map(str, paths))):
        _by_package[plugin.package].select()


def plugin_at(path: str) -> Plugin:
    """As it was loaded, or else as it is."""
    return _by_path.get(path) or Plugin.read(Path(path))


def plugin_of(module: str) -> Plugin | None:
    importer = _by_package.get(module.partition(".")[0])
    return importer.plugin if importer else None


def plugins_of(parts: Iterable[Component]) -> list[Plugin]:
    """Return the code of these parts as it ran, as far as it is in files.

    Modules that were imported by hand get a plugin that imports them.
    """
    classes = dict.fromkeys(map(type, parts))
    plugins = list(dict.fromkeys(filter(None, (plugin_of(cls.__module__) for cls in classes))))
    by_root = map_reduce(filter(None, map(source_of, classes)), lambda source: source.root)
    for root, sources in by_root.items():
        text = "".join(dict.fromkeys(f"import {source.module}\n" for source in sources))
        files = {name: content for source in sources for name, content in source.files.items()}
        plugins.append(Plugin(root / _IMPORTER, text, files))
    return plugins


def require_plugins(copies: Sequence[str], owner: object, *, is_trusted: bool) -> None:
    """Stored copies run only if they are trusted. Code that has already run needs no trust."""
    if is_trusted:
        load_plugins(copies)
    for copy in copies:
        if not plugin_is_loaded(copy):
            shown = copy.removesuffix(_IMPORTER)
            raise UserError(
                f"{owner} needs the Python code in {shown}. If you trust that code, pass "
                "--trust-plugins (in Python, trust_plugins=True)."
            )


def check_unedited(paths: Iterable[str]) -> None:
    for path in paths:
        if (plugin := plugin_at(path)).digest != Plugin.read(plugin.path).digest:
            raise UserError(
                f"plugins: {path} or a module that it imports has changed since it was loaded. "
                "Load the config again."
            )
