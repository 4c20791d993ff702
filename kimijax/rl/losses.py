"""Kimi's two policy objectives. Neither has a value network or a fixed reference model."""

import abc
import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float
from pydantic import Field, NonNegativeFloat, PositiveFloat

from kimijax.config.base import Component

LogRatios = Float[Array, "B T"]
"""log pi - log pi_old of each sampled token, and 0 elsewhere. A row is one episode."""


class PolicyLoss(Component):
    """A sum and its divisor, kept apart so that microbatches add up to the whole batch."""

    @abc.abstractmethod
    def summed(
        self, log_ratios: LogRatios, advantages: Float[Array, " B"], sampled: Bool[Array, "B T"]
    ) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        """Their sum is the divisor. This takes NumPy arrays too."""

    def clipped(self, log_ratios: LogRatios) -> Bool[Array, "B T"]:
        """The tokens that get no policy gradient."""
        return jnp.zeros_like(log_ratios, bool)

    def __call__(
        self,
        logprobs: Float[Array, "B T"],
        old_logprobs: Float[Array, "B T"],
        advantages: Float[Array, " B"],
        sampled: Bool[Array, "B T"],
    ) -> Float[Array, ""]:
        summed = self.summed(jnp.where(sampled, logprobs - old_logprobs, 0), advantages, sampled)
        return summed / jnp.maximum(jnp.sum(self.weights(sampled)), 1e-9)


class TokenClip(PolicyLoss):
    """Kimi K2.5, equation 1: -J, where J is the mean over tokens of clip(q) A - tau (log q)^2.

    The report calls J the loss, but minimising it would lower the reward. A token whose ratio q is
    out of bounds gets no policy gradient whatever the sign of A, and still pays the square.
    """

    kind: str = "token_clip"
    low: float = Field(0.5, gt=0, lt=1)
    high: float = Field(2.0, gt=1)
    tau: NonNegativeFloat = 0.05

    def summed(
        self, log_ratios: LogRatios, advantages: Float[Array, " B"], sampled: Bool[Array, "B T"]
    ) -> Float[Array, ""]:
        # Clipped before the exponential, whose overflow would make the gradient NaN.
        ratios = jnp.exp(jnp.clip(log_ratios, math.log(self.low), math.log(self.high)))
        return jnp.sum(self.tau * log_ratios**2 - sampled * ratios * advantages[:, None])

    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        return sampled.astype("float32")

    def clipped(self, log_ratios: LogRatios) -> Bool[Array, "B T"]:
        return (log_ratios < math.log(self.low)) | (log_ratios > math.log(self.high))


class MirrorDescent(PolicyLoss):
    """Kimi k1.5 and K2: the mean over episodes of (A - tau * the sum of their log ratios)^2."""

    kind: str = "mirror_descent"
    tau: PositiveFloat = 0.1

    def summed(
        self, log_ratios: LogRatios, advantages: Float[Array, " B"], sampled: Bool[Array, "B T"]
    ) -> Float[Array, ""]:
        return jnp.sum(sampled.any(-1) * (advantages - self.tau * log_ratios.sum(-1)) ** 2)

    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        return (sampled / sampled.sum(-1, keepdims=True).clip(1)).astype("float32")
