"""Advantages, and the reward shaping that comes before them: length penalties and token budgets.

In the equations, episode j of a group has the reward r_j and n_j sampled tokens.
"""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from kimijax.config.base import Component
from kimijax.rollouts import Episode

Rewards = Float[np.ndarray, " K"]


class Outcomes(NamedTuple):
    """The results of those episodes of a group that did not fail, before any shaping."""

    rewards: Rewards
    correct: Bool[np.ndarray, " K"]
    lengths: Int[np.ndarray, " K"]
    truncated: Bool[np.ndarray, " K"]
    iteration: int = 0
    budget: float = math.inf  # the task's, in tokens, as measured at the start of RL
    progress: float = 0.0  # from 0 in the first iteration to 1 in the last
    episodes: Sequence[Episode] = ()


class Shaping(Component):
    @abc.abstractmethod
    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        """Return new rewards, given those that the earlier shapings left."""


def advantages(group: Outcomes, shapings: Sequence[Shaping] = ()) -> Rewards:
    """Return A_j = r_j - mean(r) of the shaped rewards, not divided by their standard deviation."""
    rewards = group.rewards
    for shaping in shapings:
        rewards = shaping.apply(rewards, group)
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros_like(rewards)


class LengthReward(Shaping):
    """The length penalty of Kimi k1.5 (section 2.3.3), which begins at iteration `after`.

        b_j  = 0.5 - (n_j - min n) / (max n - min n)
        r_j += weight * (b_j if it is correct, else min(b_j, 0))

    A group whose lengths are all equal is left as it is.
    """

    kind: str = "length"
    weight: NonNegativeFloat = 0.5
    after: NonNegativeInt = 0

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        if group.iteration < self.after or not (spread := np.ptp(group.lengths)):
            return rewards
        bonus = 0.5 - (group.lengths - group.lengths.min()) / spread
        return rewards + self.weight * np.where(group.correct, bonus, np.minimum(bonus, 0))


class BudgetControl(Shaping):
    """The budget control of Kimi K2 (section 3.2.3): r_j -= penalty if a limit truncated it."""

    kind: str = "budget"
    penalty: NonNegativeFloat = 0.5

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        return rewards - self.penalty * group.truncated


class Toggle(Shaping):
    """Toggle (Kimi K2.5, equation 2) applies a token budget in every other phase. At iteration t:

        t // period even:   r_j *= 1[mean(r) < threshold or n_j <= budget]
        t // period odd:    r_j is unchanged

    The mean is of the rewards before any shaping. A task's budget is a `percentile` of the lengths
    of its correct answers at the start of RL.
    """

    kind: str = "toggle"
    period: PositiveInt | None = 5  # with None, the budget holds throughout
    threshold: float = 0.5
    percentile: float = Field(40, ge=0, le=100)

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        is_free = self.period is not None and group.iteration // self.period % 2 == 1
        if is_free or group.rewards.mean() < self.threshold:
            return rewards
        return rewards * (group.lengths <= group.budget)

    def budget(self, lengths: Sequence[int]) -> float:
        return float(np.percentile(lengths, self.percentile)) if lengths else math.inf
