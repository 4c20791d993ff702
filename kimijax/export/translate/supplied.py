"""PyTorch methods that a user supplies for a layer that cannot be translated."""

import ast
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kimijax.config.base import Component
from kimijax.errors import UserError
from kimijax.storage.text import read_text


class Supplied(NamedTuple):
    """A class in a file that goes into the export."""

    source: str
    name: str
    methods: frozenset[str]


def read_supplied(files: Sequence[str | Path]) -> dict[str, Supplied]:
    """Return the classes of these files by name. The files are parsed, and not run."""
    return {
        name: found
        for file in files
        for name, found in _classes(read_text(Path(file)), file).items()
    }


def supplied_by(config: Component) -> Supplied | None:
    """Return the class that a config's `pytorch` method returns, if it has that method."""
    method: Any = getattr(config, "pytorch", None)
    if not callable(method):
        return None
    try:
        cls = method()
    except ImportError as error:
        raise UserError(f"{config.kind}: its pytorch() failed: {error}. Install that.") from error
    spec = getattr(inspect.getmodule(cls), "__spec__", None)
    text = getattr(spec, "loader_state", None) or read_text(Path(inspect.getfile(cls)))
    if not (found := _classes(text, f"the file of {cls.__name__}").get(cls.__name__)):
        raise UserError(f"{config.kind}: define {cls.__name__} at the top level of its own file.")
    return found


def _classes(text: str, file: str | Path) -> dict[str, Supplied]:
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}. Correct it.") from None
    imports = [n.module or "." for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    imports += [a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names]
    for name in imports:
        if name.partition(".")[0] in ("flax", "jax", "kimijax", "pallas_kernels"):
            raise UserError(
                f"{file} imports {name}, which an export must do without. Move the PyTorch class "
                "into a file of its own."
            )
    return {
        node.name: Supplied(text, node.name, frozenset(getattr(f, "name", "") for f in node.body))
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    }
