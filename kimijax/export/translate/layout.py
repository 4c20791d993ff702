"""Rules for the primitives that make, move and index arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np

from kimijax.export.translate.values import Value, listed, number, placed, size, sizes
from kimijax.export.translate.walk import Walk, rule

_SCATTERS = {"add": "sum", "sub": "sum", "mul": "prod", "min": "amin", "max": "amax"}


@rule(
    *("copy", "device_put", "layout_constraint", "name", "optimization_barrier", "pvary"),
    *("relayout", "reshard", "sharding_constraint", "stage", "tie"),
)
def _identity(walk: Walk, *operands: Value, **_: Any) -> tuple[Value, ...]:
    return operands[-len(walk.equation.outvars) :]


@rule("stop_gradient")
def _stop_gradient(walk: Walk, x: Value) -> str | Value:
    return x if x.number else f"{x}.detach()"


@rule("dim_as_value")
def _size_as_value(walk: Walk, *, dim: Any) -> Value:
    return Value.of_number(size(dim), walk.result.dtype)


def _spread(walk: Walk, x: Value, axes: tuple[int, ...]) -> Value:
    """Broadcast x, whose axes become these, to the current result."""
    result = walk.result
    if x.shape == result.shape:
        return x
    if (x.loose or x).number:
        scalar, full = x.loose or x, sizes(result.shape)
        filled = f"zeros({full}" if scalar.known == 0 else f"full({full}, {scalar:n}"
        whole = walk.assign(f"torch.{filled}, {placed(x.dtype)})", result)
        return dataclasses.replace(whole, loose=scalar)
    loose, own = x.loose or x, range(result.ndim)[axes[0] if axes else result.ndim :]
    if tuple(own) != axes:
        shape = tuple(x.shape[axes.index(axis)] if axis in axes else 1 for axis in own)
        index = [":" if axis in axes else "None" for axis in own]
        if axes == tuple(own[: x.ndim]):
            index[: x.ndim] = ["..."]
        loose = walk.assign(f"{x}[{', '.join(index)}]", dataclasses.replace(x, shape=shape))
    if loose.shape == result.shape:
        return loose
    whole = walk.assign(f"{loose}.expand{sizes(result.shape)}", result)
    return dataclasses.replace(whole, loose=loose)


@rule("broadcast_in_dim")
def _broadcast(walk: Walk, x: Value, *, broadcast_dimensions: Any, **_: Any) -> Value:
    return _spread(walk, x, tuple(broadcast_dimensions))


@rule("broadcast_to")
def _broadcast_to(walk: Walk, x: Value, **_: Any) -> Value:
    return _spread(walk, x, tuple(range(walk.result.ndim - x.ndim, walk.result.ndim)))


@rule("iota")
def _iota(walk: Walk, *, dimension: int, shape: Any, dtype: Any, **_: Any) -> Value:
    like = Value("", (shape[dimension],), dtype)
    counted = walk.assign(f"torch.arange({size(shape[dimension])}, {placed(dtype)})", like)
    return _spread(walk, counted, (dimension,))


@rule("empty", "empty2")
def _empty(walk: Walk, **_: Any) -> Value:
    return _spread(walk, walk.constant(np.zeros((), walk.result.dtype)), ())


@rule("reshape")
def _reshape(walk: Walk, x: Value, *, dimensions: Any, **_: Any) -> str | Value:
    shape = walk.result.shape
    if dimensions is not None:
        return f"{x}.permute({sizes(dimensions)}).reshape({sizes(shape)})"
    return x if shape == x.shape else f"{x}.reshape{sizes(shape) if shape else '(())'}"


@rule("squeeze")
def _squeeze(walk: Walk, x: Value, *, dimensions: Any) -> str:
    return f"{x}.squeeze{sizes(dimensions)}"


@rule("transpose")
def _transpose(walk: Walk, x: Value, *, permutation: Any) -> str | Value:
    moved = [axis for axis, source in enumerate(permutation) if axis != source]
    if not moved:
        return x
    return f"{x}.transpose{sizes(moved)}" if len(moved) == 2 else f"{x}.permute{sizes(permutation)}"


@rule("rev")
def _reverse(walk: Walk, x: Value, *, dimensions: Any) -> str:
    return f"{x}.flip({sizes(dimensions)})"


@rule("slice")
def _slice(walk: Walk, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> str:
    bounds = zip(start_indices, limit_indices, strides or [1] * x.ndim, x.shape, strict=True)
    index = (
        f"{size(start) * (start != 0)}:{size(stop) * (stop != whole)}{f':{step}' * (step != 1)}"
        for start, stop, step, whole in (map(_plain, each) for each in bounds)
    )
    return f"{x}[{', '.join(index)}]"


def _plain(dimension: Any) -> Any:
    return int(dimension) if isinstance(dimension, np.integer) else dimension


@rule("concatenate")
def _concatenate(walk: Walk, *arrays: Value, dimension: int) -> str:
    return f"torch.cat({listed(arrays)}, {dimension})"


@rule("stack")
def _stack(walk: Walk, *arrays: Value, axis: int) -> str:
    return f"torch.stack({listed(arrays)}, {axis})"


@rule("unstack")
def _unstack(walk: Walk, x: Value, *, axis: int) -> str:
    return f"{x}.unbind({axis})"


@rule("split")
def _split(walk: Walk, x: Value, *, axis: int, **params: Any) -> str:
    return f"{x}.split({sizes(params['sizes'])}, {axis})"


@rule("tile")
def _tile(walk: Walk, x: Value, *, reps: Any) -> str:
    return f"{x}.tile({sizes(reps)})"


@rule("pad")
def _pad(walk: Walk, x: Value, value: Value, *, padding_config: Any) -> str | Value:
    if not value.number or any(between != 0 for *_, between in padding_config):
        return f"pad({x}, {value:n}, {listed(map(sizes, padding_config))})"
    edges = [edge for before, after, _ in reversed(padding_config) for edge in (before, after)]
    while edges[-2:] == [0, 0]:
        del edges[-2:]
    return f"F.pad({x}, {sizes(edges)}, value={value:n})" if edges else x


@rule("dynamic_slice")
def _dynamic_slice(walk: Walk, x: Value, *starts: Value, slice_sizes: Any) -> str:
    return f"dynamic_slice({x}, {listed(starts, 'n')}, {sizes(slice_sizes)})"


@rule("dynamic_update_slice")
def _dynamic_update_slice(walk: Walk, x: Value, update: Value, *starts: Value) -> str:
    return f"dynamic_update_slice({x}, {update}, {listed(starts, 'n')})"


def _axes(dimension_numbers: Any) -> str:
    return f"Axes({', '.join(map(sizes, dimension_numbers))})"


@rule("gather")
def _gather(walk: Walk, x: Value, indices: Value, *, dimension_numbers: Any, **p: Any) -> str:
    fills = p["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    fill = f", {number(p['fill_value'])}" if fills else ""
    return f"gather({x}, {indices}, {_axes(dimension_numbers)}, {sizes(p['slice_sizes'])}{fill})"


@rule("scatter", *(f"scatter-{name}" for name in _SCATTERS))
def _scatter(walk: Walk, x: Value, indices: Value, updates: Value, **p: Any) -> str | None:
    name = walk.equation.primitive.name.partition("-")[2]
    if not name and p["update_jaxpr"] is not None:  # `x.at[...].apply(function)`
        return None
    arrays = f"{x}, {indices}, {'-' * (name == 'sub')}{updates}"
    clip = ", clip=True" * (p["mode"] == jax.lax.GatherScatterMode.CLIP)
    return f"scatter({arrays}, {_axes(p['dimension_numbers'])}, {_SCATTERS.get(name)!r}{clip})"
