"""A model unstacked for decoding, its KV cache with a slot for each sequence, and their step.

A batch has equally many entries on each device of the batch axes. An entry names a slot of its own
device, or is idle and names one past the last. If there is an entry for every slot, each names its
own, and no state has to move. Shapes depend only on the number of entries.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from kimijax import params, sharding
from kimijax.errors import UserError
from kimijax.layers.base import Activations, Cache, Context
from kimijax.layers.cache import History
from kimijax.layers.head import Output
from kimijax.layers.sequence import lookup
from kimijax.models.language_model import LanguageModel
from kimijax.models.stack import Layer


class Decoder(nnx.Module):
    """A decoder gives each layer arrays of its own, cast to the dtype that they are used in.

    A scan over stacked layers would compile sooner, but copy weights and cache for every token.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.layers = nnx.List(
            _cast(_layer(stacked, repeat), model.dtype)
            for span in model.spans
            for repeat in range(span.span.repeats)
            for stacked in span.layers
        )
        self.ends = _cast(params.replaced(model, spans=nnx.List()), model.dtype)

    def init_cache(self, batch_size: int, length: int) -> list[Cache]:
        """Return the embedding's cache, and then each layer's."""
        layers = self.ends.embedding_layer, *self.layers
        return [each and each.init_cache(batch_size, length, self.ends.dtype) for each in layers]

    def __call__(
        self, rows: Activations | None, context: Context, caches: list[Cache]
    ) -> tuple[Output, list[Cache]]:
        stream, cache, _ = self.ends.embed(rows, context, caches[0])
        updated = [cache]
        for index, (layer, cache) in enumerate(zip(self.layers, caches[1:], strict=True)):
            stream, cache, _ = layer(self.ends.residual, stream, context, index, cache)
            updated.append(cache)
        return self.ends.unembed(stream, context, {}), updated


def _layer(stacked: Layer, repeat: int) -> Layer:
    layer = jax.tree.map(lambda x: x[repeat], stacked)
    layer.mixer, layer.ffn = layer.mixer.for_decoding(), layer.ffn.for_decoding()
    return layer


def _cast(module: Any, dtype: jnp.dtype) -> Any:
    """Cast the large weights to `dtype`. The others, such as a router's, are used in float32."""

    def is_large(role: params.Role) -> bool:
        wide = not {"heads", "hidden"}.isdisjoint(role.layout.split())
        return role.kind in ("embedding", "head") or (role.kind == "matrix" and wide)

    large = {name for name, role in params.roles(module).items() if is_large(role)}
    floats = {n: x for n, x in params.arrays(module).items() if x.dtype == jnp.float32}
    return params.with_arrays(module, {n: floats[n].astype(dtype) for n in large & floats.keys()})


class KVCache(NamedTuple):
    histories: list[Float[Array, "slots G length C"]]  # attention's, which grow with each token
    states: list[Float[Array, "slots ..."]]  # recurrent and convolution states, which do not


class StepBatch(NamedTuple):
    """Each entry appends its first `counts` tokens to a slot that holds `starts` so far."""

    slots: Int[ArrayLike, " B"]
    starts: Int[ArrayLike, " B"]
    counts: Int[ArrayLike, " B"]
    tokens: Int[ArrayLike, "B T"]
    embeddings: Float[ArrayLike, "B T width"] | None = None  # of media, where tokens are negative


def empty_cache(decoder: Decoder, slots: int, length: int) -> KVCache:
    cache = _flatten(decoder.init_cache(slots, length))
    return jax.tree.map(lambda x: sharding.place(x, _by_slot(x)), cache)


def advance(
    decoder: Decoder, cache: KVCache, batch: StepBatch, length: int
) -> tuple[Output, KVCache]:
    """Run the decoder on a batch, and return its output and the updated cache."""
    slots, starts, counts = (sharding.place(jnp.asarray(x), "batch") for x in batch[:3])
    tokens = sharding.place(jnp.asarray(batch.tokens), "batch _")
    offsets = jnp.arange(tokens.shape[1])
    segment_ids, positions = (
        (offsets < counts[:, None]).astype(jnp.int32),
        starts[:, None] + offsets,
    )
    context, rows = Context(segment_ids, positions, jnp.maximum(tokens, 0)), None
    histories, states = map(iter, cache)
    if batch.embeddings is not None:
        text = lookup(decoder.ends.embedding[...], context.tokens)
        media = sharding.place(jnp.asarray(batch.embeddings), "batch _ _")
        rows = jnp.where(tokens[..., None] < 0, media, text)

    def filled(empty: History | Array) -> History | Array:
        if isinstance(empty, History):
            return dataclasses.replace(empty, entries=next(histories), slots=slots)
        return _gather(next(states), slots)

    caches = jax.tree.map(filled, decoder.init_cache(len(slots), length), is_leaf=_is_history)
    output, caches = decoder(rows, context, caches)
    new = _flatten(caches)
    if [[x.shape[1:] for x in part] for part in new] != [[x.shape[1:] for x in p] for p in cache]:
        raise UserError("A layer returned a cache that is not shaped as its init_cache made it.")
    pairs = zip(cache.states, new.states, strict=True)
    return output, KVCache(new.histories, [_scatter(old, slots, state) for old, state in pairs])


@functools.partial(jax.jit, static_argnames="size")
def read_block(cache: KVCache, slots: Int[Array, " B"], start: Array, *, size: int) -> KVCache:
    """Copy one slot's states, and `size` tokens of its histories, to every device.

    `slots` has an entry for each device of the batch axes, and all but one are idle.
    """
    slots = sharding.place(slots, "batch")

    def read(x: Array, slots: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(x, (slots[0], 0, start, 0), (1, x.shape[1], size, x.shape[3]))

    def broadcast(x: Array, entries: Array) -> Array:
        is_active = _per_entry(slots < len(x) // len(slots), entries)
        return jnp.where(is_active, entries, jnp.zeros_like(entries)).sum(0, x.dtype)

    def of_history(x: Array) -> Array:
        inputs = (x, _by_slot(x)), (slots, "batch"), (start, "")
        return broadcast(x, sharding.on_shards(read, *inputs, out=_by_slot(x)))

    histories = list(map(of_history, cache.histories))
    return KVCache(histories, [broadcast(x, _gather(x, slots)) for x in cache.states])


@functools.partial(jax.jit, donate_argnums=0)
def write_block(cache: KVCache, slots: Int[Array, " B"], start: Array, block: KVCache) -> KVCache:
    """Copy what `read_block` returned into one slot."""

    def write(x: Array, slots: Array, start: Array, new: Array) -> Array:
        corner = slots[0], 0, start, 0
        old = jax.lax.dynamic_slice(x, corner, (1, *new.shape))
        return jax.lax.dynamic_update_slice(x, jnp.where(slots[0] < len(x), new, old), corner)

    def into_history(x: Array, new: Array) -> Array:
        one_slot = PartitionSpec(*_by_slot(x)[1:])
        inputs = (x, _by_slot(x)), (slots, "batch"), (start, ""), (new, one_slot)
        return sharding.on_shards(write, *inputs, out=_by_slot(x))

    def into_state(x: Array, state: Array) -> Array:
        return _scatter(x, slots, jnp.broadcast_to(state, (len(slots), *state.shape)))

    histories = list(map(into_history, cache.histories, block.histories))
    return KVCache(histories, list(map(into_state, cache.states, block.states)))


def _gather(x: Array, slots: Int[Array, " B"]) -> Array:
    def local(x: Array, slots: Array) -> Array:
        return x if len(x) == len(slots) else x.at[slots].get(mode="clip")

    return sharding.on_shards(local, (x, _by_slot(x)), (slots, "batch"), out=_by_slot(x))


def _scatter(x: Array, slots: Int[Array, " B"], entries: Array) -> Array:
    def local(x: Array, slots: Array, entries: Array) -> Array:
        if len(x) == len(slots):
            return jnp.where(_per_entry(slots < len(x), x), entries.astype(x.dtype), x)
        return x.at[slots].set(entries.astype(x.dtype), mode="drop")

    inputs = (x, _by_slot(x)), (slots, "batch"), (entries, _by_slot(x))
    return sharding.on_shards(local, *inputs, out=_by_slot(x))


def _is_history(x: Any) -> bool:
    return isinstance(x, History)


def _flatten(caches: Any) -> KVCache:
    leaves = jax.tree.leaves(caches, _is_history)
    states = [x for x in leaves if not _is_history(x)]
    return KVCache([x.entries for x in leaves if _is_history(x)], states)


def _by_slot(x: Array) -> PartitionSpec:
    return PartitionSpec(*sharding.spec("batch"), *jax.typeof(x).sharding.spec[1:])


def _per_entry(flags: Bool[Array, " B"], like: Array) -> Bool[Array, "B ..."]:
    return jnp.expand_dims(flags, range(1, like.ndim))
