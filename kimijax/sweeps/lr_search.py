"""The search for the best learning rate, batch size and weight decay, and rules fitted to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kimijax.fit.optima import Profile
from kimijax.sweeps.config import Tuning
from kimijax.sweeps.rules import LearningRateRule, Provenance, Rule, Setting

# Two neighbouring rungs barely fix an exponent, and one fixes none, so a rule is drawn towards an
# assumed one. An optimum is taken to be known to about half a step of a doubling grid.
_PRIOR_SPREAD = 0.25
_OPTIMUM_SPREAD = math.log(2) / 2
# A rule's error uses a wider prior, since our ladders show exponents from -0.4 to -1.2.
_WIDE_PRIOR_SPREAD = 0.4

Values = dict[Setting, float]


@dataclass(frozen=True)
class SearchCurve(Profile):
    """One arm's search for one setting, on a rung of `params` active parameters."""

    params: int

    def wider(self, rounded: Callable[[float], float]) -> float | None:
        """Return the next value outward, if the best is at an end or every run diverged."""
        values = list(self.losses)
        if self.best == values[-1]:
            return rounded(values[-1] ** 2 / values[-2])
        if self.best == values[0] or set(self.losses.values()) == {math.inf}:
            return rounded(values[0] ** 2 / values[1])
        return None


def search(
    tuning: Tuning,
    params: int,
    loss_at: Callable[[float], float | None],
    setting: Setting = LearningRateRule,
) -> SearchCurve:
    """Search as far as the finished runs allow. The values that have no loss are to be run next."""
    curve = SearchCurve({value: loss_at(value) for value in tuning.grids[setting]}, params)
    for _ in range(tuning.widen):
        value = curve.wider(setting.rounded) if curve.complete else None
        if value is None or value in curve.losses:
            break
        curve = SearchCurve(dict(sorted({**curve.losses, value: loss_at(value)}.items())), params)
    return curve


def search_in_turn(
    tuning: Tuning, params: int, loss_at: Callable[[Setting, Values], float | None]
) -> dict[Setting, SearchCurve]:
    """Search by coordinate descent: each setting in turn, and then the first again."""
    values = {setting: grid[len(grid) // 2] for setting, grid in tuning.grids.items()}
    order, curves = list(values), {}
    for setting in order + order[:1] * (len(order) > 1):

        def along(value: float, setting: Setting = setting) -> float | None:
            return loss_at(setting, values | {setting: value})

        curves[setting] = curve = search(tuning, params, along, setting)
        if not curve.complete:
            break
        values[setting] = curve.best or values[setting]
    return curves


def fit_rule(
    curves: Sequence[SearchCurve], setting: Setting = LearningRateRule, assumed: float | None = None
) -> Rule | None:
    """Fit a power law through the optima, by ridge regression towards the assumed exponent."""
    if not (curves := [curve for curve in curves if curve.optimum is not None]):
        return None
    assumed = setting.assumed if assumed is None else assumed
    sizes, optima = np.log([(curve.params, curve.optimum or 0) for curve in curves]).T
    offsets = sizes - sizes.mean()

    def ridge(optimum_spread: float, prior_spread: float) -> tuple[float, float]:
        """Return the exponent, and the share of it that the optima decide."""
        weight = (optimum_spread / prior_spread) ** 2
        total = offsets @ offsets + weight
        return (offsets @ optima + weight * assumed) / total, 1 - weight / total

    exponent, fitted = ridge(_OPTIMUM_SPREAD, _PRIOR_SPREAD)
    exponent = round(float(np.clip(exponent, *setting.limits)), 3)
    spread = math.hypot(*(curve.spread for curve in curves)) / math.sqrt(len(curves))
    likely, known = ridge(spread, _WIDE_PRIOR_SPREAD)
    errors = {
        "fitted": fitted,
        "spread": spread / math.sqrt(len(curves)),
        "exponent_spread": math.hypot(_WIDE_PRIOR_SPREAD * math.sqrt(1 - known), likely - exponent),
        "curvature": np.mean([curve.curvature for curve in curves]),
    }
    provenance = Provenance(
        on_edge=any(curve.on_edge for curve in curves),
        **{name: float(f"{value:.2g}") for name, value in errors.items()},
    )
    value = {setting.field(): Rule.rounded(math.exp(optima.mean()))}
    params = Rule.rounded(math.exp(sizes.mean()))
    return setting(params=params, exponent=exponent, search=provenance, **value)


class ArmSearch:
    """One arm's search, with its `curves` by rung. It has `rules` once it ends with a result."""

    def __init__(self, curves: dict[str, dict[Setting, SearchCurve]], uses_mup: bool) -> None:
        """Fit the rules. With muP, the learning rate is assumed not to change with size."""
        self.curves = curves
        self.complete = all(curve.complete for own in curves.values() for curve in own.values())
        self.rules: dict[Setting, Rule] = {}
        for setting in next(iter(curves.values())) if self.complete else ():
            assumed = 0.0 if uses_mup and setting is LearningRateRule else None
            if rule := fit_rule([own[setting] for own in curves.values()], setting, assumed):
                self.rules[setting] = rule

    def settled(self, rung: str) -> dict[Setting, SearchCurve]:
        """Return a rung's curves if its search has ended with a best run, which is then reused."""
        curves = self.curves.get(rung, {})
        return curves if all(curve.complete and curve.best for curve in curves.values()) else {}
