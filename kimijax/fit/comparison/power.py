"""A power analysis: the cheapest extra runs that would turn "cannot tell" into an answer."""

import itertools
import math
from dataclasses import replace

import numpy as np
import scipy

from kimijax.fit.comparison.mixed_effects import EffectDesign, VarianceComponents
from kimijax.fit.comparison.model import SharedFit
from kimijax.fit.comparison.verdict import ExtraRuns, Trend
from kimijax.fit.intervals import CONFIDENCE, Estimate
from kimijax.fit.observations import grouped

_POWER = 0.8
_MOST_SEEDS = 10
_SEARCH_MORE = (
    "More seeds alone would probably not settle it, since they leave the uncertainty of tuning. "
    "Search more widely or finely, and on every rung (tuning.rungs: all)."
)
_TOO_SMALL = (
    f"No reasonable number of runs would settle it: {_MOST_SEEDS} more seeds on every rung would "
    "probably not resolve a difference as small as this one appears."
)
_FEWEST_RUNGS = 3
"""New seeds on fewer rungs than this would mostly measure the arm-by-size interaction."""


def larger_rung(trend: Trend) -> ExtraRuns:
    """Return the advice for a verdict that a trend leaves open, which no seeds can settle."""
    advice = (
        f"More seeds would not settle it, since the multiplier {trend.direction} with scale. "
        "Go by the rung nearest to the size you care about, or add a larger one."
    )
    return ExtraRuns(0, [], 0.0, advice)


def extra_runs(fit: SharedFit, arm: str) -> ExtraRuns:
    """Search over new paired seeds on the smallest rungs, taking the estimate as the truth."""
    estimate = fit.log_multiplier(arm)
    parts = fit.mixed.parts(fit.mixed.weights(fit.shift_weights(arm)))
    persistent = float(parts @ [effect.persistent for effect in fit.mixed.components.z.effects])
    pair = [i for i, row in enumerate(fit.rows) if row.result.arm in (arm, fit.model.baseline)]
    points = grouped(pair, lambda i: (fit.rows[i].result.arm, fit.rows[i].size, fit.rows[i].branch))
    runs = [point[0] for point in points.values()]  # One seed of both arms.
    names = {fit.rows[index].size: fit.rows[index].rung for index in runs}
    sizes = sorted(names)
    had = len({row.result.seed for row in fit.rows if row.result.arm == arm})
    options = []
    for count in range(min(_FEWEST_RUNGS, len(sizes)), len(sizes) + 1):
        chosen = [index for index in runs if fit.rows[index].size in sizes[:count]]
        if seeds := _seeds_needed(estimate, persistent, _information(fit, arm, chosen), had):
            flops = sum(fit.rows[index].result.flops for index in chosen)
            options.append((seeds * flops, seeds, count))
    if not options:
        is_tuned = any(effect.known for effect in fit.mixed.components.z.effects)
        return ExtraRuns(0, [], 0.0, _SEARCH_MORE if is_tuned else _TOO_SMALL)
    flops, seeds, count = min(options)
    rungs = [names[size] for size in sizes[:count]]
    spent = sum(fit.rows[index].result.flops for index in pair)
    advice = (
        f"To settle it, run {seeds} more seed{'s' * (seeds > 1)} of both arms on "
        f"rung{'s' * (count > 1)} {', '.join(map(str, rungs))}: {flops:.2g} FLOPs, "
        f"{flops / spent:.0%} of their cost so far. That has about an {_POWER:.0%} chance "
        "if the multiplier there is as estimated."
    )
    return ExtraRuns(seeds, rungs, flops, advice)


def _information(fit: SharedFit, arm: str, chosen: list[int]) -> float:
    """Return the Fisher information about the log multiplier in one more seed of these rows."""
    components = fit.mixed.components
    rows = (fit.rows[index] for index in chosen)
    fresh = [replace(row, result=replace(row.result, seed=0, trunk=None)) for row in rows]
    is_drawn_anew = [not effect.persistent for effect in components.z.effects]
    effects = list(itertools.compress(components.z.effects, is_drawn_anew))
    z = EffectDesign(fresh, effects, components.z.scale[chosen])
    variances = components.variances[is_drawn_anew]
    effect = fit.mixed.design[chosen] @ fit.shift_weights(arm)
    return float(effect @ VarianceComponents(z, variances, np.eye(len(effects))).solve(effect))


def _seeds_needed(
    estimate: Estimate, persistent: float, information: float, had: int
) -> int | None:
    """Return the fewest new seeds with enough power. No seed removes the `persistent` variance."""
    precision = 1 / max(estimate.error**2 - persistent, 1e-100)
    for seeds in range(1, _MOST_SEEDS + 1):
        error = math.sqrt(persistent + 1 / (precision + seeds * information))
        # Each seed gives one draw of the seed-by-arm effect, which limits the degrees of freedom.
        needed = scipy.special.stdtrit(had + seeds - 1, [(1 + CONFIDENCE) / 2, _POWER]).sum()
        if abs(estimate.value) > needed * error:
            return seeds
    return None
