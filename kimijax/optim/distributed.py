"""Distributed Muon: each matrix is gathered on one device of the mesh, and orthogonalised there."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kimijax.sharding import axis_names

OnStack = Callable[[Float[Array, "count rows cols"]], Float[Array, "count rows cols"]]


def on_whole_matrices(function: OnStack, arrays: Sequence[Array]) -> list[Array]:
    """Apply a function of a stack to arrays whose last two axes agree in size and placement.

    Devices that hold parts or copies of the same matrices share them out by all-to-all, so each
    matrix crosses the network once in each direction, and no device repeats another's work.
    """
    placements = [jax.typeof(x).sharding for x in arrays]
    mesh = placements[0].mesh
    if mesh.size <= 1 or not mesh.are_all_axes_explicit:
        return _as_one_stack(function, arrays)
    *leading, rows, cols = map(axis_names, placements[0].spec)
    taken = {*rows, *cols, *(name for names in leading for name in names)}
    copies = tuple(name for name, size in mesh.shape.items() if size > 1 and name not in taken)
    sharing = math.prod(mesh.shape[name] for name in (*copies, *rows, *cols))
    cuts = [(names, axis) for names, axis in ((rows, 1), (cols, 2)) if names]

    def distributed(stack: Array) -> Array:
        x = jnp.pad(stack, ((0, -len(stack) % sharing), (0, 0), (0, 0)))
        if copies:
            x = x.reshape(jax.lax.axis_size(copies), -1, *x.shape[1:])[jax.lax.axis_index(copies)]
        for names, axis in cuts:
            x = jax.lax.all_to_all(x, names, 0, axis, tiled=True)
        x = function(x)
        for names, axis in reversed(cuts):
            x = jax.lax.all_to_all(x, names, axis, 0, tiled=True)
        if copies:
            x = jax.lax.all_gather(x, copies, tiled=True)
        return x[: len(stack)]

    specs = [placement.spec for placement in placements]
    sharded = jax.shard_map(
        lambda *local: _as_one_stack(distributed, local),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=specs,
        check_vma=False,
    )
    return jax.jit(sharded)(*arrays)


def _as_one_stack(function: OnStack, arrays: Sequence[Array]) -> list[Array]:
    stacks = [x.reshape(-1, *x.shape[-2:]) for x in arrays]
    cuts = np.cumsum([len(stack) for stack in stacks[:-1]], dtype=int)
    pieces = jnp.split(function(jnp.concatenate(stacks)), cuts)
    return [piece.reshape(x.shape) for piece, x in zip(pieces, arrays, strict=True)]
