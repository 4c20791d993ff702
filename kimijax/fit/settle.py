"""The cheapest extra runs that would turn "cannot tell" into an answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from kimijax.fit.layout import Row, grouped
from kimijax.fit.noise import Sources
from kimijax.fit.results import CONFIDENCE, Estimate
from kimijax.fit.shared import SharedFit
from kimijax.fit.verdict import ExtraRuns, Trend

_POWER = 0.8
_MOST_SEEDS = 10


def larger_rung(trend: Trend) -> ExtraRuns:
    """The advice when the doubt comes from a trend, which no number of seeds removes."""
    advice = (
        f"More seeds would not settle it, since the multiplier {trend.direction} with scale. "
        "Go by the rung nearest to the size you care about, or add a larger one."
    )
    return ExtraRuns(0, [], 0.0, advice)


def extra_runs(
    fit: SharedFit, arm: str, baseline: str, rung_names: Mapping[int, int | str]
) -> ExtraRuns:
    """Search over new paired seeds on the smallest rungs, supposing the gain is as estimated."""
    gain = fit.gain(arm)
    runs = _one_seed(fit.rows, arm, baseline)
    sizes = sorted({row.size for row in runs})
    options = []
    for count, largest in enumerate(sizes, start=1):
        chosen = [row for row in runs if row.size <= largest]
        if seeds := _seeds_needed(gain, _information(fit, arm, chosen), count):
            options.append((seeds * sum(row.result.flops for row in chosen), seeds, count))
    if not options:
        advice = (
            f"No reasonable number of runs would settle it: {_MOST_SEEDS} more seeds on every rung "
            "would probably not resolve a difference as small as this one appears."
        )
        return ExtraRuns(0, [], 0.0, advice)
    flops, seeds, count = min(options)
    rungs = [rung_names[size] for size in sizes[:count]]
    spent = sum(row.result.flops for row in fit.rows if row.result.arm in (arm, baseline))
    advice = (
        f"To settle it, run {seeds} more seed{'s' * (seeds > 1)} of both arms on "
        f"rung{'s' * (count > 1)} {', '.join(map(str, rungs))}: {flops:.2g} FLOPs, "
        f"{flops / spent:.2g} times their cost so far. That has about an {_POWER:.0%} chance "
        "if the gain there is as estimated."
    )
    return ExtraRuns(seeds, rungs, flops, advice)


def _one_seed(rows: Sequence[Row], arm: str, baseline: str) -> list[Row]:
    """One row of each of the two arms at each point that they have."""
    pair = [row for row in rows if row.result.arm in (arm, baseline)]
    points = grouped(pair, lambda row: (row.result.arm, row.size, row.branch))
    return [point[0] for point in points.values()]


def _information(fit: SharedFit, arm: str, rows: Sequence[Row]) -> float:
    """What one more seed of these rows adds to the precision of the arm's log multiplier."""
    noise = fit.regression.noise
    position = {id(row): index for index, row in enumerate(fit.rows)}
    indices = [position[id(row)] for row in rows]
    fresh = [Row(replace(row.result, seed=0, trunk=None), row.size, row.branch) for row in rows]
    groups = {kind: [kind.group(row) for row in fresh] for kind in noise.sources.kinds}
    covariance = Sources.of(groups, noise.sources.scale[indices]).covariance(noise.variances)
    effect = fit.regression.design[indices] @ fit.shift_weights(arm)
    return float(effect @ np.linalg.solve(covariance, effect))


def _seeds_needed(gain: Estimate, information: float, rungs: int) -> int | None:
    for seeds in range(1, _MOST_SEEDS + 1):
        error = 1 / math.sqrt(gain.error**-2 + seeds * information)
        freedom = gain.freedom + seeds * rungs
        needed = special.stdtrit(freedom, [(1 + CONFIDENCE) / 2, _POWER]).sum()
        if abs(gain.value) > needed * error:
            return seeds
    return None
