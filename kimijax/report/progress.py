"""How far a study or a run has got."""

import collections
from dataclasses import asdict, dataclass
from typing import Any, Self

from kimijax.report import words
from kimijax.report.logs import RunLog
from kimijax.report.study import Study

_STATUSES = ("finished", "diverged", "failed", "running", "waiting")
_LONG_SILENCE = 300


@dataclass(frozen=True)
class Active:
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
        parts = [f"step {self.step:,} of {self.steps:,}"]
        if self.loss is not None:
            parts.append(f"training loss {self.loss:.4f}")
        if self.seconds_left is not None:
            parts.append(f"about {words.duration(self.seconds_left)} left")
        if self.seconds_silent > _LONG_SILENCE:
            silence = words.duration(self.seconds_silent)
            parts.append(f"silent for {silence} (if it has stopped, repeat its command)")
        return f"{self.run}: {', '.join(parts)}."


@dataclass(frozen=True)
class Progress:
    runs: dict[str, int]
    """How many runs have each status."""
    running: list[Active]

    @classmethod
    def of_study(cls, study: Study) -> Self:
        runs = study.distinct
        found = collections.Counter[str](run.status for run in runs)
        running = [
            Active.of(study.label(run), study.logs[run.folder])
            for run in runs
            if run.status == "running"
        ]
        return cls({status: found[status] for status in _STATUSES}, running)

    @classmethod
    def of_run(cls, name: str, status: str, log: RunLog) -> Self:
        running = [Active.of(name, log)] if status == "running" else []
        return cls({each: int(each == status) for each in _STATUSES}, running)

    @property
    def under_way(self) -> bool:
        return bool(self.runs["running"] or self.runs["waiting"])

    @property
    def total(self) -> int:
        return sum(self.runs.values())

    def tally(self) -> str:
        parts = [f"{number:,} {status}" for status, number in self.runs.items() if number]
        return f"{words.count(self.total, 'run')}: {', '.join(parts)}."

    def lines(self) -> list[str]:
        tally = [self.tally()] if self.total > 1 else []
        return [*tally, *(f"  {active.sentence()}" for active in self.running)]

    def to_raw(self) -> dict[str, Any]:
        return {"under_way": self.under_way, **asdict(self)}
