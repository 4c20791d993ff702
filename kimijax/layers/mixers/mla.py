"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434), as Kimi's models use it."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kimijax import sharding
from kimijax.config.mixers import MLAConfig
from kimijax.layers.base import Activations, Cache, Context, Mixer
from kimijax.layers.cache import History
from kimijax.layers.mixers.attention import (
    BY_HEAD,
    attend_to_history,
    attention,
    kv_cache,
    merge_heads,
    split_heads,
)
from kimijax.layers.norm import rms_norm
from kimijax.layers.stats import Stats
from kimijax.params import Clip, Init, for_shards, gain, linear

LATENT_EPS = 1e-6  # the released models use this whatever their other norms use


class MLA(Mixer):
    """Attention whose keys and values are decompressed from one small latent for each token:

        c_q = RMSNorm(W_DQ x)                  [q_nope, q_rope] = W_UQ c_q       (for each head)
        [c, k_rope] = W_DKV x                  [k_nope, v] = W_UKV RMSNorm(c)    (for each head)
        q = [q_nope, RoPE(q_rope)]             k = [k_nope, RoPE(k_rope)]
        y = W_O softmax(q k^T / sqrt(key_dim)) v

    All heads share k_rope. Without `q_rank`, c_q is x. YaRN also scales the logits. Kimi K3
    multiplies the attention's output by sigmoid(W_gate x).
    """

    def __init__(self, config: MLAConfig, width: int, init: Init) -> None:
        self.config = c = config
        # QK-Clip (Kimi K2, section 2.1): k_rope serves every head, so q_rope takes the whole clip.
        q_clip: Clip | None = Clip(((c.content_dim, 0.5), (c.shared_dim, 1.0)))
        kv_clip: Clip | None = Clip(((c.content_dim, 0.5), (c.value_dim, 0.0)))
        if c.qk_norm:  # A norm would undo the clip.
            self.q_head_norm, self.k_head_norm = gain(c.key_dim), gain(c.key_dim)
            q_clip = kv_clip = None
        if c.q_rank:
            self.q_down = init.matrix((width, c.q_rank), "embed _")
            self.q_norm = gain(c.q_rank)
        q_layout = "rank heads" if c.q_rank else "embed heads"
        q_head, kv_head = (c.key_dim,), (c.content_dim, c.value_dim)
        self.q = init.matrix((c.q_rank or width, c.heads * c.key_dim), q_layout, q_clip, q_head)
        self.kv_down = init.matrix((width, c.kv_rank + c.shared_dim), "embed _")
        self.kv_norm = gain(c.kv_rank)
        self.kv_up = init.matrix(
            (c.kv_rank, c.heads * sum(kv_head)), "rank heads", kv_clip, kv_head
        )
        self.out = init.matrix((c.heads * c.value_dim, width), "heads embed")
        if c.output_gate:
            self.gate = init.matrix((width, c.heads * c.value_dim), "embed heads")

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        c = self.config
        q = rms_norm(linear(x, self.q_down), self.q_norm, LATENT_EPS) if c.q_rank else x
        q = split_heads(linear(q, self.q), c.heads)
        latent, k_rope = jnp.split(linear(x, self.kv_down), [c.kv_rank], axis=-1)
        latent, k_rope = rms_norm(latent, self.kv_norm, LATENT_EPS), k_rope[:, :, None]
        if c.qk_norm:
            k, v = self._decompressed(latent, k_rope)
            q = self._rotated(rms_norm(q, self.q_head_norm, LATENT_EPS), context)
            k = self._rotated(rms_norm(k, self.k_head_norm, LATENT_EPS), context)
            y, cache, stats = attention(q, k, v, context, cache, c.logit_scale)
        elif cache is None:
            k, v = self._decompressed(latent, self._rotated(k_rope, context))
            y, _, stats = attention(self._rotated(q, context), k, v, context, None, c.logit_scale)
        else:
            entry = jnp.concatenate([latent[:, :, None], self._rotated(k_rope, context)], -1)
            cache = cache.extended(entry, context)
            y, stats = self._absorbed_attention(self._rotated(q, context), cache, context), {}
        y = merge_heads(y)
        if c.output_gate:
            y = jax.nn.sigmoid(linear(x, self.gate)) * y
        return linear(y, self.out), cache, stats

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        """Without QK-norm, the KV cache holds only the latent and k_rope, once for all heads."""
        c = self.config
        if c.qk_norm:
            return kv_cache(rows, length, c.heads, c.key_dim, c.value_dim, dtype)
        return History.empty(rows, length, 1, c.kv_rank + c.shared_dim, dtype)

    def _decompressed(
        self, latent: Float[Array, "B T rank"], k_rope: Float[Array, "B T 1 R"]
    ) -> tuple[Float[Array, "B T H D"], Float[Array, "B T H V"]]:
        c = self.config
        kv = split_heads(linear(latent, self.kv_up), c.heads)
        k_nope, v = jnp.split(kv, [c.content_dim], axis=-1)
        k_rope = sharding.place(jnp.broadcast_to(k_rope, (*kv.shape[:3], c.shared_dim)), BY_HEAD)
        return jnp.concatenate([k_nope, k_rope], -1), v

    def _rotated(self, x: Float[Array, "B T H D"], context: Context) -> Float[Array, "B T H D"]:
        """Apply RoPE to the last `shared_dim` channels."""
        if not (c := self.config).rope:
            return x
        if x.shape[-1] == c.shared_dim:
            return c.rope.rotate(x, context.positions, interleaved=c.interleaved)
        content, shared = jnp.split(x, [c.content_dim], axis=-1)
        return jnp.concatenate([content, self._rotated(shared, context)], axis=-1)

    def _absorbed_attention(
        self, q: Float[Array, "B T H D"], history: History, context: Context
    ) -> Float[Array, "B T H V"]:
        """Decode among the cached latents, with W_UKV absorbed into the queries and outputs."""
        c = self.config

        def by_head(up: Array) -> list[Array]:
            up = up.reshape(c.kv_rank, -1, c.content_dim + c.value_dim)
            return jnp.split(up, [c.content_dim], axis=-1)

        def into_latent(q: Array, up: Array) -> Array:
            q_nope, q_rope = jnp.split(q, [c.content_dim], axis=-1)
            q_nope = jnp.einsum("bthd,rhd->bthr", q_nope, by_head(up)[0])
            return jnp.concatenate([q_nope, q_rope], axis=-1)

        def out_of_latent(y: Array, up: Array) -> Array:
            return jnp.einsum("bthr,rhv->bthv", y[..., : c.kv_rank], by_head(up)[1])

        up = for_shards(self.kv_up, q.dtype)
        q = sharding.on_shards(into_latent, (q, BY_HEAD), up, out=BY_HEAD)
        y = attend_to_history(q, history, history, context, c.logit_scale)
        return sharding.on_shards(out_of_latent, (y, BY_HEAD), up, out=BY_HEAD)
