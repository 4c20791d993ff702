"""RL's data: which tasks are held out, and prioritised and curriculum sampling of the others."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from jaxtyping import Float

from kimijax.config.base import digest
from kimijax.data import Batch, Corpus
from kimijax.data.chat.conversations import prompt_keys, with_split_by
from kimijax.data.chat.messages import check_nesting, checked_messages
from kimijax.data.splits.examples import NOTHING, Seen, Split, SplitKeys, split
from kimijax.errors import UserError, error_context
from kimijax.rl.config import Curriculum, RlConfig
from kimijax.rollouts import Environment, Task
from kimijax.rollouts.environment import TASKS, prompt_messages


class TaskPool:
    """An environment's tasks. `success` is each one's success rate, or NaN until it is played."""

    def __init__(
        self, environment: Environment, tasks: list[Task], keys: SplitKeys, masks: Split
    ) -> None:
        self.environment = environment
        self.training = [tasks[index] for index in np.flatnonzero(masks.training)]
        # In the order of their hashes, so that the first few are a fair sample.
        order = np.argsort(keys.primary, kind="stable")
        self.held_out = [tasks[index] for index in order if masks.held_out[index]]
        # A task names its images by their paths, and their split keys follow their content.
        images = [keys.primary.tolist(), keys.secondary.tolist()]
        self.fingerprint = digest([self.training, self.held_out, images, environment.contents()])
        self.success: Float[np.ndarray, " tasks"] = np.full(len(self.training), np.nan)

    def observe(self, index: int, success: float) -> None:
        self.success[index] = np.nanmean([self.success[index], success])

    def probabilities(
        self, iteration: int, prioritised: bool, curriculum: Curriculum | None
    ) -> Float[np.ndarray, " tasks"]:
        """Prioritised sampling draws a task in proportion to 1 - success (Kimi k1.5, 2.3.4)."""
        success = np.nan_to_num(self.success)
        weights = 1 - success if prioritised else np.ones_like(success)
        if curriculum and iteration >= curriculum.after and (success < curriculum.below).any():
            weights *= success < curriculum.below
        return weights / weights.sum() if weights.any() else np.full_like(success, 1 / len(success))


class RlCorpus(Corpus):
    """An RL stage's tasks, with the `text` that gives the held-out loss and the data for PTX."""

    def __init__(self, text: Corpus, config: RlConfig, share: float, before: Seen) -> None:
        super().__init__(text.tokenizer, text.parts, text.config)
        self.text = text
        self.train_tokens, self.held_out_tokens = text.train_tokens, text.held_out_tokens
        self.pools, self.seen = task_pools(config.environments, share, before)
        tasks = {name: pool.fingerprint for name, pool in self.pools.items()}
        self.fingerprint = f"{text.fingerprint}-{digest(tasks)}"

    @property
    def contents(self) -> str:
        """Leave out the tasks, since a study may compare arms that differ in them."""
        return self.text.contents

    def epochs(self, tokens: int) -> float:
        return self.text.epochs(tokens)

    def check_length(self, seq_len: int) -> None:
        self.text.check_length(seq_len)

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        return self.text.eval_batches(batch_size=batch_size, seq_len=seq_len, max_tokens=max_tokens)

    def reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        return self.text.reader(seed, seq_len)


def task_pools(
    environments: Mapping[str, Environment], share: float, before: Seen = NOTHING
) -> tuple[dict[str, TaskPool], Seen]:
    """Return pools of which none trains on what any holds out, and all that is seen after them."""
    places = [f"rl.environments.{name}" for name in environments]
    tasks = list(map(read_tasks, environments.values(), places))
    keys = list(map(_split_keys, tasks, places))
    masks, seen = split(keys, share, before)
    pools = map(TaskPool, environments.values(), tasks, keys, masks)
    return dict(zip(environments, pools, strict=True)), seen


def task_keys(task: Task) -> list[float]:
    """Treat a task as a conversation with its prompt, or with all its fields if it has none."""
    if not (messages := prompt_messages(task)):
        messages = [{"role": "user", "content": json.dumps(task, sort_keys=True)}]
    return with_split_by(task, prompt_keys(checked_messages(messages)))


def read_tasks(environment: Environment, place: str) -> list[Task]:
    """Pass the tasks through JSON, so that they are the same before and after a checkpoint."""
    tasks = list(itertools.islice(environment.tasks(), TASKS.most + 1))
    TASKS.check(len(tasks), place)
    check_nesting(tasks, place)
    try:
        return [dict(task.items()) for task in json.loads(json.dumps(tasks, allow_nan=False))]
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{place}: its tasks must be dicts of plain JSON ({error}).") from error


def _split_keys(tasks: list[Task], place: str) -> SplitKeys:
    with error_context(place):
        return SplitKeys.of(place, list(map(task_keys, tasks)))
