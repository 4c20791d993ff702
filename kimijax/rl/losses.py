"""The RL objectives: Kimi's two policy-gradient losses.

Neither has a value network or a fixed reference model. Both are written in the importance ratio q
of each sampled token, log q = log pi(token) - log pi_old(token), where pi_old is the policy that
sampled it, and in the advantage A of its episode, which `kimijax.rl.advantages` computes within a
group, as GRPO does. One sequence of a batch is one episode.

The losses are configs, so they take their functions from the array API namespace of their
arguments, and reading a config imports no JAX.
"""

from __future__ import annotations

import abc
import math
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat

from kimijax.config.base import Component

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

    LogRatios = Float[Array, "B T"]
    """The log ratio of each sampled token, and 0 elsewhere."""


class PolicyLoss(Component):
    """A loss is a sum and a divisor, kept apart so that microbatches add up to the whole batch."""

    @abc.abstractmethod
    def summed(
        self, log_ratios: LogRatios, advantages: Float[Array, " B"], sampled: Bool[Array, "B T"]
    ) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        """Return the weight of each token. Their sum is the divisor. NumPy arrays work too."""

    def clipped(self, log_ratios: LogRatios) -> Bool[Array, "B T"]:
        """Mark the tokens that get no policy gradient."""
        return log_ratios.__array_namespace__().zeros_like(log_ratios, dtype=bool)


class TokenClip(PolicyLoss):
    """The token-level clipped policy gradient of Kimi K2.5 (equation 1).

        J = mean over tokens of [clip(q, low, high) A - tau (log q)^2],    loss = -J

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
        xp = log_ratios.__array_namespace__()
        # Clip before the exponential, whose overflow would make the gradient NaN.
        ratios = xp.exp(xp.clip(log_ratios, math.log(self.low), math.log(self.high)))
        return xp.sum(self.tau * log_ratios**2 - sampled * ratios * advantages[:, None])

    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        return sampled.astype("float32")

    def clipped(self, log_ratios: LogRatios) -> Bool[Array, "B T"]:
        return (log_ratios < math.log(self.low)) | (log_ratios > math.log(self.high))


class MirrorDescent(PolicyLoss):
    """The online policy mirror descent of Kimi k1.5 and K2.

        loss = mean over episodes of (A - tau * sum over tokens of log q)^2

    It regresses on the policy that maximises E[reward] - tau KL(pi || pi_old).
    """

    kind: str = "mirror_descent"
    tau: PositiveFloat = 0.1

    def summed(
        self, log_ratios: LogRatios, advantages: Float[Array, " B"], sampled: Bool[Array, "B T"]
    ) -> Float[Array, ""]:
        return (sampled.any(-1) * (advantages - self.tau * log_ratios.sum(-1)) ** 2).sum()

    def weights(self, sampled: Bool[Array, "B T"]) -> Float[ArrayLike, "B T"]:
        return (sampled / sampled.sum(-1, keepdims=True).clip(1)).astype("float32")
