"""A sweep, the main loop of the Hopper attention kernels, holds one block and streams others.

Each consumer holds 64 tokens of one head: queries, or in the kernel for the gradients of keys and
values, keys. Logits are laid out [held, streamed]. A table made beforehand lists the blocks to
stream, leaving out those that the mask hides and putting first those it partly hides.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import schedule
from pallas_kernels.common import gpu
from pallas_kernels.common.gpu import ROWS, RingBuffer, Warpgroups
from pallas_kernels.common.types import Array, Float, Int, Interpret, Ref

MAX_BLOCK = 2 * ROWS  # in a block, held or streamed

Carry = TypeVar("Carry")
MaskFn = Callable[[Array], Array]


class Mask(NamedTuple):
    segment_ids: Int[Array, "B T"] | None
    length: int  # before padding
    causal: bool


class Layout(NamedTuple):
    consumers: int
    block: int  # tokens streamed in one step
    stages: int


def layouts(held_bytes: int, streamed_bytes: int, most: Layout) -> Iterator[Layout]:
    """Yield the layouts that fit in shared memory, best first, given the bytes of one token."""
    for stages in (range(most.stages, 1, -1), [1]):
        for consumers in range(most.consumers, 0, -1):
            room = gpu.SHARED_BYTES - consumers * (ROWS * held_bytes + gpu.STAGING_BYTES)
            for block in range(most.block, 0, -ROWS):
                fitting = (n for n in stages if n * block * streamed_bytes <= room)
                yield from (Layout(consumers, block, n) for n in fitting)


class _Inputs(NamedTuple):
    """The inputs are arrays outside the kernel, and references to them inside."""

    held: Sequence[Any]
    streamed: Sequence[Any]
    statistics: Sequence[Any]
    positions: Any  # an iota would be hoisted out of the loop, and take registers that it needs
    ids: Any
    order: Any
    counts: Any


class _Step(NamedTuple):
    number: Array
    head: Array
    tokens: pl.Slice
    is_partial: Array


class _Block:
    """A thread block holds some tokens, and all its warpgroups take the same steps."""

    def __init__(
        self, inputs: _Inputs, kept: RingBuffer, rings: list[RingBuffer], holds_keys: bool
    ) -> None:
        self.inputs, self.kept, self.rings, self.holds_keys = inputs, kept, rings, holds_keys
        self.row, self.head, self.index = map(lax.axis_index, ("batch", "head", "tokens"))
        if not holds_keys:
            self.index = lax.axis_size("tokens") - 1 - self.index  # the longest sweeps start first
        height, self.step_size = (ring.buffers[0].shape[2] for ring in (kept, rings[0]))
        self.tokens = pl.ds(self.index * height, height)

    def fold(self, visit: Callable[[_Step, Carry], Carry], carry: Carry) -> Carry:
        """Fold `visit` over the steps. A key head meets each query head that shares it."""
        held, streamed, *_, order, counts = self.inputs
        heads, other_heads = held[0].shape[3], streamed[0].shape[3]
        first_head, _ = gpu.divide(self.head * other_heads, heads)
        partial, visits = (counts[self.row, self.index, i] for i in range(2))

        def over_head(repeat: Array, carry: Carry) -> Carry:
            def over_block(i: Array, carry: Carry) -> Carry:
                tokens = pl.ds(order[self.row, self.index, i] * self.step_size, self.step_size)
                return visit(
                    _Step(repeat * visits + i, first_head + repeat, tokens, i < partial), carry
                )

            return lax.fori_loop(0, visits, over_block, carry)

        if other_heads <= heads:
            return over_head(jnp.int32(0), carry)
        return lax.fori_loop(jnp.int32(0), jnp.int32(other_heads // heads), over_head, carry)

    def hold(self) -> None:
        sources = (gpu.unstack(x, self.row, self.tokens, self.head) for x in self.inputs.held)
        self.kept.fill(jnp.int32(0), *sources)

    def fetch(self, step: _Step) -> None:
        _, streamed, statistics, *_ = self.inputs
        sources = [gpu.unstack(x, self.row, step.tokens, step.head) for x in streamed]
        if self.holds_keys:
            sources += [gpu.unstack(x, self.row, step.head, step.tokens) for x in statistics]
        for ring in self.rings:
            ring.fill(step.number, *(sources.pop(0) for _ in ring.buffers))

    def produce(self) -> None:
        self.hold()
        self.fold(lambda step, _: self.fetch(step), None)


class Consumer:
    """A consumer warpgroup sees 64 tokens of each `held` array, and the streamed `rings`."""

    def __init__(self, block: _Block, index: Array, staging: Ref, mask: Mask, alone: bool) -> None:
        self._block, self._staging, self._mask, self._alone = block, staging.at[index], mask, alone
        self._tokens = pl.ds(block.tokens.start + index * ROWS, ROWS)
        if alone:
            block.hold()
        buffers = block.kept.wait(jnp.int32(0))
        self.held = [gpu.unstack(x, pl.ds(index * ROWS, ROWS)) for x in buffers]
        self.rings = block.rings

    def fold(self, visit: Callable[[Array, MaskFn, Carry], Carry], carry: Carry) -> Carry:
        """Call `visit(step, apply_mask, carry)` for each streamed block."""

        def take(step: _Step, carry: Carry) -> Carry:
            def apply_mask(logits: Array) -> Array:
                masked = functools.partial(self._apply_mask, step.tokens)
                return lax.cond(step.is_partial, masked, lambda x: x, logits)

            if self._alone:
                self._block.fetch(step)
            return visit(step.number, apply_mask, carry)

        return self._block.fold(take, carry)

    def write(self, result: Ref, value: Float[Array, "64 C"]) -> None:
        """Store its tokens of a result [B, T, H, C]."""
        window = self._block.row, self._tokens, self._block.head

        def copy(buffer: Ref, column: Array) -> None:
            plgpu.copy_smem_to_gmem(buffer, result.at[*window, pl.ds(column, buffer.shape[1])])

        gpu.write(value, self._staging, copy)

    def row_of(self, statistic: Ref) -> Ref:
        """Return its tokens of an array [..., B, H, T]."""
        return statistic.at[..., self._block.row, self._block.head, self._tokens]

    def _apply_mask(self, streamed: pl.Slice, logits: Array) -> Array:
        block = self._block

        def pairs(ref: Ref) -> tuple[Array, Array]:
            down = plgpu.load(ref.at[self._tokens], layout=gpu.PER_ROW, optimized=False)
            across = plgpu.load(ref.at[streamed], layout=gpu.PER_COLUMN, optimized=False)
            return gpu.broadcast(down, logits.shape, 0), gpu.broadcast(across, logits.shape, 1)

        queries, keys = pairs(block.inputs.positions)[:: -1 if block.holds_keys else 1]
        visible = keys <= queries if self._mask.causal else keys < self._mask.length
        if block.inputs.ids is not None:
            visible &= jnp.equal(*pairs(block.inputs.ids.at[block.row]))
        return jnp.where(visible, logits, -jnp.inf)


def sweep(
    consume: Callable[..., None],
    held: Sequence[Float[Array, "_ B T _ _"]],
    streamed: Sequence[Float[Array, "_ B T _ _"]],
    *,
    statistics: Sequence[Float[Array, "_ B H _"]] = (),
    results: Sequence[jax.ShapeDtypeStruct],
    mask: Mask,
    holds_keys: bool,
    block: int,
    stages: int,
    name: str,
    interpret: Interpret,
) -> Sequence[Array]:
    """Run `consume(consumer, *statistics, *results)` for every 64 tokens of every held head.

    `held` and `streamed` are stacks of parts. `statistics` belong to the queries and are padded to
    `MAX_BLOCK`. Streamed keys and values get a ring each. Streamed queries share one ring with
    all else that is streamed, which includes the statistics: `consume` then finds them there.
    """
    _, batch, length, heads, _ = held[0].shape
    runs = pl.cdiv(length, ROWS)
    held_bytes, streamed_bytes = (
        sum(2 * len(x) * x.shape[4] for x in xs) for xs in (held, streamed)
    )
    most = Layout(min(runs, 2), min(block, runs * ROWS), stages)
    consumers, block, stages = next(layouts(held_bytes, streamed_bytes, most))
    wgs = Warpgroups.of(consumers, interpret)
    height = wgs.consumers * ROWS
    ids, spare = mask.segment_ids, -mask.length % MAX_BLOCK
    if ids is not None:
        ids = jnp.pad(ids, ((0, 0), (0, spare)), mode="edge")
    positions = jnp.arange(mask.length + spare, dtype=jnp.int32)
    plan = _plan(mask, batch, height, block, holds_keys)

    def body(inputs: _Inputs, *refs: Any) -> None:
        *results, kept, rings, staging = refs
        own = _Block(inputs, kept, rings, holds_keys)
        arguments = results if holds_keys else [*inputs.statistics, *results]
        consumer = functools.partial(Consumer, own, staging=staging, mask=mask, alone=wgs.alone)
        wgs.run(own.produce, lambda i: consume(consumer(i), *arguments))

    buffers = [gpu.tile(stages, len(x), block, x.shape[4]) for x in streamed]
    if holds_keys:
        rings = [buffers + [plgpu.SMEM((stages, len(x), block), x.dtype) for x in statistics]]
    else:
        rings = [[buffer] for buffer in buffers]
    kept = [gpu.tile(1, len(x), height, x.shape[4]) for x in held]
    return wgs.kernel(
        body,
        name=name,
        grid={"batch": batch, "head": heads, "tokens": pl.cdiv(length, height)},
        out_type=results,
        scratch_types=[
            RingBuffer.of(*kept, consumers=wgs.consumers),
            [RingBuffer.of(*ring, consumers=wgs.consumers) for ring in rings],
            gpu.staging(wgs.consumers, 1, results[0].dtype),
        ],
        interpret=interpret,
    )(_Inputs(held, streamed, statistics, positions, ids, *plan))


def _plan(
    mask: Mask, batch: int, height: int, block: int, holds_keys: bool
) -> tuple[Int[Array, "B held streamed"], Int[Array, "B held 2"]]:
    """Return the blocks to stream, how many are partly masked, and how many there are."""
    ids = mask.segment_ids
    if ids is None:
        ids = jnp.zeros((batch, mask.length), jnp.int32)
    if holds_keys:
        some, every = (x.mT for x in schedule.visibility(ids, block, height, mask.causal))
    else:
        some, every = schedule.visibility(ids, height, block, mask.causal)
    order = jnp.argsort(jnp.where(some, every, 2), axis=-1).astype(jnp.int32)
    return order, jnp.stack([some & ~every, some], axis=2).sum(axis=-1, dtype=jnp.int32)
