"""Warnings about a comparison: unmatched arms, a short ladder, rising losses and outliers."""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy

from kimijax.display.formatting import abridged
from kimijax.fit.comparison.model import SharedFit
from kimijax.fit.comparison.verdict import Verdict
from kimijax.fit.grouping import Row
from kimijax.fit.observations import MATCHED_FLOPS, describe, grouped, levels

_FEW_RUNGS = 5
_UNEVEN_MULTIPLIER = 10
_UNEVEN_TUNING = 3
_NARROW_RANGE = 100


def unmatched_arms(rows: list[Row], baseline: str) -> Iterator[str]:
    by_arm = grouped(rows, lambda row: row.result.arm)
    for arm in sorted(by_arm.keys() - {baseline}):
        yield from _unmatched_arm(arm, by_arm[arm], by_arm[baseline])


def of_fit(rows: list[Row], fit: SharedFit, verdicts: dict[str, Verdict]) -> Iterator[str]:
    """Yield a comparison's warnings. The `rows` still have the tuning regret that `fit` lacks."""
    yield from _uneven_tuning(rows)
    yield from unmatched_arms(fit.rows, fit.model.baseline)
    if fit.assumes_interaction:
        yield (
            "With one seed, the seed-by-arm interaction (a seed that favours one arm on every "
            "rung) cannot be estimated. The intervals assume that it is as large as one run's "
            "noise, and cannot tell a larger one from a real improvement. Use three seeds."
        )
    yield from _short_ladder(fit.rows)
    yield from _rising(fit.rows)
    yield from _outliers(fit)
    for arm, verdict in verdicts.items():
        by_rung = [rung.multiplier for rung in verdict.rungs]
        if by_rung and max(by_rung) > _UNEVEN_MULTIPLIER * min(by_rung):
            yield (
                f"The multiplier of {arm} differs over {_UNEVEN_MULTIPLIER}-fold between rungs, so "
                "one number describes it badly. Read the rungs' intervals and the trend."
            )


def without_a_fit(rows: list[Row], baseline: str) -> Iterator[str]:
    """Say how the arms differ point by point, for when no curve fits."""
    points = grouped(rows, lambda row: (row.result.arm, row.size, row.branch))
    means = {point: np.mean([row.result.loss for row in own]) for point, own in points.items()}
    for arm in dict.fromkeys(row.result.arm for row in rows if row.result.arm != baseline):
        gaps = [
            loss - means[baseline, size, branch]
            for (name, size, branch), loss in means.items()
            if name == arm and (baseline, size, branch) in means
        ]
        if gaps:
            yield (
                f"{arm} has the lower loss at {sum(gap < 0 for gap in gaps)} of {len(gaps)} points "
                f"shared with {baseline} (differences from {min(gaps):+.3g} to {max(gaps):+.3g})."
            )
    yield from _rising(rows)


def _uneven_tuning(rows: list[Row]) -> Iterator[str]:
    sizes = grouped(rows, lambda row: row.size).values()
    errors = [np.mean([row.result.tuning_error for row in own]) for own in sizes]
    if max(errors) > _UNEVEN_TUNING * min(errors):
        yield (
            "The tuning of some rungs is less certain than that of others, so they count for "
            "less. The multipliers mostly describe the best-tuned rungs."
        )


def _unmatched_arm(arm: str, rows: list[Row], baseline: list[Row]) -> Iterator[str]:
    flops = {(row.size, row.branch): row.result.flops for row in baseline}
    own = {(row.size, row.branch): row.result.flops for row in rows}
    ratios = [own[point] / flops[point] for point in own.keys() & flops.keys()]
    worst = max((max(ratio, 1 / ratio) for ratio in ratios), default=1.0)
    has_curve = len(flops) > 1
    if not has_curve and rows[0].result.flops == 1:  # The table gives no compute to match.
        for name in ("params", "tokens"):
            ours, theirs = (getattr(each[0].result, name) for each in (rows, baseline))
            if ours and theirs and max(ours / theirs, theirs / ours) > MATCHED_FLOPS:
                yield f"{arm} has {ours / theirs:.3g}x the {name} of the baseline."
    if worst > MATCHED_FLOPS:
        effect = "The fit allows for that, but leans harder on the curve's shape."
        effect = effect if has_curve else "The difference does not allow for that."
        yield f"{arm} differs from the baseline in FLOPs, by {worst - 1:.0%} at one rung. {effect}"
    if lone := own.keys() ^ flops.keys():
        yield f"Only one of {arm} and the baseline has a result at {len(lone)} of their points."
    losses, reached = ([row.result.loss for row in each] for each in (rows, baseline))
    lowest, highest = min(reached), max(reached)
    outside = sum(not lowest <= loss <= highest for loss in losses)
    if has_curve and outside > len(losses) / 2:
        yield (
            f"Most of {arm}'s losses lie outside the baseline's range, so its multiplier "
            "extrapolates the baseline's curve. Add a rung to the worse arm."
        )


def _short_ladder(rows: list[Row]) -> Iterator[str]:
    sizes = grouped(rows, lambda row: row.size)
    logs = levels(row.result.flops for row in rows)
    span = np.exp(logs[-1] - logs[0])
    if len(sizes) < _FEW_RUNGS or span < 0.9 * _NARROW_RANGE:
        yield (
            f"The ladder has {len(sizes)} rungs over {span:,.0f}x in compute. A claim about "
            f"larger models wants at least {_FEW_RUNGS} over {_NARROW_RANGE}x."
        )


def _rising(rows: list[Row]) -> Iterator[str]:
    series = grouped(rows, lambda row: (row.result.arm, row.result.seed, row.branch))
    rising = [
        describe(larger.result)
        for each in series.values()
        for smaller, larger in itertools.pairwise(each)
        if larger.result.flops > 1.5 * smaller.result.flops
        and larger.result.loss > smaller.result.loss
    ]
    if rising:
        yield f"Loss is higher than on the rung below for {abridged(rising)}. Check the tuning."


def _outliers(fit: SharedFit) -> Iterator[str]:
    """Name the rows with a large studentised residual, at about 1% false alarms per table."""
    mixed = fit.mixed
    residuals, squares = mixed.project(mixed.targets), mixed.standardised() ** 2
    dof = len(fit.rows) - fit.model.size - 1
    if dof < 2:
        return
    rest = np.maximum(mixed.targets @ residuals - squares, 0.01) / dof
    dof = min(dof, mixed.components.probes.shape[1])
    limit = scipy.special.stdtrit(dof, 1 - 0.005 / len(fit.rows))
    if odd := [describe(fit.rows[i].result) for i in np.flatnonzero(squares / rest > limit**2)]:
        yield f"Far from the fitted curve, but kept in the fit: {abridged(odd)}."
