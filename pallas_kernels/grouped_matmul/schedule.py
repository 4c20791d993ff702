"""The schedule says which tiles of rows meet which groups.

Tiles lie on a fixed grid, so rows are never moved or padded. A tile that several groups share
is visited once for each (MegaBlocks, arXiv 2211.15841).
"""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.common.types import Array, Int


class Visits(NamedTuple):
    """A visit pairs a group with a tile. Visits are in row order; the first `total` are real.

    The group owns the tile's rows from `start` up to `end`, counted from the top of the tile.
    """

    group: Int[Array, " most"]
    tile: Int[Array, " most"]
    start: Int[Array, " most"]
    end: Int[Array, " most"]
    total: Int[Array, " 1"]


def visits(
    group_sizes: Int[Array, " E"], rows: int, tile_rows: int, *, visit_empty: bool = False
) -> Visits:
    """Groups are cut off at `rows`, and every index is in range, even in visits past `total`.

    With `visit_empty`, a group without rows gets one visit, in which `start == end`.
    """
    tiles = -(-rows // tile_rows)
    bounds = edges(group_sizes, rows)
    starts, ends = bounds[:-1], bounds[1:]
    first_tiles = starts // tile_rows
    counts = jnp.where(starts < ends, -(-ends // tile_rows) - first_tiles, int(visit_empty))
    done = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(tiles + len(group_sizes) - 1, dtype=jnp.int32)
    group = jnp.sum(done[:-1] <= index[:, None], axis=1, dtype=jnp.int32)
    # Gathers are slow on a TPU, and this table is small.
    chosen = group[:, None] == jnp.arange(len(group_sizes))
    shift, start, end = (
        jnp.sum(chosen * x, axis=1, dtype=jnp.int32)
        for x in (first_tiles - done + counts, starts, ends)
    )
    tile = jnp.minimum(index + shift, tiles - 1)
    start, end = ((x - tile * tile_rows).clip(0, tile_rows) for x in (start, end))
    return Visits(group, tile, start, end, done[-1:])


def edges(group_sizes: Int[Array, " E"], rows: int) -> Int[Array, " E+1"]:
    """Return where each group starts, and where the last ends. Groups are cut off at `rows`."""
    return jnp.cumsum(jnp.pad(group_sizes.clip(0, rows), (1, 0)), dtype=jnp.int32).clip(0, rows)
