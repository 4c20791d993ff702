"""A swarm on a search's tasks, beside a single agent with and without discard-all."""

import asyncio
import dataclasses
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
from kimijax.rl.tasks import read_tasks, task_marks
from kimijax.rollouts import Episode, Group, RolloutManager, Task, save_groups
from kimijax.rollouts.episode import derived_seed
from kimijax.storage.files import exclusive, is_vacant
from kimijax.storage.integrity import write_record
from kimijax.swarm.agent import Agent
from kimijax.swarm.ledger import Ledger
from kimijax.swarm.orchestrator import Swarm
from kimijax.swarm.players import Checkpoint, Player, make_ready, playing, warm_up

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Evaluation(Config):
    """
    Attributes:
        model: the orchestrator.
        single, discard: the baselines' models. By default, `model` plays `single`, and it both.
        compare: whether the baselines play. By default, they do if any task has an answer.
        tasks: how many to play. They are those that SFT and RL would be the first to hold out.
        concurrency: episodes at a time.
        delegation: the share of the teacher's episodes in which it starts subagents.
    """

    swarm: Swarm
    model: Player | None = None
    single: Player | None = None
    discard: Player | None = None
    compare: bool | None = None
    tasks: PositiveInt | None = None
    temperature: NonNegativeFloat = 1.0
    seed: int = 0
    concurrency: PositiveInt = 8
    delegation: float = Field(0.15, ge=0, le=1)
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
    """Each arm's episodes. They are saved even if it is interrupted, since they may cost money.

    `seen` is that of each of its checkpoints. No task that one was trained on is scored.
    """
    if config.model is None:
        raise UserError("Give the orchestrator with --model: a checkpoint, or a name at a --url.")
    if not is_vacant(out):
        raise UserError(f"{out} already exists and is not empty. Choose another with --out.")
    swarm, played = config.swarm, {}
    swarm.prepare()
    tasks = held_out_first(_unseen(swarm, seen), config.tasks)
    arms: dict[str, tuple[Agent, Player]] = {"swarm": (swarm, config.model)}
    if any(map(is_scored, tasks)) if config.compare is None else config.compare:
        single = config.single or config.model
        arms["single"] = swarm.alone(discard=False), single
        arms["discard"] = swarm.alone(discard=True), config.discard or single
    for _, player in arms.values():
        make_ready(player)
    if len(arms) > 1:
        for model in (swarm.subagents.model, *(player for _, player in arms.values())):
            warm_up(model)
    with exclusive(out):
        for arm, (agent, player) in arms.items():
            logger.info("Playing %d task(s): %s", len(tasks), arm)
            seeds, heat = [derived_seed(config.seed, task) for task in tasks], config.temperature
            pairs = zip(tasks, seeds, strict=True)
            groups = [Group.of(agent, task, seed=seed, temperature=heat) for task, seed in pairs]
            played[arm] = episodes = [group.episodes[0] for group in groups]
            try:
                asyncio.run(_play(groups, player, config.concurrency))
            finally:
                if any(episode.turns or episode.tokens for episode in episodes):
                    save_groups(out / "episodes" / f"{arm}.json", groups)
            if arm == "swarm" and all(episode.failed for episode in episodes):
                raise UserError(f"Every episode failed. Mend the cause: {episodes[0].error}")
        record: Raw = {"config": config.to_raw(), "arms": {a: means(e) for a, e in played.items()}}
        record["contents"] = digest([tasks, swarm.contents()])
        write_record(out / "swarm.json", record, version=FORMAT_VERSION)
    return played


def is_scored(task: Task) -> bool:
    return task.get("answer") is not None


def means(episodes: Sequence[Episode]) -> Raw:
    """Over all episodes, with failed ones at a score of 0. `score_error` is the standard error."""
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
    tasks.sort(key=lambda task: task_marks(task)[0])
    return tasks[:count]


def _unseen(swarm: Swarm, seen: Sequence[Seen]) -> list[Task]:
    tasks = read_tasks(swarm, "swarm.search")
    lots = SplitKeys.of("swarm.search", list(map(task_marks, tasks)))
    trained = lots.having(np.concatenate([[], *(each.trained for each in seen)]))
    kept = [task for task, old in zip(tasks, trained, strict=True) if not (old and is_scored(task))]
    if tasks and not kept:
        raise UserError("The models were trained on every task. Give questions that are new.")
    if len(kept) < len(tasks):
        logger.info("Left out: %d tasks that a model was trained on", len(tasks) - len(kept))
    return kept


async def _play(groups: Sequence[Group], player: Player, concurrency: int) -> None:
    async with playing(player) as policy:
        await RolloutManager(policy, concurrency=concurrency).run(groups)
