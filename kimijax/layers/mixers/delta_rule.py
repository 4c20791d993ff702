"""KDA's gated delta rule on a mesh: chunked for training, and recurrent for decoding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.mixers.attention import BY_HEAD
from pallas_kernels.kda.reference import log_decay

STATE = "batch heads _ _"

Gate = tuple[Float[Array, " H"], Float[Array, " H*K"] | Float[Array, " H"]]  # A_log and dt_bias


def delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"] | Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    context: Context,
    g_min: float | None = None,
    gate: Gate | tuple[()] = (),
) -> Float[Array, "B T H V"]:
    """Run `pallas_kernels.kda` from an empty state, within documents.

    With a `gate`, g is the decay's pre-activation.
    """

    def local(q: Array, k: Array, v: Array, g: Array, beta: Array, *rest: Array) -> Array:
        segment_ids, positions, *gate = rest
        a_log, dt_bias = (gate[0], gate[1].reshape(g.shape[2:])) if gate else (None, None)

        def run(v: Array, state: Array | None) -> tuple[Array, Array]:
            return pallas_kernels.kda(
                q,
                k,
                v,
                g,
                beta,
                None,
                state,
                segment_ids,
                g_min=g_min,
                a_log=a_log,
                dt_bias=dt_bias,
            )

        if sharding.shard_count("time") == 1:
            return run(v, None)[0]
        return _context_parallel(run, v, k.shape[-1], positions > jnp.arange(v.shape[1]))

    return sharding.on_shards(
        local,
        *_by_head(q, k, v, g, beta),
        *((x, "batch time") for x in (context.segment_ids, context.positions)),
        *((x, "heads") for x in gate),
        out=BY_HEAD,
    )


def cached_delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    z: Float[Array, "B T H K"] | Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    context: Context,
    g_min: float | None,
    gate: Gate,
    state: Float[Array, "B H K V"],
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """Continue from a cached state. Padding neither decays it nor writes to it."""

    def local(*inputs: Array) -> tuple[Array, Array]:
        *tokens, a_log, dt_bias, state, real = inputs
        fills = 0.0, 0.0, 0.0, float(jnp.finfo(tokens[3].dtype).min), 0.0
        q, k, v, z, beta = (
            jnp.where(jnp.expand_dims(real, range(2, x.ndim)), x, fill)
            for x, fill in zip(tokens, fills, strict=True)
        )
        dt_bias = dt_bias.reshape(z.shape[2:])
        if real.shape[1] != 1:
            decay: dict[str, Any] = {"g_min": g_min, "a_log": a_log, "dt_bias": dt_bias}
            return pallas_kernels.kda(q, k, v, z, beta, None, state, **decay)
        rate = jnp.expand_dims(jnp.exp(a_log.astype(state.dtype)), range(1, dt_bias.ndim))
        g = log_decay(z[:, 0].astype(state.dtype), rate, dt_bias, g_min)
        return _recurrent_step(q[:, 0], k[:, 0], v[:, 0], g, beta[:, 0], state)

    return sharding.on_shards(
        local,
        *_by_head(q, k, v, z, beta),
        *((x, "heads") for x in gate),
        (state, STATE),
        (context.real, "batch time"),
        out=(BY_HEAD, STATE),
    )


def _recurrent_step(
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


def _context_parallel(
    run: Callable[[Array, Array], tuple[Array, Array]],
    v: Float[Array, "B T H V"],
    key_dim: int,
    continues: Bool[Array, "B T"],
) -> Float[Array, "B T H V"]:
    """Context parallelism for KDA: all sequence shards run at once, and then scan their states.

    Outputs and final state are affine in the state S that a shard starts from: O = O_0 + P S and
    S' = S_0 + M S. Running K more value channels, which start from the identity and are written
    zeros, gives P and M beside O_0 and S_0. Only S_0 and M are communicated.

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

    shards = jax.lax.all_gather((maps, continues[:, -1:, None, None]), "context")
    _, starts = jax.lax.scan(cross, jnp.zeros_like(maps[..., :width]), shards)
    state = starts[jax.lax.axis_index("context")].astype(out.dtype)
    recalled = jnp.einsum("bthk,bhkv->bthv", out[..., width:], state)
    return out[..., :width] + jnp.where(continues[..., None, None], recalled, 0)
