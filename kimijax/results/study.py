"""A study as its folder describes it, whether or not it has ended."""

import collections
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable
from pathlib import Path

from kimijax.errors import UserError
from kimijax.fit.observations import grouped
from kimijax.launch.slurm.queue import Queue
from kimijax.results.run_log import RunLog
from kimijax.results.schema import HeldOutCheck, Manifest, RunEntry, StudyVerdict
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
