"""A study as its folder describes it, whether or not it has ended."""

import logging
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from kimijax.errors import UserError
from kimijax.fit.layout import grouped
from kimijax.launch.slurm.queue import RUNNING, Entry, Queue
from kimijax.report.findings import Findings
from kimijax.report.logs import RunLog
from kimijax.storage.integrity import read_record

logger = logging.getLogger(__name__)

_VERSION = 1
_METRICS = {
    "loss": "Held-out loss (nats per token)",
    "bits_per_byte": "Held-out bits per byte",
    "accuracy": "Held-out accuracy",
    "common_loss": "Loss on the common text (nats per token)",
    "common_bits_per_byte": "Bits per byte on the common text",
}

Model = TypeVar("Model", bound=BaseModel)


class Run(BaseModel):
    """One place in the study. Places whose configs coincide share a folder."""

    arm: str
    rung: str
    seed: int
    budget: str
    purpose: Literal["tuning", "ladder", "held_out"]
    folder: str | None
    status: Literal["waiting", "queued", "running", "finished", "diverged", "failed"]
    reason: str | None
    steps: int
    tokens: int
    flops: float
    params: int
    lr: float | None
    loss: float | None
    bits_per_byte: float | None
    seconds: float | None
    accuracy: float | None = None
    scores: dict[str, float | None] = {}
    batch_size: int | None = None
    weight_decay: float | None = None
    searches: str | None = None

    @property
    def varied(self) -> str:
        """The setting that a tuning run tries a value of."""
        return self.searches or "lr"

    def measured(self, metric: str) -> float | None:
        return self.scores[metric] if metric in self.scores else getattr(self, metric, None)


class _Manifest(BaseModel):
    name: str
    notes: str | None
    baseline: str
    arms: list[str]
    rungs: list[str]
    runs: list[Run]
    has_rl: bool = False


@dataclass(frozen=True)
class Study:
    name: str
    notes: str
    baseline: str
    arms: list[str]
    rungs: list[str]
    runs: list[Run]
    budgets: list[str]
    findings: Findings
    logs: dict[str | None, RunLog]
    has_rl: bool = False

    @property
    def ladder(self) -> list[Run]:
        return [run for run in self.runs if run.purpose != "tuning"]

    @property
    def search(self) -> list[Run]:
        return [run for run in self.runs if run.purpose == "tuning"]

    @property
    def finished(self) -> list[Run]:
        """The runs that a verdict can rest on."""
        ended = (run for run in self.ladder if run.status == "finished")
        return [run for run in ended if run.measured(self.findings.metric) is not None]

    @property
    def distinct(self) -> list[Run]:
        """One place for each folder, a ladder's in preference to a search's."""
        places: dict[str | int, Run] = {}
        for index, run in enumerate(self.runs):
            if run.folder not in places or run.purpose != "tuning":
                places[run.folder or index] = run
        return list(places.values())

    @property
    def metric_label(self) -> str:
        return _METRICS.get(self.findings.metric, self.findings.metric)

    def largest(self, runs: Iterable[Run]) -> dict[str, list[Run]]:
        """For each arm, its seeds among these runs at the top rung and the longest budget."""

        def size(run: Run) -> tuple[int, int]:
            return self.rungs.index(run.rung), run.steps

        arms = grouped(sorted(runs, key=lambda run: self.arms.index(run.arm)), lambda run: run.arm)
        return {arm: max(grouped(own, size).items())[1] for arm, own in arms.items()}

    def score(self, run: Run) -> float:
        return run.measured(self.findings.metric) or 0.0

    def mean_score(self, runs: Iterable[Run]) -> float:
        return statistics.fmean(self.score(run) for run in runs)

    def label(self, run: Run) -> str:
        budget = f", {run.budget}" if len(self.budgets) > 1 else ""
        tried = f", {run.varied} {getattr(run, run.varied):g}" if run.purpose == "tuning" else ""
        return f"{run.arm} at {run.rung}, seed {run.seed}{budget}{tried}"


def read_study(folder: Path) -> Study:
    manifest = _read(_Manifest, folder / "study.json")
    verdict = folder / "verdict.json"
    # The queue comes first, so that a job which ends in between is not taken for a failure.
    queue = Queue(folder)
    jobs = _jobs(queue) if any(run.status == "waiting" for run in manifest.runs) else {}
    logs: dict[str | None, RunLog] = {
        run.folder: RunLog(folder / run.folder) for run in manifest.runs if run.folder
    }
    runs = [_up_to_date(run, logs.get(run.folder)) for run in manifest.runs]
    runs = [_in_queue(run, queue, jobs.get(Path(run.folder or "").name)) for run in runs]
    return Study(
        name=manifest.name,
        notes=(manifest.notes or "").strip(),
        baseline=manifest.baseline,
        arms=manifest.arms,
        rungs=manifest.rungs,
        runs=runs,
        budgets=list(dict.fromkeys(run.budget for run in runs)),
        findings=_read(Findings, verdict) if verdict.exists() else Findings(),
        logs=logs,
        has_rl=manifest.has_rl,
    )


def _up_to_date(run: Run, log: RunLog | None) -> Run:
    """The manifest lists a run as waiting until the study has seen it end."""
    if run.status != "waiting" or not log or not log.record:
        return run
    if log.record.status == "running":
        return run.model_copy(update={"status": "running"})
    fresher = ("status", "reason", "loss", "bits_per_byte", "accuracy", "seconds")
    return run.model_copy(update={name: getattr(log.record, name) for name in fresher})


def _jobs(queue: Queue) -> dict[str, Entry]:
    try:
        return queue.entries()
    except UserError as error:
        logger.warning("warning: the report cannot tell what is queued: %s", error)
        return {}


def _in_queue(run: Run, queue: Queue, job: Entry | None) -> Run:
    """Of a run that has not ended, Slurm knows more than its folder does."""
    if not job or run.status not in ("waiting", "running"):
        return run
    if job.ended:
        return run.model_copy(update={"status": "failed", "reason": queue.explain(job)})
    if job.state in (*RUNNING, "COMPLETING"):
        return run.model_copy(update={"status": "running"})
    reason = job.reason if job.state == "PENDING" and job.reason != "None" else job.state.lower()
    return run.model_copy(update={"status": "queued", "reason": reason})


def _read(model: type[Model], path: Path) -> Model:
    try:
        return model.model_validate(read_record(path, version=_VERSION))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. "
            "Restore the file from a copy, or repeat the study's `kimijax ladder` command."
        ) from None
