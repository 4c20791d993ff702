"""Estimates with their 95% intervals: Student's, Welch's, and a margin for extrapolation."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy
from jaxtyping import Float

CONFIDENCE = 0.95
EXTRAPOLATION_ERROR = 0.4
"""The change that a law predicts beyond its runs is right to within this share, 95% of the time.

It is calibrated on the Chinchilla runs; see experiments/predictions.
"""

Vector = Float[np.ndarray, " n"]
BySeed = Mapping[Any, float]


@dataclass(frozen=True)
class Interval:
    """An interval holds a value and its 95% bounds."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error, which follows Student's t with `dof` degrees of freedom."""

    value: float
    error: float
    dof: float

    def interval(self) -> Interval:
        margin = self.error * float(scipy.special.stdtrit(self.dof, (1 + CONFIDENCE) / 2))
        return Interval(self.value, self.value - margin, self.value + margin)


@dataclass(frozen=True)
class Mean:
    """A mean over seeds, with its 95% interval if there are several."""

    value: float
    low: float | None
    high: float | None
    seeds: int

    @property
    def sign(self) -> Literal[-1, 0, 1]:
        """The side of 0 on which the whole interval lies, or 0 if it lies on neither."""
        return 1 if (self.low or 0) > 0 else -1 if (self.high or 0) < 0 else 0


def mean_of(values: Sequence[float]) -> Mean:
    return _mean(float(np.mean(values)), [list(values)], len(values), 0.0, discrete=True)


def difference(
    own: BySeed, baseline: BySeed, *, shared_error: float = 0.0, discrete: bool = True
) -> Mean:
    """Return the paired t interval over the shared seeds, or Welch's if under two are shared.

    `shared_error` is the standard deviation of an error that all seeds share. `discrete` scores can
    agree by chance, and have no interval if they do.
    """
    gaps = [own[seed] - baseline[seed] for seed in own if seed in baseline]
    sides = [list(own.values()), list(baseline.values())]
    count = min(map(len, sides))
    if len(gaps) >= min(count, 2):
        return _mean(float(np.mean(gaps)), [gaps], len(gaps), shared_error, discrete)
    return _mean(float(np.mean(sides[0]) - np.mean(sides[1])), sides, count, shared_error, discrete)


def _mean(
    value: float, samples: list[list[float]], seeds: int, shared_error: float, discrete: bool
) -> Mean:
    """Return the interval of a value whose variance is the sum of those of the samples' means."""
    agree = all(np.allclose(each, each[0], rtol=1e-9, atol=1e-12) for each in samples)
    if seeds < 2 or (agree and discrete):
        return Mean(value, None, None, seeds)
    errors = np.array([max(np.var(each, ddof=1) / len(each), 1e-100) for each in samples])
    dof = errors.sum() ** 2 / np.sum(errors**2 / [len(each) - 1 for each in samples])
    scatter, shared = Estimate(0, errors.sum() ** 0.5, dof), Estimate(0, shared_error, 1e6)
    margin = math.hypot(scatter.interval().high, shared.interval().high)
    return Mean(value, value - margin, value + margin, seeds)


def extrapolation_margin(
    law: Callable[[Float[np.ndarray, "points variables"]], Vector],
    seen: Float[np.ndarray, "runs variables"],
    wanted: Vector,
) -> float:
    """Return the 95% margin for misspecification of a `law` at `wanted`, beyond the runs `seen`.

    No residual shows how the true curve bends past the last run, so the margin is a fixed share of
    the law's change from there, and zero among the runs. The variables are logs of FLOPs, or of
    params and tokens. The margin is in the law's own unit, be that loss or log loss.
    """
    offsets = wanted - seen
    # How far the point lies outside the runs, in each variable, their product and their ratio.
    directions = np.array(list(itertools.product([-1, 0, 1], repeat=len(wanted))))
    outside = (offsets @ directions.T).min(axis=0).max()
    if outside <= 0:
        return 0.0
    way = offsets[np.abs(offsets).sum(axis=1).argmin()]
    way = way * outside / np.abs(way).sum()
    # Move one variable at a time, so that fewer params and more tokens do not cancel.
    there, *back = law(np.vstack([wanted, wanted - np.diag(way)]))
    return EXTRAPOLATION_ERROR * float(np.abs(there - back).sum())
