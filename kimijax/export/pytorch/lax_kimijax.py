"""The operations of JAX that PyTorch lacks, or defines otherwise, for layers_kimijax.py."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = Sequence[int]


def clamped(index: Tensor | int, size: int) -> Tensor | int:
    """A negative index counts from the end, and one that is out of bounds takes the nearest."""
    if isinstance(index, int):
        return min(max(index, -size), size - 1)
    return index.long().clamp(-size, size - 1)


def _filled(y: Tensor, is_inside: Tensor) -> Tensor:
    """By default, JAX takes NaN or the smallest integer from out of bounds."""
    return y.where(is_inside, torch.nan if y.is_floating_point() else torch.iinfo(y.dtype).min)


def take(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    places: Any = clamped(indices, x.shape[dim])
    is_inside = (places == indices).view(*indices.shape, *[1] * (x.ndim - dim - 1))
    return _filled(x[(slice(None),) * dim + (places,)], is_inside)


def take_along_axis(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    places: Any = clamped(indices, x.shape[dim])
    return _filled(x.take_along_dim(places % x.shape[dim], dim), places == indices)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Multiply floats in float32, even under autocast, and integers exactly."""
    dtype = operands[0].dtype
    if dtype.is_complex:
        return torch.einsum(equation, *operands)
    if not dtype.is_floating_point:
        return torch.einsum(equation, *(x.double() for x in operands)).long().to(dtype)
    with torch.autocast(operands[0].device.type, enabled=False):
        return torch.einsum(equation, *(x.float() for x in operands))


def matmul(x: Tensor, y: Tensor) -> Tensor:
    return einsum("...i,ij->...j", x, y)


def svd(x: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = torch.linalg.svd(x, full_matrices)
    return values, left, right


def fold(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dims: Sizes) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = functools.reduce(combine, x.unbind(dim))
    return x


def count_bits(x: Tensor, bits: int) -> Tensor:
    return (x[..., None] >> torch.arange(bits, device=x.device) & 1).sum(-1).to(x.dtype)


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    places: Any = clamped(rows, len(table))
    return F.embedding(places % len(table), table).float()


def top_k(x: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    """Of equal values, the first comes first."""
    values, indices = x.sort(dim=dim, descending=True, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k).int()


def pad(x: Tensor, value: Any, widths: Sequence[tuple[int, int, int]]) -> Tensor:
    """Put so many copies of `value` before, after and between the entries of each axis."""
    sizes = [n + max(n - 1, 0) * between for n, (*_, between) in zip(x.shape, widths, strict=True)]
    spread, is_own = x.new_zeros(sizes), x.new_zeros(sizes, dtype=torch.bool)
    places = tuple(slice(None, None, between + 1) for *_, between in widths)
    spread[places], is_own[places] = x, True
    edges = [edge for before, after, _ in reversed(widths) for edge in (before, after)]
    return F.pad(spread, edges).where(F.pad(is_own, edges), value)


def _window(x: Tensor, starts: Sequence[Any], sizes: Sizes) -> tuple[slice, ...]:
    triples = zip(starts, x.shape, sizes, strict=True)
    firsts = [max(min(int(start), whole - size), 0) for start, whole, size in triples]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def dynamic_slice(x: Tensor, starts: Sequence[Any], sizes: Sizes) -> Tensor:
    return x[_window(x, starts, sizes)]


def dynamic_update_slice(x: Tensor, update: Tensor, starts: Sequence[Any]) -> Tensor:
    x = x.clone()
    x[_window(x, starts, update.shape)] = update
    return x


class Axes(NamedTuple):
    """The dimension numbers of a gather or a scatter, in the order of `jax.lax`."""

    window: Sizes  # of the result, or of the updates
    collapsed: Sizes
    indexed: Sizes
    batch: Sizes
    batch_of_indices: Sizes


def _places(x: Tensor, indices: Tensor, axes: Axes, sizes: Sizes) -> tuple[list[Tensor], Tensor]:
    """Return an index for each axis of x, and whether the window lies inside x."""
    rank = indices.ndim - 1 + len(axes.window)
    others, windows = [a for a in range(rank) if a not in axes.window], iter(axes.window)
    for axis in axes.window:
        indices = indices.unsqueeze(axis)

    def counting(size: int, axis: int) -> Tensor:
        return torch.arange(size, device=x.device).view(-1, *[1] * (rank - axis - 1))

    places, is_inside = [], indices.new_ones(indices.shape[:-1], dtype=torch.bool)
    for axis, (whole, size) in enumerate(zip(x.shape, sizes, strict=True)):
        place = indices.new_zeros([1] * rank, dtype=torch.long)
        if axis in axes.indexed:
            start = indices[..., axes.indexed.index(axis)].long()
            place = start.clamp(0, whole - size)
            is_inside = is_inside & (place == start)
        if axis in axes.batch:
            place = place + counting(whole, others[axes.batch_of_indices[axes.batch.index(axis)]])
        elif axis not in axes.collapsed:
            place = place + counting(size, next(windows))
        places.append(place)
    return places, is_inside


def gather(x: Tensor, indices: Tensor, axes: Axes, sizes: Sizes, fill: Any = None) -> Tensor:
    """A window that is out of bounds gives `fill`, or without one is moved inside."""
    places, is_inside = _places(x, indices, axes, sizes)
    y = x[tuple(places)]
    return y if fill is None else y.where(is_inside, fill)


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axes: Axes, reduce: str | None, clip: bool = False
) -> Tensor:
    """A window that is out of bounds is dropped, or with `clip` is moved inside."""
    windows, single = iter(axes.window), (*axes.collapsed, *axes.batch)
    sizes = [1 if axis in single else updates.shape[next(windows)] for axis in range(x.ndim)]
    places, is_inside = _places(x, indices, axes, sizes)
    flat: Any = sum(place * math.prod(x.shape[axis + 1 :]) for axis, place in enumerate(places))
    flat = flat.where(is_inside | clip, x.numel()).expand(updates.shape).flatten()
    y, values = F.pad(x.flatten(), (0, 1)), updates.flatten().to(x.dtype)
    y = y.scatter_reduce(0, flat, values, reduce) if reduce else y.scatter(0, flat, values)
    return y[:-1].view(x.shape)


def windows(x: Tensor, sizes: Sizes, strides: Sizes, dilations: Sizes) -> Tensor:
    """Return the entries of each window along one more axis."""
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.flatten(len(sizes))


def scan(
    step: Callable[..., Sequence[Tensor]],
    carry: Sequence[Tensor],
    xs: Sequence[Tensor],
    length: int,
    reverse: bool = False,
) -> list[Tensor]:
    """`step` takes the carry and a slice of each of `xs`, and returns the carry and its outputs."""
    if not length:  # One step shows the outputs' shapes.
        results = step(*carry, *(x.new_zeros(x.shape[1:]) for x in xs))
        return [*carry, *(y[None][:0] for y in results[len(carry) :])]
    slices, outputs = [x.unbind() for x in xs], []
    for index in range(length)[:: -1 if reverse else 1]:
        results = step(*carry, *(x[index] for x in slices))
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])
    return [*carry, *map(torch.stack, zip(*outputs[:: -1 if reverse else 1], strict=True))]


def associative_scan(
    combine: Callable[..., Sequence[Tensor]], xs: Sequence[Tensor], dim: int, reverse: bool
) -> list[Tensor]:
    """Combine each entry with those 1, 2, 4 and so on before it, in log(length) rounds."""
    xs, length = [x.flip(dim) if reverse else x for x in xs], xs[0].shape[dim]
    for reach in (2**power for power in range((length - 1).bit_length())):
        combined = combine(*(x.roll(reach, dim) for x in xs), *xs)
        xs = [
            torch.cat([x.narrow(dim, 0, reach), y.narrow(dim, reach, length - reach)], dim)
            for x, y in zip(xs, combined, strict=True)
        ]
    return [x.flip(dim) if reverse else x for x in xs]


def while_loop(
    goes_on: Callable[..., Sequence[Tensor]],
    step: Callable[..., Sequence[Tensor]],
    carry: Sequence[Tensor],
) -> Sequence[Tensor]:
    """If the condition has axes, each of its entries stops its own part of the carry."""
    while (going := goes_on(*carry)[0]).any():
        carry = [
            new.where(going.view(*going.shape, *[1] * (new.ndim - going.ndim)), old)
            for new, old in zip(step(*carry), carry, strict=True)
        ]
    return carry


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, function: Any, gradient: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        saved.gradient = gradient
        saved.save_for_backward(*inputs)
        return tuple(y.clone() for y in function(*inputs))

    @staticmethod
    def backward(saved: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        arrays = (*saved.saved_tensors, *d_outputs)
        found = saved.gradient(*(x.float() if x.is_floating_point() else x for x in arrays))
        pairs = zip(found, saved.needs_input_grad[2:], strict=True)
        return None, None, *(d if is_needed else None for d, is_needed in pairs)


def with_gradient(function: Any, gradient: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`gradient` takes the inputs and the outputs' gradients, and returns those of the inputs."""
    return _CustomGradient.apply(function, gradient, *inputs)
