"""Compares the arms of a ladder with its baseline, and gives a verdict on each."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

import numpy as np

from kimijax.display.formatting import with_warnings
from kimijax.errors import Limit, UserError, suggest
from kimijax.fit import observations
from kimijax.fit.comparison import attribution, diagnostics
from kimijax.fit.comparison.curves import Curve, FreeFloor, PinnedFloor
from kimijax.fit.comparison.model import FlatError, SharedFit, fit_shared
from kimijax.fit.comparison.power import extra_runs, larger_rung
from kimijax.fit.comparison.verdict import Differences, Multiplier, Trend, Verdict, conclusion
from kimijax.fit.grouping import Row, place
from kimijax.fit.intervals import Estimate, Interval, extrapolation_margin
from kimijax.fit.observations import Result, check_floor, grouped, is_one_size, is_positive, levels
from kimijax.fit.optima import best_sizes

ARMS = Limit(
    "Arms that are compared at once",
    200,
    "Check that the arm column does not name runs, or choose some with --where.",
)

_BAND_POINTS = 16
_BAND_MARGIN = 1.5


@dataclass(frozen=True)
class Prediction:
    """The loss that an arm should reach with some compute, and its 95% interval."""

    arm: str
    flops: float
    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """The verdicts on all arms of a ladder but the baseline, with the fits behind them."""

    baseline: str
    verdicts: dict[str, Verdict]
    warnings: list[str]
    _constant: SharedFit = field(repr=False, compare=False)
    _as_run: SharedFit = field(repr=False, compare=False)
    higher_is_better: bool = False

    def predict(
        self, arm: str, flops: float, *, seeds: int = 1, branch: int | None = None
    ) -> Prediction:
        """Predict the mean loss of `seeds` runs on a rung that has not run.

        The interval allows for a trend, and for a misspecified curve.
        Where each size has several token budgets, `branch` says which: 0 is the smallest.
        """
        if arm not in self._arms():
            raise UserError(f"There are no results for {arm!r}. {suggest(arm, self._arms())}")
        if not is_positive(flops) or seeds < 1:
            raise UserError(f"Cannot predict {seeds} seeds at {flops} FLOPs. Give positive values.")
        fit = self._as_run
        loss = self._as_scored(fit.predict(arm, flops, seeds, branch))
        seen = np.log([[row.result.flops] for row in fit.rows if row.result.arm == arm])
        form = extrapolation_margin(
            lambda logs: fit.at(arm, np.exp(logs[:, 0])).loss, seen, np.log([flops])
        )
        margin = math.hypot(loss.high - loss.value, form)
        return Prediction(arm, flops, loss.value, loss.value - margin, loss.value + margin)

    def shares(self, changes: Mapping[str, Collection[str]]) -> list[attribution.Share]:
        """Return each change's part in the multiplier, given the changes that each arm holds."""
        return attribution.shares(self._constant, changes)

    def to_raw(self) -> dict[str, Any]:
        """Return plain JSON values, with enough to draw each arm's law without fitting again."""
        fit = self._constant
        curve, own = fit.model.curve, fit.parameters[: fit.model.curve_size]
        return {
            "baseline": self.baseline,
            "verdicts": {arm: asdict(verdict) for arm, verdict in self.verdicts.items()},
            "curve": {"exponent": float(own[-1]), "floor": curve.floor(own)},
            "bands": {arm: self._band(arm) for arm in self._arms()},
            "noise": self._as_run.mixed.components.deviations(),
            "warnings": list(self.warnings),
        }

    def summary(self) -> str:
        return with_warnings((each.summary() for each in self.verdicts.values()), self.warnings)

    def _as_scored(self, loss: Estimate) -> Interval:
        """Convert an error rate back to a score, if the results were scores."""
        return (replace(loss, value=1 - loss.value) if self.higher_is_better else loss).interval()

    def _arms(self) -> list[str]:
        return [self.baseline, *self.verdicts]

    def _band(self, arm: str) -> dict[str, list[float]]:
        fit = self._as_run
        spent = np.exp(fit.compute + fit.model.centre)
        grid = np.geomspace(spent.min() / _BAND_MARGIN, spent.max() * _BAND_MARGIN, _BAND_POINTS)
        law = fit.at(arm, grid)
        losses = map(self._as_scored, map(fit.mixed.estimate, law.loss, law.by_parameter))
        loss, low, high = map(list, zip(*map(astuple, losses), strict=True))
        return {"flops": grid.tolist(), "loss": loss, "low": low, "high": high}


def compare(
    results: Iterable[Result],
    baseline: str,
    *,
    floor: float | None = None,
    higher_is_better: bool = False,
) -> Comparison | Differences:
    """Judge every arm against the baseline, or raise `UserError` if the results support no fit.

    A ladder gives compute multipliers, and a single size gives differences.

    Args:
        floor: pins the irreducible loss E, which is otherwise fitted; 0 gives a plain power law.
        higher_is_better: each `loss` is a score, such as an accuracy. Small models often score at
            chance, so a ladder of scores that supports no curve gives differences too.
    """
    results = list(results)
    is_unbounded = higher_is_better and any(run.loss < 0 or run.loss > 1 for run in results)
    results = _as_error_rates(results) if higher_is_better else results
    finite, warnings = observations.usable_results(results)
    best, grid = best_sizes(finite)
    usable, diverged = (best, []) if higher_is_better else observations.without_diverged(best)
    _check_arms({result.arm for result in usable}, baseline)
    rows, warnings = place(usable), warnings + grid + diverged
    if is_unbounded:
        warnings.append("There is no multiplier, as the scores are not shares from 0 to 1.")
    if is_unbounded or is_one_size(best):
        warnings += diagnostics.unmatched_arms(rows, baseline)
        return Differences.of(rows, baseline, warnings, of_errors=higher_is_better)
    try:
        curve = _choose_curve(rows, baseline, floor)
        constant = fit_shared(rows, baseline, curve)
    except UserError as error:
        if higher_is_better:
            warnings.append("There is no multiplier, as no rising curve fits these scores.")
            return Differences.of(rows, baseline, warnings, of_errors=True)
        points = diagnostics.without_a_fit(rows, baseline)
        raise UserError(" ".join([str(error), *points])) from None
    trending = _with_trends(constant)
    as_run = _as_run(trending)
    try:
        timed = _against_time(constant)
    except UserError as error:
        timed = None
        warnings.append(f"There is no verdict in wall time. {error}")
    arms = dict.fromkeys(result.arm for result in usable if result.arm != baseline)
    metric = "score" if higher_is_better else "loss"
    verdicts = {arm: _verdict(arm, constant, trending, timed, metric) for arm in arms}
    warnings += diagnostics.of_fit(rows, as_run, verdicts)
    return Comparison(baseline, verdicts, warnings, constant, as_run, higher_is_better)


def _as_error_rates(results: list[Result]) -> list[Result]:
    """Replace each score by its shortfall from 1, or from the best, keeping it above 0."""
    top = max([1, *(result.loss for result in results if math.isfinite(result.loss))])
    return [replace(result, loss=top - result.loss + 1e-12) for result in results]


def _check_arms(arms: set[str], baseline: str) -> None:
    if baseline not in arms:
        raise UserError(f"The baseline {baseline!r} has no finished run. {suggest(baseline, arms)}")
    if len(arms) == 1:
        raise UserError(f"No arm but the baseline {baseline!r} has a finished run. Add one.")
    ARMS.check(len(arms), f"There are {len(arms):,} arms")


def _choose_curve(rows: list[Row], baseline: str, floor: float | None) -> Curve:
    count = len(levels(row.result.flops for row in rows if row.result.arm == baseline))
    if count < 2:
        raise UserError(
            f"The baseline {baseline!r} needs finished runs at two amounts of compute or more, "
            f"and has {count}. Add a rung."
        )
    if floor is None:
        return FreeFloor() if count > 2 else PinnedFloor(0.0)
    check_floor(floor, min(row.result.loss for row in rows))
    return PinnedFloor(floor)


def _with_trends(constant: SharedFit) -> SharedFit:
    """Refit with multipliers that may change with scale, for the arms that have three rungs."""
    rows, baseline = constant.rows, constant.model.baseline
    by_arm = grouped(rows, lambda row: row.result.arm)
    long = [arm for arm, own in by_arm.items() if len(levels(row.result.flops for row in own)) >= 3]
    trending = sorted(set(long) - {baseline})
    if trending and baseline in long:
        with contextlib.suppress(UserError):
            return fit_shared(rows, baseline, constant.model.curve, trending, constant)
    return constant


def _as_run(fit: SharedFit) -> SharedFit:
    """Refit without the tuning regret: a law describes the runs as they were, not at their best."""
    if any(row.result.tuning_regret for row in fit.rows):
        rows = [replace(row, result=replace(row.result, tuning_regret=None)) for row in fit.rows]
        with contextlib.suppress(UserError):
            return fit_shared(rows, fit.model.baseline, fit.model.curve, fit.model.trending)
    return fit


def _against_time(fit: SharedFit) -> SharedFit | None:
    seconds = [row.result.seconds for row in fit.rows]
    if not any(map(is_positive, seconds)):
        return None
    if not all(map(is_positive, seconds)):
        raise UserError("Only some runs have their seconds.")
    try:
        return fit_shared(fit.rows, fit.model.baseline, fit.model.curve, like=fit, cost="seconds")
    except FlatError:
        raise UserError(
            "The runs' seconds do not grow steadily with their compute, as happens when runs are "
            "very short or share a machine."
        ) from None


def _verdict(
    arm: str, constant: SharedFit, trending: SharedFit, timed: SharedFit | None, metric: str
) -> Verdict:
    baseline = constant.model.baseline
    overall = Multiplier.of(constant.log_multiplier(arm))
    rungs = attribution.by_rung(trending, arm)
    trend = Trend.of(trending.trend(arm)) if arm in trending.model.trending else None
    if (outcome := overall.classify()) != "cannot tell":
        advice = None
    elif trend and trend.direction != "cannot tell":
        advice = larger_rung(trend)
    else:
        advice = extra_runs(constant, arm) if rungs else None
    return Verdict(
        **asdict(overall),
        outcome=outcome,
        sentence=f"{conclusion(arm, baseline, outcome)}: to match its {metric}, {baseline} needs "
        f"{overall} the FLOPs.",
        wall_time=Multiplier.of(timed.log_multiplier(arm)) if timed else None,
        rungs=rungs,
        trend=trend,
        extra_runs=advice,
    )
