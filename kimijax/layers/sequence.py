"""Operations on a mesh that plain JAX would get wrong or refuse: lookups, shifts and selections."""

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
