"""From a ladder's results to a verdict on each arm."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from kimijax.errors import UserError, suggest
from kimijax.fit import checks
from kimijax.fit.curves import Curve, FreeFloor, PinnedFloor
from kimijax.fit.layout import Row, grouped, levels, place
from kimijax.fit.results import Result, is_positive
from kimijax.fit.settle import extra_runs, larger_rung
from kimijax.fit.shared import SharedFit, fit_shared
from kimijax.fit.shares import Share, shares
from kimijax.fit.verdict import Gain, RungGain, Trend, Verdict, sentence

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
    """Every arm against the baseline. `verdicts` holds all arms but the baseline."""

    baseline: str
    verdicts: dict[str, Verdict]
    warnings: list[str]
    _constant: SharedFit = field(repr=False, compare=False)
    _drifting: SharedFit = field(repr=False, compare=False)

    def predict(
        self, arm: str, flops: float, *, seeds: int = 1, branch: int | None = None
    ) -> Prediction:
        """The mean loss of `seeds` runs on a rung that has not run, allowing for a trend.

        Where each size has several token budgets, `branch` says which: 0 is the smallest.
        """
        if arm not in self._arms():
            raise UserError(f"There are no results for {arm!r}. {suggest(arm, self._arms())}")
        if not is_positive(flops) or seeds < 1:
            raise UserError(
                f"Cannot predict {seeds} seeds at {flops} FLOPs: both must be positive."
            )
        loss = self._drifting.predict(arm, flops, seeds, branch).interval()
        return Prediction(arm, flops, loss.value, loss.low, loss.high)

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
            "noise": self._drifting.regression.noise.deviations(),
            "warnings": list(self.warnings),
        }

    def summary(self) -> str:
        """The verdicts and warnings in plain words."""
        lines = ["\n  ".join(verdict.lines()) for verdict in self.verdicts.values()]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def _arms(self) -> list[str]:
        return [self.baseline, *self.verdicts]

    def _band(self, arm: str) -> dict[str, list[float]]:
        spent = [row.result.flops for row in self._drifting.rows]
        grid = np.geomspace(min(spent) / _BAND_MARGIN, max(spent) * _BAND_MARGIN, _BAND_POINTS)
        losses = [loss.interval() for loss in self._drifting.law(arm, grid)]
        return {
            "flops": grid.tolist(),
            "loss": [loss.value for loss in losses],
            "low": [loss.low for loss in losses],
            "high": [loss.high for loss in losses],
        }


def compare(results: Iterable[Result], baseline: str, *, floor: float | None = None) -> Comparison:
    """Judge every arm against the baseline, or raise `UserError` if the results support no fit.

    The curve's floor is fitted unless `floor` pins it; 0 gives a plain power law.
    """
    usable, warnings = _usable(list(results), baseline)
    rows = place(usable)
    try:
        curve = _choose_curve(rows, baseline, floor)
        constant = fit_shared(rows, [row.result.flops for row in rows], baseline, curve)
    except UserError as error:
        raise UserError(" ".join([str(error), *checks.without_a_fit(rows, baseline)])) from None
    drifting = _with_drift(constant, baseline)
    try:
        timed = _against_time(rows, baseline, curve)
    except UserError as error:
        timed = None
        warnings.append(f"There is no verdict in wall time. {error}")
    arms = dict.fromkeys(result.arm for result in usable if result.arm != baseline)
    verdicts = {arm: _verdict(arm, baseline, constant, drifting, timed) for arm in arms}
    warnings.extend(checks.warnings(drifting, baseline))
    for arm, verdict in verdicts.items():
        warnings.extend(checks.uneven_gain(arm, [rung.multiplier for rung in verdict.rungs]))
    return Comparison(baseline, verdicts, warnings, constant, drifting)


def _usable(results: list[Result], baseline: str) -> tuple[list[Result], list[str]]:
    finite, warnings = checks.usable_results(results)
    usable, diverged = checks.without_diverged(finite)
    if baseline not in (arms := {result.arm for result in results}):
        raise UserError(f"The baseline {baseline!r} has no finished run. {suggest(baseline, arms)}")
    if not {result.arm for result in usable} - {baseline}:
        raise UserError(f"No arm but the baseline {baseline!r} has a finished run. Add one.")
    return usable, warnings + diverged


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
            return fit_shared(rows, flops, baseline, constant.model.curve, drifting)
    return constant


def _against_time(rows: list[Row], baseline: str, curve: Curve) -> SharedFit | None:
    seconds = [row.result.seconds or 0.0 for row in rows]
    if not any(map(is_positive, seconds)):
        return None
    if not all(map(is_positive, seconds)):
        raise UserError("Only some runs have their seconds.")
    return fit_shared(rows, seconds, baseline, curve)


def _verdict(
    arm: str, baseline: str, constant: SharedFit, drifting: SharedFit, timed: SharedFit | None
) -> Verdict:
    gain = Gain.of(constant.gain(arm).factor())
    names = {
        row.size: row.size + 1 if row.result.rung is None else row.result.rung
        for row in constant.rows
    }
    own = grouped((row for row in constant.rows if row.result.arm == arm), lambda row: row.size)
    rungs = []
    for size, estimate in drifting.gains_by_size(arm).items():
        factor = estimate.factor()
        flops = math.exp(np.log([row.result.flops for row in own[size]]).mean())
        rungs.append(RungGain(factor.value, factor.low, factor.high, names[size], flops))
    trend = Trend.of(drifting.drift(arm).factor()) if arm in drifting.model.drifting else None
    if gain.judged() != "cannot tell":
        advice = None
    elif trend and trend.direction != "cannot tell":
        advice = larger_rung(trend)
    else:
        advice = extra_runs(constant, arm, baseline, names)
    return Verdict(
        gain.multiplier,
        gain.low,
        gain.high,
        outcome=gain.judged(),
        sentence=sentence(arm, baseline, gain),
        wall_time=Gain.of(timed.gain(arm).factor()) if timed else None,
        rungs=rungs,
        trend=trend,
        extra_runs=advice,
    )
