"""The short convolution and the delta rule, along a time axis that may be split over devices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.heads import BY_HEAD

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
        return _across_shards(run, v, k.shape[-1], continues=positions[:, 0] > 0)

    return sharding.on_shards(
        local,
        *((x, BY_HEAD if x.ndim == 4 else "batch time heads") for x in (q, k, v, g, beta)),
        *((x, "batch time") for x in context),
        out=BY_HEAD,
    )


def _across_shards(
    run: Callable[[Array, Array], tuple[Array, Array]],
    v: Float[Array, "B T H V"],
    key_dim: int,
    continues: Bool[Array, " B"],
) -> Float[Array, "B T H V"]:
    """All shards work at once, then pass the state on.

    Outputs and final state are affine in the state S that a shard starts from: O = O_0 + P S and
    S' = S_0 + M S. Running K more value channels, which start from the identity and are written
    zeros, gives P and M beside O_0 and S_0. Only S_0 and M travel.
    """
    batch, _, heads, width = v.shape
    identity = continues[:, None, None, None] * jnp.eye(key_dim, width + key_dim, width)
    wide = jnp.pad(v, ((0, 0), (0, 0), (0, 0), (0, key_dim)))
    out, maps = run(wide, jnp.broadcast_to(identity, (batch, heads, *identity.shape[2:])))

    def cross(state: Array, affine: Array) -> tuple[Array, Array]:
        carried = jnp.matmul(affine[..., width:], state, precision=jax.lax.Precision.HIGHEST)
        return affine[..., :width] + carried, state

    _, starts = jax.lax.scan(
        cross, jnp.zeros_like(maps[..., :width]), jax.lax.all_gather(maps, _AXIS)
    )
    state = starts[jax.lax.axis_index(_AXIS)].astype(out.dtype)
    return out[..., :width] + jnp.einsum("bthk,bhkv->bthv", out[..., width:], state)
