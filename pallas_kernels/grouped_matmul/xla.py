"""A loop over tiles of rows, each inside one group, so that cost follows the number of rows.

`lax.ragged_dot` is no substitute: off TPU its cost grows with groups times rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import chips
from pallas_kernels.blocks import matmul
from pallas_kernels.grouped_matmul import xla_slices

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_TILES_AT_ONCE = 8  # one batched product keeps the cores busier than eight small ones


class _Tiling(NamedTuple):
    """Only the first `rounds` hold rows. A tile's spare places name a row that does not exist."""

    groups: Int[Array, "most_rounds tiles"]
    rows: Int[Array, "most_rounds tiles tile"]
    rounds: Int[Array, ""]


def _tiling(group_sizes: Int[Array, " E"], rows: int) -> _Tiling:
    groups = len(group_sizes)
    # About half the mean group, so part-filled tiles waste about a quarter; and enough tiles for
    # several rounds, so the last round wastes little.
    mean_group = rows // max(groups, 2 * _TILES_AT_ONCE)
    tile = min(max(2 ** mean_group.bit_length() // 4, 8), 1024)
    most_rounds = -(-(rows // tile + groups) // _TILES_AT_ONCE)
    index = jnp.arange(most_rounds * _TILES_AT_ONCE).reshape(most_rounds, -1)
    counts = -(-group_sizes // tile)
    row_ends, tile_ends = jnp.cumsum(group_sizes), jnp.cumsum(counts)
    group = jnp.sum(tile_ends[:-1] <= index[..., None], axis=-1)
    first = (row_ends - group_sizes)[group] + tile * (index - (tile_ends - counts)[group])
    row = first[..., None] + jnp.arange(tile)
    row = jnp.where(row < row_ends[group][..., None], row, rows)
    return _Tiling(group, row, -(-tile_ends[-1] // _TILES_AT_ONCE))


def _take(x: Float[Array, "M K"], rows: Int[Array, "tiles tile"]) -> Float[Array, "tiles tile K"]:
    return x.at[rows].get(mode="fill", fill_value=0)


def grouped_matmul(
    x: Float[Array, "M K"], w: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
) -> Float[Array, "M N"]:
    on_cpu = chips.traced_for()[0] == "cpu"
    return (_gathered if on_cpu else xla_slices.grouped_matmul)(x, w, group_sizes)


@jax.custom_vjp
def _gathered(x: Array, w: Array, group_sizes: Array) -> Array:
    groups, rows, rounds = _tiling(group_sizes, len(x))

    def visit(i: Array, out: Array) -> Array:
        tiles = matmul(_take(x, rows[i]), w[groups[i]])
        return out.at[rows[i]].set(tiles.astype(x.dtype), mode="drop")

    return jax.lax.fori_loop(0, rounds, visit, jnp.zeros((len(x), w.shape[-1]), x.dtype))


def _forward(x: Array, w: Array, group_sizes: Array) -> tuple[Array, tuple[Array, ...]]:
    return _gathered(x, w, group_sizes), (x, w, group_sizes)


def _backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    x, w, group_sizes = saved
    groups, rows, rounds = _tiling(group_sizes, len(x))

    def visit(i: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        d_x, d_w = grads
        d_tiles = _take(d_out, rows[i])
        d_x = d_x.at[rows[i]].set(matmul(d_tiles, w[groups[i]].mT).astype(x.dtype), mode="drop")
        return d_x, d_w.at[groups[i]].add(matmul(_take(x, rows[i]).mT, d_tiles))

    zeros = jnp.zeros_like(x), jnp.zeros_like(w, jnp.promote_types(w.dtype, jnp.float32))
    d_x, d_w = jax.lax.fori_loop(0, rounds, visit, zeros)
    return d_x, d_w.astype(w.dtype), None


_gathered.defvjp(_forward, _backward)
