"""The Kimi Delta Attention layer (Kimi Linear, arXiv 2510.26692, section 4)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from pydantic import PositiveInt

from kimijax import sharding
from kimijax.layers.base import Activations, Cache, Context, Mixer, MixerConfig
from kimijax.layers.mixers.attention import merge_heads, split_heads
from kimijax.layers.mixers.delta_rule import STATE, continued_conv, continued_delta_rule, delta_rule
from kimijax.layers.norm import l2_norm, rms_norm
from kimijax.layers.stats import Stats
from kimijax.params import Init, Role, gain, linear, parameter

Channels = Float[Array, "B T H*D"]
Tails = list[Float[Array, "B taps-1 H*D"] | None]
_NO_TAILS: Tails = [None] * 3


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

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    def flops_per_token(self, width: int, seq_len: int) -> float:
        gates = self._decay_weights(width) + self._gate_weights(width) + width * self.heads
        weights = 4 * width * self.inner + gates + 3 * self.conv_size * self.inner
        state = 3 * self.inner * self.head_dim  # predict the value, write the error, read
        return 2 * (weights + state)

    def _decay_weights(self, width: int) -> int:
        return self.head_dim * (width + self.inner)

    def _gate_weights(self, width: int) -> int:
        return self.head_dim * (width + self.inner)


def _draw_a_log(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(rng.uniform(1, 16, shape))


def draw_dt_bias(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Its softplus is log-uniform between 0.001 and 0.1."""
    return np.log(np.expm1(10 ** rng.uniform(-3, -1, shape)))


class KDA(Mixer):
    """A variant replaces the methods that declare and apply its convolutions, decay or gate."""

    def __init__(self, config: KDAConfig, width: int, norm_eps: float, init: Init) -> None:
        self.config, self.norm_eps = config, norm_eps
        self.q, self.k, self.v = (
            init.matrix((width, config.inner), "embed heads", per_head=(config.head_dim,))
            for _ in range(3)
        )
        self.a_log = parameter((config.heads,), Role("other", "heads"), _draw_a_log)
        self.beta = init.matrix((width, config.heads), "embed heads")
        self.out_norm = gain(config.head_dim)
        self.out = init.matrix((config.inner, width), "heads embed")
        self._declare_convolutions(init)
        self._declare_decay(width, init)
        self._declare_gate(width, init)

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        state, tails = cache or (None, _NO_TAILS)
        qkv = [linear(x, w) for w in (self.q, self.k, self.v)]
        features, tails = self._convolved(qkv, context, tails)
        q, k, v = (split_heads(jax.nn.silu(z), self.config.heads) for z in features)
        beta = jax.nn.sigmoid(linear(x, self.beta).astype(jnp.float32))
        g, g_min = self._log_decay(x)
        inputs = l2_norm(q), l2_norm(k), v, g, beta, context, g_min
        if state is None:
            y = delta_rule(*inputs)
        else:
            y, state = continued_delta_rule(*inputs, state)
            cache = state, tails
        y = merge_heads(rms_norm(y, self.out_norm, self.norm_eps))
        return linear(self._gated(y, x), self.out), cache, {}

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> tuple[Array, Tails]:
        """The state, and the last inputs of each convolution. Neither grows."""
        c = self.config
        state = jnp.zeros((rows, c.heads, c.head_dim, c.head_dim), jnp.float32)
        tail = jnp.zeros((rows, max(c.conv_size - 1, 0), c.inner), dtype)
        return sharding.place(state, STATE), [sharding.place(tail, "batch _ heads")] * 3

    def _declare_convolutions(self, init: Init) -> None:
        shape = self.config.conv_size, self.config.inner
        self.q_conv, self.k_conv, self.v_conv = (
            init.normal(shape, Role("filter", "_ heads")) for _ in range(3)
        )

    def _convolved(
        self, qkv: list[Channels], context: Context, tails: Tails
    ) -> tuple[list[Channels], Tails]:
        inputs = zip(qkv, (self.q_conv, self.k_conv, self.v_conv), tails, strict=True)
        results = [continued_conv(z, taps[...], context, tail) for z, taps, tail in inputs]
        return [z for z, _ in results], [tail for _, tail in results]

    def _declare_decay(self, width: int, init: Init) -> None:
        c = self.config
        self.decay_down = init.matrix((width, c.head_dim), "embed _")
        self.decay_up = init.matrix((c.head_dim, c.inner), "rank heads")
        self.dt_bias = parameter((c.inner,), Role("other", "heads"), draw_dt_bias)

    def _log_decay(self, x: Activations) -> tuple[Float[Array, "B T H ..."], float | None]:
        """With its lower bound, if it has one."""
        return -jnp.exp(self.a_log[...])[:, None] * jax.nn.softplus(self._decay_input(x)), None

    def _decay_input(self, x: Activations) -> Float[Array, "B T H D"]:
        z = linear(linear(x, self.decay_down), self.decay_up) + self.dt_bias[...]
        return split_heads(z, self.config.heads)

    def _declare_gate(self, width: int, init: Init) -> None:
        self.gate_down = init.matrix((width, self.config.head_dim), "embed _")
        self.gate_up = init.matrix((self.config.head_dim, self.config.inner), "rank heads")

    def _gated(self, y: Channels, x: Activations) -> Channels:
        return jax.nn.sigmoid(linear(linear(x, self.gate_down), self.gate_up)) * y
