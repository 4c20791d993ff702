"""RoPE's frequencies, and two ways to stretch them over longer contexts."""

import math
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from pydantic import Field, PositiveFloat, PositiveInt

from kimijax.config.base import Component

if TYPE_CHECKING:
    import jax


class RotaryConfig(Component):
    """A choice of frequencies. The mixer decides which dimensions form a pair."""

    theta: float = Field(10_000.0, gt=1)

    def frequencies(self, dim: int) -> Float[np.ndarray, " dim/2"]:
        return self.theta ** (-np.arange(0, dim, 2) / dim)

    def amplitude(self) -> float:
        """Return the factor on cosine and sine."""
        return 1.0

    def logit_gain(self) -> float:
        """Return the factor on the whole of MLA's logit, the unrotated part included."""
        return 1.0

    def rotate(self, x: "jax.Array", positions: "jax.Array", *, interleaved: bool) -> "jax.Array":
        """Rotate `x` [B, T, H, D] by its `positions` [B, T]."""
        from kimijax.layers.rope import apply_rope, cos_sin

        angles = positions[..., None, None] * self.frequencies(x.shape[-1]).astype(np.float32)
        return apply_rope(x, cos_sin(angles, self.amplitude()), interleaved=interleaved)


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
