"""The built-in environments: questions from a file, and reasoning-gym's generated tasks."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, SerializeAsAny

from kimijax.data import Source
from kimijax.data.chat.images import count_images, with_images
from kimijax.data.chat.messages import checked_messages
from kimijax.data.sources.files import list_files
from kimijax.data.sources.readers import from_cell, is_blank, read_records
from kimijax.errors import UserError, error_context, require, suggest
from kimijax.rollouts.environment import TASKS, Environment, Episode, Judge, Task, prompt_messages
from kimijax.rollouts.judges import Exact, Verifier


class Questions(Environment):
    """Each record of some files is a task, with a `prompt` or `messages`."""

    kind: str = "questions"
    path: str = Field(min_length=1)
    judges: tuple[SerializeAsAny[Judge], ...] = Field((Exact(),), min_length=1)

    def tasks(self) -> Iterator[Task]:
        truths = (judge.field for judge in self.judges if isinstance(judge, Verifier))
        fields = ["prompt", "messages", "image", "images", "rubric", *truths]
        for file in list_files(Source(path=self.path)):
            for place, task in read_records(file, fields):
                with error_context(f"{file}, {place}"):
                    task |= {key: from_cell(task[key]) for key in task.keys() & {"messages"}}
                    self._check(task)
                    task = _with_image_paths(task, file.parent)
                yield task

    def _check(self, task: Task) -> None:
        if not prompt_messages(task):
            filled = ", ".join(key for key, value in task.items() if value) or "empty fields"
            raise UserError(f'has no "prompt" or "messages", only {filled}. Add one.')
        for judge in self.judges:
            if isinstance(judge, Verifier) and is_blank(task.get(judge.field)):
                raise UserError(f"has no {judge.field!r}. Add it, or set the judge's field.")


def _with_image_paths(task: Task, folder: Path) -> Task:
    """Move a task's images into its `messages`, with paths that hold outside its file's folder."""
    messages = with_images(checked_messages(prompt_messages(task)), task, folder)
    if not count_images(messages):
        return task
    rest = {key: value for key, value in task.items() if key not in ("prompt", "image", "images")}
    return rest | {"messages": messages}


class Outside(Environment):
    """Marks the episodes that `kimijax serve` recorded. It has no tasks of its own."""

    kind: str = "outside"


class ReasoningGym(Environment):
    """An answer is the whole reply, or what its last <answer> tag holds, and must be fully right.

    `own_scorer` uses the data set's scorer, which knows other right answers. Some pass the reply to
    `eval`, so this can run the model's code.
    """

    kind: str = "reasoning_gym"
    dataset: str
    options: dict[str, JsonValue] = Field(default_factory=dict)  # for `create_dataset`
    size: int = Field(10_000, gt=0, le=TASKS.most)
    own_scorer: bool = False

    def tasks(self) -> Iterator[Task]:
        for entry, index in zip(self._entries, range(self.size), strict=False):
            if entry["answer"] is None and not self.own_scorer:
                raise UserError(
                    f"reasoning-gym's {self.dataset} has no single right answer. "
                    "Set own_scorer, which can run the model's code, or choose another."
                )
            task = {"prompt": entry["question"], "answer": entry["answer"]}
            yield task | ({"index": index} if self.own_scorer else {})

    async def score(self, episode: Episode) -> float:
        tagged = re.findall("<answer>(.*?)</answer>", episode.answer, re.DOTALL)
        if not (answer := (tagged or [episode.answer])[-1].strip()):
            return 0
        if self.own_scorer:  # Its partial credit can go to a wrong number that holds the right one.
            return self._entries.score_answer(answer, self._entries[episode.task["index"]]) == 1
        return Exact().check(answer, str(episode.task["answer"]))

    @cached_property
    def _entries(self) -> Any:
        factory = require("reasoning_gym.factory", extra="gym", purpose="This environment")
        if self.dataset not in factory.DATASETS:
            raise UserError(f"dataset: unknown. {suggest(self.dataset, factory.DATASETS)}")
        if "size" in self.options:
            raise UserError("options.size: set the environment's own size instead.")
        settings = {"seed": 0, **self.options, "size": self.size}
        try:
            return factory.create_dataset(self.dataset, **settings)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"options: {error}. See reasoning-gym's {self.dataset}.") from error
