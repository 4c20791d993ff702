"""The searches over facts with each place under a letter, dealt anew for every task.

A model cannot recall such facts, so it has to look them up, and a name costs it a single token.
"""

import random
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import pydantic
from pydantic import Field, PositiveInt

from kimijax.rollouts import Episode, Task, ToolError
from kimijax.swarm.geonames import Wide, question

_LETTERS = string.ascii_letters


class Masked(Wide):
    """A task has the documents on its own trails, each with the fields that the path follows."""

    kind: str = "masked"
    path: tuple[str, ...] = Field(("next",) * 3, min_length=1)
    items: tuple[PositiveInt, PositiveInt] = (3, 9)

    @pydantic.model_validator(mode="after")
    def _check_letters(self) -> Self:
        if (places := self.items[1] * (len(self.path) + 1)) > len(_LETTERS):
            raise ValueError(
                f"a task may have {places} places, and there are {len(_LETTERS)} letters. "
                "Lower items, or shorten path."
            )
        return self

    def tasks(self) -> Iterator[Task]:
        for task in super().tasks():
            trails = [self.trail(city) for city in task["answer"]]
            places = dict.fromkeys(place for trail in trails for place in trail)
            letters = random.Random(task["prompt"]).sample(_LETTERS, len(places))
            masks = dict(zip(places, letters, strict=True))
            trails = [[masks[place] for place in trail] for trail in trails]
            pages = {letter: {"name": letter} for letter in letters}
            for trail in trails:
                for place, field, value in zip(trail, self.path, trail[1:], strict=False):
                    pages[place][field] = value
            answer = {trail[0]: trail[-1] for trail in trails}
            yield {"prompt": question(self.path, list(answer)), "answer": answer, "shared": pages}

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.read]

    async def read(self, title: str, episode: Episode) -> str:
        """Read a document, by its exact title."""
        if not (fields := episode.task["shared"].get(title)):
            raise ToolError("no document has that title.")
        return "\n".join(f"{key}: {value}" for key, value in fields.items())
