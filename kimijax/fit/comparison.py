"""From a ladder's results to a verdict on each arm."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from kimijax.errors import Limit, UserError, suggest
from kimijax.fit import checks
from kimijax.fit.curves import Curve, FreeFloor, PinnedFloor
from kimijax.fit.differences import Differences, differences
from kimijax.fit.forecast import form_allowance
from kimijax.fit.frontier import best_sizes
from kimijax.fit.layout import Row, grouped, levels, place
from kimijax.fit.results import Estimate, Interval, Result, is_positive
from kimijax.fit.settle import extra_runs, larger_rung
from kimijax.fit.shared import FlatError, SharedFit, fit_shared
from kimijax.fit.shares import Share, shares
from kimijax.fit.verdict import Gain, RungGain, Trend, Verdict, sentence

ARMS = Limit(
    "Arms that are compared at once",
    200,
    "Check that the arm column does not name runs, or choose some with --where.",
)

_BAND_POINTS = 16
_BAND_MARGIN = 1.5
_MOST_RUNGS = 50
"""More sizes than this are no ladder, and are not shown one by one."""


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
    """Every arm against the baseline. `verdicts` holds all arms but the baseline."""

    baseline: str
    verdicts: dict[str, Verdict]
    warnings: list[str]
    _constant: SharedFit = field(repr=False, compare=False)
    _as_run: SharedFit = field(repr=False, compare=False)
    higher_is_better: bool = False

    def predict(
        self, arm: str, flops: float, *, seeds: int = 1, branch: int | None = None
    ) -> Prediction:
        """The mean loss of `seeds` runs on a rung that has not run.

        The interval allows for a trend, and for a curve of another form.
        Where each size has several token budgets, `branch` says which: 0 is the smallest.
        """
        if arm not in self._arms():
            raise UserError(f"There are no results for {arm!r}. {suggest(arm, self._arms())}")
        if not is_positive(flops) or seeds < 1:
            raise UserError(
                f"Cannot predict {seeds} seeds at {flops} FLOPs: both must be positive."
            )
        fit = self._as_run
        loss = self._as_scored(fit.predict(arm, flops, seeds, branch))
        seen = np.log([[row.result.flops] for row in fit.rows if row.result.arm == arm])
        form = form_allowance(
            lambda logs: fit.at(arm, np.exp(logs[:, 0])).loss, seen, np.log([flops])
        )
        margin = math.hypot(loss.high - loss.value, form)
        return Prediction(arm, flops, loss.value, loss.value - margin, loss.value + margin)

    def shares(self, changes: Mapping[str, Collection[str]]) -> list[Share]:
        """Each change's part in the gain, given the names of the changes that each arm holds."""
        return shares(self._constant, self.baseline, changes)

    def to_raw(self) -> dict[str, Any]:
        """Plain JSON values, with enough to draw each arm's law without fitting again."""
        fit = self._constant
        curve = fit.parameters[: fit.model.own]
        return {
            "baseline": self.baseline,
            "verdicts": {arm: asdict(verdict) for arm, verdict in self.verdicts.items()},
            "curve": {
                "exponent": fit.model.curve.exponent(curve),
                "floor": fit.model.curve.floor(curve),
            },
            "bands": {arm: self._band(arm) for arm in self._arms()},
            "noise": self._as_run.regression.noise.deviations(),
            "warnings": list(self.warnings),
        }

    def summary(self) -> str:
        """The verdicts and warnings in plain words."""
        lines = ["\n  ".join(verdict.lines()) for verdict in self.verdicts.values()]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def _as_scored(self, loss: Estimate) -> Interval:
        """A score that is better when higher was fitted as an error rate."""
        return (replace(loss, value=1 - loss.value) if self.higher_is_better else loss).interval()

    def _arms(self) -> list[str]:
        return [self.baseline, *self.verdicts]

    def _band(self, arm: str) -> dict[str, list[float]]:
        spent = np.exp(self._as_run.compute + self._as_run.model.centre)
        grid = np.geomspace(spent.min() / _BAND_MARGIN, spent.max() * _BAND_MARGIN, _BAND_POINTS)
        losses = [self._as_scored(loss) for loss in self._as_run.law(arm, grid)]
        return {
            "flops": grid.tolist(),
            "loss": [loss.value for loss in losses],
            "low": [loss.low for loss in losses],
            "high": [loss.high for loss in losses],
        }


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
        floor: pins the curve's floor, which is otherwise fitted; 0 gives a plain power law.
        higher_is_better: each `loss` is a score, such as an accuracy. Small models often score at
            chance, so a ladder of scores that supports no curve gives differences too.
    """
    results = list(results)
    is_unbounded = higher_is_better and any(run.loss < 0 or run.loss > 1 for run in results)
    results = _as_error_rates(results) if higher_is_better else results
    finite, warnings = checks.usable_results(results)
    best, grid = best_sizes(finite)
    usable, diverged = (best, []) if higher_is_better else checks.without_diverged(best)
    _check_arms({result.arm for result in usable}, baseline)
    rows, warnings = place(usable), warnings + grid + diverged
    if is_unbounded:
        warnings.append("There is no multiplier, as the scores are not shares from 0 to 1.")
    if is_unbounded or checks.is_one_size(best):
        warnings += checks.fairness(rows, baseline)
        return differences(rows, baseline, warnings, of_errors=higher_is_better)
    try:
        curve = _choose_curve(rows, baseline, floor)
        constant = fit_shared(rows, [row.result.flops for row in rows], baseline, curve)
    except UserError as error:
        if higher_is_better:
            warnings.append("There is no multiplier, as no rising curve fits these scores.")
            return differences(rows, baseline, warnings, of_errors=True)
        raise UserError(" ".join([str(error), *checks.without_a_fit(rows, baseline)])) from None
    drifting = _with_drift(constant, baseline)
    as_run = _as_run(drifting, baseline)
    try:
        timed = _against_time(constant, baseline)
    except UserError as error:
        timed = None
        warnings.append(f"There is no verdict in wall time. {error}")
    arms = dict.fromkeys(result.arm for result in usable if result.arm != baseline)
    metric = "score" if higher_is_better else "loss"
    verdicts = {arm: _verdict(arm, baseline, constant, drifting, timed, metric) for arm in arms}
    warnings += [*checks.uneven_tuning(rows), *checks.warnings(as_run, baseline)]
    for arm, verdict in verdicts.items():
        warnings.extend(checks.uneven_gain(arm, [rung.multiplier for rung in verdict.rungs]))
    return Comparison(baseline, verdicts, warnings, constant, as_run, higher_is_better)


def _as_error_rates(results: list[Result]) -> list[Result]:
    """How far each score falls short of 1, or of the best. None is 0, as a loss must not be."""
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
    checks.check_floor(floor, min(row.result.loss for row in rows))
    return PinnedFloor(floor)


def _with_drift(constant: SharedFit, baseline: str) -> SharedFit:
    """The fit in which each multiplier may change with scale, where there are rungs enough."""
    rows = constant.rows
    by_arm = grouped(rows, lambda row: row.result.arm)
    long = [arm for arm, own in by_arm.items() if len(levels(row.result.flops for row in own)) >= 3]
    drifting = sorted(set(long) - {baseline})
    if drifting and baseline in long:
        with contextlib.suppress(UserError):
            flops = [row.result.flops for row in rows]
            return fit_shared(rows, flops, baseline, constant.model.curve, drifting, constant)
    return constant


def _as_run(fit: SharedFit, baseline: str) -> SharedFit:
    """Verdicts are about the arms at their best rates, but laws are about the rates that ran."""
    if any(row.result.tuning_regret for row in fit.rows):
        rows = [replace(row, result=replace(row.result, tuning_regret=None)) for row in fit.rows]
        with contextlib.suppress(UserError):
            flops = [row.result.flops for row in rows]
            return fit_shared(rows, flops, baseline, fit.model.curve, fit.model.drifting)
    return fit


def _against_time(fit: SharedFit, baseline: str) -> SharedFit | None:
    seconds = [row.result.seconds or 0.0 for row in fit.rows]
    if not any(map(is_positive, seconds)):
        return None
    if not all(map(is_positive, seconds)):
        raise UserError("Only some runs have their seconds.")
    try:
        return fit_shared(fit.rows, seconds, baseline, fit.model.curve, like=fit)
    except FlatError:
        raise UserError(
            "The runs' seconds do not grow steadily with their compute, as happens when runs are "
            "very short or share a machine."
        ) from None


def _verdict(
    arm: str,
    baseline: str,
    constant: SharedFit,
    drifting: SharedFit,
    timed: SharedFit | None,
    metric: str,
) -> Verdict:
    gain = Gain.of(constant.gain(arm).factor())
    rungs = _rungs(drifting, arm, baseline)
    trend = Trend.of(drifting.drift(arm).factor()) if arm in drifting.model.drifting else None
    if gain.judged() != "cannot tell":
        advice = None
    elif trend and trend.direction != "cannot tell":
        advice = larger_rung(trend)
    else:
        advice = extra_runs(constant, arm, baseline) if rungs else None
    return Verdict(
        gain.multiplier,
        gain.low,
        gain.high,
        outcome=gain.judged(),
        sentence=sentence(arm, baseline, gain, metric),
        wall_time=Gain.of(timed.gain(arm).factor()) if timed else None,
        rungs=rungs,
        trend=trend,
        extra_runs=advice,
    )


def _rungs(fit: SharedFit, arm: str, baseline: str) -> list[RungGain]:
    sizes = fit.by_size[arm]
    if len(sizes) > _MOST_RUNGS:
        return []
    rungs = []
    for size, estimate in fit.gains_by_size(arm, baseline).items():
        factor, name = estimate.factor(), fit.rows[sizes[size][0]].rung
        flops = math.exp(fit.compute[sizes[size]].mean() + fit.model.centre)
        rungs.append(RungGain(factor.value, factor.low, factor.high, name, flops))
    return rungs
