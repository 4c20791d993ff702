"""Gated linear units: how a feed-forward joins its gate and up projections."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from kimijax.config.base import Config

Hidden = Float[Array, "... hidden"]
GLU = Callable[[Hidden, Hidden], Hidden]


def swiglu(gate: Hidden, up: Hidden) -> Hidden:
    """arXiv 2002.05202."""
    return jax.nn.silu(gate) * up


@dataclasses.dataclass(frozen=True)
class SiTUGLU:
    """SwiGLU with both of its linear factors softly capped (arXiv 2607.24653, equation 12)."""

    gate_cap: float
    up_cap: float

    def __call__(self, gate: Hidden, up: Hidden) -> Hidden:
        a, u = gate.astype(jnp.float32), up.astype(jnp.float32)
        y = _capped(a, self.gate_cap) * jax.nn.sigmoid(a) * _capped(u, self.up_cap)
        return y.astype(up.dtype)


def _capped(x: Hidden, cap: float) -> Hidden:
    return cap * jnp.tanh(x / cap)


class WithSiTU(Config):
    """Put first among the bases of a feed-forward's config, it replaces SwiGLU."""

    gate_cap: PositiveFloat = 4.0
    up_cap: PositiveFloat = 25.0

    def glu(self) -> GLU:
        return SiTUGLU(self.gate_cap, self.up_cap)
