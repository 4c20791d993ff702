"""What the Hopper kernels share.

Tensor cores multiply bfloat16, so an operand is a sequence of bfloat16 *parts* that add up to it:
one for bfloat16, and two for float32, which keeps 16 bits of each number.

In a kernel, one warpgroup (the producer) copies tiles into a `Ring` of shared memory while the
others (the consumers) multiply them. The interpreter finishes each product at once, so it cannot
check two rules: wait for a stage before multiplying it, and for the product before releasing it.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

Ref = Any
Parts = Sequence[Any]  # of a matrix in shared memory or, for a left operand, in registers

ROWS = 64  # of one warpgroup's product; also the columns of bfloat16 in one 128-byte swizzle
ALIGNMENT = 8  # a copy into a `tile` from a row that this does not divide is silently wrong
SHARED_BYTES = 226 * 1024  # of 227 KiB; the rest holds barriers
SLAB_BYTES = ROWS * 128

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
_SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]


def unsupported_dtype(dtype: Any) -> str | None:
    if dtype in (jnp.bfloat16, jnp.float32):
        return None
    return f"the GPU kernel takes bfloat16 or float32, not {jnp.dtype(dtype).name}"


def pad(x: Shaped[Array, "..."], *multiples: int) -> Shaped[Array, "..."]:
    """Zeros that round the last axes up to `multiples`."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % m) for size, m in zip(x.shape, multiples, strict=True)])


def count_parts(dtype: Any) -> int:
    return jnp.dtype(dtype).itemsize // 2


def stack_parts(x: Float[Array, "*shape"], count: int = 2) -> Float[Array, "parts *shape"]:
    """The parts of an array, made outside a kernel: `count` of float32, or bfloat16 as it is."""
    if x.dtype == jnp.bfloat16:
        return x[None]
    parts = []
    for _ in range(count):
        parts.append(lax.reduce_precision(x, 8, 7))  # XLA may drop a cast to bfloat16 and back
        x -= parts[-1]
    return jnp.stack(parts).astype(jnp.bfloat16)


def split(x: Float[Array, "M N"], count: int) -> Parts:
    """The first `count` parts of float32 registers."""
    high = x.astype(jnp.bfloat16)
    return [high] if count == 1 else [high, *split(x - high.astype(x.dtype), count - 1)]


def join(parts: Parts) -> Float[Array, "M N"]:
    """Undo `split`."""
    high, *rest = (part.astype(jnp.float32) for part in parts)
    return sum(rest, high)


def unstack(ref: Ref, *index: Any) -> Parts:
    """The parts along the first axis of `ref`, each cut down to `index`."""
    return [ref.at[i, *index] for i in range(ref.shape[0])]


def transpose(parts: Parts) -> Parts:
    return [part.transpose((1, 0)) for part in parts]


def multiply(accumulator: Ref, a: Parts, b: Parts) -> None:
    """Start `accumulator += a b`, without the products of parts that are too small to matter."""
    for i, left in enumerate(a):
        for right in b[: max(len(a), len(b)) - i]:
            plgpu.wgmma(accumulator, left, right)


def product(a: Parts, b: Parts) -> Float[Array, "M N"]:
    """a b, finished: the operands may be overwritten afterwards."""

    def run(accumulator: Ref) -> Array:
        multiply(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(run, plgpu.ACC((a[0].shape[0], b[0].shape[1]), jnp.float32))


def add_product(total: Float[Array, "M N"], a: Parts, b: Parts) -> Float[Array, "M N"]:
    """total + a b, finished."""
    return pl.run_state(lambda accumulator: multiply(accumulator, a, b))(plgpu.ACC.init(total))


def full(shape: tuple[int, ...], value: float, layout: Any = MATRIX) -> Float[Array, "..."]:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def spread(vector: Shaped[Array, " _"], shape: tuple[int, ...], axis: int) -> Shaped[Array, "M N"]:
    """A matrix that varies as `vector` does along `axis`: PER_ROW for 0, PER_COLUMN for 1."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), MATRIX)


def divide(index: Array, by: Array | int) -> tuple[Array, Array]:
    """`divmod` without the instructions that negative numbers would need."""
    return lax.div(index, jnp.int32(by)), lax.rem(index, jnp.int32(by))


def tile(*shape: int) -> Any:
    """Shared memory for bfloat16 matrices, laid out as the tensor cores read them."""
    tiling = plgpu.TilingTransform((ALIGNMENT, ROWS))  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(tiling, _SWIZZLE))


class Ring(NamedTuple):
    """Buffers [stages, parts, ...] that the producer fills and every consumer reads, in turn.

    All count their steps from 0, and every consumer must wait for and release every step. One that
    has touched a stage other than through a product calls `commit_smem` before releasing it.
    """

    buffers: tuple[Ref, ...]
    filled: Ref
    released: Ref

    @classmethod
    def of(cls, *buffers: Any, consumers: int) -> Ring:
        """The scratch type."""
        stages, copies = buffers[0].shape[0], sum(buffer.shape[1] for buffer in buffers)
        filled = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=consumers, num_barriers=stages))

    def fill(self, step: Array, *sources: Parts) -> None:
        """Start copying from global memory. What lies past the end of an array arrives as zeros."""
        lap, stage = divide(step, self.filled.shape[0])
        pl.when(lap > 0)(lambda: plgpu.barrier_wait(self.released.at[stage]))
        for buffer, parts in zip(self.buffers, sources, strict=True):
            for i, part in enumerate(parts):
                plgpu.copy_gmem_to_smem(part, buffer.at[stage, i], self.filled.at[stage])

    def wait(self, step: Array) -> list[Ref]:
        _, stage = divide(step, self.filled.shape[0])
        plgpu.barrier_wait(self.filled.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Array) -> None:
        _, stage = divide(step, self.filled.shape[0])
        plgpu.barrier_arrive(self.released.at[stage])


def slabs(consumers: int, count: int, dtype: Any) -> Any:
    """Shared memory through which each consumer can `write`: `count` slabs, 128 bytes wide."""
    shape = consumers, count, ROWS, 128 // jnp.dtype(dtype).itemsize
    return plgpu.SMEM(shape, dtype, transforms=(_SWIZZLE,))


def write(value: Float[Array, "64 N"], staging: Ref, copy: Callable[[Ref, Any], None]) -> None:
    """Send registers to global memory through a consumer's `slabs`.

    `copy(slab, column)` starts copying any rows of the slab that begins at that column of `value`.
    """
    count, _, width = staging.shape
    value = value.astype(staging.dtype)
    for first in range(0, value.shape[1], count * width):
        columns = range(first, min(first + count * width, value.shape[1]), width)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i, column in enumerate(columns):
            staging[i] = value[:, column : column + width]
        plgpu.commit_smem()

        @pl.loop(jnp.int32(0), jnp.int32(len(columns)))
        def _(i: Array, first: int = first) -> None:
            copy(staging.at[i], first + i * width)


class Crew(NamedTuple):
    """The warpgroups of a block. A consumer that is `alone` does the producer's work as it goes."""

    consumers: int
    alone: bool

    @classmethod
    def of(cls, consumers: int, interpret: Any) -> Crew:
        """The interpreter gets several warpgroups only when it is to look for races between them.

        They wait for each other on XLA's threads, and would hang if none were left to work.
        """
        if interpret is None:
            return cls(consumers, alone=False)
        if interpret.detect_races:
            if _cpu_threads() >= 4:
                return cls(consumers, alone=False)
            warnings.warn(
                "Races between warpgroups go unchecked with fewer than 4 CPU threads. "
                "Set PJRT_NPROC=4 before JAX starts.",
                stacklevel=2,
            )
        return cls(1, alone=True)

    def run(self, produce: Callable[[], None], consume: Callable[[Array], None]) -> None:
        """Give each warpgroup its role. `consume` is told which consumer it is."""
        warpgroup = lax.axis_index("warpgroup")
        crowded = self.consumers > 1  # three warpgroups start with only 168 registers a thread

        def as_consumer() -> None:
            if crowded:
                plgpu.set_max_registers(240, action="increase")
            consume(warpgroup)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def as_producer() -> None:
            if crowded:
                plgpu.set_max_registers(24, action="decrease")
            produce()

        if self.alone:
            as_consumer()
        else:
            lax.cond(warpgroup < self.consumers, as_consumer, as_producer)

    def kernel(
        self, body: Callable[..., None], *, name: str, grid: dict[str, int], **options: Any
    ) -> Callable[..., Any]:
        """`plgpu.kernel` for a body that calls `run`. The last axis of `grid` runs fastest."""
        settings = plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,  # a row lies within one warp
        )
        return plgpu.kernel(
            body,
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            num_threads=self.consumers + (not self.alone),
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=settings,
            **options,
        )


def _cpu_threads() -> int:
    """The size of XLA's pool on the CPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1)
