"""A digest of a user's code as this process holds it, for code that no plugin's text vouches for.

A notebook's cell has no file, and an imported module may be older than its file. So this goes by
bytecode, and follows names to the functions, classes and values that they now stand for.
"""

import contextlib
import dis
import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pydantic

from kimijax.config.base import digest
from kimijax.config.plugins import plugin_of
from kimijax.config.sources import NEVER_USERS, is_installed
from kimijax.storage.integrity import checksum

_WRAPPED = ("__wrapped__", "__func__", "fget")


def is_users(module: str) -> bool:
    """Whether it is neither Python's, nor ours, nor an installed library's."""
    if (top := module.partition(".")[0]) in NEVER_USERS:
        return False
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    elif not (spec := importlib.util.find_spec(top)):
        return not top.isidentifier()  # such as runpy's "<run_path>"
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return top == "__main__" or not any(map(is_installed, filter(None, places)))


def code_digest(cls: type) -> str | None:
    """None for a library's class, and for a plugin's unless it imports more of the user's code."""
    if plugin := plugin_of(cls.__module__):
        is_live = any(map(is_users, plugin.other_imports()))
    else:
        is_live = is_users(cls.__module__)
    return digest(_Walk().describe(cls)) if is_live else None


def _as_array(value: Any) -> np.ndarray | None:
    """A value can be one of JAX's only if something else has imported JAX."""
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(value) if is_key else value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


class _Walk:
    """Describes values as JSON, without addresses, file names or line numbers."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # holding each keeps its id from being used again

    def describe(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | range | PurePath | None):
            return repr(value)
        if isinstance(value, Set):
            return sorted(json.dumps(_Walk().describe(item)) for item in value)
        if not isinstance(value, tuple):
            if id(value) in self._seen:
                return _name(value)
            self._seen[id(value)] = value
        return [_name(value), *map(self.describe, self._parts(value))]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from value
        elif (array := _as_array(value)) is not None:
            yield array.shape, str(array.dtype)
            yield array.tolist() if array.dtype == object else checksum(array.tobytes())
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names, value.co_consts
        elif isinstance(value, FunctionType):
            yield from _of_function(value)
        elif isinstance(value, type):
            yield from _of_class(value) if is_users(value.__module__) else ()
        elif isinstance(value, functools.partial):
            yield value.func, value.args, value.keywords
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, pydantic.BaseModel):
            yield type(value), [getattr(value, name) for name in type(value).model_fields]
        elif not isinstance(value, ModuleType):
            yield [getattr(value, name, None) for name in _WRAPPED]
            if is_users(type(value).__module__):
                yield type(value), getattr(value, "__dict__", None)


def _name(value: Any) -> str:
    is_named = isinstance(value, type) or callable(value)
    return str(getattr(value, "__name__", None) if is_named else type(value).__name__)


def _of_class(cls: type) -> Iterator[Any]:
    yield cls.__bases__
    if issubclass(cls, pydantic.BaseModel):
        yield {name: field.default for name, field in cls.model_fields.items()}
    for name, member in sorted(vars(cls).items()):
        if isinstance(member, FunctionType) or not name.startswith(("__", "model_config")):
            yield name, member


def _of_function(function: FunctionType) -> Iterator[Any]:
    if not is_users(function.__globals__.get("__name__", "__main__")):
        yield getattr(function, "__wrapped__", None)
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            yield cell.cell_contents
    steps = list(_instructions(function.__code__))
    assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}  # its own state
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names = sorted(read & function.__globals__.keys() - assigned - {"__name__", "__file__"})
    values = [function.__globals__[name] for name in names]
    for step in steps:
        if step.opname == "IMPORT_NAME" and step.argval and is_users(step.argval):
            with contextlib.suppress(ImportError):
                values.append(importlib.import_module(step.argval))
    attributes = {step.argval for step in steps if step.opcode in dis.hasname}
    for value in values:
        yield value
        if isinstance(value, ModuleType) and is_users(value.__name__):
            members = (vars(value)[name] for name in sorted(attributes & vars(value).keys()))
            values += [each for each in members if not any(each is old for old in values)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
