"""An arm's verdict, as numbers and as sentences."""

from dataclasses import dataclass
from typing import Literal

from kimijax.display.formatting import times
from kimijax.fit.intervals import Interval, Mean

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
    def of(factor: Interval) -> "Multiplier":
        return Multiplier(factor.value, factor.low, factor.high)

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
    def of(factor: Interval) -> "Trend":
        direction = _DIRECTIONS.get(Multiplier.of(factor).classify(), "cannot tell")
        return Trend(factor.value, factor.low, factor.high, direction)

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
