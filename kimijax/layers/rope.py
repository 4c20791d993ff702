"""Rotary positions (arXiv 2104.09864), and two ways to stretch them over longer contexts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field, PositiveFloat, PositiveInt

from kimijax.config.base import Component


class RotaryConfig(Component):
    """A choice of frequencies. Which channels pair up is the mixer's choice."""

    theta: float = Field(10_000.0, gt=1)

    def frequencies(self, dim: int) -> Float[np.ndarray, " dim/2"]:
        return self.theta ** (-np.arange(0, dim, 2) / dim)

    def amplitude(self) -> float:
        """Multiplies cosine and sine."""
        return 1.0

    def logit_gain(self) -> float:
        """Multiplies the whole of MLA's logit, the unrotated part too."""
        return 1.0

    def rotate(
        self, x: Float[Array, "B T H D"], positions: Int[Array, "B T"], *, interleaved: bool
    ) -> Float[Array, "B T H D"]:
        """Pair i is channels (2i, 2i + 1) if interleaved, and (i, i + D/2) if not."""
        angles = positions[..., None, None] * self.frequencies(x.shape[-1]).astype(np.float32)
        cos, sin = self.amplitude() * jnp.cos(angles), self.amplitude() * jnp.sin(angles)
        # Without the barrier, XLA computes these again for every head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
        pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
        a, b = jnp.unstack(x.reshape(*x.shape[:-1], *pairs), axis=axis)
        rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis)
        return rotated.reshape(x.shape).astype(x.dtype)


class RoPEConfig(RotaryConfig):
    kind: str = "rope"


class YaRNConfig(RotaryConfig):
    """YaRN (arXiv 2309.00071), with DeepSeek's two magnitude settings."""

    kind: str = "yarn"
    factor: float = Field(ge=1)
    original_length: PositiveInt = 4096
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: PositiveFloat = 1.0
    mscale_all_dim: float = Field(1.0, ge=0)

    def frequencies(self, dim: int) -> Float[np.ndarray, " dim/2"]:
        def pair_turning(times: float) -> float:
            return dim / 2 * math.log(self.original_length / (2 * math.pi * times), self.theta)

        low = max(math.floor(pair_turning(self.beta_fast)), 0)
        high = min(math.ceil(pair_turning(self.beta_slow)), dim - 1)
        slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)
        return super().frequencies(dim) * (1 - slowed + slowed / self.factor)

    def _magnitude(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(self.factor)

    def amplitude(self) -> float:
        return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)

    def logit_gain(self) -> float:
        return self._magnitude(self.mscale_all_dim) ** 2


class Llama3RoPEConfig(RotaryConfig):
    """Llama 3.1's rule: pairs that turn few times over the original length are slowed."""

    kind: str = "llama3"
    factor: float = Field(ge=1)
    original_length: PositiveInt = 8192
    low_turns: PositiveFloat = 1.0
    high_turns: PositiveFloat = 4.0

    def frequencies(self, dim: int) -> Float[np.ndarray, " dim/2"]:
        plain = super().frequencies(dim)
        turns = self.original_length * plain / (2 * math.pi)
        kept = np.interp(turns, [self.low_turns, self.high_turns], [0, 1])
        return plain * (kept + (1 - kept) / self.factor)
