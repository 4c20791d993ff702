"""Value embeddings, which modded-nanogpt derived from the value residual of arXiv 2410.17897.

Each attention layer looks up its token in a table of its own, and mixes that into its values:

    V = lambda_1 Table[token] + lambda_2 X W_v,  where each layer's lambdas start at 0.5

That adds many parameters and no FLOPs. Unlike in modded-nanogpt, no two layers share a table, and
the tables start and learn as the model's embedding does. The rest is the built-in `gqa` with a
`group_size` of 1. Switch it on with `model.pattern: [value_embeddings]`.
"""

import numpy as np
from jax.typing import DTypeLike
from pydantic import PositiveInt

from kimijax import layers
from kimijax.params import Clip, Init, Role, linear, parameter


class ValueEmbeddingsConfig(layers.MixerConfig):
    kind: str = "value_embeddings"
    heads: PositiveInt = 4
    head_dim: PositiveInt = 16
    rope: layers.RoPEConfig = layers.RoPEConfig()

    grows_with_width = ("heads",)

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Mixer:
        return ValueEmbeddings(self, width, init)

    def splittable_heads(self) -> int:
        return self.heads

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * self.heads * self.head_dim * (4 * width + seq_len + 1)


class ValueEmbeddings(layers.Mixer):
    def __init__(self, config: ValueEmbeddingsConfig, width: int, init: Init) -> None:
        self.config = c = config
        inner, head, clip = c.heads * c.head_dim, (c.head_dim,), Clip(((c.head_dim, 0.5),))
        self.q, self.k = (init.matrix((width, inner), "embed heads", clip, head) for _ in range(2))
        self.v = init.matrix((width, inner), "embed heads", per_head=head)
        self.out = init.matrix((inner, width), "heads embed")
        self.table = init.embedding(inner)
        self.lambdas = parameter((2,), Role("other"), lambda rng, shape: np.full(shape, 0.5))

    def __call__(
        self, x: layers.Activations, context: layers.Context, cache: layers.Cache = None
    ) -> tuple[layers.Activations, layers.Cache, layers.Stats]:
        c = self.config
        q, k, v = (layers.split_heads(linear(x, w), c.heads) for w in (self.q, self.k, self.v))
        q, k = (c.rope.rotate(z, context.positions, interleaved=False) for z in (q, k))
        rows = layers.split_heads(layers.lookup(self.table[...], context.tokens), c.heads)
        of_table, of_own = self.lambdas[...]
        v = (of_table * rows + of_own * v).astype(x.dtype)
        y, cache, stats = layers.attention(q, k, v, context, cache)
        return linear(layers.merge_heads(y), self.out), cache, stats

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> layers.Cache:
        c = self.config
        return layers.kv_cache(rows, length, c.heads, c.head_dim, c.head_dim, dtype)
