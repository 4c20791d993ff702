"""Arms compared by any scores of their runs, such as accuracy after RL, seed by seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kimijax.fit.results import Estimate

BEFORE = "before_"
"""In front of a score's name, for what it was before RL."""

BySeed = Mapping[int, float]


@dataclass(frozen=True)
class Mean:
    """Over seeds, with its 95% interval if they vary. Counts can agree by chance."""

    value: float
    low: float | None
    high: float | None
    seeds: int

    @property
    def sign(self) -> Literal[-1, 0, 1]:
        """0 unless the whole interval is on one side of 0."""
        return 1 if (self.low or 0) > 0 else -1 if (self.high or 0) < 0 else 0


@dataclass(frozen=True)
class Standing:
    """One arm at one rung and budget. Each mapping is by the name of a score.

    Attributes:
        gains: what RL added.
        differences: the arm's scores less the baseline's.
    """

    arm: str
    rung: str
    budget: str
    scores: dict[str, Mean]
    gains: dict[str, Mean]
    differences: dict[str, Mean]


def mean_of(values: Sequence[float]) -> Mean:
    """
    >>> mean = mean_of([1.0, 2.0, 3.0])
    >>> mean.value, round(mean.high, 2)
    (2.0, 4.48)
    """
    mean, count = float(np.mean(values)), len(values)
    if np.allclose(values, mean, rtol=1e-9, atol=1e-12):
        return Mean(mean, None, None, count)
    ends = Estimate(mean, _squared_error(values) ** 0.5, count - 1).interval()
    return Mean(mean, ends.low, ends.high, count)


def difference(own: BySeed, baseline: BySeed) -> Mean:
    """Paired over the seeds that they share. If they share none, the interval is Welch's."""
    if shared := sorted(own.keys() & baseline.keys()):
        return mean_of([own[seed] - baseline[seed] for seed in shared])
    sides = list(own.values()), list(baseline.values())
    gap, count = float(np.mean(sides[0]) - np.mean(sides[1])), min(map(len, sides))
    if count < 2 or not any(errors := [_squared_error(side) for side in sides]):
        return Mean(gap, None, None, count)
    freedom = sum(errors) ** 2 / sum(
        e**2 / (len(s) - 1) for e, s in zip(errors, sides, strict=True)
    )
    ends = Estimate(gap, sum(errors) ** 0.5, freedom).interval()
    return Mean(gap, ends.low, ends.high, count)


def _squared_error(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) / len(values)
