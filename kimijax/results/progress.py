"""The progress of a study or a run, as read from its folder."""

import collections
import typing
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from kimijax.display import formatting
from kimijax.results.run_log import RunLog
from kimijax.results.schema import Status
from kimijax.results.study import StudyResults

_STATUSES = typing.get_args(Status)
_LONG_SILENCE = 300


@dataclass(frozen=True)
class ActiveRun:
    """A run that has started and not ended. Only its silence shows that it may have stopped."""

    run: str
    step: int
    steps: int
    loss: float | None
    seconds_left: float | None
    seconds_silent: float

    @classmethod
    def of(cls, name: str, log: RunLog) -> Self:
        _, losses = log.series("loss")
        steps = log.record.steps if log.record else 0
        loss = float(losses[-1]) if len(losses) else None
        return cls(name, log.step, steps, loss, log.seconds_left(), log.seconds_silent())

    def sentence(self) -> str:
        parts = [f"step {self.step:,} of {self.steps:,}" if self.steps else "starting"]
        if self.loss is not None:
            parts.append(f"training loss {self.loss:.4f}")
        if self.seconds_left is not None:
            parts.append(f"about {formatting.duration(self.seconds_left)} left")
        if self.seconds_silent > _LONG_SILENCE:
            silence = formatting.duration(self.seconds_silent)
            parts.append(f"silent for {silence} (if it has stopped, repeat its command)")
        return f"{self.run}: {', '.join(parts)}."


@dataclass(frozen=True)
class Progress:
    """Progress counts the `runs` by status, and those that are `queued` by their reason."""

    runs: dict[str, int]
    running: list[ActiveRun]
    queued: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @classmethod
    def of_study(cls, study: StudyResults) -> Self:
        runs = study.distinct
        found = collections.Counter[str](run.status for run in runs)
        running = [
            ActiveRun.of(study.label(run), study.logs[run.folder])
            for run in runs
            if run.status == "running"
        ]
        queued = collections.Counter(str(run.reason) for run in runs if run.status == "queued")
        failures = [f"{study.label(run)}: {run.reason}" for run in runs if run.status == "failed"]
        return cls({status: found[status] for status in _STATUSES}, running, dict(queued), failures)

    @classmethod
    def of_run(cls, name: str, status: str, log: RunLog) -> Self:
        running = [ActiveRun.of(name, log)] if status == "running" else []
        return cls({each: int(each == status) for each in _STATUSES}, running)

    @property
    def under_way(self) -> bool:
        return any(self.runs.get(status) for status in ("running", "queued", "waiting"))

    @property
    def total(self) -> int:
        return sum(self.runs.values())

    def tally(self) -> str:
        parts = [f"{number:,} {status}" for status, number in self.runs.items() if number]
        return f"{formatting.count(self.total, 'run')}: {', '.join(parts)}."

    def holdups(self) -> list[str]:
        reasons = ", ".join(f"{reason} ({number:,})" for reason, number in self.queued.items())
        queued = [f"Queued in Slurm: {reasons}."] if reasons else []
        return [*queued, *(f"Failed: {failure}" for failure in self.failures)]

    def lines(self) -> list[str]:
        tally = [self.tally()] if self.total > 1 else []
        details = [*(active.sentence() for active in self.running), *self.holdups()]
        return [*tally, *(f"  {line}" for line in details)]

    def to_raw(self) -> dict[str, Any]:
        return {"under_way": self.under_way, **asdict(self)}
