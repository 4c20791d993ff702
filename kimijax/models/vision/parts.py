"""The tower's two kinds of weight. Unlike the decoder's, both have biases."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from kimijax import sharding
from kimijax.params import Init, Role, gain, linear, parameter, zeros

NORM_EPS = 1e-5


class Dense(nnx.Module):
    def __init__(
        self, shape: tuple[int, int], layout: str, init: Init, per_head: tuple[int, ...] = ()
    ) -> None:
        self.weight = init.matrix(shape, layout, per_head=per_head)
        self.bias = parameter(shape[1:], Role("other", sharding.in_use(layout).split()[1]), zeros)

    def __call__(self, x: Float[Array, "R P in"]) -> Float[Array, "R P out"]:
        return linear(x, self.weight) + self.bias[...].astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight = gain(width)
        self.bias = parameter((width,), Role("other"), zeros)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        exact = x.astype(jnp.float32)
        centred = exact - exact.mean(-1, keepdims=True)
        normal = centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + NORM_EPS)
        return (self.weight[...] * normal + self.bias[...]).astype(x.dtype)
