"""The functions of JAX that PyTorch has too."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from kimijax.export.translate.calls import Function, call, rewritten, spelled
from kimijax.export.translate.values import Value, listed, number, size
from kimijax.export.translate.walk import Walk

_ACTIVATIONS = {"log_sigmoid": "logsigmoid", "swish": "silu"}
_ACTIVATIONS |= {name: name for name in ("mish", "relu", "relu6", "selu", "silu", "softplus")}
_FILLED = np.float32, np.int32  # the dtypes whose values from out of bounds the shipped code knows


def _floats(*arrays: Any) -> bool:
    """Whether all are arrays of float32, so that JAX and PyTorch promote none of them."""
    return all(isinstance(x, Value) and x.dtype == np.float32 for x in arrays)


def _is_static(*values: Any) -> bool:
    return not any(isinstance(x, Value) for x in jax.tree.leaves(values))


for _ours, _theirs in _ACTIVATIONS.items():
    spelled(jax.nn, _ours, broadcasts=True)(
        lambda x, *, name=_theirs: f"F.{name}({x})" if _floats(x) else None
    )


@spelled(jax.nn, "gelu", broadcasts=True)
def _gelu(x: Value, approximate: bool = True) -> str | None:
    return f"F.gelu({x}, approximate={'tanh' if approximate else 'none'!r})" if _floats(x) else None


@spelled(jax.nn, "softmax")
def _softmax(x: Value, axis: Any = -1) -> str | None:
    return f"{x}.softmax({axis})" if _floats(x) and isinstance(axis, int) else None


@spelled(jax.nn, "log_softmax")
def _log_softmax(x: Value, axis: Any = -1) -> str | None:
    return f"{x}.log_softmax({axis})" if _floats(x) and isinstance(axis, int) else None


@spelled(jax.scipy.special, "logsumexp")
@spelled(jax.nn, "logsumexp")
def _logsumexp(a: Value, axis: Any = None, *, keepdims: bool = False) -> str | None:
    is_plain = _floats(a) and isinstance(axis, int)
    return f"{a}.logsumexp({axis}, {keepdims})" if is_plain else None


@spelled(jnp, "mean")
def _mean(a: Value, axis: Any = None, *, keepdims: bool = False) -> str | None:
    return f"{a}.mean({axis}, {keepdims})" if _floats(a) and isinstance(axis, int) else None


@spelled(jnp, "logaddexp", broadcasts=True)
def _logaddexp(x: Value, y: Value) -> str | None:
    return f"torch.logaddexp({x}, {y})" if _floats(x, y) else None


@spelled(jnp, "einsum")
def _einsum(equation: Any, *operands: Value, **options: Any) -> str | None:
    is_plain = options.get("preferred_element_type") in (None, np.float32)
    if isinstance(equation, str) and is_plain and _floats(*operands):
        return f"einsum({equation!r}, {', '.join(map(format, operands))})"
    return None


@spelled(jnp, "tril")
def _tril(m: Value, k: Any = 0) -> str | None:
    return f"{m}.tril({size(k)})" if _is_static(k) and m.ndim > 1 else None


@spelled(jnp, "triu")
def _triu(m: Value, k: Any = 0) -> str | None:
    return f"{m}.triu({size(k)})" if _is_static(k) and m.ndim > 1 else None


@spelled(jnp, "roll")
def _roll(a: Value, shift: Any, axis: Any = None) -> str | None:
    return (
        f"{a}.roll({shift}, {axis})" if isinstance(shift, int) and isinstance(axis, int) else None
    )


@spelled(jnp, "repeat")
def _repeat(a: Value, repeats: Any, axis: Any = None) -> str | None:
    is_plain = isinstance(repeats, int) and isinstance(axis, int)
    return f"{a}.repeat_interleave({repeats}, {axis})" if is_plain else None


@spelled(jnp.linalg, "inv")
def _inverse(a: Value) -> str:
    return f"torch.linalg.inv({a}.float())"


@spelled(jnp.linalg, "solve")
def _solve(a: Value, b: Value) -> str | None:
    """PyTorch would take a matrix for a batch of vectors, if `a` had one more axis than it."""
    return f"torch.linalg.solve({a}.float(), {b}.float())" if b.ndim in (1, a.ndim) else None


@spelled(jnp, "take_along_axis")
def _take_along_axis(arr: Value, indices: Value, axis: Any = -1) -> str | None:
    is_plain = isinstance(axis, int) and isinstance(indices, Value) and arr.dtype in _FILLED
    return f"take_along_axis({arr}, {indices}, {axis})" if is_plain else None


@spelled(jnp, "take")
def _take(a: Value, indices: Any, axis: Any = None) -> str | None:
    is_plain = isinstance(axis, int) and isinstance(indices, Value) and a.dtype in _FILLED
    return f"take({a}, {indices}, {axis % a.ndim})" if is_plain else None


@spelled(jnp, "divmod")
def _divmod(x: Value, y: Any) -> str | None:
    return _modulo(x, y) and f"({_floor_divide(x, y)}, {_modulo(x, y)})"


@spelled(jax.core.Tracer, "__mod__")
def _modulo(x: Value, y: Any) -> str | None:
    return f"{x} % {y}" if isinstance(y, int) and y > 0 and x.dtype != bool else None


@spelled(jax.core.Tracer, "__floordiv__")
def _floor_divide(x: Value, y: Any) -> str | None:
    return f"{x} // {y}" if isinstance(y, int) and y > 0 and x.dtype != bool else None


def _indexed(x: Any, index: Any) -> Any:
    """JAX refuses an index such as `length - 1`. Any other gives the same shape."""
    entries = index if isinstance(index, tuple) else (index,)
    return x[tuple(0 if jax.export.is_symbolic_dim(each) else each for each in entries)]


@spelled(jax.core.Tracer, "__getitem__", like=_indexed)
def _index(x: Value, index: Any) -> str | None:
    """PyTorch indexes alike, except by negative steps and by indices that slices separate."""
    entries = index if isinstance(index, tuple) else (index,)
    places = [n for n, each in enumerate(entries) if isinstance(each, int | np.integer | Value)]
    is_apart = not _is_static(index) and places and places[-1] - places[0] >= len(places)
    if not isinstance(x, Value) or is_apart or index is ... or not entries:
        return None
    skipped = x.ndim - sum(each is not None and each is not ... for each in entries)
    texts, axis = [], 0
    for each in entries:
        if each is None or each is ...:
            texts.append("None" if each is None else "...")
            axis += skipped * (each is ...)
        elif axis < x.ndim and (text := _entry(each, x.shape[axis])):
            texts.append(text)
            axis += 1
        else:
            return None
    return f"{x}[{', '.join(texts)}]"


def _entry(entry: Any, length: Any) -> str | None:
    def is_size(x: Any) -> bool:
        return type(x) is int or isinstance(x, np.integer) or jax.export.is_symbolic_dim(x)

    if isinstance(entry, Value):
        return f"clamped({entry:n}, {size(length)})" if entry.dtype.kind in "iu" else None
    if not isinstance(entry, slice):
        if not is_size(entry):
            return None
        whole = length if isinstance(length, int) else 1
        is_inside = not jax.export.is_symbolic_dim(entry) and -whole <= entry < whole
        return size(entry) if is_inside else f"clamped({size(entry)}, {size(length)})"
    bounds = entry.start, entry.stop, entry.step
    if not all(x is None or is_size(x) for x in bounds) or (entry.step or 1) < 0:
        return None
    return ":".join("" if x is None else size(x) for x in bounds).removesuffix(":")


@spelled(jax.nn, "dot_product_attention", like=lambda query, *_, **__: query)
def _dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    implementation: str | None = None,
) -> str | None:
    if query.ndim != 4 or not _is_static(scale) or not _floats(query, key, value):
        return None
    window = None if local_window_size is None else np.broadcast_to(local_window_size, 2).tolist()
    options = {"bias": bias, "mask": mask, "is_causal": is_causal, "window": window}
    stated = "".join(f", {name}={x}" for name, x in options.items() if x)
    stated += "" if scale is None else f", scale={number(scale)}"
    return f"dot_product_attention({query}, {key}, {value}{stated})"


@rewritten(jax.lax, "associative_scan")
def _associative_scan(
    original: Function, fn: Function, elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """JAX cannot trace its own for a symbolic length."""
    leaves, structure = jax.tree.flatten(elems)
    combine = jax.make_jaxpr(lambda a, b: jax.tree.leaves(fn(a, b)))(elems, elems)

    def spell(walk: Walk, *values: Value) -> str:
        xs, constants = values[: len(leaves)], values[len(leaves) :]
        step = walk.function("combine", xs * 2, lambda own: walk.run(combine, own, constants))
        text = f"associative_scan({step}, {listed(xs)}, {axis % xs[0].ndim}, {reverse})"
        return text + "[0]" * (len(xs) == 1)

    def reference(*arrays: Any) -> Any:
        return original(fn, jax.tree.unflatten(structure, arrays[: len(leaves)]), reverse, axis)

    def like(*arrays: Any) -> Any:
        return jax.tree.unflatten(structure, arrays[: len(leaves)])

    return call(spell, reference, *leaves, *combine.consts, like=like)
