"""The XLA back end on an accelerator: one tile of adjacent rows at a time.

Slices cost an accelerator little, while gathering whole matrices is slow even to compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.blocks import matmul
from pallas_kernels.grouped_matmul import schedule

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


class _Tile(NamedTuple):
    group: Int[Array, ""]
    first_row: Int[Array, ""]
    owned: Bool[Array, "tile 1"]

    def read(self, x: Float[Array, "M K"]) -> Float[Array, "tile K"]:
        return jnp.where(self.owned, self._slice(x), 0)

    def write(self, x: Float[Array, "M K"], rows: Float[Array, "tile K"]) -> Float[Array, "M K"]:
        rows = jnp.where(self.owned, rows.astype(x.dtype), self._slice(x))
        return jax.lax.dynamic_update_slice_in_dim(x, rows, self.first_row, 0)

    def _slice(self, x: Float[Array, "M K"]) -> Float[Array, "tile K"]:
        return jax.lax.dynamic_slice_in_dim(x, self.first_row, len(self.owned))


def _over_tiles(
    visit: Callable[[_Tile, Any], Any], start: Any, group_sizes: Int[Array, " E"], rows: int
) -> Any:
    # Each visit moves a whole matrix, so a tile is about as large as the mean group.
    size = min(max(2 ** (rows // len(group_sizes)).bit_length() // 2, 64), 2048, rows)
    visits = schedule.visits(group_sizes, rows, size)

    def step(i: Array, carry: Any) -> Any:
        top = visits.tile[i] * size
        first_row = jnp.minimum(top, rows - size)  # the last tile may overlap the one before
        place = jnp.arange(size)[:, None] + first_row - top
        owned = (visits.start[i] <= place) & (place < visits.end[i])
        return visit(_Tile(visits.group[i], first_row, owned), carry)

    return jax.lax.fori_loop(0, visits.total[0], step, start)


@jax.custom_vjp
def grouped_matmul(
    x: Float[Array, "M K"], w: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
) -> Float[Array, "M N"]:
    def visit(tile: _Tile, out: Array) -> Array:
        return tile.write(out, matmul(tile.read(x), w[tile.group]))

    return _over_tiles(visit, jnp.zeros((len(x), w.shape[-1]), x.dtype), group_sizes, len(x))


def _forward(x: Array, w: Array, group_sizes: Array) -> tuple[Array, tuple[Array, ...]]:
    return grouped_matmul(x, w, group_sizes), (x, w, group_sizes)


def _backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    x, w, group_sizes = saved

    def visit(tile: _Tile, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        d_x, d_w = grads
        d_rows = tile.read(d_out)
        d_matrix = d_w[tile.group] + matmul(tile.read(x).T, d_rows)
        return (
            tile.write(d_x, matmul(d_rows, w[tile.group].T)),
            jax.lax.dynamic_update_index_in_dim(d_w, d_matrix, tile.group, 0),
        )

    zeros = jnp.zeros_like(x), jnp.zeros_like(w, jnp.promote_types(w.dtype, jnp.float32))
    d_x, d_w = _over_tiles(visit, zeros, group_sizes, len(x))
    return d_x, d_w.astype(w.dtype), None


grouped_matmul.defvjp(_forward, _backward)
