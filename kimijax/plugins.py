"""Running the Python files that define a user's own kinds."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from kimijax.config import digest
from kimijax.errors import UserError
from kimijax.text import read_text


def plugin_module(path: str | Path) -> str:
    return f"kimijax_plugin_{digest(read_text(Path(path)))}"


def plugin_is_loaded(path: str | Path) -> bool:
    """Whether this process has already run a file with the same content."""
    return plugin_module(path) in sys.modules


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Run the Python files that define a user's own kinds, each at most once."""
    for path in map(Path, paths):
        name = plugin_module(path)
        if name in sys.modules:
            continue
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UserError(f"plugins: {path} is not a Python file. List .py files.")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
            raise UserError(
                f"plugins: {path}{''.join(lines[-1:])}: {type(error).__name__}: {error}. "
                "Correct the plugin."
            ) from error
