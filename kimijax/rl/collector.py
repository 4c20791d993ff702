"""The rollout phase of RL: it samples each iteration's episodes, and computes their advantages."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pydantic
from jaxtyping import Float

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.rl.advantages import Outcomes, advantages
from kimijax.rl.config import RlConfig
from kimijax.rl.tasks import TaskPool
from kimijax.rollouts import Episode, Group, RolloutManager, storage
from kimijax.rollouts.environment import derived_seed
from kimijax.rollouts.policies.base import Policy

logger = logging.getLogger(__name__)

_EVAL_ATTEMPTS = 2


class Experience(NamedTuple):
    name: str  # of its environment
    episode: Episode
    advantage: float


@dataclasses.dataclass
class _Drawn:
    name: str  # of its environment
    index: int  # of its task in that environment's pool
    group: Group
    advantages: list[float] | None = None  # once an iteration has taken it


class _State(pydantic.BaseModel):
    """What a checkpoint holds besides the waiting groups. Only tasks with a value are listed."""

    format_version: int = storage.FORMAT_VERSION
    iteration: int
    rounds: int
    tasks: dict[str, str]  # the fingerprint of each pool
    success: dict[str, list[tuple[int, float]]]
    budgets: dict[str, list[tuple[int, float]]]
    waiting: list[tuple[str, int, list[float] | None]]


class Collector:
    """A collector supplies each step's `episodes`, which are a whole number of groups.

    Everything follows from the seed, the policy and `state`, so a resumed run is the same run.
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
        """Return whether the next step begins an iteration."""
        return not (self._waiting and self._waiting[0].advantages)

    async def sample(self, policy: Policy) -> None:
        """Play an iteration. Partial rollouts and surplus groups wait for the next."""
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
        """Remove and return the episodes of the next step."""
        taken, self._waiting = self._waiting[: self._groups], self._waiting[self._groups :]
        return [
            Experience(drawn.name, episode, advantage)
            for drawn in taken
            for episode, advantage in zip(drawn.group.episodes, drawn.advantages or (), strict=True)
        ]

    async def evaluate(self, policy: Policy) -> dict[str, list[Episode]]:
        """Play each held-out task once, with the same seeds in every run and at every step.

        One that fails is played again, so that a passing fault does not count against the policy.
        """
        config, temperature = self._config, self._config.eval_temperature
        manager = RolloutManager(policy, concurrency=config.concurrency)
        played: dict[str, dict[int, Episode]] = {name: {} for name in self.pools}
        for _ in range(_EVAL_ATTEMPTS):
            groups = []
            for name, pool in self.pools.items():
                for n, task in enumerate(pool.held_out[: config.eval_tasks]):
                    if n not in played[name] or played[name][n].failed:
                        group = Group.of(pool.environment, task, seed=n, temperature=temperature)
                        played[name][n] = group.episodes[0]
                        groups.append(group)
            await manager.run(groups)
        return {name: list(episodes.values()) for name, episodes in played.items()}

    def state(self) -> Raw:
        def sparse(values: Float[np.ndarray, " tasks"]) -> list[tuple[int, float]]:
            return [(int(at), float(values[at])) for at in np.flatnonzero(np.isfinite(values))]

        state = _State(
            iteration=self._iteration,
            rounds=self._rounds,
            tasks={name: pool.fingerprint for name, pool in self.pools.items()},
            success={name: sparse(pool.success) for name, pool in self.pools.items()},
            budgets={name: sparse(budgets) for name, budgets in self._budgets.items()},
            waiting=[(drawn.name, drawn.index, drawn.advantages) for drawn in self._waiting],
        )
        return state.model_dump(mode="json") | storage.pack(d.group for d in self._waiting)

    def restore(self, raw: Raw) -> None:
        if raw["format_version"] > storage.FORMAT_VERSION:
            raise UserError("This checkpoint's rollouts are from a newer kimijax. Upgrade kimijax.")
        state = _State.model_validate(raw)
        for name, pool in self.pools.items():
            if state.tasks[name] != pool.fingerprint:
                raise UserError(
                    f"rl.environments.{name}: its tasks have changed since this run's checkpoint. "
                    "Restore them, or start a new run with `init` and another --out."
                )
            for at, success in state.success[name]:
                pool.success[at] = success
            for at, budget in state.budgets[name]:
                self._budgets[name][at] = budget
        self._iteration, self._rounds = state.iteration, state.rounds
        pairs = zip(state.waiting, storage.unpack(raw), strict=True)
        self._waiting = [_Drawn(name, at, group, given) for (name, at, given), group in pairs]

    @property
    def _progress(self) -> float:
        return self._iteration / max(self._iterations - 1, 1)

    def _draw(self, count: int) -> list[_Drawn]:
        config, rng = self._config, np.random.default_rng([self._seed, self._rounds])
        self._rounds += 1
        temperature = config.temperature_at(self._progress)
        shares = np.array([pool.environment.share for pool in self.pools.values()])
        counts, drawn = rng.multinomial(count, shares / shares.sum()), []
        for (name, pool), size in zip(self.pools.items(), counts, strict=True):
            p = pool.probabilities(self._iteration, config.prioritised, config.curriculum)
            chosen = rng.choice(len(p), size, p=p).tolist()
            drawn += [self._group(name, index, rng, temperature) for index in chosen]
        return [drawn[index] for index in rng.permutation(count)]

    def _group(self, name: str, index: int, rng: np.random.Generator, temperature: float) -> _Drawn:
        pool, size = self.pools[name], self._config.group
        task, seed = pool.training[index], int(rng.integers(2**62))
        group = Group.of(pool.environment, task, size, seed=seed, temperature=temperature)
        return _Drawn(name, index, group)

    async def _survey(self, manager: RolloutManager) -> None:
        """Measure success and budgets. A task that is not played gets its environment's budget."""
        config, toggle = self._config, self._config.toggle
        for name, pool in self.pools.items():
            if not pool.environment.share:
                continue
            rng = np.random.default_rng(derived_seed(self._seed, "survey", name))
            chosen = rng.permutation(len(pool.training))[: config.survey].tolist()
            logger.info("Surveying %d tasks of %s", len(chosen), name)
            played = [self._group(name, index, rng, config.temperature) for index in chosen]
            await manager.run(drawn.group for drawn in played)
            lengths = {}
            for drawn in played:
                if outcomes := self._observe(drawn):
                    lengths[drawn.index] = outcomes.lengths[outcomes.correct].tolist()
            if toggle:
                self._budgets[name][:] = toggle.budget([n for own in lengths.values() for n in own])
                self._budgets[name][list(lengths)] = list(map(toggle.budget, lengths.values()))

    def _observe(self, drawn: _Drawn) -> Outcomes | None:
        """Return the outcomes of the episodes that did not fail, and update the task's success."""
        if not (episodes := [episode for episode in drawn.group.episodes if not episode.failed]):
            return None
        rewards = np.array([episode.reward for episode in episodes])
        correct = rewards > self._config.correct_above
        self.pools[drawn.name].observe(drawn.index, correct.mean())
        lengths = np.array([episode.tokens for episode in episodes])
        truncated = np.array([episode.status != "done" for episode in episodes])
        budget = self._budgets[drawn.name][drawn.index]
        return Outcomes(
            rewards, correct, lengths, truncated, self._iteration, budget, self._progress, episodes
        )

    def _advantages(self, drawn: _Drawn) -> list[float]:
        found = np.zeros(len(drawn.group.episodes))
        if outcomes := self._observe(drawn):
            usable = [not episode.failed for episode in drawn.group.episodes]
            found[usable] = advantages(outcomes, self._config.shaping)
        return found.tolist()


def _check_some_ran(episodes: Sequence[Episode]) -> None:
    if all(episode.failed for episode in episodes):
        raise UserError(f"Every episode of an iteration failed. Fix the cause: {episodes[0].error}")
    if not any(episode.tokens for episode in episodes):
        raise UserError("No prompt of an iteration left room for a reply. Raise train.seq_len.")
