"""From a group's rewards to its advantages, by way of Kimi's three means to shorter answers."""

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
    """Of a group's episodes that did not fail, before any shaping.

    Attributes:
        budget: the task's, from the start of RL.
        progress: from 0 in the first iteration to 1 in the last.
    """

    rewards: Rewards
    correct: Bool[np.ndarray, " K"]
    lengths: Int[np.ndarray, " K"]
    cut_short: Bool[np.ndarray, " K"]
    iteration: int = 0
    budget: float = math.inf
    progress: float = 0.0
    episodes: Sequence[Episode] = ()


class Shaping(Component):
    @abc.abstractmethod
    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        """`rewards` are as earlier shapings left them."""


class Toggle(Shaping):
    """Kimi K2.5, equation 2: in every other phase, an answer over its task's budget earns nothing.

    Attributes:
        period: iterations to a phase. The budget comes first; with null, it holds throughout.
        threshold: a group whose mean reward is lower is spared.
        percentile: of the lengths of a task's correct answers, which is its budget.
    """

    kind: str = "toggle"
    period: PositiveInt | None = 5
    threshold: float = 0.5
    percentile: float = Field(40, ge=0, le=100)

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        is_free = self.period is not None and group.iteration // self.period % 2 == 1
        if is_free or group.rewards.mean() < self.threshold:
            return rewards
        return rewards * (group.lengths <= group.budget)

    def budget(self, correct_lengths: Sequence[int]) -> float:
        return (
            float(np.percentile(correct_lengths, self.percentile)) if correct_lengths else math.inf
        )


class LengthReward(Shaping):
    """Kimi k1.5, section 2.3.3: from 0.5 for the shortest to -0.5, and at most 0 if it is wrong."""

    kind: str = "length"
    weight: NonNegativeFloat = 0.5
    after: NonNegativeInt = 0

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        if group.iteration < self.after or not (spread := np.ptp(group.lengths)):
            return rewards
        bonus = 0.5 - (group.lengths - group.lengths.min()) / spread
        return rewards + self.weight * np.where(group.correct, bonus, np.minimum(bonus, 0))


class BudgetControl(Shaping):
    """Kimi K2, section 3.2.3: an episode that is cut short at its environment's limits pays."""

    kind: str = "budget"
    penalty: NonNegativeFloat = 0.5

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        return rewards - self.penalty * group.cut_short


def advantages(group: Outcomes, shapings: Sequence[Shaping] = ()) -> Rewards:
    """Less the group's mean, and not divided by its deviation."""
    rewards = group.rewards
    for shaping in shapings:
        rewards = shaping.apply(rewards, group)
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros_like(rewards)
