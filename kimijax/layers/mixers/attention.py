"""Softmax attention on a mesh: over whole sequences, and over a KV cache in decoding."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.cache import History, read_block, real_positions
from kimijax.layers.stats import Stat, Stats

BY_HEAD = "batch time heads _"


def split_heads(x: Float[Array, "B T H*D"], heads: int) -> Float[Array, "B T H D"]:
    sharding.check_divisible("the number of heads", [heads], "heads")
    return x.reshape(*x.shape[:2], heads, -1, out_sharding=sharding.out_sharding(BY_HEAD))


def merge_heads(x: Float[Array, "B T H D"]) -> Float[Array, "B T H*D"]:
    return x.reshape(*x.shape[:2], -1, out_sharding=sharding.out_sharding("batch time heads"))


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    context: Context,
    cache: list[History] | None = None,
    scale: float | None = None,
) -> tuple[Float[Array, "B T H V"], list[History] | None, Stats]:
    """Causal attention within documents, or in decoding over a `kv_cache`.

    Each of the G key heads serves H / G adjacent query heads. `scale` is D ** -0.5 by default.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if cache is None:
        y, stats = attend(q, k, v, context, scale)
        return y, None, stats
    keys, values = cache[0].extended(k, context), cache[1].extended(v, context)
    return attend_to_history(q, keys, values, context, scale), [keys, values], {}


def kv_cache(
    rows: int, length: int, heads: int, key_dim: int, value_dim: int, dtype: DTypeLike
) -> list[History]:
    """Return the empty cache that `attention` takes."""
    return [History.empty(rows, length, heads, dim, dtype) for dim in (key_dim, value_dim)]


def attend(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    context: Context,
    scale: float,
    causal: bool = True,
) -> tuple[Float[Array, "B T H V"], Stats]:
    """Attend within documents, and report each head's maximum logit for QK-Clip."""

    def local(q: Array, k: Array, v: Array, segment_ids: Array) -> tuple[Array, Array]:
        run = functools.partial(
            pallas_kernels.attention, scale=scale, causal=causal, segment_ids=segment_ids
        )
        split = sharding.shard_count("time") > 1
        out, max_logits = _ulysses(run, q, k, v) if split else run(q, k, v)
        return out, max_logits[None]

    out, by_shard = sharding.on_shards(
        local,
        *((x, BY_HEAD) for x in (q, k, v)),
        (context.segment_ids, "batch _"),
        out=(BY_HEAD, "batch heads"),
    )
    return out, {"max_logit": Stat(sharding.place(by_shard.max(0), "_"), "max")}


def _ulysses(
    run: Callable[..., tuple[Array, Array]],
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    """Ulysses context parallelism (arXiv 2309.14509): all-to-all from sequence to head shards.

    Each device then has an equal share of the causal triangle. Empty heads pad an uneven split.
    """
    shards, heads = sharding.shard_count("time"), q.shape[2]
    if k.shape[2] % shards:
        k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))

    def to_head_shards(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % shards), (0, 0)))
        return jax.lax.all_to_all(x, "context", 2, 1, tiled=True)

    out, max_logits = run(to_head_shards(q), to_head_shards(k), to_head_shards(v))
    out = jax.lax.all_to_all(out, "context", 1, 2, tiled=True)
    return out[:, :, :heads], jax.lax.all_gather(max_logits, "context", tiled=True)[:heads]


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
