"""Tracing one function of a layer into the source of one PyTorch method."""

import builtins
import inspect
import keyword
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
from flax import nnx

from kimijax.config.code_digest import is_users
from kimijax.export.translate.calls import keeping_calls
from kimijax.export.translate.origins import Origins
from kimijax.export.translate.shipped import FUNCTIONS
from kimijax.export.translate.source import UntranslatableError, summary, written
from kimijax.export.translate.values import Value
from kimijax.export.translate.walk import Walk
from kimijax.layers import base

_OURS = "kimijax.layers", "kimijax.params", "pallas_kernels"
_TAKEN = {*dir(builtins), *keyword.kwlist, *FUNCTIONS, "CONSTANTS", "F", "self", "torch"}


_BASES = {cls for cls in vars(base).values() if isinstance(cls, type)} | {*nnx.Module.__mro__}


class UntraceableError(UntranslatableError):
    """The layer fails with symbolic sizes. It may do better if the length is a multiple."""


class Method(NamedTuple):
    """A method's source or else its error, and the shapes of what it leaves for other methods."""

    source: str
    shapes: Any
    error: UntranslatableError | None = None


class Tracing:
    """The code that a module may run, and the file whose methods are being written."""

    def __init__(self, module: nnx.Module, constants: list[str]) -> None:
        nodes = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module))
        classes = {cls for node in nodes for cls in type(node).__mro__} - _BASES
        members = (member for cls in classes for member in vars(cls).values())
        functions = [each for each in members if isinstance(each, FunctionType)]
        modules = {name: vars(m) for name, m in sys.modules.copy().items() if inspect.ismodule(m)}
        own = [space for name, space in modules.items() if "__file__" in space and is_users(name)]
        self._files = {f.__code__.co_filename for f in functions} | {s["__file__"] for s in own}
        own += [space for name, space in modules.items() if name.startswith(_OURS)]
        own += [function.__globals__ for function in functions]
        self._spaces, self._constants = list({id(s): s for s in own}.values()), constants

    def method(
        self,
        signature: str,
        function: Callable[..., tuple[Sequence[Any], Any]],
        inputs: Sequence[Any],
        symbols: Mapping[str, str],
        shared: Any = None,
    ) -> Method:
        """Trace `function(*inputs)`, which returns the method's results and what it leaves.

        Args:
            inputs: trees of `Value`s.
            symbols: an expression for each symbolic size, and for the `device`.
            shared: the `Value`s that were shared before it, if what it leaves replaces those.
        """
        values, structure = jax.tree.flatten(list(inputs))
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values]

        origins = Origins(self._files)

        def flat(*arrays: Any) -> Any:
            return function(*jax.tree.unflatten(structure, arrays))

        try:
            with keeping_calls(self._spaces), origins.watching():
                jaxpr, found = jax.make_jaxpr(flat, return_shape=True)(*shapes)
        except Exception as error:
            cause = f"it fails with a symbolic batch size and length ({summary(error)})"
            return Method("", None, UntraceableError(cause, origins.of_error(error)))
        walk = Walk(origins, self._constants)
        results, left = jax.tree.unflatten(jax.tree.structure(found), walk.run(jaxpr, values))
        ending = [f"return {', '.join(map(spelled_tree, results))}"]
        if shared is not None and spelled_tree(left) != spelled_tree(shared):
            ending.insert(0, f"context.shared = {spelled_tree(left)}")
        taken = {*_TAKEN, *symbols, *re.findall(r"\w+", signature.partition("(")[2])}
        try:
            body = written(walk.body, ending, walk.names, taken, depth=2)
        except UntranslatableError as error:
            return Method("", found[1], error)
        code = "\n".join(line for line in body if not line.lstrip().startswith("#"))
        used = [name for name in symbols if re.search(rf"(?<![\w.]){name}\b(?!=)", code)]
        lines = [f"    def {signature}:", *(f"        {n} = {symbols[n]}" for n in used), *body]
        return Method(re.sub(r"(?<=[:\n]\n)\n+", "", "\n".join(lines)), found[1])


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def named_tree(tree: Any, name: str) -> Any:
    """Return `Value`s for a tree of shapes. In PyTorch it is made of dicts and lists alone."""

    def texts(node: Any, text: str) -> Iterator[str]:
        if hasattr(node, "shape"):
            yield text
        elif node is not None:
            children, _ = _children(node)
            keys = sorted(node) if type(node) is dict else range(len(children))
            for key, child in zip(keys, children, strict=True):
                yield from texts(child, f"{text}[{key!r}]")

    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(texts(tree, name), leaves, strict=True)
    return jax.tree.unflatten(structure, [Value(text, x.shape, x.dtype) for text, x in pairs])


def spelled_tree(node: Any) -> str:
    if node is None or isinstance(node, Value):
        return format(node)
    children = map(spelled_tree, _children(node)[0])
    if type(node) is dict:
        return f"{{{', '.join(map('{!r}: {}'.format, sorted(node), children))}}}"
    return f"[{', '.join(children)}]"
