"""The TPU back end is a grouped matmul over a table of visits.

Each step of the grid is one visit of a group to a tile of rows (see `schedule`). It multiplies
only a window of the tile: the smallest that holds the group's rows. A panel of weights spans the
whole sum, so it is fetched once per group and the forward pass needs no accumulator.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common import tpu
from pallas_kernels.common.blocks import round_up
from pallas_kernels.common.tpu import LANES, SUBLANES
from pallas_kernels.common.types import Array, Bool, Float, Int, Interpret, Ref
from pallas_kernels.grouped_matmul import schedule, vjp
from pallas_kernels.grouped_matmul.schedule import Visits


class Tiles(NamedTuple):
    """Tile sizes are upper limits. Each shrinks to fit the matrices and VMEM."""

    rows: int = 512  # of x that are fetched at once
    window: int = 128  # rows are multiplied in multiples of this
    columns: int = 2304  # of a panel of weights


CANDIDATES = (Tiles(), Tiles(columns=1280), Tiles(window=256), Tiles(rows=1024, window=256))

# The compiler unrolls a product, and takes time in proportion. Large ones become loops over strips
# of some 5,000 cycles, of which 250 go on starting. The keys are sides of the MXU.
_MULTIPLIES_PER_STRIP = {128: 2**28, 256: 5 * 2**28}


def unsupported(x: Array, w: Array, group_sizes: Array) -> str | None:
    depth = max(w.shape[1:])
    if _product_bytes(LANES, depth, LANES, x.dtype) > tpu.VMEM_FOR_BUFFERS:
        return f"a matrix side of {depth} does not fit in VMEM"
    return None


def grouped_matmul(
    x: Float[Array, "M K"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    *,
    tiles: Tiles,
    interpret: Interpret,
) -> Float[Array, "M N"]:
    if x.dtype == jnp.float32:  # six passes through the MXU hide the cost of small tiles
        side = tpu.mxu_size()
        tiles = tiles._replace(rows=side, window=side)
    tiles = tiles._replace(rows=min(tiles.rows, round_up(len(x), SUBLANES)))
    multiply = vjp.from_kernels(_product, _weight_gradient, tiles=tiles, interpret=interpret)
    return multiply(x, w, group_sizes)


@functools.partial(jax.jit, static_argnames=("tiles", "interpret", "transposed"))
def _product(
    x: Float[Array, "M depth"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    tiles: Tiles,
    interpret: Interpret,
    transposed: bool,
) -> Float[Array, "M width"]:
    """Multiply each group's rows by its matrix, or by its matrix `transposed`."""
    length, depth = x.shape
    width = w.shape[1 if transposed else 2]
    rows, columns = tiles.rows, _tile_size(width, min(tiles.columns, width // tpu.cores()))
    while _product_bytes(rows, depth, columns, x.dtype) > tpu.VMEM_FOR_BUFFERS:
        if columns > max(rows, LANES):
            columns = _tile_size(width, columns - 1)
        else:
            rows = round_up(rows // 2, SUBLANES)

    # The rows past the last group form one more, whose visits fetch nothing and write zeros.
    visits = schedule.visits(jnp.append(group_sizes, length), length, rows)
    busy = jnp.sum(visits.group < len(w), dtype=jnp.int32)[None]

    def fetched(step: Array, busy: Ref) -> Array:
        return jnp.maximum(jnp.minimum(step, busy[0] - 1), 0)

    def x_index(panel: Array, step: Array, visits: Visits, busy: Ref) -> tuple[Any, ...]:
        return visits.tile[fetched(step, busy)], 0

    def w_index(panel: Array, step: Array, visits: Visits, busy: Ref) -> tuple[Any, ...]:
        group = jnp.minimum(visits.group[fetched(step, busy)], len(w) - 1)
        return (group, panel, 0) if transposed else (group, 0, panel)

    def y_index(panel: Array, step: Array, visits: Visits, busy: Ref) -> tuple[Any, ...]:
        return visits.tile[step], panel

    panel = (None, columns, depth) if transposed else (None, depth, columns)
    return pl.pallas_call(
        functools.partial(_product_kernel, window=tiles.window, transposed=transposed),
        jax.ShapeDtypeStruct((length, width), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(width, columns), visits.total[0]),
            in_specs=[pl.BlockSpec((rows, depth), x_index), pl.BlockSpec(panel, w_index)],
            out_specs=pl.BlockSpec((rows, columns), y_index),
        ),
        compiler_params=tpu.compiler_params("parallel", "arbitrary"),
        interpret=interpret,
        name="grouped_matmul_dx" if transposed else "grouped_matmul_forward",
    )(visits, busy, x, w)


def _product_kernel(
    visits: Visits, busy: Ref, x: Ref, w: Ref, y: Ref, *, window: int, transposed: bool
) -> None:
    """A visit may spoil the rows after its own, since later visits write those again."""
    step = pl.program_id(1)
    start, end = visits.start[step], visits.end[step]

    def multiply(rows: pl.Slice) -> None:
        def write_strip(strip: pl.Slice) -> None:
            if transposed:
                product = tpu.dot(x[rows, :], w[strip, :], over=(1, 1))
            else:
                product = tpu.dot(x[rows, :], w[:, strip])
            ours = _between(rows, start, y.shape[0], product.shape[1])
            y[rows, strip] = jnp.where(ours, product.astype(y.dtype), y[rows, strip])

        _for_each_strip(y.shape[1], x, write_strip)

    @pl.when(step < busy[0])
    def _() -> None:
        _in_window(start, end, x.shape[0], window, multiply)

    @pl.when(step >= busy[0])
    def _() -> None:
        y[...] = jnp.where(_between(pl.ds(0, y.shape[0]), 0, start, y.shape[1]), y[...], 0)


@functools.partial(jax.jit, static_argnames=("tiles", "interpret"))
def _weight_gradient(
    x: Float[Array, "M K"],
    d_y: Float[Array, "M N"],
    group_sizes: Int[Array, " E"],
    tiles: Tiles,
    interpret: Interpret,
) -> Float[Array, "E K N"]:
    """Compute x^T d_y over each group's rows. A block stays in VMEM until its group ends."""
    sides = x.shape[1], d_y.shape[1]
    height = _tile_size(sides[0], tiles.columns)
    width = _tile_size(sides[1], min(tiles.columns, sides[1] // tpu.cores()))
    while _gradient_bytes(tiles.rows, height, width, x.dtype) > tpu.VMEM_FOR_BUFFERS:
        if height > width:
            height = _tile_size(sides[0], height - 1)
        else:
            width = _tile_size(sides[1], width - 1)
    visits = schedule.visits(group_sizes, len(x), tiles.rows, visit_empty=True)
    # Rows are what this product sums over, and a shorter sum than the MXU's is no faster.
    window = round_up(tiles.window, tpu.mxu_size())
    return pl.pallas_call(
        functools.partial(_gradient_kernel, window=window),
        jax.ShapeDtypeStruct((len(group_sizes), *sides), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(sides[0], height), pl.cdiv(sides[1], width), visits.total[0]),
            in_specs=[
                pl.BlockSpec((tiles.rows, height), lambda k, n, step, at: (at.tile[step], k)),
                pl.BlockSpec((tiles.rows, width), lambda k, n, step, at: (at.tile[step], n)),
            ],
            out_specs=pl.BlockSpec(
                (None, height, width), lambda k, n, step, at: (at.group[step], k, n)
            ),
            scratch_shapes=[pltpu.VMEM((height, width), jnp.float32)],
        ),
        compiler_params=tpu.compiler_params("parallel", "parallel", "arbitrary"),
        interpret=interpret,
        name="grouped_matmul_dw",
    )(visits, x, d_y)


def _gradient_kernel(
    visits: Visits, x: Ref, d_y: Ref, d_w: Ref, total: Ref, *, window: int
) -> None:
    step = pl.program_id(2)
    start, end = visits.start[step], visits.end[step]
    continues = (step > 0) & (visits.group[jnp.maximum(step - 1, 0)] == visits.group[step])

    def multiply(rows: pl.Slice) -> None:
        def ours(values: Array) -> Array:  # both factors, since 0 times NaN is NaN
            return jnp.where(_between(rows, start, end, values.shape[1]), values, 0)

        def add_strip(strip: pl.Slice) -> None:
            product = tpu.dot(ours(x[rows, strip]), ours(d_y[rows, :]), over=(0, 0))
            product += jnp.where(continues, total[strip, :], 0)
            total[strip, :] = product
            d_w[strip, :] = product.astype(d_w.dtype)

        _for_each_strip(x.shape[1], d_y, add_strip)

    _in_window(start, end, x.shape[0], window, multiply)


def _in_window(
    start: Array, end: Array, tile_rows: int, window: int, body: Callable[[pl.Slice], None]
) -> None:
    """Call `body` once, on the shortest aligned window that holds the rows from start to end."""
    if window >= tile_rows:
        return body(pl.ds(0, tile_rows))
    top = start - jax.lax.rem(start, jnp.int32(SUBLANES))
    windows = jnp.maximum(pl.cdiv(end - top, window), 1)
    for count in range(1, pl.cdiv(tile_rows, window) + 1):
        size = min(count * window, tile_rows)
        rows = pl.ds(pl.multiple_of(jnp.minimum(top, tile_rows - size), SUBLANES), size)
        pl.when(windows == count)(functools.partial(body, rows))


def _between(rows: pl.Slice, start: Any, end: Any, width: int) -> Bool[Array, "rows width"]:
    row = rows.start + jax.lax.broadcasted_iota(jnp.int32, (rows.size, width), 0)
    return (start <= row) & (row < end)


def _for_each_strip(size: int, factor: Ref, body: Callable[[pl.Slice], None]) -> None:
    """Cover `size` columns with strips, each of which `body` multiplies by all of `factor`."""
    passes = 6 if factor.dtype == jnp.float32 else 1
    side = tpu.mxu_size()
    limit = _MULTIPLIES_PER_STRIP[side] // (passes * factor.shape[0] * factor.shape[1])
    tpu.for_each_slice(size, _tile_size(size, max(limit, side)), body)


def _tile_size(size: int, limit: int) -> int:
    """Return the tile size, at most `limit`, that covers `size` with the least waste."""
    if size <= max(limit, LANES):
        return size

    def cost(tile: int) -> int:  # the columns multiplied, and a price for starting each tile
        return pl.cdiv(size, tile) * (round_up(tile, tpu.mxu_size()) + LANES // 2)

    return min(range(LANES, max(limit, LANES) + 1, LANES), key=cost)


def _product_bytes(rows: int, depth: int, columns: int, dtype: Any) -> int:
    """Return the VMEM that x, w and y take when they are double-buffered."""
    depth, columns = round_up(depth, LANES), round_up(columns, LANES)
    return 2 * dtype.itemsize * (rows * depth + depth * columns + rows * columns)


def _gradient_bytes(rows: int, height: int, width: int, dtype: Any) -> int:
    return _product_bytes(rows, height, width, dtype) + 4 * height * width
