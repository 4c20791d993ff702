"""Differential attention (Differential Transformer, arXiv 2410.05258, section 2.1).

Adjacent heads form a pair. It subtracts one softmax from the other, over values twice as wide:

    y = (1 - lambda_init) RMSNorm((softmax(Q_1 K_1^T) - lambda softmax(Q_2 K_2^T)) V)
    lambda = exp(a_1 . b_1) - exp(a_2 . b_2) + lambda_init,  lambda_init = 0.8 - 0.6 exp(-0.3 depth)

`heads` counts softmaxes, so the matrices are those of a `gqa` with as many heads. The cache holds
each value twice. Switch it on with `model.pattern: [differential_attention]`.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from pydantic import Field, PositiveInt

from kimijax import layers
from kimijax.params import Clip, Init, Role, gain, linear


class DifferentialAttentionConfig(layers.MixerConfig):
    kind: str = "differential_attention"
    heads: PositiveInt = Field(4, multiple_of=2)
    head_dim: PositiveInt = 16
    rope: layers.RoPEConfig = layers.RoPEConfig()

    grows_with_width = ("heads",)

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Mixer:
        return DifferentialAttention(self, width, norm_eps, init)

    def splittable_heads(self) -> int:
        return self.heads // 2

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * self.heads * self.head_dim * (4 * width + 3 * (seq_len + 1) / 2)


class DifferentialAttention(layers.Mixer):
    def __init__(
        self, config: DifferentialAttentionConfig, width: int, norm_eps: float, init: Init
    ) -> None:
        self.config = c = config
        inner, head, clip = c.heads * c.head_dim, (c.head_dim,), Clip(((c.head_dim, 0.5),))
        self.q, self.k = (init.matrix((width, inner), "embed heads", clip, head) for _ in range(2))
        self.v = init.matrix((width, inner), "embed heads", per_head=(2 * c.head_dim,))
        self.out = init.matrix((inner, width), "heads embed")
        self.lambda_a, self.lambda_b = (
            Init(std=0.1).normal((2, c.head_dim), Role("other")) for _ in range(2)
        )
        self.out_norm, self.norm_eps = gain(2 * c.head_dim), norm_eps

    def __call__(
        self, x: layers.Activations, context: layers.Context, cache: layers.Cache = None
    ) -> tuple[layers.Activations, layers.Cache, layers.Stats]:
        c, pairs = self.config, self.config.heads // 2
        q, k = (layers.split_heads(linear(x, w), c.heads) for w in (self.q, self.k))
        q, k = (c.rope.rotate(z, context.positions, interleaved=False) for z in (q, k))
        v = layers.split_heads(linear(x, self.v), pairs)
        v = regrouped(jnp.concatenate([v, v], axis=-1), c.heads)  # a copy for each head of a pair
        y, cache, stats = layers.attention(q, k, v, context, cache)

        lambda_init = 0.8 - 0.6 * jnp.exp(-0.3 * context.depth)
        plus, minus = jnp.exp(jnp.sum(self.lambda_a[...] * self.lambda_b[...], axis=-1))
        lambda_ = plus - minus + lambda_init
        first, second = jnp.split(regrouped(y, pairs).astype(jnp.float32), 2, axis=-1)
        y = layers.rms_norm(first - lambda_ * second, self.out_norm, self.norm_eps)
        y = layers.merge_heads((1 - lambda_init) * y).astype(x.dtype)
        return linear(y, self.out), cache, stats | {"lambda": layers.Stat(lambda_, "mean")}

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> layers.Cache:
        c = self.config
        return layers.kv_cache(rows, length, c.heads, c.head_dim, 2 * c.head_dim, dtype)


def regrouped(x: jax.Array, heads: int) -> jax.Array:
    return layers.split_heads(layers.merge_heads(x), heads)
