"""The Hopper back end is a persistent grouped matmul.

One thread block stays on each SM and works through tiles of the result, so the copies for its next
tile overlap the epilogue of this one. Each of two consumers holds 64 rows of a tile. Operands are
read where they lie: a transpose is only another way to read shared memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gpu
from pallas_kernels.common.blocks import pad
from pallas_kernels.common.gpu import ALIGNMENT, ROWS, Parts, RingBuffer, Warpgroups
from pallas_kernels.common.types import Array, Float, Int, Interpret, Ref
from pallas_kernels.grouped_matmul import schedule, vjp

_BLOCK_K = 64  # of the contracting dimension, in one step
_STAGING_BUFFERS = 2
_RASTER_ROWS = 8  # rows of tiles that advance together, and so share operands in the L2 cache


class Tiles(NamedTuple):
    columns: int = 256  # of a tile of the result: a multiple of 64, at most 256
    stages: int = 4  # steps in shared memory at once, if they fit: at least 2
    blocks: int = 132  # one for each SM: 132 on an H100 SXM or H200, 114 on an H100 PCIe


CANDIDATES = (Tiles(), Tiles(columns=128, stages=6), Tiles(blocks=114))


def unsupported(x: Array, w: Array, group_sizes: Array) -> str | None:
    return None


def grouped_matmul(
    x: Float[Array, "M K"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    *,
    tiles: Tiles,
    interpret: Interpret,
) -> Float[Array, "M N"]:
    edges = schedule.edges(group_sizes, len(x))
    multiply = vjp.from_kernels(_product, _weight_gradient, tiles=tiles, interpret=interpret)
    y = multiply(pad(x, ALIGNMENT, ROWS), pad(w, ROWS, ROWS), edges)
    return y[: len(x), : w.shape[2]]


class _Job(NamedTuple):
    """A job is one tile of a result, as one warpgroup sees it."""

    steps: Array
    idle: Array  # this consumer's 64 rows are all spare
    sources: Callable[[Array], tuple[Parts, Parts]]  # of a step, in global memory
    operands: Callable[[Array, Ref, Ref], tuple[Parts, Parts]]  # of a step, from its buffers
    copy: Callable[[Ref, Array], None]  # see `gpu.write`


@functools.partial(jax.jit, static_argnames=("tiles", "interpret", "transposed"))
def _product(
    x: Float[Array, "M K"],
    w: Float[Array, "E _ _"],
    edges: Int[Array, " E+1"],
    tiles: Tiles,
    interpret: Interpret,
    *,
    transposed: bool,
) -> Float[Array, "M N"]:
    """Compute x w, or x w^T. The rows past the last group form one more, with empty sums."""
    wgs = Warpgroups.of(2, interpret)
    groups, width = len(w), w.shape[1 if transposed else 2]
    height, columns = wgs.consumers * ROWS, min(tiles.columns, width)
    across, depth = pl.cdiv(width, columns), x.shape[1] // _BLOCK_K
    table, down = _row_tiles(edges, len(x), height)

    def body(x: Ref, w: Ref, table: Ref, down: Ref, y: Ref, ring: RingBuffer, staging: Ref) -> None:
        def job(row: Array, column: Array, consumer: Array) -> _Job:
            group, top, start, end = (table[row, i] for i in range(4))
            own_top = top + consumer * ROWS
            start, end = jnp.maximum(start - own_top, 0), jnp.minimum(end - own_top, ROWS)

            def sources(step: Array) -> tuple[Parts, Parts]:
                terms, outputs = pl.ds(step * _BLOCK_K, _BLOCK_K), pl.ds(column * columns, columns)
                window = (outputs, terms) if transposed else (terms, outputs)
                rows = gpu.unstack(x, pl.ds(top, height), terms)
                return rows, gpu.unstack(w, group, *window)

            def operands(_: Array, rows: Ref, weights: Ref) -> tuple[Parts, Parts]:
                a, b = gpu.unstack(rows, pl.ds(consumer * ROWS, ROWS)), gpu.unstack(weights)
                return a, gpu.transpose(b) if transposed else b

            def copy(buffer: Ref, offset: Array) -> None:
                outputs = pl.ds(column * columns + offset, buffer.shape[1])
                _copy_rows(buffer, start, end, lambda i, n: y.at[pl.ds(own_top + i, n), outputs])

            steps = jnp.where(group < groups, jnp.int32(depth), 0)
            return _Job(steps, start >= end, sources, operands, copy)

        _work(wgs, job, down[0], across, columns, ring, staging)

    weights = (columns, _BLOCK_K) if transposed else (_BLOCK_K, columns)
    return wgs.kernel(
        body,
        name="grouped_matmul_dx" if transposed else "grouped_matmul_forward",
        grid={"block": min(tiles.blocks, len(table) * across)},
        out_type=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        scratch_types=_scratch(wgs, x.dtype, tiles.stages, (height, _BLOCK_K), weights),
        interpret=interpret,
    )(gpu.stack_parts(x), gpu.stack_parts(w), table, down)


@functools.partial(jax.jit, static_argnames=("tiles", "interpret"))
def _weight_gradient(
    x: Float[Array, "M K"],
    d_y: Float[Array, "M N"],
    edges: Int[Array, " E+1"],
    tiles: Tiles,
    interpret: Interpret,
) -> Float[Array, "E K N"]:
    """Compute x^T d_y over each group's rows. One block sums a whole tile, without atomics."""
    wgs = Warpgroups.of(2, interpret)
    shape = groups, in_dim, width = len(edges) - 1, x.shape[1], d_y.shape[1]
    height, columns = wgs.consumers * ROWS, min(tiles.columns, width)
    down, across = pl.cdiv(in_dim, height), pl.cdiv(width, columns)

    def body(
        x: Ref, d_y: Ref, edges: Ref, d_w: Ref, ring: RingBuffer, staging: Ref, met: Ref
    ) -> None:
        def job(row: Array, column: Array, consumer: Array) -> _Job:
            group, row = gpu.divide(row, down)
            start, end = edges[group], edges[group + 1]
            top, steps = _cover(start, end, _BLOCK_K)

            def sources(step: Array) -> tuple[Parts, Parts]:
                terms = pl.ds(top + step * _BLOCK_K, _BLOCK_K)
                inputs = gpu.unstack(x, terms, pl.ds(row * height, height))
                return inputs, gpu.unstack(d_y, terms, pl.ds(column * columns, columns))

            def operands(step: Array, inputs: Ref, outputs: Ref) -> tuple[Parts, Parts]:
                low, high = start - top - step * _BLOCK_K, end - top - step * _BLOCK_K

                @pl.when((low > 0) | (high < _BLOCK_K))
                def _() -> None:
                    for buffer in (inputs, outputs):  # one would do, but for 0 * NaN
                        _keep_rows(buffer, low, high, consumer, wgs.consumers)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(met)
                    plgpu.barrier_wait(met)

                a = gpu.unstack(inputs, slice(None), pl.ds(consumer * ROWS, ROWS))
                return gpu.transpose(a), gpu.unstack(outputs)

            def copy(buffer: Ref, offset: Array) -> None:
                rows = pl.ds(row * height + consumer * ROWS, ROWS)
                outputs = pl.ds(column * columns + offset, buffer.shape[1])
                plgpu.copy_smem_to_gmem(buffer, d_w.at[group, rows, outputs])

            return _Job(steps, jnp.bool(False), sources, operands, copy)

        _work(wgs, job, jnp.int32(groups * down), across, columns, ring, staging)

    scratch = _scratch(wgs, x.dtype, tiles.stages, (_BLOCK_K, height), (_BLOCK_K, columns))
    return wgs.kernel(
        body,
        name="grouped_matmul_dw",
        grid={"block": min(tiles.blocks, groups * down * across)},
        out_type=jax.ShapeDtypeStruct(shape, x.dtype),
        scratch_types=[*scratch, plgpu.Barrier(num_arrivals=wgs.consumers)],
        interpret=interpret,
    )(gpu.stack_parts(x), gpu.stack_parts(d_y), edges)


def _work(
    wgs: Warpgroups,
    job_at: Callable[[Array, Array, Array], _Job],
    down: Array,
    across: int,
    columns: int,
    ring: RingBuffer,
    staging: Ref,
) -> None:
    """Share the `down` x `across` tiles among the thread blocks, and compute this block's."""
    block, blocks = lax.axis_index("block"), lax.axis_size("block")
    turns, _ = gpu.divide(down * across - block + blocks - 1, blocks)

    def for_each_job(role: Callable[[_Job, Array, Array], None], consumer: Array) -> None:
        def turn(i: Array, first: Array) -> Array:
            band, place = gpu.divide(block + i * blocks, _RASTER_ROWS * across)
            column, row = gpu.divide(place, jnp.minimum(down - band * _RASTER_ROWS, _RASTER_ROWS))
            job = job_at(band * _RASTER_ROWS + row, column, consumer)
            role(job, first, consumer)
            return first + job.steps

        lax.fori_loop(0, turns, turn, jnp.int32(0))

    def produce(job: _Job, first: Array, _: Array) -> None:
        pl.loop(0, job.steps)(lambda i: ring.fill(first + i, *job.sources(i)))

    def consume(job: _Job, first: Array, consumer: Array) -> None:
        def sum_products(accumulator: Ref) -> Array:
            """A product starts before the last has finished, so stages are released one late."""

            @pl.loop(0, job.steps)
            def _(i: Array) -> None:
                if wgs.alone:
                    ring.fill(first + i, *job.sources(i))
                gpu.multiply(accumulator, *job.operands(i, *ring.wait(first + i)))
                plgpu.wgmma_wait(1)
                pl.when(i > 0)(lambda: ring.release(first + i - 1))

            return accumulator[...]

        def compute() -> None:
            total = pl.run_scoped(sum_products, plgpu.ACC((ROWS, columns), jnp.float32))
            pl.when(job.steps > 0)(lambda: ring.release(first + job.steps - 1))
            gpu.write(total, staging.at[consumer], job.copy)

        def keep_up() -> None:
            @pl.loop(first, first + job.steps)
            def _(step: Array) -> None:
                ring.wait(step)
                ring.release(step)

        lax.cond(job.idle, keep_up, compute)

    wgs.run(lambda: for_each_job(produce, jnp.int32(0)), functools.partial(for_each_job, consume))


def _cover(start: Array, end: Array, size: int) -> tuple[Array, Array]:
    """Return the aligned row where tiles of `size` rows begin, and how many cover the rows."""
    top = start & -ALIGNMENT
    count, _ = gpu.divide(end - top + size - 1, size)
    return top, jnp.where(start < end, count, 0)


def _row_tiles(
    edges: Int[Array, " E+1"], rows: int, height: int
) -> tuple[Int[Array, "most 4"], Int[Array, " 1"]]:
    """Return each row of tiles' group, top, and group start and end, and then their count.

    Tiles begin with their group rather than on a fixed grid, so only its last is partly empty.
    """
    starts, ends = edges, jnp.append(edges[1:], jnp.int32(rows))
    tops, counts = _cover(starts, ends, height)
    done = jnp.cumsum(counts, dtype=jnp.int32)
    most = (rows + len(edges) * (ALIGNMENT + height - 2)) // height
    index = jnp.arange(most, dtype=jnp.int32)
    group = jnp.sum(done[:-1] <= index[:, None], axis=1, dtype=jnp.int32)
    top = (tops - (done - counts) * height)[group] + index * height
    return jnp.stack([group, top, starts[group], ends[group]], axis=1), done[-1:]


def _scratch(wgs: Warpgroups, dtype: Any, stages: int, *shapes: tuple[int, int]) -> list[Any]:
    consumers, parts = wgs.consumers, gpu.count_parts(dtype)
    room = gpu.SHARED_BYTES - consumers * _STAGING_BUFFERS * gpu.STAGING_BYTES
    stages = min(stages, room // sum(2 * parts * rows * columns for rows, columns in shapes))
    buffers = (gpu.tile(stages, parts, *shape) for shape in shapes)
    return [
        RingBuffer.of(*buffers, consumers=consumers),
        gpu.staging(consumers, _STAGING_BUFFERS, dtype),
    ]


def _copy_rows(buffer: Ref, start: Array, end: Array, target: Callable[[Array, int], Ref]) -> None:
    """A copy's size is fixed when it is compiled, so there is one for each bit of the count."""
    count = end - start
    for size in (1 << bit for bit in range(ROWS.bit_length())):
        row = start + (count & (size - 1))
        copy = functools.partial(
            plgpu.copy_smem_to_gmem, buffer.at[pl.ds(row, size)], target(row, size)
        )
        pl.when(count & size != 0)(copy)


def _keep_rows(buffer: Ref, start: Array, end: Array, consumer: Array, consumers: int) -> None:
    """Clear the rows outside [start, end), in this consumer's share of the 64 x 64 squares."""
    parts, _, width = buffer.shape
    squares, _ = gpu.divide(parts * width // ROWS - consumer + consumers - 1, consumers)

    @pl.loop(0, squares)
    def clear(i: Array) -> None:
        column, part = gpu.divide(consumer + i * consumers, parts)
        square = buffer.at[part, :, pl.ds(column * ROWS, ROWS)]
        rows = gpu.iota(square.shape, 0)
        square[...] = jnp.where((start <= rows) & (rows < end), square[...], 0)
