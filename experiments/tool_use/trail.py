"""Follow a trail of notes from box to box, and say which letter lies at its end."""

import random
import string
from collections.abc import Callable, Iterator

from kimijax.rollouts import Environment, Episode, Task


class Trail(Environment):
    kind: str = "trail"
    thinking: bool = False
    trails: int = 1000
    longest: int = 3

    def tasks(self) -> Iterator[Task]:
        for number in range(self.trails):
            rng = random.Random(number)
            boxes = rng.sample(range(10), rng.randint(1, self.longest))
            letter = rng.choice(string.ascii_uppercase)
            yield {"prompt": f"{number:05}: try {boxes[0]}", "boxes": boxes, "letter": letter}

    def tools(self) -> list[Callable]:
        return [self.look]

    async def look(self, episode: Episode, box: int) -> str:
        """Open a box."""
        boxes = episode.task["boxes"]
        if box == boxes[-1]:
            return f"found {episode.task['letter']}"
        return f"try {boxes[boxes.index(box) + 1]}" if box in boxes else "empty"

    async def score(self, episode: Episode) -> float:
        return episode.answer == episode.task["letter"]
