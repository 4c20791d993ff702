"""A study as its folder describes it, whether or not it has ended, and its progress."""

import collections
import functools
import itertools
import logging
import operator
import typing
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from kimijax.display import formatting
from kimijax.errors import UserError
from kimijax.fit.observations import grouped
from kimijax.launch.slurm.queue import Queue
from kimijax.results.run_log import RunLog
from kimijax.results.schema import HeldOutCheck, Manifest, RunEntry, Status, StudyVerdict
from kimijax.runs.long_context import ContextScores

logger = logging.getLogger(__name__)


class StudyResults(Manifest):
    """A study's manifest together with its verdict, and with the logs in its `folder`."""

    folder: Path
    verdict: StudyVerdict

    @functools.cached_property
    def logs(self) -> dict[str | None, RunLog]:
        return {run.folder: RunLog(self.folder / run.folder) for run in self.runs if run.folder}

    @functools.cached_property
    def budgets(self) -> list[str]:
        return list(dict.fromkeys(run.budget for run in self.runs))

    @functools.cached_property
    def budgets_at(self) -> collections.Counter[str]:
        """The number of budgets at each rung."""
        return collections.Counter(rung for rung, _ in {(r.rung, r.budget) for r in self.runs})

    @property
    def ladder(self) -> list[RunEntry]:
        return [run for run in self.runs if run.purpose != "tuning"]

    @property
    def search(self) -> list[RunEntry]:
        return [run for run in self.runs if run.purpose == "tuning"]

    @property
    def finished(self) -> list[RunEntry]:
        """The runs that a verdict can rest on."""
        ended = (run for run in self.ladder if run.status == "finished")
        return [run for run in ended if run.measured(self.verdict.metric) is not None]

    @property
    def distinct(self) -> list[RunEntry]:
        """One entry for each run folder: that of the ladder, if the search shares it."""
        runs: dict[str | int, RunEntry] = {}
        for index, run in enumerate(self.runs):
            if run.folder not in runs or run.purpose != "tuning":
                runs[run.folder or index] = run
        return list(runs.values())

    def largest(self, runs: Iterable[RunEntry]) -> dict[str, list[RunEntry]]:
        """Return each arm's seeds among these runs, at its top rung and longest budget."""
        arms = grouped(sorted(runs, key=lambda run: self.arms.index(run.arm)), lambda run: run.arm)
        return {
            arm: max(grouped(own, lambda run: (self.rungs.index(run.rung), run.steps)).items())[1]
            for arm, own in arms.items()
        }

    def score(self, run: RunEntry) -> float:
        return run.measured(self.verdict.metric) or 0.0

    def with_budget(self, name: str, run: RunEntry | HeldOutCheck) -> str:
        """Append a run's budget to a name, if its rung has several."""
        return f"{name}, {run.budget}" if self.budgets_at[run.rung] > 1 else name

    def label(self, run: RunEntry) -> str:
        tried = f", {run.varied} {getattr(run, run.varied):g}" if run.purpose == "tuning" else ""
        return self.with_budget(f"{run.arm} at {run.rung}, seed {run.seed}", run) + tried


def read_study(folder: Path) -> StudyResults:
    """Read a study, and bring the runs that it lists as waiting up to date."""
    manifest, queue, jobs = Manifest.read(folder), Queue(folder), {}
    verdict = StudyVerdict.read(folder) if (folder / StudyVerdict.FILE).exists() else StudyVerdict()
    study = StudyResults(**dict(manifest), folder=folder, verdict=verdict)
    waiting = [run for run in study.runs if run.status == "waiting" and run.folder]
    # The queue is read first, so that a job which ends in between is not taken for a failure.
    try:
        jobs = queue.jobs() if waiting else {}
    except UserError as error:
        logger.warning("warning: the report cannot tell what is queued: %s", error)
    for run in waiting:
        if record := study.logs[run.folder].record:
            ended = ("reason", "loss", "bits_per_byte", "accuracy", "seconds")
            for name in ("status",) if record.status == "running" else ("status", *ended):
                setattr(run, name, getattr(record, name))
        if run.status in ("waiting", "running") and (job := jobs.get(Path(str(run.folder)).name)):
            run.status, run.reason = queue.status(job)
    return study


def score_study(
    folder: Path,
    score: Callable[[Path], ContextScores],
    on_primary: Callable[[Callable[[], None]], None] = operator.call,
) -> dict[str, ContextScores]:
    """Score each arm's largest finished runs at long range, and store that through `on_primary`."""
    study = read_study(folder)
    largest = itertools.chain(*study.largest(study.finished).values())
    if not (runs := {str(run.folder): run for run in largest}):
        raise UserError(f"{folder} has no finished run. Score it once `kimijax ladder` has some.")
    found = {}
    for name, run in runs.items():
        logger.info("Scoring %s", study.label(run))
        found[name] = score(folder / name)
        on_primary(functools.partial(found[name].add_to, folder / name))
    return found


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
