"""The reward of parallel-agent reinforcement learning (PARL; Kimi K2.5, section 3)."""

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from kimijax.rl.advantages import Outcomes, Rewards, Shaping
from kimijax.swarm.ledger import has_answer


class Parl(Shaping):
    """PARL adds two auxiliary rewards to the outcome r_perf, and anneals both to 0:

        r = r_perf + lambda_1 r_parallel + lambda_2 r_finish

    The report gives neither their formulas nor their schedule, so these are ours:

        r_parallel = min(subagents started / enough, 1)     lambda_1 = parallel * anneal
        r_finish   = subagents that answered / started      lambda_2 = finish * anneal
        anneal     = max(1 - progress / until, 0), or 1 if `until` is None
    """

    kind: str = "parl"
    parallel: NonNegativeFloat = 0.5
    finish: NonNegativeFloat = 0.5
    enough: PositiveInt = 4
    until: float | None = Field(1.0, gt=0, le=1)

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        started = np.array([len(episode.children) for episode in group.episodes])
        finished = np.array([sum(map(has_answer, episode.children)) for episode in group.episodes])
        bonus = self.parallel * np.minimum(started / self.enough, 1)
        bonus += self.finish * finished / np.maximum(started, 1)
        return rewards + bonus * (max(1 - group.progress / self.until, 0) if self.until else 1)
