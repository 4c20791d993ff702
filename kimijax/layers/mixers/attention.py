"""Softmax attention on a mesh, with tensor parallelism over heads and context parallelism."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.layers.stats import Stat, Stats

BY_HEAD = "batch time heads _"


def split_heads(x: Float[Array, "B T H*D"], heads: int) -> Float[Array, "B T H D"]:
    sharding.check_divisible("the number of heads", [heads], "heads")
    return x.reshape(*x.shape[:2], heads, -1, out_sharding=sharding.spec(BY_HEAD))


def merge_heads(x: Float[Array, "B T H D"]) -> Float[Array, "B T H*D"]:
    return x.reshape(*x.shape[:2], -1, out_sharding=sharding.spec("batch time heads"))


def attend(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    context: Context,
    scale: float,
    causal: bool = True,
) -> tuple[Float[Array, "B T H*V"], Stats]:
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
    return merge_heads(out), {"max_logit": Stat(sharding.place(by_shard.max(0), "_"), "max")}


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
