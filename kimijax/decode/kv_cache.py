"""The compiled programs, which work on a pool of caches with one slot for each sequence.

A call has lanes, equally many on each device of the batch axes. A lane names a slot of its own
device, or is idle and names one past the last. If there is a lane for every slot, each names its
own, and no state has to move. Shapes depend only on the number of lanes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from kimijax import sharding
from kimijax.decode.decoder import Decoder
from kimijax.decode.sampling import SamplingParams, sample
from kimijax.layers.base import Context
from kimijax.layers.cache import History
from kimijax.models.embedding import look_up
from kimijax.models.language_model import Output


class KVCache(NamedTuple):
    """All layers' caches: what grows with each token, and what does not."""

    histories: list[Float[Array, "slots G length C"]]
    states: list[Float[Array, "slots ..."]]


class StepBatch(NamedTuple):
    """Each lane feeds its first `counts` tokens to a slot that has taken `starts` so far."""

    slots: Int[ArrayLike, " B"]
    starts: Int[ArrayLike, " B"]
    counts: Int[ArrayLike, " B"]
    tokens: Int[ArrayLike, "B T"]
    embeddings: Float[ArrayLike, "B T width"] | None = None
    """Of images and clips, for the tokens that are negative."""


class Programs:
    """For one structure of decoder. Calls take its leaves: flattening modules outlasts a step."""

    def __init__(self, structure: Any) -> None:
        def on_leaves(program: Callable[..., Any], **options: Any) -> Any:
            def run(leaves: list[Array], *arguments: Any) -> Any:
                return program(jax.tree.unflatten(structure, leaves), *arguments)

            return jax.jit(run, **options)

        self.empty = on_leaves(empty_cache, static_argnums=(1, 2))
        self.prefill = on_leaves(_prefill, donate_argnums=1, static_argnums=3)
        self.decode = on_leaves(_decode, donate_argnums=1, static_argnums=3)


programs_for = functools.lru_cache(16)(Programs)


def _is_history(x: Any) -> bool:
    return isinstance(x, History)


def _as_pool(caches: Any) -> KVCache:
    leaves = jax.tree.leaves(caches, _is_history)
    states = [x for x in leaves if not _is_history(x)]
    return KVCache([x.entries for x in leaves if _is_history(x)], states)


def _by_slot(x: Array) -> PartitionSpec:
    return PartitionSpec(*sharding.spec("batch"), *jax.typeof(x).sharding.spec[1:])


def _per_lane(flags: Bool[Array, " B"], like: Array) -> Bool[Array, "B ..."]:
    return jnp.expand_dims(flags, range(1, like.ndim))


def empty_cache(decoder: Decoder, slots: int, length: int) -> KVCache:
    pool = _as_pool(decoder.init_cache(slots, length))
    return jax.tree.map(lambda x: sharding.place(x, _by_slot(x)), pool)


def advance(
    decoder: Decoder, pool: KVCache, lanes: StepBatch, length: int
) -> tuple[Output, KVCache]:
    slots, starts, counts = (sharding.place(jnp.asarray(x), "batch") for x in lanes[:3])
    tokens = sharding.place(jnp.asarray(lanes.tokens), "batch _")
    offsets = jnp.arange(tokens.shape[1])
    context = Context((offsets < counts[:, None]).astype(jnp.int32), starts[:, None] + offsets)
    histories, states = map(iter, pool)
    if lanes.embeddings is not None:
        text = look_up(decoder.ends.embedding[...], jnp.maximum(tokens, 0))
        seen = sharding.place(jnp.asarray(lanes.embeddings), "batch _ _")
        tokens = jnp.where(tokens[..., None] < 0, seen, text)

    def resumed(blank: History | Array) -> History | Array:
        if isinstance(blank, History):
            return dataclasses.replace(blank, entries=next(histories), slots=slots)
        return _gather(next(states), slots)

    caches = jax.tree.map(resumed, decoder.init_cache(len(slots), length), is_leaf=_is_history)
    output, caches = decoder(tokens, context, caches)
    new = _as_pool(caches)
    pairs = zip(pool.states, new.states, strict=True)
    return output, KVCache(new.histories, [_scatter(old, slots, state) for old, state in pairs])


def _prefill(decoder: Decoder, pool: KVCache, lanes: StepBatch, length: int) -> KVCache:
    return advance(decoder, pool, lanes, length)[1]


def _decode(
    decoder: Decoder,
    pool: KVCache,
    lanes: StepBatch,
    length: int,
    choice: Float[Array, "4 B"],
    allowed: Bool[Array, "B vocab"] | None = None,
) -> tuple[tuple[Int[Array, " B"], Float[Array, " B"]], KVCache]:
    output, pool = advance(decoder, pool, lanes, length)
    chosen = sharding.on_shards(
        lambda logits, choice, *allowed: sample(logits, SamplingParams(*choice), *allowed),
        (output.logits[:, 0], "batch _"),
        (choice, "_ batch"),
        *([] if allowed is None else [(allowed, "batch _")]),
        out=("batch", "batch"),
    )
    return jax.tree.map(lambda x: sharding.place(x, "_"), chosen), pool


def _gather(x: Array, slots: Int[Array, " B"]) -> Array:
    def local(x: Array, slots: Array) -> Array:
        return x if len(x) == len(slots) else x.at[slots].get(mode="clip")

    return sharding.on_shards(local, (x, _by_slot(x)), (slots, "batch"), out=_by_slot(x))


def _scatter(x: Array, slots: Int[Array, " B"], rows: Array) -> Array:
    def local(x: Array, slots: Array, rows: Array) -> Array:
        if len(x) == len(slots):
            return jnp.where(_per_lane(slots < len(x), x), rows.astype(x.dtype), x)
        return x.at[slots].set(rows.astype(x.dtype), mode="drop")

    inputs = (x, _by_slot(x)), (slots, "batch"), (rows, _by_slot(x))
    return sharding.on_shards(local, *inputs, out=_by_slot(x))


# Copies, for the prefix cache and to clear a slot.
# One lane is busy, and every device of the batch axes gets the copy.


@functools.partial(jax.jit, static_argnames="size")
def copy_out(
    pool: KVCache, slots: Int[Array, " B"], start: Int[Array, ""], *, size: int
) -> KVCache:
    """One slot's states, and `size` tokens of its histories."""
    slots = sharding.place(slots, "batch")

    def piece(x: Array, slots: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(x, (slots[0], 0, start, 0), (1, x.shape[1], size, x.shape[3]))

    def busy(x: Array, rows: Array) -> Array:
        mine = _per_lane(slots < len(x) // len(slots), rows)
        return jnp.where(mine, rows, jnp.zeros_like(rows)).sum(0, x.dtype)

    def of_history(x: Array) -> Array:
        inputs = (x, _by_slot(x)), (slots, "batch"), (start, "")
        return busy(x, sharding.on_shards(piece, *inputs, out=_by_slot(x)))

    return KVCache(
        [*map(of_history, pool.histories)], [busy(x, _gather(x, slots)) for x in pool.states]
    )


@functools.partial(jax.jit, donate_argnums=0)
def copy_in(
    pool: KVCache, slots: Int[Array, " B"], start: Int[Array, ""], copy: KVCache
) -> KVCache:
    """The reverse of `copy_out`."""

    def write(x: Array, slots: Array, start: Array, piece: Array) -> Array:
        corner = slots[0], 0, start, 0
        old = jax.lax.dynamic_slice(x, corner, (1, *piece.shape))
        return jax.lax.dynamic_update_slice(x, jnp.where(slots[0] < len(x), piece, old), corner)

    def into_history(x: Array, piece: Array) -> Array:
        own = PartitionSpec(*_by_slot(x)[1:])
        inputs = (x, _by_slot(x)), (slots, "batch"), (start, ""), (piece, own)
        return sharding.on_shards(write, *inputs, out=_by_slot(x))

    def into_state(x: Array, state: Array) -> Array:
        return _scatter(x, slots, jnp.broadcast_to(state, (len(slots), *state.shape)))

    histories = map(into_history, pool.histories, copy.histories)
    return KVCache([*histories], [*map(into_state, pool.states, copy.states)])
