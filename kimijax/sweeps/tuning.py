"""The search for the best rate, batch size and weight decay, and the rules fitted to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kimijax.fit.profile import Profile
from kimijax.sweeps.config import Tuning
from kimijax.sweeps.rules import Provenance, RateRule, Rule, Setting

# Two neighbouring rungs barely fix an exponent, and one fixes none, so a rule is drawn towards an
# assumed one. An optimum is taken to be known to about half a step of a doubling grid.
_PRIOR_SPREAD = 0.25
_OPTIMUM_SPREAD = math.log(2) / 2
# The doubt about a rule trusts its assumption less. Our ladders show exponents from -0.4 to -1.2.
_DOUBTED_SPREAD = 0.4

Point = dict[Setting, float]


@dataclass(frozen=True)
class Curve(Profile):
    """One arm's search for one setting, on a rung of `params` active parameters."""

    params: int

    def wider(self, rounded: Callable[[float], float]) -> float | None:
        """The next value outward, if the best is at an end of the search or every run diverged."""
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
    setting: Setting = RateRule,
) -> Curve:
    """The search as far as the runs so far take it. Its values with no loss are to be run next."""
    curve = Curve({value: loss_at(value) for value in tuning.grids[setting]}, params)
    for _ in range(tuning.widen):
        value = curve.wider(setting.rounded) if curve.complete else None
        if value is None or value in curve.losses:
            break
        curve = Curve(dict(sorted({**curve.losses, value: loss_at(value)}.items())), params)
    return curve


def search_in_turn(
    tuning: Tuning, params: int, loss_at: Callable[[Setting, Point], float | None]
) -> dict[Setting, Curve]:
    """Each setting with the others at their best so far. The first, which they move, goes again."""
    point = {setting: grid[len(grid) // 2] for setting, grid in tuning.grids.items()}
    order, curves = list(point), {}
    for setting in order + order[:1] * (len(order) > 1):

        def along(value: float, setting: Setting = setting) -> float | None:
            return loss_at(setting, point | {setting: value})

        curves[setting] = curve = search(tuning, params, along, setting)
        if not curve.complete:
            break
        point[setting] = curve.best or point[setting]
    return curves


def fit_rule(
    curves: Sequence[Curve], setting: Setting = RateRule, assumed: float | None = None
) -> Rule | None:
    """A power law through the optima, by ridge regression towards the assumed exponent."""
    if not (curves := [curve for curve in curves if curve.optimum is not None]):
        return None
    assumed = setting.assumed if assumed is None else assumed
    sizes, optima = np.log([(curve.params, curve.optimum or 0) for curve in curves]).T
    offsets = sizes - sizes.mean()

    def ridge(optimum_spread: float, prior_spread: float) -> tuple[float, float]:
        """The exponent, and the share of it that the optima decide."""
        weight = (optimum_spread / prior_spread) ** 2
        total = offsets @ offsets + weight
        return (offsets @ optima + weight * assumed) / total, 1 - weight / total

    exponent, fitted = ridge(_OPTIMUM_SPREAD, _PRIOR_SPREAD)
    exponent = round(float(np.clip(exponent, *setting.limits)), 3)
    spread = math.hypot(*(curve.spread for curve in curves)) / math.sqrt(len(curves))
    likely, known = ridge(spread, _DOUBTED_SPREAD)
    doubts = {
        "fitted": fitted,
        "spread": spread / math.sqrt(len(curves)),
        "exponent_spread": math.hypot(_DOUBTED_SPREAD * math.sqrt(1 - known), likely - exponent),
        "curvature": np.mean([curve.curvature for curve in curves]),
    }
    provenance = Provenance(
        on_edge=any(curve.on_edge for curve in curves),
        **{name: float(f"{value:.2g}") for name, value in doubts.items()},
    )
    value = {setting.field(): Rule.rounded(math.exp(optima.mean()))}
    params = Rule.rounded(math.exp(sizes.mean()))
    return setting(params=params, exponent=exponent, search=provenance, **value)


@dataclass(frozen=True)
class Search:
    """One arm's search. `rules` is empty until it is complete, and if none of its runs finished."""

    curves: dict[str, dict[Setting, Curve]]
    """By rung."""
    complete: bool
    rules: dict[Setting, Rule]

    @staticmethod
    def of(curves: dict[str, dict[Setting, Curve]], assumed: Mapping[Setting, float]) -> "Search":
        """`assumed` holds exponents to start from, in place of the settings' own."""
        if not all(curve.complete for own in curves.values() for curve in own.values()):
            return Search(curves, False, {})
        rules = {
            setting: fit_rule(
                [own[setting] for own in curves.values()], setting, assumed.get(setting)
            )
            for setting in next(iter(curves.values()))
        }
        return Search(curves, True, {setting: rule for setting, rule in rules.items() if rule})

    def settled(self, rung: str) -> dict[Setting, Curve]:
        """The curves of a rung whose search has ended with a best run, which is then reused."""
        curves = self.curves.get(rung, {})
        return curves if all(curve.complete and curve.best for curve in curves.values()) else {}
