"""What a table of results shows by itself: rows that cannot be fitted, and reasons for doubt."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import special

from kimijax.errors import UserError
from kimijax.fit.layout import Row, grouped, levels
from kimijax.fit.results import Estimate, Result, is_positive
from kimijax.fit.shared import SharedFit

_UNMATCHED_FLOPS = 1.05
_DIVERGED = 1.5
_FEW_RUNGS = 5
_UNEVEN_GAIN = 10
_NARROW_RANGE = 100


def describe(result: Result) -> str:
    rung = "" if result.rung is None else f", rung {result.rung}"
    return f"{result.arm} (seed {result.seed}{rung}, {result.flops:.3g} FLOPs)"


def usable_results(results: Iterable[Result]) -> tuple[list[Result], list[str]]:
    """The results that can be fitted, and a warning for each of the others."""
    usable: dict[Result, None] = {}
    notes = []
    for result in results:
        if not (is_positive(result.loss) and is_positive(result.flops)):
            notes.append(
                f"Left out {describe(result)}, whose loss is {result.loss}. "
                "Leaving out a diverged run flatters its arm."
            )
        elif result in usable:
            notes.append(f"Left out an exact repeat of {describe(result)}.")
        else:
            usable[result] = None
    if not usable:
        raise UserError("No run has finished with a loss, so there is nothing to fit. Run some.")
    return list(usable), notes


def without_diverged(results: list[Result]) -> tuple[list[Result], list[str]]:
    """Set aside runs that end far above their own arm's runs of no more compute."""
    diverged = []
    for runs in grouped(results, lambda result: result.arm).values():
        flops, losses = np.array([(run.flops, run.loss) for run in runs]).T
        for index in np.flatnonzero(losses > _DIVERGED * losses.min()):
            peers = np.delete(losses, index)[np.delete(flops, index) <= 1.05 * flops[index]]
            if len(peers) and losses[index] > _DIVERGED * np.median(peers):
                diverged.append(runs[index])
    notes = [
        f"Left out {describe(run)} as diverged: its loss, {run.loss:.4g}, is over {_DIVERGED} "
        "times that of its arm's runs of no more compute. Leaving it out flatters its arm."
        for run in diverged
    ]
    return [result for result in results if result not in diverged], notes


def check_floor(floor: float | None, lowest: float) -> None:
    if floor is not None and not 0 <= floor < lowest:
        raise UserError(
            f"--floor is {floor}. Choose from 0 to below the lowest loss, {lowest:.5g}."
        )


def warnings(fit: SharedFit, baseline: str) -> Iterator[str]:
    by_arm = grouped(fit.rows, lambda row: row.result.arm)
    for arm in fit.model.variants:
        yield from _fairness(arm, by_arm[arm], by_arm[baseline])
    yield from _short_ladder(fit.rows)
    yield from _rising(fit.rows)
    yield from _outliers(fit)


def without_a_fit(rows: list[Row], baseline: str) -> Iterator[str]:
    """What can be said when no curve fits: how the arms differ point by point."""
    points = grouped(rows, lambda row: (row.result.arm, row.size, row.branch))
    means = {point: np.mean([row.result.loss for row in own]) for point, own in points.items()}
    for arm in dict.fromkeys(row.result.arm for row in rows if row.result.arm != baseline):
        gaps = [
            loss - means[baseline, size, branch]
            for (name, size, branch), loss in means.items()
            if name == arm and (baseline, size, branch) in means
        ]
        own, base = ([row for row in rows if row.result.arm == name] for name in (arm, baseline))
        if len(gaps) == 1 and (sentence := _paired_gap(own, base)):
            yield sentence
        elif gaps:
            yield (
                f"{arm} has the lower loss at {sum(gap < 0 for gap in gaps)} of {len(gaps)} points "
                f"shared with {baseline} (differences from {min(gaps):+.3g} to {max(gaps):+.3g})."
            )
    yield from _rising(rows)


def _paired_gap(own: list[Row], base: list[Row]) -> str | None:
    """At a single point: Student's interval for the difference in loss, seed by seed."""
    losses = {(row.size, row.branch, row.result.seed): row.result.loss for row in base}
    places = {(row.size, row.branch, row.result.seed): row.result.loss for row in own}
    gaps = np.array([loss - losses[place] for place, loss in places.items() if place in losses])
    if len(gaps) < 2:
        return None
    gap = Estimate(gaps.mean(), gaps.std(ddof=1) / len(gaps) ** 0.5, len(gaps) - 1).interval()
    return (
        f"The loss of {own[0].result.arm} differs from that of {base[0].result.arm} by "
        f"{gap.value:+.3g} (95%: {gap.low:+.3g} to {gap.high:+.3g}, from {len(gaps)} paired seeds)."
    )


def uneven_gain(arm: str, by_rung: list[float]) -> Iterator[str]:
    if by_rung and max(by_rung) > _UNEVEN_GAIN * min(by_rung):
        yield (
            f"The multiplier of {arm} differs over {_UNEVEN_GAIN}-fold between rungs, so one "
            "number describes it badly. Read the rungs' intervals and the trend."
        )


def _fairness(arm: str, rows: list[Row], baseline: list[Row]) -> Iterator[str]:
    flops = {(row.size, row.branch): row.result.flops for row in baseline}
    own = {(row.size, row.branch): row.result.flops for row in rows}
    ratios = [own[point] / flops[point] for point in own.keys() & flops.keys()]
    worst = max((max(ratio, 1 / ratio) for ratio in ratios), default=1.0)
    if worst > _UNMATCHED_FLOPS:
        yield (
            f"{arm} is not matched to the baseline in FLOPs: a rung differs by {worst - 1:.0%}. "
            "The fit allows for that, but leans harder on the curve's shape."
        )
    if lone := own.keys() ^ flops.keys():
        yield f"Only one of {arm} and the baseline has a result at {len(lone)} of their points."
    seeds, baseline_seeds = ({row.result.seed for row in each} for each in (rows, baseline))
    if not seeds & baseline_seeds and len(seeds) == len(baseline_seeds) == 1:
        yield (
            f"{arm} and the baseline have one seed each, and not the same one. If a seed is "
            "lucky on every rung at once, that cannot be told from a gain."
        )
    losses, reached = ([row.result.loss for row in each] for each in (rows, baseline))
    outside = sum(not min(reached) <= loss <= max(reached) for loss in losses)
    if outside > len(losses) / 2:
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
            f"The ladder has {len(sizes)} rungs over {span:.3g}x in compute. A claim about larger "
            f"models wants at least {_FEW_RUNGS} over {_NARROW_RANGE}x."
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
        yield f"Loss is higher than on the rung below for {', '.join(rising)}. Check the tuning."


def _outliers(fit: SharedFit) -> Iterator[str]:
    """Rows that the others predict badly, at a false-alarm rate of about 1% per table."""
    regression = fit.regression
    misses = regression.projector @ regression.targets
    squares = misses**2 / np.maximum(regression.projector.diagonal(), 1e-12)
    freedom = len(fit.rows) - fit.model.size - 1
    if freedom < 2:
        return
    rest = np.maximum(regression.targets @ misses - squares, 0.01) / freedom
    limit = special.stdtrit(freedom, 1 - 0.005 / len(fit.rows))
    if odd := [describe(fit.rows[i].result) for i in np.flatnonzero(squares / rest > limit**2)]:
        yield f"Far from the fitted curve, but kept in the fit: {', '.join(odd)}."
