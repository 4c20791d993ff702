"""What multi-head mixers share: the head axis, and softmax attention across a mesh."""

from jaxtyping import Array, Float

import pallas_kernels
from kimijax import sharding
from kimijax.layers.base import Context
from kimijax.stats import Stat, Stats

WHOLE_SEQUENCES = "batch _ mixer_heads _"


def split_heads(x: Float[Array, "B T H*D"], heads: int) -> Float[Array, "B T H D"]:
    sharding.check_divisible("the number of heads", [heads], "mixer_heads")
    return x.reshape(*x.shape[:2], heads, -1, out_sharding=sharding.spec("batch time heads _"))


def merge_heads(x: Float[Array, "B T H D"]) -> Float[Array, "B T H*D"]:
    x = sharding.place(x, "batch time heads _")
    return x.reshape(*x.shape[:2], -1, out_sharding=sharding.spec("batch time heads"))


def attend(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    context: Context,
    scale: float,
) -> tuple[Float[Array, "B T H*V"], Stats]:
    """Causal attention within documents, reporting each head's largest logit."""

    def local(q: Array, k: Array, v: Array, segment_ids: Array) -> tuple[Array, Array]:
        out, max_logits = pallas_kernels.attention(q, k, v, scale, segment_ids=segment_ids)
        return out, max_logits[None]

    out, by_shard = sharding.on_shards(
        local,
        *((x, WHOLE_SEQUENCES) for x in (q, k, v)),
        (context.segment_ids, "batch _"),
        out=(WHOLE_SEQUENCES, "batch mixer_heads"),
    )
    return merge_heads(out), {"max_logit": Stat(sharding.place(by_shard, "_ _").max(0), "max")}


def attention_flops(heads: int, key_dim: int, value_dim: int, seq_len: int) -> float:
    """Per token, counting only the pairs that a causal mask leaves visible."""
    return 2 * heads * (key_dim + value_dim) * (seq_len + 1) / 2
