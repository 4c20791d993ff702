"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434), as Kimi's models use it."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from pydantic import PositiveInt, SerializeAsAny, model_validator

from kimijax import sharding
from kimijax.config.base import added
from kimijax.layers.base import Activations, Cache, Context, Mixer, MixerConfig
from kimijax.layers.cache import History
from kimijax.layers.mixers.attention import (
    BY_HEAD,
    attend,
    attention_flops,
    merge_heads,
    split_heads,
)
from kimijax.layers.mixers.cached_attention import attend_to_history
from kimijax.layers.norm import rms_norm
from kimijax.layers.rope import RoPEConfig, RotaryConfig
from kimijax.layers.stats import Stats
from kimijax.params import Clip, Init, for_shards, gain, linear

LATENT_EPS = 1e-6  # the released models use this whatever their other norms use


class MLAConfig(MixerConfig):
    """A head's key is `content_dim` channels of its own, then `shared_dim` common to all heads.

    Only the shared channels rotate. With `rope: null` (NoPE) they remain, unrotated. Neighbours
    rotate as a pair if `interleaved`, and otherwise the two halves do.
    """

    kind: str = "mla"
    heads: PositiveInt = 16
    q_rank: PositiveInt | None = None
    kv_rank: PositiveInt = 512
    content_dim: PositiveInt = 128
    shared_dim: PositiveInt = 64
    value_dim: PositiveInt = 128
    rope: SerializeAsAny[RotaryConfig] | None = RoPEConfig()
    interleaved: bool = added(True)

    grows_with_width: ClassVar = ("heads", "q_rank", "kv_rank")

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.rope and self.shared_dim % 2:
            raise ValueError("RoPE rotates pairs of channels. Make shared_dim even.")
        return self

    @property
    def key_dim(self) -> int:
        return self.content_dim + self.shared_dim

    @property
    def logit_scale(self) -> float:
        return self.key_dim**-0.5 * (self.rope.logit_gain() if self.rope else 1)

    def splittable_heads(self) -> int:
        return self.heads

    def build(self, width: int, norm_eps: float, init: Init) -> "MLA":
        return MLA(self, width, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        weights = (
            width * (self.q_rank or 0)
            + (self.q_rank or width) * self.heads * self.key_dim
            + width * (self.kv_rank + self.shared_dim)
            + self.kv_rank * self.heads * (self.content_dim + self.value_dim)
            + self.heads * self.value_dim * width
        )
        return 2 * weights + attention_flops(self.heads, self.key_dim, self.value_dim, seq_len)


class MLA(Mixer):
    def __init__(self, config: MLAConfig, width: int, init: Init) -> None:
        self.config = c = config
        # Kimi K2, section 2.1: the shared key serves every head, so its query takes the whole clip.
        q_clip = Clip(((c.content_dim, 0.5), (c.shared_dim, 1.0)))
        kv_clip = Clip(((c.content_dim, 0.5), (c.value_dim, 0.0)))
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

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        c = self.config
        q = rms_norm(linear(x, self.q_down), self.q_norm, LATENT_EPS) if c.q_rank else x
        q = split_heads(linear(q, self.q), c.heads)
        latent, k_shared = jnp.split(linear(x, self.kv_down), [c.kv_rank], axis=-1)
        latent, k_shared = rms_norm(latent, self.kv_norm, LATENT_EPS), k_shared[:, :, None]
        if c.rope:
            q_content, q_shared = jnp.split(q, [c.content_dim], axis=-1)
            q_shared = c.rope.rotate(q_shared, context.positions, interleaved=c.interleaved)
            k_shared = c.rope.rotate(k_shared, context.positions, interleaved=c.interleaved)
            q = jnp.concatenate([q_content, q_shared], axis=-1)
        if cache is not None:
            cache = cache.extended(jnp.concatenate([latent[:, :, None], k_shared], -1), context)
            return self._output(self._absorbed(q, cache, context), x), cache, {}
        kv = split_heads(linear(latent, self.kv_up), c.heads)
        k_content, v = jnp.split(kv, [c.content_dim], axis=-1)
        k_shared = jnp.broadcast_to(k_shared, (*q.shape[:3], c.shared_dim))
        k_shared = sharding.place(k_shared, BY_HEAD)
        k = jnp.concatenate([k_content, k_shared], axis=-1)
        y, stats = attend(q, k, v, context, c.logit_scale)
        return self._output(y, x), cache, stats

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> History:
        """Only the latent and the shared key, once for all heads."""
        return History.empty(rows, length, 1, self.config.kv_rank + self.config.shared_dim, dtype)

    def _absorbed(
        self, q: Float[Array, "B T H D"], history: History, context: Context
    ) -> Float[Array, "B T H*V"]:
        """Attention among the latents: the up-projection moves to the queries and the outputs."""
        c = self.config

        def by_head(up: Array) -> list[Array]:
            up = up.reshape(c.kv_rank, -1, c.content_dim + c.value_dim)
            return jnp.split(up, [c.content_dim], axis=-1)

        def into_latent(q: Array, up: Array) -> Array:
            content, shared = jnp.split(q, [c.content_dim], axis=-1)
            content = jnp.einsum("bthd,rhd->bthr", content, by_head(up)[0])
            return jnp.concatenate([content, shared], axis=-1)

        def out_of_latent(y: Array, up: Array) -> Array:
            return jnp.einsum("bthr,rhv->bthv", y[..., : c.kv_rank], by_head(up)[1])

        up = for_shards(self.kv_up, q.dtype)
        q = sharding.on_shards(into_latent, (q, BY_HEAD), up, out=BY_HEAD)
        y = attend_to_history(q, history, history, context, c.logit_scale)
        return merge_heads(sharding.on_shards(out_of_latent, (y, BY_HEAD), up, out=BY_HEAD))

    def _output(self, y: Float[Array, "B T H*V"], x: Activations) -> Activations:
        return linear(y, self.out)


class GatedMLAConfig(MLAConfig):
    """Kimi K3's (arXiv 2607.24653, equation 7): the input gates each channel of each head."""

    kind: str = "gated_mla"

    def build(self, width: int, norm_eps: float, init: Init) -> "GatedMLA":
        return GatedMLA(self, width, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return super().flops_per_token(width, seq_len) + 2 * width * self.heads * self.value_dim


class GatedMLA(MLA):
    def __init__(self, config: GatedMLAConfig, width: int, init: Init) -> None:
        super().__init__(config, width, init)
        self.gate = init.matrix((width, config.heads * config.value_dim), "embed heads")

    def _output(self, y: Float[Array, "B T H*V"], x: Activations) -> Activations:
        return linear(jax.nn.sigmoid(linear(x, self.gate)) * y, self.out)
