"""An environment's tasks: which are held out, and which to play next."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from pydantic import Field, NonNegativeInt

from kimijax.config.base import Config, digest
from kimijax.data.chat.conversations import prompt_keys, with_split_by
from kimijax.data.chat.messages import check_nesting, checked_messages
from kimijax.data.splits.examples import NOTHING, Seen, Split, SplitKeys, split
from kimijax.errors import UserError
from kimijax.rollouts import Environment, Task
from kimijax.rollouts.environment import TASKS


class Curriculum(Config):
    """Kimi k1.5's: after a warm-up on everything, only tasks solved less often than `below`."""

    after: NonNegativeInt
    below: float = Field(0.5, gt=0, le=1)


class TaskPool:
    """`success` tracks how often each training task is solved, and is NaN until it is played."""

    def __init__(
        self, environment: Environment, tasks: list[Task], lots: SplitKeys, sides: Split
    ) -> None:
        self.environment = environment
        self.training = [tasks[index] for index in np.flatnonzero(sides.training)]
        # In the order of their tickets, so that the first few are a fair sample.
        order = np.argsort(lots.primary, kind="stable")
        self.held_out = [tasks[index] for index in order if sides.held_out[index]]
        # A task names its images by their paths, and their marks follow their content.
        images = [lots.primary.tolist(), lots.secondary.tolist()]
        self.fingerprint = digest([self.training, self.held_out, images, environment.contents()])
        self.success: Float[np.ndarray, " tasks"] = np.full(len(self.training), np.nan)

    def observe(self, index: int, rate: float) -> None:
        self.success[index] = np.nanmean([self.success[index], rate])

    def chances(
        self, iteration: int, prioritised: bool, curriculum: Curriculum | None
    ) -> Float[np.ndarray, " tasks"]:
        """Prioritised, a task is drawn in proportion to how often it is failed (k1.5, 2.3.4)."""
        success = np.nan_to_num(self.success)
        weights = 1 - success if prioritised else np.ones_like(success)
        if curriculum and iteration >= curriculum.after and (success < curriculum.below).any():
            weights *= success < curriculum.below
        return weights / weights.sum() if weights.any() else np.full_like(success, 1 / len(success))


def task_pools(
    environments: Mapping[str, Environment], share: float, before: Seen = NOTHING
) -> tuple[dict[str, TaskPool], Seen]:
    """No pool trains on what any holds out. Also gives all that has been seen after them."""
    places = [f"rl.environments.{name}" for name in environments]
    tasks = list(map(read_tasks, environments.values(), places))
    lots = list(map(_lots, tasks, places))
    sides, seen = split(lots, share, before)
    pools = map(TaskPool, environments.values(), tasks, lots, sides)
    return dict(zip(environments, pools, strict=True)), seen


def task_marks(task: Task) -> list[float]:
    """Those of a conversation with this prompt. One that states none counts by all its fields."""
    prompt: Any = task.get("messages") or task.get("prompt") or json.dumps(task, sort_keys=True)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return with_split_by(task, prompt_keys(checked_messages(messages)))


def read_tasks(environment: Environment, place: str) -> list[Task]:
    """Through JSON, so that a task is the same before and after a checkpoint."""
    tasks = list(itertools.islice(environment.tasks(), TASKS.most + 1))
    TASKS.check(len(tasks), place)
    check_nesting(tasks, place)
    try:
        return [dict(task.items()) for task in json.loads(json.dumps(tasks, allow_nan=False))]
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{place}: its tasks must be dicts of plain JSON ({error}).") from error


def _lots(tasks: list[Task], place: str) -> SplitKeys:
    try:
        return SplitKeys.of(place, list(map(task_marks, tasks)))
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
