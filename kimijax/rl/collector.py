"""The sampling half of RL: from a policy to each step's episodes and their advantages."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.rl.advantages import Outcomes, advantages
from kimijax.rl.config import RlConfig
from kimijax.rl.tasks import TaskPool
from kimijax.rollouts import Episode, Group, Policy, RolloutManager, storage
from kimijax.rollouts.episode import derived_seed

logger = logging.getLogger(__name__)

_EVAL_ATTEMPTS = 2


class Experience(NamedTuple):
    skill: str
    episode: Episode
    advantage: float


@dataclasses.dataclass
class _Drawn:
    """A group, the environment and number of its task, and at last its advantages."""

    skill: str
    index: int
    group: Group
    advantages: list[float] | None = None


class Collector:
    """Everything follows from the seed, the policy and `state`, so a resumed run is the same run.

    Args:
        episodes: of one step, which is a whole number of groups.
    """

    def __init__(
        self,
        config: RlConfig,
        pools: Mapping[str, TaskPool],
        *,
        seed: int,
        steps: int,
        episodes: int,
    ) -> None:
        self._config, self._seed, self._groups = config, seed, episodes // config.group
        self._iterations = math.ceil(steps / config.updates)
        self.pools = pools
        self._iteration = self._rounds = 0
        self._budgets = {name: np.full(len(p.training), np.inf) for name, p in self.pools.items()}
        self._waiting: list[_Drawn] = []

    @property
    def needs_policy(self) -> bool:
        """Whether the next step begins an iteration."""
        return not (self._waiting and self._waiting[0].advantages)

    async def sample(self, policy: Policy) -> None:
        """Play an iteration. Groups that are paused, or are not needed, wait for the next."""
        config, wanted = self._config, self._groups * self._config.updates
        manager = RolloutManager(policy, concurrency=config.concurrency)
        if not self._iteration and (config.toggle or config.curriculum):
            await self._survey(manager)
        while sum(drawn.group.finished for drawn in self._waiting) < wanted:
            self._waiting += self._draw(wanted - sum(not d.group.finished for d in self._waiting))
            await manager.run((d.group for d in self._waiting), pause_after=config.pause_after)
        self._waiting.sort(key=lambda drawn: not drawn.group.finished)
        _check_some_ran([e for drawn in self._waiting[:wanted] for e in drawn.group.episodes])
        for drawn in self._waiting[:wanted]:
            drawn.advantages = self._advantages(drawn)
        self._iteration += 1

    def take(self) -> list[Experience]:
        """The episodes of the next step."""
        taken, self._waiting = self._waiting[: self._groups], self._waiting[self._groups :]
        return [
            Experience(drawn.skill, episode, advantage)
            for drawn in taken
            for episode, advantage in zip(drawn.group.episodes, drawn.advantages or (), strict=True)
        ]

    async def evaluate(self, policy: Policy) -> dict[str, list[Episode]]:
        """One episode of each held-out task, with the same seeds in every run and at every step.

        One that fails is played again, so that a passing fault does not count against the policy.
        """
        config, heat = self._config, self._config.eval_temperature
        manager = RolloutManager(policy, concurrency=config.concurrency)
        asked = {name: pool.held_out[: config.eval_tasks] for name, pool in self.pools.items()}
        played: dict[tuple[str, int], Episode] = {}
        for _ in range(_EVAL_ATTEMPTS):
            groups = {
                (name, index): Group.of(
                    self.pools[name].environment, task, seed=index, temperature=heat
                )
                for name, tasks in asked.items()
                for index, task in enumerate(tasks)
                if (name, index) not in played or played[name, index].failed
            }
            await manager.run(groups.values())
            played |= {key: group.episodes[0] for key, group in groups.items()}
        return {name: [played[name, n] for n in range(len(tasks))] for name, tasks in asked.items()}

    def state(self) -> Raw:
        """As JSON. Only the tasks that have been played take any room."""

        def sparse(values: Float[np.ndarray, " tasks"]) -> list[list[float]]:
            return [[int(at), float(values[at])] for at in np.flatnonzero(np.isfinite(values))]

        return {
            "format_version": storage.FORMAT_VERSION,
            "iteration": self._iteration,
            "rounds": self._rounds,
            "tasks": {name: pool.fingerprint for name, pool in self.pools.items()},
            "success": {name: sparse(pool.success) for name, pool in self.pools.items()},
            "budgets": {name: sparse(budgets) for name, budgets in self._budgets.items()},
            "waiting": [[drawn.skill, drawn.index, drawn.advantages] for drawn in self._waiting],
            **storage.pack(drawn.group for drawn in self._waiting),
        }

    def restore(self, state: Raw) -> None:
        if state["format_version"] > storage.FORMAT_VERSION:
            raise UserError("This checkpoint's rollouts are from a newer kimijax. Upgrade kimijax.")
        for name, pool in self.pools.items():
            if state["tasks"][name] != pool.fingerprint:
                raise UserError(
                    f"rl.environments.{name}: its tasks have changed since this run's checkpoint. "
                    "Restore them, or start a new run with `init` and another --out."
                )
            for key, values in ("success", pool.success), ("budgets", self._budgets[name]):
                for at, value in state[key][name]:
                    values[at] = value
        self._iteration, self._rounds = state["iteration"], state["rounds"]
        pairs = zip(state["waiting"], storage.unpack(state), strict=True)
        self._waiting = [_Drawn(skill, at, group, given) for (skill, at, given), group in pairs]

    @property
    def _progress(self) -> float:
        return self._iteration / max(self._iterations - 1, 1)

    def _draw(self, count: int) -> list[_Drawn]:
        config, rng = self._config, np.random.default_rng([self._seed, self._rounds])
        self._rounds += 1
        heat = config.temperature_at(self._progress)
        shares = np.array([pool.environment.share for pool in self.pools.values()])
        counts, drawn = rng.multinomial(count, shares / shares.sum()), []
        for (name, pool), size in zip(self.pools.items(), counts, strict=True):
            chances = pool.chances(self._iteration, config.prioritised, config.curriculum)
            for index in rng.choice(len(chances), size, p=chances).tolist():
                drawn.append(self._group(name, index, int(rng.integers(2**62)), heat))
        return [drawn[index] for index in rng.permutation(count)]

    def _group(self, skill: str, index: int, seed: int, heat: float) -> _Drawn:
        pool, size = self.pools[skill], self._config.group
        group = Group.of(pool.environment, pool.training[index], size, seed=seed, temperature=heat)
        return _Drawn(skill, index, group)

    async def _survey(self, manager: RolloutManager) -> None:
        """How the starting weights do. A task that is not played gets its environment's budget."""
        config, toggle = self._config, self._config.toggle
        for name, pool in self.pools.items():
            if not pool.environment.share:
                continue
            rng = np.random.default_rng(derived_seed(self._seed, "survey", name))
            chosen = rng.permutation(len(pool.training))[: config.survey].tolist()
            logger.info("Surveying %d tasks of %s", len(chosen), name)
            played = [
                self._group(name, index, int(rng.integers(2**62)), config.temperature)
                for index in chosen
            ]
            await manager.run(drawn.group for drawn in played)
            lengths = {}
            for drawn in played:
                if outcomes := self._observed(drawn):
                    lengths[drawn.index] = outcomes.lengths[outcomes.correct].tolist()
            if toggle:
                self._budgets[name][:] = toggle.budget([n for own in lengths.values() for n in own])
                self._budgets[name][list(lengths)] = list(map(toggle.budget, lengths.values()))

    def _observed(self, drawn: _Drawn) -> Outcomes | None:
        """Those of the episodes that did not fail, which also count towards the task's success."""
        if not (episodes := [episode for episode in drawn.group.episodes if not episode.failed]):
            return None
        rewards = np.array([episode.reward for episode in episodes])
        correct = rewards > self._config.correct_above
        self.pools[drawn.skill].observe(drawn.index, correct.mean())
        lengths = np.array([episode.tokens for episode in episodes])
        cut_short = np.array([episode.status != "done" for episode in episodes])
        budget = self._budgets[drawn.skill][drawn.index]
        return Outcomes(
            rewards, correct, lengths, cut_short, self._iteration, budget, self._progress, episodes
        )

    def _advantages(self, drawn: _Drawn) -> list[float]:
        found = np.zeros(len(drawn.group.episodes))
        if outcomes := self._observed(drawn):
            sound = [not episode.failed for episode in drawn.group.episodes]
            found[sound] = advantages(outcomes, self._config.shaping)
        return found.tolist()


def _check_some_ran(episodes: Sequence[Episode]) -> None:
    if all(episode.failed for episode in episodes):
        raise UserError(
            f"Every episode of an iteration failed. Mend the cause: {episodes[0].error}"
        )
    if not any(episode.tokens for episode in episodes):
        raise UserError("No prompt of an iteration left room for a reply. Raise train.seq_len.")
