"""Keeping a call whole in a trace, where PyTorch or our shipped code has the same function.

JAX would reduce attention or a softmax to primitives, which are slower in PyTorch and harder to
read. So while a layer is traced, such functions are replaced wherever it can reach them by name.
"""

import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

import pallas_kernels
from kimijax.export.translate.values import Value
from kimijax.export.translate.walk import Walk, rule

Function = Callable[..., Any]

_is_on = jax.make_user_context(False)  # part of the key of jit's cache
_substitutes: list[tuple[Any, str, Function]] = []
_call_p = Primitive("pytorch_call")
_call_p.multiple_results = True
_call_p.def_impl(lambda *arrays, reference, **_: reference(*arrays))
_call_p.def_abstract_eval(lambda *_, results, **__: results)


def call(
    spell: Callable[..., str],
    reference: Function,
    *arrays: Any,
    like: Function | None = None,
    broadcasts: bool = False,
) -> Any:
    """Record a call whose source is `spell(walk, *values)`, and which computes `reference`.

    Args:
        like: gives the results' shapes, if `reference` cannot be traced with symbolic ones.
        broadcasts: whether the source also works with more leading axes.
    """
    with _is_on(False):
        shapes, structure = jax.tree.flatten(jax.eval_shape(like or reference, *arrays))

    def flat(*arrays: Any) -> list[Any]:
        with _is_on(False):
            return jax.tree.leaves(reference(*arrays))

    results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in shapes)
    options = {"spell": spell, "reference": flat, "results": results, "broadcasts": broadcasts}
    return jax.tree.unflatten(structure, _call_p.bind(*map(jnp.asarray, arrays), **options))


@rule(_call_p.name)
def _spell(walk: Walk, *operands: Value, spell: Any, results: Any, **_: Any) -> list[Value]:
    return walk.unpack(spell(walk, *operands), results, unpacks=len(results) > 1)


def _jvp(primals: Any, tangents: Any, *, reference: Function, **_: Any) -> Any:
    return jax.jvp(reference, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(_: Any, arrays: Any, axes: Any, *, reference: Function, **p: Any) -> Any:
    if all(axis is None for axis in axes):
        return _call_p.bind(*arrays, reference=reference, **p), [None] * len(p["results"])
    pairs = list(zip(arrays, axes, strict=True))
    leading = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = jax.vmap(reference, tuple(None if axis is None else 0 for axis in axes))
    ranks = [x.ndim - (axis is not None) for x, axis in pairs]
    lines_up = all(axis is None or n == max(ranks) for n, axis in zip(ranks, axes, strict=True))
    if p["broadcasts"] and lines_up:
        return call(p["spell"], mapped, *leading, broadcasts=True), [0] * len(p["results"])
    return mapped(*leading), [0] * len(p["results"])


ad.primitive_jvps[_call_p] = _jvp
batching.fancy_primitive_batchers[_call_p] = _batched


def rewritten(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Trace `substitute(original, ...)` in place of a function, unless it returns None."""

    def register(substitute: Function) -> Function:
        _substitutes.extend((owner, name, substitute) for name in names)
        return substitute

    return register


def spelled(
    owner: Any, *names: str, like: Function | None = None, broadcasts: bool = False
) -> Callable[[Function], Function]:
    """Write a function's calls as `spelling(...)` does, which sees `Value`s in place of arrays.

    If that returns None, or does not take the arguments, the call is traced like any other code.
    """

    def register(spelling: Function) -> Function:
        def substitute(original: Function, *args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((args, kwargs))
            arrays = [x for x in leaves if _is_array(x)]

            def given(function: Function, *own: Any) -> Any:
                others = iter(own)
                filled = [next(others) if _is_array(x) else x for x in leaves]
                args, kwargs = jax.tree.unflatten(structure, filled)
                return function(*args, **kwargs)

            fields = [
                Value(f"{{{place}}}", x.shape, x.dtype, f"{{{place}:n}}")
                for place, x in enumerate(arrays)
            ]
            if not _accepts(spelling, *args, **kwargs) or not (text := given(spelling, *fields)):
                return None
            return call(
                lambda _, *values: text.format(*values),
                functools.partial(given, original),
                *arrays,
                like=like and functools.partial(given, like),
                broadcasts=broadcasts,
            )

        rewritten(owner, *names)(substitute)
        return spelling

    return register


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _accepts(function: Function, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _replacement(original: Function, substitute: Function) -> Function:
    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        is_traced = _is_on.value and any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))
        )
        takes = is_traced and _accepts(substitute, original, *args, **kwargs)
        result = substitute(original, *args, **kwargs) if takes else None
        return original(*args, **kwargs) if result is None else result

    return replaced


def _extreme(plain: Function, symbolic: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and any(map(jax.export.is_symbolic_dim, args)):
        return functools.reduce(symbolic, args)
    return plain(*args, **kwargs)


_BUILT_INS: dict[str, Function] = {  # Python's own refuse a symbolic size.
    "len": lambda x: x.shape[0] if isinstance(x, jax.core.Tracer) and x.ndim else builtins.len(x),
    "min": functools.partial(_extreme, builtins.min, jax.core.min_dim),
    "max": functools.partial(_extreme, builtins.max, jax.core.max_dim),
}


@contextlib.contextmanager
def keeping_calls(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Replace the functions where they are defined, and in these modules' own names."""
    with contextlib.ExitStack() as stack:
        replacements = {}
        for owner, name, substitute in _substitutes:
            original = getattr(owner, name)
            replacements[id(original)] = _replacement(original, substitute)
            stack.enter_context(mock.patch.object(owner, name, replacements[id(original)]))
        for namespace in namespaces:
            own = {k: replacements[id(x)] for k, x in namespace.items() if id(x) in replacements}
            own |= {
                name: function for name, function in _BUILT_INS.items() if name not in namespace
            }
            for name, replacement in own.items():
                if name in namespace:
                    stack.callback(namespace.__setitem__, name, namespace[name])
                else:
                    stack.callback(namespace.pop, name)
                namespace[name] = replacement
        stack.enter_context(pallas_kernels.use("reference"))
        stack.enter_context(_is_on(True))
        yield
