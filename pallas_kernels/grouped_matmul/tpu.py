"""Grouped matmul on a TPU.

Each step of the grid is one visit of a group to a tile of rows (see `schedule`). It multiplies
only a window of the tile: the smallest that holds the group's rows. A panel of weights spans the
whole sum, so it is fetched once per group and the forward pass needs no accumulator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import mosaic
from pallas_kernels.grouped_matmul import schedule
from pallas_kernels.grouped_matmul.schedule import Visits
from pallas_kernels.mosaic import LANES, SUBLANES, Ref, round_up

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


class Tiles(NamedTuple):
    """Upper limits: each shrinks to fit the matrices and the on-chip memory."""

    rows: int = 512  # of x that are fetched at once
    window: int = 128  # rows are multiplied in multiples of this
    columns: int = 2304  # of a panel of weights


CANDIDATES = (Tiles(), Tiles(columns=1280), Tiles(window=256), Tiles(rows=1024, window=256))

# The compiler unrolls a product, and takes time in proportion. Large ones become loops over strips
# of some 5,000 cycles, of which 250 go on starting. The keys are sides of the matrix unit.
_MULTIPLIES_PER_STRIP = {128: 2**28, 256: 5 * 2**28}


def unsupported(
    x: Float[Array, "M K"], w: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
) -> str | None:
    depth = max(w.shape[1:])
    if _product_bytes(LANES, depth, LANES, x.dtype) > mosaic.VMEM_FOR_BUFFERS:
        return f"a matrix side of {depth} does not fit in on-chip memory"
    return mosaic.unsupported_dtype(x.dtype)


def grouped_matmul(
    x: Float[Array, "M K"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    *,
    tiles: Tiles,
    interpret: Any,
) -> Float[Array, "M N"]:
    if x.dtype == jnp.float32:  # six passes through the matrix unit hide the cost of small tiles
        side = mosaic.matrix_unit_side()
        tiles = tiles._replace(rows=side, window=side)
    tiles = tiles._replace(rows=min(tiles.rows, round_up(len(x), SUBLANES)))
    return _grouped_matmul(x, w, group_sizes, tiles, interpret)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _grouped_matmul(x: Array, w: Array, group_sizes: Array, tiles: Tiles, interpret: Any) -> Array:
    return _product(x, w, group_sizes, tiles, interpret, transposed=False)


def _forward(
    x: Array, w: Array, group_sizes: Array, tiles: Tiles, interpret: Any
) -> tuple[Array, tuple[Array, ...]]:
    return _grouped_matmul(x, w, group_sizes, tiles, interpret), (x, w, group_sizes)


def _backward(
    tiles: Tiles, interpret: Any, saved: tuple[Array, ...], d_y: Array
) -> tuple[Array, Array, None]:
    x, w, group_sizes = saved
    d_x = _product(d_y, w, group_sizes, tiles, interpret, transposed=True)
    return d_x, _weight_gradient(x, d_y, group_sizes, tiles, interpret), None


_grouped_matmul.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames=("tiles", "interpret", "transposed"))
def _product(
    x: Float[Array, "M depth"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    tiles: Tiles,
    interpret: Any,
    transposed: bool,
) -> Float[Array, "M width"]:
    """Each group's rows times its matrix, or its matrix `transposed`."""
    length, depth = x.shape
    width = w.shape[1 if transposed else 2]
    rows, columns = tiles.rows, _cut(width, min(tiles.columns, width // mosaic.cores()))
    while _product_bytes(rows, depth, columns, x.dtype) > mosaic.VMEM_FOR_BUFFERS:
        if columns > max(rows, LANES):
            columns = _cut(width, columns - 1)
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
        compiler_params=mosaic.compiler_params("parallel", "arbitrary"),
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
                product = mosaic.dot(x[rows, :], w[strip, :], over=(1, 1))
            else:
                product = mosaic.dot(x[rows, :], w[:, strip])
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
    interpret: Any,
) -> Float[Array, "E K N"]:
    """x^T d_y over each group's rows. A block of the result stays on chip until its group ends."""
    sides = x.shape[1], d_y.shape[1]
    height = _cut(sides[0], tiles.columns)
    width = _cut(sides[1], min(tiles.columns, sides[1] // mosaic.cores()))
    while _gradient_bytes(tiles.rows, height, width, x.dtype) > mosaic.VMEM_FOR_BUFFERS:
        if height > width:
            height = _cut(sides[0], height - 1)
        else:
            width = _cut(sides[1], width - 1)
    visits = schedule.visits(group_sizes, len(x), tiles.rows, visit_empty=True)
    # Rows are what this product sums over, and a shorter sum than the matrix unit's is no faster.
    window = round_up(tiles.window, mosaic.matrix_unit_side())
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
        compiler_params=mosaic.compiler_params("parallel", "parallel", "arbitrary"),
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
            product = mosaic.dot(ours(x[rows, strip]), ours(d_y[rows, :]), over=(0, 0))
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
    side = mosaic.matrix_unit_side()
    limit = _MULTIPLIES_PER_STRIP[side] // (passes * factor.shape[0] * factor.shape[1])
    mosaic.for_each_slice(size, _cut(size, max(limit, side)), body)


def _cut(size: int, limit: int) -> int:
    """The length, at most `limit`, of the pieces that cover `size` with the least waste."""
    if size <= max(limit, LANES):
        return size

    def cost(piece: int) -> int:  # the columns multiplied, and a price for starting each piece
        return pl.cdiv(size, piece) * (round_up(piece, mosaic.matrix_unit_side()) + LANES // 2)

    return min(range(LANES, max(limit, LANES) + 1, LANES), key=cost)


def _product_bytes(rows: int, depth: int, columns: int, dtype: Any) -> int:
    """Two buffers each for x, w and y."""
    depth, columns = round_up(depth, LANES), round_up(columns, LANES)
    return 2 * dtype.itemsize * (rows * depth + depth * columns + rows * columns)


def _gradient_bytes(rows: int, height: int, width: int, dtype: Any) -> int:
    return _product_bytes(rows, height, width, dtype) + 4 * height * width
