"""The short convolution and the delta rule, along a time axis that may be split over devices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.cache import carry_over
from kimijax.layers.mixers.attention import BY_HEAD

STATE = "batch heads _ _"
_AXIS = "context"


def short_conv(
    x: Float[Array, "B T C"], taps: Float[Array, "taps C"], positions: Int[Array, "B T"]
) -> Float[Array, "B T C"]:
    """A causal depthwise convolution inside each document. The last tap is the current token's."""

    def local(x: Array, taps: Array, positions: Array) -> Array:
        length, reach = x.shape[1], len(taps) - 1
        longer = _behind_earlier_tokens(x, reach)
        y = taps[-1] * x
        for back in range(1, len(taps)):
            earlier = longer[:, reach - back : reach - back + length]
            y += taps[-1 - back] * jnp.where(positions[..., None] >= back, earlier, 0)
        return y

    channels = "heads" if jax.typeof(x).sharding.spec[-1] else "_"
    return sharding.on_shards(
        local,
        (x, f"batch time {channels}"),
        (taps.astype(x.dtype), f"_ {channels}"),
        (positions, "batch time"),
        out=f"batch time {channels}",
    )


def continued_conv(
    x: Float[Array, "B T C"],
    taps: Float[Array, "taps C"],
    context: Context,
    tail: Float[Array, "B taps-1 C"] | None,
) -> tuple[Float[Array, "B T C"], Float[Array, "B taps-1 C"] | None]:
    """`short_conv`, which in decoding goes on from the last few inputs, and gives the new ones."""
    if tail is None:
        return short_conv(x, taps, context.positions), None
    joined, tail = carry_over(tail, x, context)
    unbroken = jnp.full(joined.shape[:2], len(taps))
    return short_conv(joined, taps, unbroken)[:, len(taps) - 1 :], tail


def _behind_earlier_tokens(x: Float[Array, "B T C"], count: int) -> Float[Array, "B count+T C"]:
    """A shard with the `count` tokens before it in front. Before the first shard they are zero."""
    shards = sharding.ways("time")
    if shards == 1:
        return jnp.pad(x, ((0, 0), (count, 0), (0, 0)))
    onward = [(shard, shard + 1) for shard in range(shards - 1)]
    pieces = [x]
    for missing in range(count, 0, -x.shape[1]):
        pieces.insert(0, jax.lax.ppermute(pieces[0][:, -missing:], _AXIS, onward))
    return jnp.concatenate(pieces, axis=1)


def delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"] | Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    context: Context,
    g_min: float | None = None,
) -> Float[Array, "B T H V"]:
    """`pallas_kernels.kda` from an empty state, within documents."""

    def local(q: Array, k: Array, v: Array, g: Array, beta: Array, *where: Array) -> Array:
        segment_ids, positions = where

        def run(v: Array, state: Array | None) -> tuple[Array, Array]:
            return pallas_kernels.kda(q, k, v, g, beta, None, state, segment_ids, g_min=g_min)

        if sharding.ways("time") == 1:
            return run(v, None)[0]
        return _across_shards(run, v, k.shape[-1], positions > jnp.arange(v.shape[1]))

    return sharding.on_shards(
        local,
        *_by_head(q, k, v, g, beta),
        *((x, "batch time") for x in context),
        out=BY_HEAD,
    )


def continued_delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"] | Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    context: Context,
    g_min: float | None,
    state: Float[Array, "B H K V"],
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """For decoding: from a state to the next. Padding neither decays it nor writes to it."""

    def local(*inputs: Array) -> tuple[Array, Array]:
        *tokens, state, real = inputs
        q, k, v, g, beta = (
            jnp.where(jnp.expand_dims(real, range(2, x.ndim)), x, 0) for x in tokens
        )
        if real.shape[1] == 1:
            g = jnp.clip(g, min=g_min)
            return _one_token(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], state)
        return pallas_kernels.kda(q, k, v, g, beta, None, state, g_min=g_min)

    return sharding.on_shards(
        local,
        *_by_head(q, k, v, g, beta),
        (state, STATE),
        (context.real, "batch time"),
        out=(BY_HEAD, STATE),
    )


def _one_token(
    q: Float[Array, "B H K"],
    k: Float[Array, "B H K"],
    v: Float[Array, "B H V"],
    g: Float[Array, "B H K"] | Float[Array, "B H"],
    beta: Float[Array, "B H"],
    state: Float[Array, "B H K V"],
) -> tuple[Float[Array, "B 1 H V"], Float[Array, "B H K V"]]:
    """The recurrence, rearranged to pass over the state twice: to read it, and to write it."""
    decay = jnp.exp(g).reshape(*beta.shape, -1)
    probes = jnp.stack([decay * k, decay * q], axis=2)
    predicted, read = jnp.unstack(jnp.matmul(probes, state, precision="highest"), axis=2)
    written = beta[..., None] * (v - predicted)
    out = k.shape[-1] ** -0.5 * (read + jnp.sum(q * k, -1, keepdims=True) * written)
    state = decay[..., None] * state + k[..., None] * written[:, :, None]
    return out[:, None].astype(v.dtype), state


def _by_head(*arrays: Array) -> list[tuple[Array, str]]:
    return [(x, BY_HEAD if x.ndim == 4 else "batch time heads") for x in arrays]


def _across_shards(
    run: Callable[[Array, Array], tuple[Array, Array]],
    v: Float[Array, "B T H V"],
    key_dim: int,
    continues: Bool[Array, "B T"],
) -> Float[Array, "B T H V"]:
    """All shards work at once, then pass the state on.

    Outputs and final state are affine in the state S that a shard starts from: O = O_0 + P S and
    S' = S_0 + M S. Running K more value channels, which start from the identity and are written
    zeros, gives P and M beside O_0 and S_0. Only S_0 and M travel.

    S counts only where a token `continues` an earlier shard's document. P and M are 0 elsewhere,
    but that would not stop a NaN.
    """
    batch, _, heads, width = v.shape
    identity = continues[:, :1, None, None] * jnp.eye(key_dim, width + key_dim, width)
    wide = jnp.pad(v, ((0, 0), (0, 0), (0, 0), (0, key_dim)))
    out, maps = run(wide, jnp.broadcast_to(identity, (batch, heads, *identity.shape[2:])))

    def cross(state: Array, shard: tuple[Array, Array]) -> tuple[Array, Array]:
        affine, is_unbroken = shard
        carried = jnp.matmul(affine[..., width:], state, precision=jax.lax.Precision.HIGHEST)
        return affine[..., :width] + jnp.where(is_unbroken, carried, 0), state

    shards = jax.lax.all_gather((maps, continues[:, -1:, None, None]), _AXIS)
    _, starts = jax.lax.scan(cross, jnp.zeros_like(maps[..., :width]), shards)
    state = starts[jax.lax.axis_index(_AXIS)].astype(out.dtype)
    recalled = jnp.einsum("bthk,bhkv->bthv", out[..., width:], state)
    return out[..., :width] + jnp.where(continues[..., None, None], recalled, 0)
