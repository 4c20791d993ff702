"""The short causal convolution in front of KDA's queries, keys and values."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.cache import carry_over


def short_conv(
    x: Float[Array, "B T C"], taps: Float[Array, "taps C"], positions: Int[Array, "B T"]
) -> Float[Array, "B T C"]:
    """A causal depthwise convolution inside each document. The last tap is the current token's."""

    def local(x: Array, taps: Array, positions: Array) -> Array:
        length, reach = x.shape[1], len(taps) - 1
        padded = _halo_exchange(x, reach)
        y = taps[-1] * x
        for back in range(1, len(taps)):
            earlier = padded[:, reach - back : reach - back + length]
            y += taps[-1 - back] * jnp.where(positions[..., None] >= back, earlier, 0)
        return y

    channels = "heads" if jax.typeof(x).sharding.spec[-1] else "_"
    layout = f"batch time {channels}"
    inputs = (x, layout), (taps.astype(x.dtype), f"_ {channels}"), (positions, "batch time")
    return sharding.on_shards(local, *inputs, out=layout)


def cached_short_conv(
    x: Float[Array, "B T C"],
    taps: Float[Array, "taps C"],
    context: Context,
    state: Float[Array, "B taps-1 C"] | None,
) -> tuple[Float[Array, "B T C"], Float[Array, "B taps-1 C"] | None]:
    """`short_conv`, which in decoding continues from the last few inputs and returns new ones."""
    if state is None:
        return short_conv(x, taps, context.positions), None
    joined, state = carry_over(state, x, context)
    unbroken = jnp.full(joined.shape[:2], len(taps))
    return short_conv(joined, taps, unbroken)[:, len(taps) - 1 :], state


def _halo_exchange(x: Float[Array, "B T C"], count: int) -> Float[Array, "B count+T C"]:
    """Context parallelism: prepend the `count` tokens before this sequence shard, or zeros."""
    shards = sharding.shard_count("time")
    if shards == 1:
        return jnp.pad(x, ((0, 0), (count, 0), (0, 0)))
    onward = [(shard, shard + 1) for shard in range(shards - 1)]
    parts = [x]
    for missing in range(count, 0, -x.shape[1]):
        parts.insert(0, jax.lax.ppermute(parts[0][:, -missing:], "context", onward))
    return jnp.concatenate(parts, axis=1)
