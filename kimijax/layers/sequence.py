"""Operations on sequences that a layer needs on any mesh: lookups, shifts, selections, scans."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.errors import UserError
from kimijax.layers.base import Context


def lookup(
    table: Float[Array, "rows width"], tokens: Int[Array, "B T"] | None
) -> Float[Array, "B T width"]:
    """Each device looks up its dimensions for all the others' tokens, so the table never moves."""
    if tokens is None:
        raise UserError("A layer of this model reads token ids. Pass tokens, and not embeddings.")
    placement = jax.P(None, jax.typeof(table).sharding.spec[1])
    owners = sharding.axis_names(placement[1])

    def local(table: Array, tokens: Array) -> Array:
        if not owners:
            return table[tokens]
        channels = table[jax.lax.all_gather(tokens, owners)]
        return jax.lax.all_to_all(channels, owners, 0, 3, tiled=True)[0]

    return sharding.on_shards(local, (table, placement), (tokens, "batch time"), out="batch time _")


def shift(x: Array, steps: int, context: Context) -> Array:
    """Give each token of `x` [B, T, ...] the value from `steps` later in its document, or zero.

    Negative steps look back. This is for whole sequences; in decoding, use `carry_over`.
    """

    def local(x: Array, segment_ids: Array) -> Array:
        source = jnp.arange(x.shape[1]) + steps
        is_inside = (source >= 0) & (source < x.shape[1])
        is_own = is_inside & (jnp.roll(segment_ids, -steps, 1) == segment_ids)
        is_own = jnp.expand_dims(is_own, range(2, x.ndim))
        return jnp.where(is_own, jnp.roll(x, -steps, 1), jnp.zeros_like(x))

    rest = jax.typeof(x).sharding.spec[2:]
    whole = jax.P(*sharding.spec("batch _"), *rest)
    shifted = sharding.on_shards(local, (x, whole), (context.segment_ids, "batch _"), out=whole)
    return sharding.place(shifted, jax.P(*sharding.spec("batch time"), *rest))


def top_k(
    scores: Float[Array, "B T N"], k: int
) -> tuple[Float[Array, "B T k"], Int[Array, "B T k"]]:
    """`jax.lax.top_k` on each device. XLA would gather the whole batch's scores."""
    layout = "batch time _"
    return sharding.on_shards(
        lambda x: tuple(jax.lax.top_k(x, k)), (scores, layout), out=(layout, layout)
    )


def chunked(
    step: Callable[[Any, list[Array]], tuple[Any, Array]], size: int
) -> Callable[..., tuple[Any, Array]]:
    """Turn `step(state, chunks) -> (state, y)` into `scan(state, *inputs)`, for `on_shards`.

    Inputs [B, T, ...] reach `step` as [B, size, ...], with floats in float32. Zeros fill the last
    chunk, and must leave the state as it is. The backward pass recomputes each chunk.
    """

    def scan(state: Any, *inputs: Array) -> tuple[Any, Array]:
        rows, time = inputs[0].shape[:2]
        count = (time + size - 1) // size

        def split(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, count * size - time)] + [(0, 0)] * (x.ndim - 2))
            x = x.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)
            return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

        state, y = jax.lax.scan(jax.checkpoint(step), state, [split(x) for x in inputs])
        return state, y.swapaxes(0, 1).reshape(rows, count * size, *y.shape[3:])[:, :time]

    return scan
