"""An arm's verdict, as numbers and sentences: a multiplier, or at one size a difference."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal, NoReturn, Self

import numpy as np

from kimijax.display.formatting import times, with_warnings
from kimijax.errors import UserError
from kimijax.fit.grouping import Row
from kimijax.fit.intervals import Estimate, Mean, difference
from kimijax.fit.observations import Result, grouped

Outcome = Literal["better", "worse", "cannot tell"]
Direction = Literal["grows", "shrinks", "cannot tell"]

_DIRECTIONS: dict[Outcome, Direction] = {"better": "grows", "worse": "shrinks"}


@dataclass(frozen=True)
class Multiplier:
    """A compute multiplier is the baseline's compute to reach an arm's loss, over the arm's own."""

    multiplier: float
    low: float
    high: float

    @staticmethod
    def of(log: Estimate) -> "Multiplier":
        """Exponentiate an estimate and its interval, keeping them within floating point."""
        return Multiplier(*np.exp(np.clip(astuple(log.interval()), -50, 50)).tolist())

    def classify(self) -> Outcome:
        if self.low > 1:
            return "better"
        return "worse" if self.high < 1 else "cannot tell"

    def __str__(self) -> str:
        return f"{times(self.multiplier)} (95%: {times(self.low)} to {times(self.high)})"


@dataclass(frozen=True)
class RungMultiplier(Multiplier):
    """The multiplier that one rung shows by itself."""

    rung: int | str
    flops: float


@dataclass(frozen=True)
class Trend:
    """The factor by which the multiplier changes with each tenfold increase in compute."""

    per_decade: float
    low: float
    high: float
    direction: Direction

    @staticmethod
    def of(log: Estimate) -> "Trend":
        change = Multiplier.of(log)
        direction = _DIRECTIONS.get(change.classify(), "cannot tell")
        return Trend(change.multiplier, change.low, change.high, direction)

    @property
    def change(self) -> Multiplier:
        return Multiplier(self.per_decade, self.low, self.high)

    def __str__(self) -> str:
        size = f"{self.change} per tenfold compute"
        if self.direction == "cannot tell":
            return f"No trend with scale is resolved: the multiplier changes by {size}."
        return f"The multiplier {self.direction} with scale, by {size}."


@dataclass(frozen=True)
class ExtraRuns:
    """The new seeds of both arms that would settle a verdict. `seeds` is 0 if none would."""

    seeds: int
    rungs: list[int | str]
    flops: float
    sentence: str


@dataclass(frozen=True)
class Verdict(Multiplier):
    """The multiplier in FLOPs that fits the whole ladder best, and all that qualifies it."""

    outcome: Outcome
    sentence: str
    wall_time: Multiplier | None
    rungs: list[RungMultiplier]
    trend: Trend | None
    extra_runs: ExtraRuns | None

    @property
    def trend_sentence(self) -> str:
        return str(self.trend or "These rungs cannot support a trend with scale.")

    def summary(self) -> str:
        lines = [self.sentence]
        if self.wall_time:
            lines.append(f"In wall time: {self.wall_time}, {self.wall_time.classify()}.")
        if self.rungs:
            each = ", ".join(f"{rung.rung}: {times(rung.multiplier)}" for rung in self.rungs)
            lines.append(f"By rung: {each}.")
        advice = [self.extra_runs.sentence] if self.extra_runs else []
        return "\n  ".join([*lines, self.trend_sentence, *advice])


@dataclass(frozen=True)
class DifferenceVerdict:
    """A verdict at one size. It has the arm's loss less the baseline's, and no multiplier."""

    difference: Mean
    outcome: Outcome
    sentence: str
    multiplier: None = None
    low: None = None
    high: None = None

    def summary(self) -> str:
        return self.sentence


def conclusion(arm: str, baseline: str, outcome: Outcome) -> str:
    if outcome == "cannot tell":
        return f"Cannot tell whether {arm} is better than {baseline}"
    return f"{arm} is {outcome} than {baseline}"


@dataclass(frozen=True)
class Differences:
    """The verdicts on all arms where there is no curve to convert a score into compute."""

    baseline: str
    verdicts: dict[str, DifferenceVerdict]
    warnings: list[str]

    @classmethod
    def of(
        cls, rows: list[Row], baseline: str, warnings: Iterable[str], *, of_errors: bool
    ) -> Self:
        """Compare each arm at the largest point it shares with the baseline, preferring seeds.

        If the losses are error rates, the differences are converted back to ones of accuracy.
        """
        by_arm = {
            arm: grouped(own, lambda row: (row.size, row.branch))
            for arm, own in grouped(rows, lambda row: row.result.arm).items()
        }
        base, verdicts, notes = by_arm.pop(baseline), {}, list(warnings)
        for arm, own in by_arm.items():
            shared = {at: min(len(own[at]), len(base[at])) for at in own if at in base}
            if not shared:
                notes.append(f"{arm} has no verdict, as it shares no size with {baseline}.")
                continue
            _, point = max((seeds > 1, point) for point, seeds in shared.items())
            ours, theirs = ([row.result for row in side[point]] for side in (own, base))
            where = f" at {theirs[0].flops:.3g} FLOPs" if len(base) > 1 else ""
            verdicts[arm] = _difference_verdict(ours, theirs, where, of_errors)
        if not verdicts:
            raise UserError(f"No arm shares a size with {baseline!r}. Run them at the same sizes.")
        return cls(baseline, verdicts, notes)

    def predict(self, arm: str, flops: float) -> NoReturn:
        raise UserError("Runs of one size fit no law, so they predict nothing. Add rungs.")

    def to_raw(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        return with_warnings((each.summary() for each in self.verdicts.values()), self.warnings)


def _difference_verdict(
    own: list[Result], base: list[Result], where: str, of_errors: bool
) -> DifferenceVerdict:
    shared_error = math.hypot(
        *(statistics.fmean(run.tuning_error * run.loss for run in side) for side in (own, base))
    )
    gap = difference(_by_seed(own), _by_seed(base), shared_error=shared_error, discrete=of_errors)
    outcome: Outcome = "better" if gap.sign < 0 else "worse" if gap.sign else "cannot tell"
    if of_errors:
        low, high = (None if end is None else -end for end in (gap.high, gap.low))
        gap = replace(gap, value=-gap.value, low=low, high=high)

    if gap.low is not None:
        rest = f" (95%: {gap.low:+.3g} to {gap.high:+.3g}, from {gap.seeds} seeds)"
    elif gap.seeds > 1:
        rest = ". The seeds agree exactly, which gives no interval. Score more examples"
    else:
        rest = ". One seed cannot tell that from chance. Run three"
    sentence = (
        f"{conclusion(own[0].arm, base[0].arm, outcome)}: its {'score' if of_errors else 'loss'}"
        f"{where} differs by {gap.value:+.3g}{rest}."
    )
    return DifferenceVerdict(gap, outcome, sentence)


def _by_seed(runs: list[Result]) -> dict[Any, float]:
    """Key the losses by seed. Runs that repeat a seed get keys that pair with no other."""
    losses = {run.seed: run.loss for run in runs}
    return losses if len(losses) == len(runs) else {run: run.loss for run in runs}
