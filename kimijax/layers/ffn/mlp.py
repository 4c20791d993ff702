"""The dense feed-forward, and its gated activation."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimijax.layers.base import Activations, Context, FeedForward
from kimijax.layers.stats import Stats
from kimijax.params import Init, linear

Hidden = Float[Array, "... hidden"]


@dataclasses.dataclass(frozen=True)
class GLU:
    """SwiGLU (arXiv 2002.05202) or, given caps a and b, SiTU-GLU (arXiv 2607.24653, equation 12):

    SwiGLU(g, u) = g sigmoid(g) u        SiTU-GLU(g, u) = a tanh(g / a) sigmoid(g) b tanh(u / b)
    """

    caps: tuple[float, float] | None = None

    def __call__(self, gate: Hidden, up: Hidden) -> Hidden:
        if self.caps is None:
            return jax.nn.silu(gate) * up
        (a, b), g, u = self.caps, gate.astype(jnp.float32), up.astype(jnp.float32)
        return (a * jnp.tanh(g / a) * jax.nn.sigmoid(g) * (b * jnp.tanh(u / b))).astype(up.dtype)


SWIGLU = GLU()


class MLP(FeedForward):
    """y = W_down GLU(W_gate x, W_up x)."""

    def __init__(self, width: int, hidden: int, init: Init, glu: GLU = SWIGLU) -> None:
        self.glu = glu
        self.gate = init.matrix((width, hidden), "embed hidden")
        self.up = init.matrix((width, hidden), "embed hidden")
        self.down = init.matrix((hidden, width), "hidden embed")

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        return linear(self.glu(linear(x, self.gate), linear(x, self.up)), self.down), {}
