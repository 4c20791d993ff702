"""PARL's two auxiliary rewards. The report names them, and the formulas are ours."""

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from kimijax.rl.advantages import Outcomes, Rewards, Shaping
from kimijax.swarm.ledger import delivered


class Parl(Shaping):
    """Adds `parallel * min(started / enough, 1) + finish * delivered / started`, annealed.

    Attributes:
        until: the share of the stage over which both fall, in a line, to 0. With null they stay.
    """

    kind: str = "parl"
    parallel: NonNegativeFloat = 0.5
    finish: NonNegativeFloat = 0.5
    enough: PositiveInt = 4
    until: float | None = Field(1.0, gt=0, le=1)

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        started = np.array([len(episode.children) for episode in group.episodes])
        finished = np.array([sum(map(delivered, episode.children)) for episode in group.episodes])
        bonus = self.parallel * np.minimum(started / self.enough, 1)
        bonus += self.finish * finished / np.maximum(started, 1)
        return rewards + bonus * (max(1 - group.progress / self.until, 0) if self.until else 1)
