"""The Kimi Delta Attention layer (Kimi Linear, arXiv 2510.26692, section 4)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from kimijax.layers.base import Activations, Cache, Context, Mixer, MixerConfig
from kimijax.layers.heads import merge_heads, split_heads
from kimijax.layers.norm import l2_norm, rms_norm
from kimijax.layers.recurrent import delta_rule, short_conv
from kimijax.params import Init, Role, gain, linear, parameter
from kimijax.stats import Stats


class KDAConfig(MixerConfig):
    """`head_dim` is the size of keys and of values, and the rank of both gates."""

    kind: str = "kda"
    heads: PositiveInt = 16
    head_dim: PositiveInt = 128
    conv_size: PositiveInt = 4

    grows_with_width: ClassVar = ("heads",)

    def splittable_heads(self) -> int:
        return self.heads

    def build(self, width: int, norm_eps: float, init: Init) -> "KDA":
        return KDA(self, width, norm_eps, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        inner = self.heads * self.head_dim
        gates = 2 * self.head_dim * (width + inner) + width * self.heads
        weights = 4 * width * inner + gates + 3 * self.conv_size * inner
        state = 3 * inner * self.head_dim  # predict the value, write the error, read the output
        return 2 * (weights + state)


def _draw_a_log(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(rng.uniform(1, 16, shape))


def _draw_dt_bias(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Its softplus is log-uniform between 0.001 and 0.1."""
    return np.log(np.expm1(10 ** rng.uniform(-3, -1, shape)))


class KDA(Mixer):
    def __init__(self, config: KDAConfig, width: int, norm_eps: float, init: Init) -> None:
        self.config, self.norm_eps = config, norm_eps
        heads, rank, inner = config.heads, config.head_dim, config.heads * config.head_dim
        self.q, self.k, self.v = (init.matrix((width, inner), "embed heads") for _ in range(3))
        self.q_conv, self.k_conv, self.v_conv = (
            init.normal((config.conv_size, inner), Role("filter", "_ heads")) for _ in range(3)
        )
        self.decay_down = init.matrix((width, rank), "embed _")
        self.decay_up = init.matrix((rank, inner), "rank heads")
        self.a_log = parameter((heads,), Role("other", "heads"), _draw_a_log)
        self.dt_bias = parameter((inner,), Role("other", "heads"), _draw_dt_bias)
        self.beta = init.matrix((width, heads), "embed heads")
        self.gate_down = init.matrix((width, rank), "embed _")
        self.gate_up = init.matrix((rank, inner), "rank heads")
        self.out_norm = gain(config.head_dim)
        self.out = init.matrix((inner, width), "heads embed")

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        heads = self.config.heads
        q = l2_norm(self._feature(x, self.q, self.q_conv, context))
        k = l2_norm(self._feature(x, self.k, self.k_conv, context))
        v = self._feature(x, self.v, self.v_conv, context)
        step = linear(linear(x, self.decay_down), self.decay_up) + self.dt_bias[...]
        g = -jnp.exp(self.a_log[...])[:, None] * split_heads(jax.nn.softplus(step), heads)
        beta = jax.nn.sigmoid(linear(x, self.beta).astype(jnp.float32))
        y = delta_rule(q, k, v, g, beta, context)
        gate = jax.nn.sigmoid(linear(linear(x, self.gate_down), self.gate_up))
        y = gate * merge_heads(rms_norm(y, self.out_norm, self.norm_eps))
        return linear(y, self.out), cache, {}

    def _feature(
        self, x: Activations, weight: nnx.Param, taps: nnx.Param, context: Context
    ) -> Float[Array, "B T H D"]:
        y = short_conv(linear(x, weight), taps[...], context.positions)
        return split_heads(jax.nn.silu(y), self.config.heads)
