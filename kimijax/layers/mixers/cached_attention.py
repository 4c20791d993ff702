"""Attention of a few new tokens over their KV cache, block by block with an online softmax."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.cache import History, read_block, real_positions
from kimijax.layers.mixers.attention import BY_HEAD


def attend_to_history(
    q: Float[Array, "B T H D"], keys: History, values: History, context: Context, scale: float
) -> Float[Array, "B T H V"]:
    """The histories already hold these tokens. The cost follows the longest sequence."""
    return sharding.on_shards(
        functools.partial(_attend, scale),
        (q, BY_HEAD),
        (values.entries, values.layout),
        *keys.for_shards(),
        (real_positions(context), "batch _"),
        out=BY_HEAD,
    )


def _attend(
    scale: float,
    q: Float[Array, "B T H D"],
    values: Float[Array, "slots G length V"],
    keys: Float[Array, "slots G length D"],
    slots: Int[Array, " B"],
    positions: Int[Array, "B T"],
) -> Float[Array, "B T H V"]:
    batch, time, heads, _ = q.shape
    _, groups, length, width = values.shape
    size = min(max(length // 16, 64), 1024, length)
    q = q.swapaxes(1, 2).reshape(batch, groups, -1, q.shape[-1])
    reach = jnp.tile(positions, (1, heads // groups))[:, None, :, None]
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def visit(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = sums
        start = jnp.minimum(block * size, length - size)  # the last block may overlap
        k, v = (read_block(x, slots, positions, start, size) for x in (keys, values))
        index = start + jnp.arange(size)
        visible = (index >= block * size) & (index <= reach)
        logits = jnp.where(visible, scale * product(q, k.mT), -jnp.inf)
        higher = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, fade = jnp.exp(logits - higher), jnp.exp(peak - higher)
        total = fade * total + weights.sum(-1, keepdims=True)
        return higher, total, fade * out + product(weights.astype(v.dtype), v)

    zeros = jnp.zeros((*q.shape[:3], 1), jnp.float32)
    empty = zeros - 1e30, zeros, jnp.zeros((*q.shape[:3], width), jnp.float32)
    _, total, out = jax.lax.fori_loop(0, positions.max() // size + 1, visit, empty)
    out = out / jnp.maximum(total, 1)  # padding sees nothing; any other total is at least 1
    return out.reshape(batch, heads, time, width).swapaxes(1, 2).astype(q.dtype)
