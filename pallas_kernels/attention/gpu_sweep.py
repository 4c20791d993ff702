"""What the three Hopper attention kernels share: hold some tokens, and stream the rest past them.

Each consumer holds 64 tokens of one head: queries, or in the kernel for the gradients of keys and
values, keys. Logits are laid out [held, streamed]. A table made beforehand lists the blocks to
stream, leaving out those that the mask hides and putting first those that it cuts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.attention import schedule
from pallas_kernels.hopper import ROWS, Crew, Parts, Ref, Ring

if TYPE_CHECKING:
    from jaxtyping import Float, Int

MOST_TOKENS = 2 * ROWS  # in a block, held or streamed

Carry = TypeVar("Carry")
Hide = Callable[[Array], Array]


class Mask(NamedTuple):
    segment_ids: Int[Array, "B T"] | None
    length: int  # before padding
    causal: bool


class Layout(NamedTuple):
    consumers: int
    block: int  # tokens streamed in one step
    stages: int


def layouts(held_bytes: int, streamed_bytes: int, most: Layout) -> Iterator[Layout]:
    """Those that fit in shared memory, best first, given the bytes of one token."""
    for stages in (range(most.stages, 1, -1), [1]):
        for consumers in range(most.consumers, 0, -1):
            room = hopper.SHARED_BYTES - consumers * (ROWS * held_bytes + hopper.SLAB_BYTES)
            for block in range(most.block, 0, -ROWS):
                fitting = (n for n in stages if n * block * streamed_bytes <= room)
                yield from (Layout(consumers, block, n) for n in fitting)


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A consumer's view of its kernel.

    Attributes:
        held: its 64 tokens of each held array.
        rings: one for each streamed array.
        fold: `fold(visit, carry)` calls `visit(step, hide, carry)` for each streamed block, where
            `hide` sets the logits that the mask hides to minus infinity.
        write: `write(ref, value)` stores its tokens of a result [B, T, H, C].
        row_of: its tokens of an array [..., B, H, T].
    """

    held: list[Parts]
    rings: list[Ring]
    fold: Callable[..., Any]
    write: Callable[[Ref, Array], None]
    row_of: Callable[[Ref], Ref]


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
    interpret: Any,
) -> Sequence[Array]:
    """Run `consume(consumer, *statistics, *results)` for every 64 tokens of every held head.

    `held` and `streamed` are stacks of parts. `statistics` belong to the queries and are padded to
    `MOST_TOKENS`. If the queries are streamed, so are they, and `consume` finds them in its rings.
    """
    _, batch, length, heads, _ = held[0].shape
    streamed_heads = streamed[0].shape[3]
    repeats = max(streamed_heads // heads, 1)
    runs = pl.cdiv(length, ROWS)
    sizes = (sum(2 * len(x) * x.shape[4] for x in arrays) for arrays in (held, streamed))
    held_bytes, streamed_bytes = sizes
    most = Layout(min(runs, 2), min(block, runs * ROWS), stages)
    consumers, block, stages = next(layouts(held_bytes, streamed_bytes, most))
    crew = Crew.of(consumers, interpret)
    height = crew.consumers * ROWS
    order, counts = _plan(mask, batch, height, block, holds_keys)
    ids = mask.segment_ids
    if ids is not None:
        ids = jnp.pad(ids, ((0, 0), (0, -mask.length % MOST_TOKENS)), mode="edge")

    def body(inputs: Any, *refs: Any) -> None:
        held, streamed, statistics, ids, order, counts = inputs
        *results, kept, rings, staging = refs
        row, head, index = (lax.axis_index(axis) for axis in ("batch", "head", "tokens"))
        if not holds_keys:
            index = order.shape[1] - 1 - index  # the longest sweeps start first
        cut, visits = counts[row, index, 0], counts[row, index, 1]

        def fold(visit: Callable[..., Carry], carry: Carry) -> Carry:
            def over_head(repeat: Array, carry: Carry) -> Carry:
                def over_block(i: Array, carry: Carry) -> Carry:
                    start = order[row, index, i] * block
                    return visit(repeat * visits + i, repeat, start, i < cut, carry)

                return lax.fori_loop(0, visits, over_block, carry)

            if repeats == 1:
                return over_head(jnp.int32(0), carry)
            return lax.fori_loop(jnp.int32(0), jnp.int32(repeats), over_head, carry)

        def hold() -> None:
            tokens = pl.ds(index * height, height)
            kept.fill(jnp.int32(0), *(hopper.unstack(x, row, tokens, head) for x in held))

        def fetch(step: Array, repeat: Array, start: Array, *_: Any) -> None:
            first_head, _ = hopper.divide(head * streamed_heads, heads)
            tokens, other = pl.ds(start, block), first_head + repeat
            sources = [hopper.unstack(x, row, tokens, other) for x in streamed]
            if holds_keys:
                sources += [hopper.unstack(x, row, other, tokens) for x in statistics]
            for ring, source in zip(rings, sources, strict=True):
                ring.fill(step, source)

        def produce() -> None:
            hold()
            fold(fetch, None)

        def run(consumer: Array) -> None:
            top = index * height + consumer * ROWS
            tokens = pl.ds(top, ROWS)
            if crew.alone:
                hold()

            def fold_hiding(visit: Callable[[Array, Hide, Carry], Carry], carry: Carry) -> Carry:
                def inner(
                    step: Array, repeat: Array, start: Array, is_cut: Array, carry: Any
                ) -> Any:
                    def hide(logits: Array) -> Array:
                        own_ids = None if ids is None else ids.at[row]
                        visible = _visible(mask, own_ids, top, start, block, holds_keys)
                        return jnp.where(visible, logits, -jnp.inf)

                    if crew.alone:
                        fetch(step, repeat, start)
                    return visit(step, lambda x: lax.cond(is_cut, hide, lambda x: x, x), carry)

                return fold(inner, carry)

            def write(result: Ref, value: Array) -> None:
                def copy(slab: Ref, column: Array) -> None:
                    columns = pl.ds(column, slab.shape[1])
                    plgpu.copy_smem_to_gmem(slab, result.at[row, tokens, head, columns])

                hopper.write(value, staging.at[consumer], copy)

            mine = [
                hopper.unstack(x, pl.ds(consumer * ROWS, ROWS)) for x in kept.wait(jnp.int32(0))
            ]
            view = Consumer(mine, rings, fold_hiding, write, lambda x: x.at[..., row, head, tokens])
            consume(view, *(() if holds_keys else statistics), *results)

        crew.run(produce, run)

    buffers = [hopper.tile(stages, len(x), block, x.shape[4]) for x in streamed]
    if holds_keys:
        buffers += [plgpu.SMEM((stages, len(x), block), x.dtype) for x in statistics]
    kept = [hopper.tile(1, len(x), height, x.shape[4]) for x in held]
    return crew.kernel(
        body,
        name=name,
        grid={"batch": batch, "head": heads, "tokens": order.shape[1]},
        out_type=results,
        scratch_types=[
            Ring.of(*kept, consumers=crew.consumers),
            [Ring.of(buffer, consumers=crew.consumers) for buffer in buffers],
            hopper.slabs(crew.consumers, 1, results[0].dtype),
        ],
        interpret=interpret,
    )((held, streamed, statistics, ids, order, counts))


def _plan(
    mask: Mask, batch: int, height: int, block: int, holds_keys: bool
) -> tuple[Int[Array, "B held streamed"], Int[Array, "B held 2"]]:
    """The blocks to stream; how many of them the mask cuts, and how many there are."""
    ids = mask.segment_ids
    if ids is None:
        ids = jnp.zeros((batch, mask.length), jnp.int32)
    if holds_keys:
        some, every = (x.mT for x in schedule.visibility(ids, block, height, mask.causal))
    else:
        some, every = schedule.visibility(ids, height, block, mask.causal)
    order = jnp.argsort(jnp.where(some, every, 2), axis=-1).astype(jnp.int32)
    return order, jnp.stack([some & ~every, some], axis=2).sum(axis=-1, dtype=jnp.int32)


def _visible(
    mask: Mask, ids: Ref | None, top: Array, start: Array, block: int, holds_keys: bool
) -> Array:
    """Which pairs of 64 tokens from `top` and `block` tokens from `start` may attend."""
    shape = ROWS, block
    held, streamed = hopper.iota(shape, 0) + top, hopper.iota(shape, 1) + start
    queries, keys = (streamed, held) if holds_keys else (held, streamed)
    visible = keys <= queries if mask.causal else keys < mask.length
    if ids is None:
        return visible
    down = plgpu.load(ids.at[pl.ds(top, ROWS)], layout=hopper.PER_ROW, optimized=False)
    across = plgpu.load(ids.at[pl.ds(start, block)], layout=hopper.PER_COLUMN, optimized=False)
    return visible & (hopper.spread(down, shape, 0) == hopper.spread(across, shape, 1))
