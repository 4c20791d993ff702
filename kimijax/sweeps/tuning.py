"""The learning-rate search, and the rule that carries its result up the ladder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kimijax.sweeps.study import RateRule, Tuning, rounded

# Two neighbouring rungs barely fix an exponent, and one fixes none, so the fit starts from this
# belief. An optimum is taken to be known to about half a step of a doubling grid.
_PRIOR_EXPONENT = -0.25
_PRIOR_SPREAD = 0.25
_OPTIMUM_SPREAD = math.log(2) / 2


@dataclass(frozen=True)
class Curve:
    """One arm's search on one rung."""

    params: int
    losses: dict[float, float | None]
    """By rising rate: infinite if the run diverged, NaN if it failed, None until it has run."""

    @property
    def complete(self) -> bool:
        return None not in self.losses.values()

    @property
    def _measured(self) -> dict[float, float]:
        losses = self.losses.items()
        return {rate: loss for rate, loss in losses if loss is not None and not math.isnan(loss)}

    @property
    def best(self) -> float | None:
        """The rate with the lowest loss, if any run finished."""
        finished = {rate: loss for rate, loss in self._measured.items() if math.isfinite(loss)}
        return min(finished, key=finished.__getitem__, default=None)

    @property
    def on_edge(self) -> bool:
        """Whether no worse rate has been seen on one side of the best."""
        return self.best is not None and self.best in (min(self._measured), max(self._measured))

    @property
    def optimum(self) -> float | None:
        """The lowest point of a parabola in log rate through the best and its neighbours."""
        if self.best is None or self.on_edge:
            return self.best
        rates = list(self._measured)
        around = rates[rates.index(self.best) - 1 :][:3]
        losses = [self._measured[rate] for rate in around]
        if not all(map(math.isfinite, losses)):
            return self.best
        curvature, slope, _ = np.polyfit(np.log(around), losses, 2)
        return math.exp(-slope / (2 * curvature))

    def wider(self) -> float | None:
        """The next rate outward, if the best is at an end of the search or every run diverged."""
        rates = list(self.losses)
        if self.best == rates[-1]:
            return rounded(rates[-1] ** 2 / rates[-2])
        if self.best == rates[0] or set(self.losses.values()) == {math.inf}:
            return rounded(rates[0] ** 2 / rates[1])
        return None


def search(tuning: Tuning, params: int, loss_at: Callable[[float], float | None]) -> Curve:
    """The search as far as the runs so far take it. Its rates with no loss are to be run next."""
    curve = Curve(params, {rate: loss_at(rate) for rate in tuning.rates})
    for _ in range(tuning.widen):
        if not curve.complete or (rate := curve.wider()) is None:
            break
        curve = Curve(params, dict(sorted({**curve.losses, rate: loss_at(rate)}.items())))
    return curve


def fit_rule(curves: Sequence[Curve]) -> RateRule | None:
    """A power law through the optima, by ridge regression towards the prior exponent.

    It never rises with size: a rate that is too low costs a little, one too high the whole run.
    """
    points = [(curve.params, curve.optimum) for curve in curves if curve.optimum is not None]
    if not points:
        return None
    sizes, rates = np.log(points).T
    spread = sizes - sizes.mean()
    weight = (_OPTIMUM_SPREAD / _PRIOR_SPREAD) ** 2
    exponent = (spread @ rates + weight * _PRIOR_EXPONENT) / (spread @ spread + weight)
    return RateRule(
        lr=rounded(math.exp(rates.mean())),
        params=rounded(math.exp(sizes.mean())),
        exponent=round(float(np.clip(exponent, -1, 0)), 3),
    )
