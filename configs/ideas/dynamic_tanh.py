"""Dynamic Tanh (Transformers without Normalization, arXiv 2503.10622), in place of every norm:

    y = gain * tanh(alpha x) + bias,  where alpha is a learned number

No norm is left to enlarge the small initial embeddings, so the paper's language models multiply
them by a learned number that starts at sqrt(width). They also start alpha higher before attention
than elsewhere, while here it has one initial value. Switch both parts on with
`model: {norm: dynamic_tanh, embedding: scaled_embedding}`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveFloat

from kimijax import layers
from kimijax.params import Init, Role, parameter, zeros


class DynamicTanhConfig(layers.NormConfig):
    kind: str = "dynamic_tanh"
    alpha: PositiveFloat = 0.5

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Norm:
        return DynamicTanh(self.alpha, width)


class DynamicTanh(layers.Norm):
    def __init__(self, alpha: float, width: int) -> None:
        self.alpha = parameter((1,), Role("other"), lambda rng, shape: np.full(shape, alpha))
        self.bias = parameter((width,), Role("other"), zeros)

    def __call__(
        self, x: layers.Activations, gain: jax.Array, context: layers.Context
    ) -> tuple[layers.Activations, layers.Stats]:
        y = layers.fused(dynamic_tanh, x, self.alpha[...], gain, self.bias[...])
        return y, {"alpha": layers.Stat(self.alpha[...][0], "mean")}


def dynamic_tanh(x: jax.Array, alpha: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    return gain * jnp.tanh(alpha * x) + bias


class ScaledEmbeddingConfig(layers.EmbeddingConfig):
    kind: str = "scaled_embedding"

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Embedding:
        return ScaledEmbedding(width)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 0


class ScaledEmbedding(layers.Embedding):
    def __init__(self, width: int) -> None:
        self.scale = parameter((1,), Role("other"), lambda rng, shape: np.full(shape, width**0.5))

    def __call__(
        self, x: layers.Activations, context: layers.Context
    ) -> tuple[layers.Activations, layers.Stats]:
        return (self.scale[...] * x).astype(x.dtype), {}
