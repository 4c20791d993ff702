"""The schema of long_context.json: a model's loss by position, and its recall."""

import itertools
import statistics
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from kimijax.storage.integrity import Record

FILE = "long_context.json"
_REMEDY = "Remove it, and score again."


class Band(BaseModel):
    """The mean loss, in nats, of the tokens that have from `first` to `last` tokens before them.

    `error` is its standard error over the windows, if there are several.
    """

    first: int
    last: int
    loss: float | None
    error: float | None


class PositionLoss(BaseModel):
    windows: int
    bands: list[Band]

    def mean(self, first: int, last: int) -> float | None:
        """Over a range that whole bands make up."""
        inside = [band for band in self.bands if first <= band.first and band.last <= last]
        sizes = [band.last - band.first + 1 for band in inside]
        losses = [band.loss for band in inside if band.loss is not None]
        if sum(sizes) != last - first + 1 or len(losses) < len(inside):
            return None
        return statistics.fmean(losses, sizes)

    def octaves(self, most: int = 5) -> list[tuple[int, int]]:
        """The last ranges of positions that end at a power of two, or with the window."""
        end = self.bands[-1].last
        lasts = [0, *(2**power for power in range((end - 1).bit_length())), end]
        return [(before + 1, last) for before, last in itertools.pairwise(lasts)][-most:]


class Recall(BaseModel):
    """`accuracy` and `loss`, of a whole answer in nats, are by length and then by depth."""

    lengths: list[int]
    depths: list[float]
    trials: int
    accuracy: list[list[float]]
    loss: list[list[float | None]]

    def by_length(self) -> dict[int, float]:
        pairs = zip(self.lengths, self.accuracy, strict=True)
        return {length: sum(row) / len(row) for length, row in pairs}


class ContextScores(Record):
    """A model from elsewhere has no `trained_length`, and one that cannot decode has no cache."""

    trained_length: int | None
    cache_bytes_per_token: int | None
    cache_bytes_fixed: int | None
    by_position: PositionLoss | None = None
    recall: dict[str, Recall] = Field(default_factory=dict)

    def summary(self) -> str:
        lines = []
        if positions := self.by_position:
            lines.append(f"loss by position, over {positions.windows} windows:")
            for first, last in positions.octaves():
                loss = positions.mean(first, last)
                shown = "not finite" if loss is None else f"{loss:.4f}"
                lines.append(f"  {f'{first:,} to {last:,}':>22}  {shown}")
        for task, recall in self.recall.items():
            depths = "".join(f"{depth:>6.0%}" for depth in recall.depths)
            lines.append(f"{f'{task} recall, at depth':<26}{depths}")
            for length, row in zip(recall.lengths, recall.accuracy, strict=True):
                lines.append(f"  {f'{length:,} tokens':>22}  {''.join(f'{x:>6.0%}' for x in row)}")
        if self.cache_bytes_per_token is not None:
            per_token, fixed = self.cache_bytes_per_token, self.cache_bytes_fixed
            lines.append(f"cache: {per_token:,} bytes per token, and {fixed:,} fixed")
        return "\n".join(lines)

    @classmethod
    def of_run(cls, folder: Path) -> Self | None:
        return cls.read(folder / FILE, _REMEDY) if (folder / FILE).exists() else None

    def add_to(self, run: Path) -> None:
        """Store these in a run's folder, beside any measure that they do not repeat."""
        earlier = self.of_run(run) or self
        measures = {
            "by_position": self.by_position or earlier.by_position,
            "recall": self.recall or earlier.recall,
        }
        self.model_copy(update=measures).write(run / FILE)
