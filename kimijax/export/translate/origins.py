"""What a layer's JAX source says of each operation: its statement, and the name of its result."""

import ast
import contextlib
import functools
import linecache
import sys
import textwrap
import traceback
from collections.abc import Collection, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var


class Origin(NamedTuple):
    file: str
    line: int
    source: str = ""

    def __str__(self) -> str:
        code = f": {self.source.splitlines()[0]}" if self.source else ""
        name = PurePath(self.file).name
        is_copy = PurePath(name).stem.isdecimal()  # A run numbers its copies of plugins.
        return f"{'your plugin' if is_copy else name}, line {self.line}{code}"


class Origins:
    """Only the code in `files` counts, and not the libraries that it calls."""

    def __init__(self, files: Collection[str]) -> None:
        self._files = files
        self._names: dict[Any, tuple[int, str]] = {}

    def of_equation(self, equation: Any) -> Origin | None:
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
        return self._innermost((frame.file_name, frame.line_num) for frame in frames)

    def of_error(self, error: Exception) -> Origin | None:
        frames = traceback.extract_tb(error.__traceback__)
        return self._innermost((frame.filename, frame.lineno or 0) for frame in reversed(frames))

    def name_of(self, variable: Any) -> str | None:
        return self._names[variable][1] if variable in self._names else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note which local variable holds each array, as a debugger would."""
        previous = sys.gettrace()
        sys.settrace(
            lambda frame, *_: self._note if frame.f_code.co_filename in self._files else None
        )
        try:
            yield
        finally:
            sys.settrace(previous)

    def _note(self, frame: FrameType, event: str, _: Any) -> Any:
        """An array keeps its first name, unless a caller then gives it one."""
        depth = sum(1 for _ in traceback.walk_stack(frame))
        for name, local in frame.f_locals.items():
            for key, value in local.items() if type(local) is dict else [(name, local)]:
                variable = value
                while isinstance(variable, jax.core.Tracer):
                    variable = getattr(variable, "val", None)
                is_new = isinstance(variable, Var) and str(key).isidentifier()
                if is_new and key[0] != "_" and depth < self._names.get(variable, [sys.maxsize])[0]:
                    self._names[variable] = depth, key
        return self._note

    def _innermost(self, places: Iterator[tuple[str, int]]) -> Origin | None:
        for file, line in places:
            if file in self._files:
                statements = _statements(file, "".join(linecache.getlines(file)))
                return statements.get(line, Origin(file, line))
        return None


@functools.lru_cache(256)
def _statements(file: str, text: str) -> dict[int, Origin]:
    """Return the simple statements by each of their lines."""
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # such as a notebook's cell with magics
        return {}
    found: dict[int, Origin] = {}
    for node in (node for node in nodes if not hasattr(node, "body")):
        source = textwrap.dedent(ast.get_source_segment(text, node, padded=True) or "")
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        found |= dict.fromkeys(lines, Origin(file, node.lineno, source))
    return found
