"""The grouped matmul on Hopper GPUs.

One block stays on each multiprocessor and works through tiles of the result, so the copies for
its next tile overlap the end of this one. Each of two consumers holds 64 rows of a tile.
Operands are read where they lie: a transpose is only another way to read shared memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.grouped_matmul import schedule
from pallas_kernels.hopper import ALIGNMENT, ROWS, Parts, Ref, Ring

_CONSUMERS = 2
_HEIGHT = _CONSUMERS * ROWS  # of a tile of the result
_DEPTH = 64  # terms of the sum in one step
_SLABS = 2
_BAND = 8  # rows of tiles that advance together, and so share operands in the L2 cache


class Tiles(NamedTuple):
    columns: int = 256  # of a tile of the result: a multiple of 64, at most 256
    stages: int = 4  # steps in shared memory at once, if they fit: at least 2
    blocks: int = 132  # multiprocessors: 132 on an H100 SXM or H200, 114 on an H100 PCIe


CANDIDATES = (Tiles(), Tiles(columns=128, stages=6), Tiles(blocks=114))


def unsupported(x: Array, w: Array, group_sizes: Array) -> str | None:
    return hopper.unsupported_dtype(x.dtype)


def grouped_matmul(
    x: Float[Array, "M K"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    *,
    tiles: Tiles,
    interpret: Any,
) -> Float[Array, "M N"]:
    edges = schedule.edges(group_sizes, len(x))
    y = _matmul(hopper.pad(x, ALIGNMENT, ROWS), hopper.pad(w, ROWS, ROWS), edges, tiles, interpret)
    return y[: len(x), : w.shape[2]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _matmul(x: Array, w: Array, edges: Array, tiles: Tiles, interpret: Any) -> Array:
    return _rows_times_weights(x, w, edges, tiles, interpret, transposed=False)


def _forward(
    x: Array, w: Array, edges: Array, tiles: Tiles, interpret: Any
) -> tuple[Array, tuple[Array, ...]]:
    return _matmul(x, w, edges, tiles, interpret), (x, w, edges)


def _backward(
    tiles: Tiles, interpret: Any, saved: tuple[Array, ...], d_y: Array
) -> tuple[Array, Array, None]:
    x, w, edges = saved
    d_x = _rows_times_weights(d_y, w, edges, tiles, interpret, transposed=True)
    return d_x, _weight_gradient(x, d_y, edges, tiles, interpret), None


_matmul.defvjp(_forward, _backward)


def _rows_times_weights(
    x: Float[Array, "M K"],
    w: Float[Array, "E _ _"],
    edges: Int[Array, " E+1"],
    tiles: Tiles,
    interpret: Any,
    *,
    transposed: bool,
) -> Float[Array, "M N"]:
    """x w, or x w^T. The rows past the last group form one more, whose sums have no terms."""
    groups, width = len(w), w.shape[1 if transposed else 2]
    columns = min(tiles.columns, width)
    across, depth = pl.cdiv(width, columns), x.shape[1] // _DEPTH
    table, down = _row_tiles(edges, len(x))

    def body(x: Ref, w: Ref, table: Ref, down: Ref, y: Ref, ring: Ring, staging: Ref) -> None:
        def read(row: Array) -> tuple[Array, ...]:
            group, top, start, end = (table[row, i] for i in range(4))
            return group, top, start, end, jnp.where(group < groups, jnp.int32(depth), 0)

        def produce(row: Array, column: Array, first: Array) -> Array:
            group, top, _, _, steps = read(row)

            @pl.loop(0, steps)
            def _(i: Array) -> None:
                terms, outputs = pl.ds(i * _DEPTH, _DEPTH), pl.ds(column * columns, columns)
                window = (outputs, terms) if transposed else (terms, outputs)
                rows = hopper.unstack(x, pl.ds(top, _HEIGHT), terms)
                ring.fill(first + i, rows, hopper.unstack(w, group, *window))

            return first + steps

        def consume(consumer: Array, row: Array, column: Array, first: Array) -> Array:
            _, top, start, end, steps = read(row)
            top += consumer * ROWS
            start, end = jnp.maximum(start - top, 0), jnp.minimum(end - top, ROWS)

            def operands(_: Array, rows: Ref, weights: Ref) -> tuple[Parts, Parts]:
                a, b = hopper.unstack(rows, pl.ds(consumer * ROWS, ROWS)), hopper.unstack(weights)
                return a, hopper.transpose(b) if transposed else b

            def copy(slab: Ref, offset: Array) -> None:
                outputs = pl.ds(column * columns + offset, slab.shape[1])
                _copy_rows(slab, start, end, lambda i, size: y.at[pl.ds(top + i, size), outputs])

            @pl.when(start < end)
            def _() -> None:
                total = _sum_products(ring, first, steps, columns, operands)
                hopper.write(total, staging.at[consumer], copy)

            @pl.loop(first, first + jnp.where(start < end, 0, steps))
            def _(step: Array) -> None:
                ring.wait(step)
                ring.release(step)

            return first + steps

        _for_each_tile(down[0], across, produce, consume)

    x_parts = hopper.stack_parts(x)
    weights = (columns, _DEPTH) if transposed else (_DEPTH, columns)
    return hopper.kernel(
        body,
        name="grouped_matmul_dx" if transposed else "grouped_matmul_forward",
        grid={"block": min(tiles.blocks, len(table) * across)},
        consumers=_CONSUMERS,
        out_type=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        scratch_types=_scratch(x.dtype, tiles.stages, (_HEIGHT, _DEPTH), weights),
        interpret=interpret,
    )(x_parts, hopper.stack_parts(w), table, down)


def _weight_gradient(
    x: Float[Array, "M K"],
    d_y: Float[Array, "M N"],
    edges: Int[Array, " E+1"],
    tiles: Tiles,
    interpret: Any,
) -> Float[Array, "E K N"]:
    """x^T d_y over each group's rows. One block sums a whole tile, so nothing is added twice."""
    shape = groups, height, width = len(edges) - 1, x.shape[1], d_y.shape[1]
    columns = min(tiles.columns, width)
    down, across = pl.cdiv(height, _HEIGHT), pl.cdiv(width, columns)

    def body(x: Ref, d_y: Ref, edges: Ref, d_w: Ref, ring: Ring, staging: Ref, met: Ref) -> None:
        def read(row: Array) -> tuple[Array, ...]:
            group, row = hopper.divide(row, down)
            start, end = edges[group], edges[group + 1]
            return group, row * _HEIGHT, start, end, *_cover(start, end, _DEPTH)

        def produce(row: Array, column: Array, first: Array) -> Array:
            _, channel, _, _, top, steps = read(row)

            @pl.loop(0, steps)
            def _(i: Array) -> None:
                terms = pl.ds(top + i * _DEPTH, _DEPTH)
                inputs = hopper.unstack(x, terms, pl.ds(channel, _HEIGHT))
                outputs = hopper.unstack(d_y, terms, pl.ds(column * columns, columns))
                ring.fill(first + i, inputs, outputs)

            return first + steps

        def consume(consumer: Array, row: Array, column: Array, first: Array) -> Array:
            group, channel, start, end, top, steps = read(row)

            def operands(i: Array, inputs: Ref, outputs: Ref) -> tuple[Parts, Parts]:
                low, high = start - top - i * _DEPTH, end - top - i * _DEPTH

                @pl.when((low > 0) | (high < _DEPTH))
                def _() -> None:
                    # Clearing one operand would do, but for 0 * NaN.
                    for part in (*hopper.unstack(inputs), *hopper.unstack(outputs)):
                        _keep_rows(part, low, high, consumer)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(met)
                    plgpu.barrier_wait(met)

                a = hopper.unstack(inputs, slice(None), pl.ds(consumer * ROWS, ROWS))
                return hopper.transpose(a), hopper.unstack(outputs)

            def copy(slab: Ref, offset: Array) -> None:
                rows = pl.ds(channel + consumer * ROWS, ROWS)
                outputs = pl.ds(column * columns + offset, slab.shape[1])
                plgpu.copy_smem_to_gmem(slab, d_w.at[group, rows, outputs])

            total = _sum_products(ring, first, steps, columns, operands)
            hopper.write(total, staging.at[consumer], copy)
            return first + steps

        _for_each_tile(jnp.int32(groups * down), across, produce, consume)

    scratch = _scratch(x.dtype, tiles.stages, (_DEPTH, _HEIGHT), (_DEPTH, columns))
    return hopper.kernel(
        body,
        name="grouped_matmul_dw",
        grid={"block": min(tiles.blocks, groups * down * across)},
        consumers=_CONSUMERS,
        out_type=jax.ShapeDtypeStruct(shape, x.dtype),
        scratch_types=[*scratch, plgpu.Barrier(num_arrivals=_CONSUMERS)],
        interpret=interpret,
    )(hopper.stack_parts(x), hopper.stack_parts(d_y), edges)


def _cover(start: Array, end: Array, size: int) -> tuple[Array, Array]:
    """The aligned row where tiles of `size` rows begin, and how many cover a run of rows."""
    top = start & -ALIGNMENT
    count, _ = hopper.divide(end - top + size - 1, size)
    return top, jnp.where(start < end, count, 0)


def _row_tiles(
    edges: Int[Array, " E+1"], rows: int
) -> tuple[Int[Array, "most 4"], Int[Array, " 1"]]:
    """For each row of tiles: its group, its top, and the group's start and end. Also their count.

    Tiles begin with their group rather than on a fixed grid, so only its last is partly empty.
    """
    starts, ends = edges, jnp.append(edges[1:], jnp.int32(rows))
    tops, counts = _cover(starts, ends, _HEIGHT)
    done = jnp.cumsum(counts, dtype=jnp.int32)
    most = (rows + len(edges) * (ALIGNMENT + _HEIGHT - 2)) // _HEIGHT
    index = jnp.arange(most, dtype=jnp.int32)
    group = jnp.sum(done[:-1] <= index[:, None], axis=1, dtype=jnp.int32)
    top = (tops - (done - counts) * _HEIGHT)[group] + index * _HEIGHT
    return jnp.stack([group, top, starts[group], ends[group]], axis=1), done[-1:]


def _scratch(dtype: Any, stages: int, *shapes: tuple[int, int]) -> list[Any]:
    parts = hopper.count_parts(dtype)
    room = hopper.SHARED_BYTES - _CONSUMERS * _SLABS * hopper.SLAB_BYTES
    stages = min(stages, room // sum(2 * parts * rows * columns for rows, columns in shapes))
    buffers = (hopper.tile(stages, parts, *shape) for shape in shapes)
    return [Ring.of(*buffers, consumers=_CONSUMERS), hopper.slabs(_CONSUMERS, _SLABS, dtype)]


def _for_each_tile(
    down: Array, across: int, produce: Callable[..., Array], consume: Callable[..., Array]
) -> None:
    """Deal tiles out to the blocks. A role takes a tile's first step and returns the next one's."""
    block, blocks = lax.axis_index("block"), lax.axis_size("block")
    turns, _ = hopper.divide(down * across - block + blocks - 1, blocks)

    def run(role: Callable[..., Array]) -> None:
        def turn(i: Array, step: Array) -> Array:
            band, place = hopper.divide(block + i * blocks, _BAND * across)
            column, row = hopper.divide(place, jnp.minimum(down - band * _BAND, _BAND))
            return role(band * _BAND + row, column, step)

        lax.fori_loop(0, turns, turn, jnp.int32(0))

    hopper.specialize(
        lambda: run(produce), lambda index: run(functools.partial(consume, index)), _CONSUMERS
    )


def _sum_products(
    ring: Ring,
    first: Array,
    steps: Array,
    columns: int,
    operands: Callable[..., tuple[Parts, Parts]],
) -> Float[Array, "64 columns"]:
    """Each step's product starts before the last has finished, so stages are released one late."""

    def run(accumulator: Ref) -> Array:
        @pl.loop(0, steps)
        def _(i: Array) -> None:
            hopper.multiply(accumulator, *operands(i, *ring.wait(first + i)))
            plgpu.wgmma_wait(1)
            pl.when(i > 0)(lambda: ring.release(first + i - 1))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC((ROWS, columns), jnp.float32))
    pl.when(steps > 0)(lambda: ring.release(first + steps - 1))
    return total


def _copy_rows(slab: Ref, start: Array, end: Array, target: Callable[[Array, int], Ref]) -> None:
    """A copy's size is fixed when it is compiled, so there is one for each bit of the count."""
    count = end - start
    for size in (1 << bit for bit in range(ROWS.bit_length())):
        row = start + (count & (size - 1))
        copy = functools.partial(
            plgpu.copy_smem_to_gmem, slab.at[pl.ds(row, size)], target(row, size)
        )
        pl.when(count & size != 0)(copy)


def _keep_rows(matrix: Ref, start: Array, end: Array, consumer: Array) -> None:
    """Clear the rows outside [start, end), in this consumer's share of the columns."""
    squares, _ = hopper.divide(matrix.shape[1] // ROWS - consumer + _CONSUMERS - 1, _CONSUMERS)

    @pl.loop(0, squares)
    def _(i: Array) -> None:
        square = matrix.at[:, pl.ds((consumer + i * _CONSUMERS) * ROWS, ROWS)]
        rows = hopper.iota(square.shape, 0)
        square[...] = jnp.where((start <= rows) & (rows < end), square[...], 0)
