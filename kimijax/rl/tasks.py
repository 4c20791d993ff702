"""An environment's tasks: which are held out, and which to play next."""

import json

import numpy as np
from jaxtyping import Float
from pydantic import Field, NonNegativeInt

from kimijax.config import Config, digest
from kimijax.data.chat.messages import checked_messages
from kimijax.data.chat.split import held_out, ticket
from kimijax.errors import UserError
from kimijax.rollouts import Environment, Task


class Curriculum(Config):
    """Kimi k1.5's: after a warm-up on everything, only tasks solved less often than `below`."""

    after: NonNegativeInt
    below: float = Field(0.5, gt=0, le=1)


class TaskPool:
    """`success` tracks how often each training task is solved, and is NaN until it is played."""

    def __init__(self, name: str, environment: Environment, share: float) -> None:
        place = f"rl.environments.{name}"
        try:
            # Through JSON, so that a task is the same before and after a checkpoint.
            tasks = json.loads(json.dumps(list(environment.tasks()), allow_nan=False))
            tickets = np.array([_ticket(task) for task in tasks])
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{place}: its tasks must be dicts of plain JSON ({error}).") from error
        held = held_out(tickets, share, place)
        self.environment, self.fingerprint = environment, digest(tasks)
        self.training: list[Task] = [tasks[index] for index in np.flatnonzero(~held)]
        # In the order of their tickets, so that the first few are a fair sample.
        self.held_out: list[Task] = [tasks[index] for index in np.argsort(tickets) if held[index]]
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


def _ticket(task: Task) -> float:
    """That of a conversation with this prompt. A task that states none counts by all its fields."""
    prompt = task.get("messages") or task.get("prompt") or json.dumps(task, sort_keys=True)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return ticket(checked_messages(messages))
