"""A loop over tiles of rows, each inside one group, so that cost follows the number of rows.

`lax.ragged_dot` is no substitute: off TPU its cost grows with groups times rows.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Carry = TypeVar("Carry")


def _tile_rows(rows: int, groups: int) -> int:
    """A little over the mean group, so that a balanced group takes a single tile."""
    return min(rows, 16 * (rows * 9 // (groups * 8 * 16) + 1))


def _over_tiles(
    visit: Callable[[Carry, Int[Array, ""], Int[Array, ""], Bool[Array, "tile 1"]], Carry],
    carry: Carry,
    group_sizes: Int[Array, " E"],
    rows: int,
) -> Carry:
    """Fold `visit(carry, group, first row, which rows to use)` over the occupied tiles."""
    if rows == 0:
        return carry
    tile = _tile_rows(rows, len(group_sizes))
    ends = jnp.minimum(jnp.cumsum(group_sizes), rows)

    def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        done, carry = state
        group = jnp.sum(ends <= done)
        stop = jnp.minimum(done + tile, ends[group])
        first = jnp.minimum(done, rows - tile)
        row = first + jnp.arange(tile)[:, None]
        return stop, visit(carry, group, first, (done <= row) & (row < stop))

    start = jnp.zeros((), ends.dtype)
    return jax.lax.while_loop(lambda state: state[0] < ends[-1], step, (start, carry))[1]


def _take(x: Float[Array, "M K"], first: Array, used: Array) -> Float[Array, "tile K"]:
    return jax.lax.dynamic_slice_in_dim(x, first, len(used))


def _put(out: Float[Array, "M N"], tile: Array, first: Array, used: Array) -> Float[Array, "M N"]:
    tile = jnp.where(used, tile, _take(out, first, used))
    return jax.lax.dynamic_update_slice_in_dim(out, tile, first, 0)


@jax.custom_vjp
def grouped_matmul(
    x: Float[Array, "M K"], w: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
) -> Float[Array, "M N"]:
    def visit(out: Array, group: Array, first: Array, used: Array) -> Array:
        return _put(out, _take(x, first, used) @ w[group], first, used)

    return _over_tiles(visit, jnp.zeros((len(x), w.shape[-1]), x.dtype), group_sizes, len(x))


def _forward(x: Array, w: Array, group_sizes: Array) -> tuple[Array, tuple[Array, ...]]:
    return grouped_matmul(x, w, group_sizes), (x, w, group_sizes)


def _backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    x, w, group_sizes = saved
    exact = jnp.promote_types(w.dtype, jnp.float32)

    def visit(
        grads: tuple[Array, Array], group: Array, first: Array, used: Array
    ) -> tuple[Array, Array]:
        d_x, d_w = grads
        x_tile, d_tile = (jnp.where(used, _take(array, first, used), 0) for array in (x, d_out))
        d_matrix = d_w[group] + jnp.matmul(x_tile.T, d_tile, preferred_element_type=exact)
        d_w = jax.lax.dynamic_update_index_in_dim(d_w, d_matrix, group, 0)
        return _put(d_x, d_tile @ w[group].T, first, used), d_w

    zeros = jnp.zeros_like(x), jnp.zeros_like(w, exact)
    d_x, d_w = _over_tiles(visit, zeros, group_sizes, len(x))
    return d_x, d_w.astype(w.dtype), None


grouped_matmul.defvjp(_forward, _backward)
