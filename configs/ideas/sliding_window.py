"""Sliding-window attention, as a token mixer from outside the package. See docs/extending.md."""

import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from kimijax import layers
from kimijax.params import Init, linear
from kimijax.sharding import on_shards


class SlidingWindowConfig(layers.MixerConfig):
    """Each token attends to the last `window` tokens of its document, itself included."""

    kind: str = "sliding_window"
    window: PositiveInt = 16
    heads: PositiveInt = 4
    head_dim: PositiveInt = 16

    grows_with_width = ("heads",)

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Mixer:
        return SlidingWindow(self, width, init)

    def splittable_heads(self) -> int:
        return self.heads

    def flops_per_token(self, width: int, seq_len: int) -> float:
        visible = sum(min(self.window, t + 1) for t in range(seq_len)) / seq_len
        return 2 * self.heads * self.head_dim * (4 * width + 2 * visible)


class SlidingWindow(layers.Mixer):
    def __init__(self, config: SlidingWindowConfig, width: int, init: Init) -> None:
        self.config, inner = config, config.heads * config.head_dim
        self.q, self.k, self.v = (init.matrix((width, inner), "embed heads") for _ in range(3))
        self.out = init.matrix((inner, width), "heads embed")

    def __call__(
        self, x: layers.Activations, context: layers.Context, cache: layers.Cache = None
    ) -> tuple[layers.Activations, layers.Cache, layers.Stats]:
        heads, rope = self.config.heads, layers.RoPEConfig()
        q, k, v = (layers.split_heads(linear(x, w), heads) for w in (self.q, self.k, self.v))
        q, k = (rope.rotate(z, context.positions, interleaved=False) for z in (q, k))
        if cache is not None:  # decoding: the keys and values of the last few tokens go in front
            k, k_tail = layers.carry_over(cache[0], k, context)
            v, v_tail = layers.carry_over(cache[1], v, context)
            cache = [k_tail, v_tail]
        whole = "batch _ heads _"  # a device gets some rows and heads, but all of their time
        inputs = (q, whole), (k, whole), (v, whole), (context.positions, "batch _")
        y = on_shards(self.attend, *inputs, out=whole)
        return linear(layers.merge_heads(y), self.out), cache, {}

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
        index = jnp.arange(k.shape[1])
        back = index[-q.shape[1] :, None] - index
        in_window = (back >= 0) & (back < self.config.window)
        in_document = back <= positions[:, None, :, None]
        return jax.nn.dot_product_attention(q, k, v, mask=in_window & in_document)

    def init_cache(self, rows: int, length: int, dtype: jax.typing.DTypeLike) -> layers.Cache:
        c = self.config
        return [jnp.zeros((rows, c.window - 1, c.heads, c.head_dim), dtype)] * 2
