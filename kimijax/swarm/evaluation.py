"""Evaluates a swarm on a search, against a single agent with and without discard-all."""

import asyncio
import dataclasses
import functools
import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from kimijax.config.base import Config, Raw, digest, merge, validate
from kimijax.config.loading import read_config
from kimijax.config.plugins import load_plugins
from kimijax.data.splits.examples import Seen, SplitKeys
from kimijax.errors import UserError
from kimijax.rl.tasks import read_tasks, task_keys
from kimijax.rollouts import Episode, Group, RolloutManager, Task, save_groups
from kimijax.rollouts.environment import derived_seed
from kimijax.storage.files import exclusive, is_vacant
from kimijax.storage.integrity import write_record
from kimijax.swarm.agent import Agent, Swarm
from kimijax.swarm.ledger import Ledger
from kimijax.swarm.players import Checkpoint, Player, check_player, playing

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Evaluation(Config):
    swarm: Swarm
    model: Player | None = None  # the orchestrator
    single: Player | None = None  # the first baseline's model; by default, `model`
    discard: Player | None = None  # the second baseline's; by default, the first's
    compare: bool | None = None  # whether the baselines play; by default, if a task has an answer
    tasks: PositiveInt | None = None  # how many to play, in the order that training holds them out
    temperature: NonNegativeFloat = 1.0
    seed: int = 0
    concurrency: PositiveInt = 8  # episodes at a time
    delegation: float = Field(0.15, ge=0, le=1)  # the share of tasks that the teacher delegates
    plugins: tuple[str, ...] = ()

    @property
    def checkpoints(self) -> set[str]:
        players = self.model, self.swarm.subagents.model, self.single, self.discard
        return {player.path for player in players if isinstance(player, Checkpoint)}


def load_evaluation(config: str | None, changes: Mapping[str, Any]) -> Evaluation:
    raw = merge({"swarm": {"subagents": {"model": None}}}, read_config(config) if config else {})
    raw = merge(raw, changes)
    if not isinstance(raw["swarm"], Mapping) or "search" not in raw["swarm"]:
        raise UserError("Give the documents with --data, or a config that has swarm.search.")
    if isinstance(raw.get("plugins"), list):
        load_plugins(raw["plugins"])
    return validate(Evaluation, raw, config)


def evaluate(config: Evaluation, out: Path, seen: Sequence[Seen] = ()) -> dict[str, list[Episode]]:
    """Return each arm's episodes. They may cost money, so an interrupted run saves them too.

    `seen` holds what each of the checkpoints was trained on, and no such task is scored.
    """
    if config.model is None:
        raise UserError("Give the orchestrator with --model: a checkpoint, or a name at a --url.")
    if not is_vacant(out):
        raise UserError(f"{out} already exists and is not empty. Choose another with --out.")
    swarm, played = config.swarm, {}
    swarm.prepare()
    tasks = held_out_first(unseen_tasks(swarm, seen), config.tasks)
    arms: dict[str, tuple[Agent, Player]] = {"swarm": (swarm, config.model)}
    if any(map(is_scored, tasks)) if config.compare is None else config.compare:
        single = config.single or config.model
        arms["single"] = swarm.alone(discard=False), single
        arms["discard"] = swarm.alone(discard=True), config.discard or single
    for _, player in arms.values():
        check_player(player)
    if len(arms) > 1:  # Otherwise the first arm's seconds would include compiling for the others.
        for model in (swarm.subagents.model, *(player for _, player in arms.values())):
            if isinstance(model, Checkpoint):
                model.policy.engine.warm_up()
    with exclusive(out):
        for arm, (agent, player) in arms.items():
            logger.info("Playing %d task(s): %s", len(tasks), arm)
            group_of = functools.partial(Group.of, agent, temperature=config.temperature)
            groups = [group_of(task, seed=derived_seed(config.seed, task)) for task in tasks]
            played[arm] = episodes = [group.episodes[0] for group in groups]
            try:
                asyncio.run(_play(groups, player, config.concurrency))
            finally:
                if any(episode.turns or episode.tokens for episode in episodes):
                    save_groups(out / "episodes" / f"{arm}.json", groups)
            if arm == "swarm" and all(episode.failed for episode in episodes):
                raise UserError(f"Every episode failed. Fix the cause: {episodes[0].error}")
        record: Raw = {"config": config.to_raw(), "arms": {a: means(e) for a, e in played.items()}}
        record["contents"] = digest([tasks, swarm.contents()])
        write_record(out / "swarm.json", record, version=FORMAT_VERSION)
    return played


def is_scored(task: Task) -> bool:
    return task.get("answer") is not None


def means(episodes: Sequence[Episode]) -> Raw:
    """Average all episodes, with failed ones scoring 0. `score_error` is the standard error."""
    scores = [episode.reward for episode in episodes if is_scored(episode.task)]
    error = statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else None
    ledgers = [dataclasses.asdict(Ledger.of(episode)) for episode in episodes]
    return {
        "score": statistics.fmean(scores) if scores else None,
        "score_error": error,
        "success": statistics.fmean(score >= 1 for score in scores) if scores else None,
        "failed": statistics.fmean(episode.failed for episode in episodes),
        **{name: statistics.fmean(ledger[name] for ledger in ledgers) for name in ledgers[0]},
    }


def held_out_first(tasks: list[Task], count: int | None) -> list[Task]:
    if not tasks:
        raise UserError("There is nothing to ask. Give --question, or a file with --questions.")
    if count is None:
        return tasks
    tasks.sort(key=lambda task: task_keys(task)[0])
    return tasks[:count]


def unseen_tasks(swarm: Swarm, seen: Sequence[Seen]) -> list[Task]:
    tasks = read_tasks(swarm, "swarm.search")
    keys = SplitKeys.of("swarm.search", list(map(task_keys, tasks)))
    trained = keys.having(np.concatenate([[], *(each.trained for each in seen)]))
    kept = [task for task, old in zip(tasks, trained, strict=True) if not (old and is_scored(task))]
    if tasks and not kept:
        raise UserError("The models were trained on every task. Give questions that are new.")
    if len(kept) < len(tasks):
        logger.info("Left out: %d tasks that a model was trained on", len(tasks) - len(kept))
    return kept


async def _play(groups: Sequence[Group], player: Player, concurrency: int) -> None:
    async with playing(player) as policy:
        await RolloutManager(policy, concurrency=concurrency).run(groups)
