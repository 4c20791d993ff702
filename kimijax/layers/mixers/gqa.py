"""Grouped-query attention (arXiv 2305.13245), as in Llama: the ordinary baseline."""

from jax.typing import DTypeLike

from kimijax.config.mixers import GQAConfig
from kimijax.layers.base import Activations, Cache, Context, Mixer
from kimijax.layers.cache import History
from kimijax.layers.mixers.attention import attention, kv_cache, merge_heads, split_heads
from kimijax.layers.norm import rms_norm
from kimijax.layers.stats import Stats
from kimijax.params import Clip, Init, gain, linear, linears


class GQA(Mixer):
    """y = W_o softmax(RoPE(W_q x) RoPE(W_k x)^T / sqrt(head_dim)) W_v x, for each query head."""

    def __init__(self, config: GQAConfig, width: int, norm_eps: float, init: Init) -> None:
        self.config = c = config
        # Shrinking a shared key would disturb its other heads, so the query takes the whole clip.
        halved, whole = Clip(((c.head_dim, 0.5),)), Clip(((c.head_dim, 1.0),))
        q_clip: Clip | None
        q_clip, k_clip = (halved, halved) if c.group_size == 1 else (whole, None)
        if c.qk_norm:  # A norm would undo the clip.
            self.q_head_norm, self.k_head_norm = gain(c.head_dim), gain(c.head_dim)
            self.norm_eps, q_clip, k_clip = norm_eps, None, None
        head = (c.head_dim,)
        self.q = init.matrix((width, c.heads * c.head_dim), "embed heads", q_clip, head)
        self.k = init.matrix((width, c.kv_heads * c.head_dim), "embed heads", k_clip, head)
        self.v = init.matrix((width, c.kv_heads * c.head_dim), "embed heads", per_head=head)
        self.out = init.matrix((c.heads * c.head_dim, width), "heads embed")

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        c = self.config
        heads = c.heads, c.kv_heads, c.kv_heads
        q, k, v = map(split_heads, linears(x, self.q, self.k, self.v), heads)
        if c.qk_norm:
            q = rms_norm(q, self.q_head_norm, self.norm_eps)
            k = rms_norm(k, self.k_head_norm, self.norm_eps)
        if c.rope:
            q, k = (c.rope.rotate(z, context.positions, interleaved=False) for z in (q, k))
        y, cache, stats = attention(q, k, v, context, cache)
        return linear(merge_heads(y), self.out), cache, stats

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> list[History]:
        c = self.config
        return kv_cache(rows, length, c.kv_heads, c.head_dim, c.head_dim, dtype)
