"""A study's Slurm jobs: its own record of what it submitted, joined with what `squeue` says.

`sacct` needs an accounting database, which a cluster may lack, so it is never asked.
"""

import contextlib
import logging
import math
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from kimijax.display import formatting
from kimijax.errors import UserError
from kimijax.launch import trainer
from kimijax.launch.base import Clock
from kimijax.runs.record import StoredRun
from kimijax.storage.integrity import Record
from kimijax.storage.text import read_text

logger = logging.getLogger(__name__)

_REMEDY = "Once the study's jobs have ended, remove it."
_SECONDS_TO_ANSWER = 120
_SECONDS_BETWEEN_QUERIES = 10.0
_SECONDS_TO_COMPLETE = 60
# NFS may go on showing the old content of a file that another machine has replaced, for this long.
_SECONDS_STALE = 60.0

FORGOTTEN = "FORGOTTEN"
"""The state of a job that is no longer listed. Slurm drops one minutes after its end."""

RUNNING = {"RUNNING", "SIGNALING", "STOPPED"}
"""The states of a job that holds its nodes and is not being taken off them."""

_ENDINGS = {
    "BOOT_FAIL": "its node did not start",
    "CANCELLED": "it was cancelled",
    "DEADLINE": "it missed its deadline",
    "NODE_FAIL": "its node failed",
    "OUT_OF_MEMORY": "it ran out of memory; raise launch.memory_gb",
    "PREEMPTED": "it was preempted",
    "TIMEOUT": "it had not saved by its time limit; raise launch.notice_seconds",
}
_ENDED = {*_ENDINGS, "COMPLETED", "FAILED", FORGOTTEN}


class Submission(pydantic.BaseModel, frozen=True):
    """A submission is a run's position in a job array.

    It is stored before `sbatch` is called, so that a study that is killed before it learns the `id`
    still finds the job, by the array's name.
    """

    array: str
    index: int
    id: str | None = pydantic.Field(None, pattern=r"^\d+(_\d+)?$")


class _JobsFile(Record):
    jobs: dict[str, Submission]


class QueuedJob(NamedTuple):
    """A submitted job, with Slurm's words for its state and for why it waits."""

    id: str
    state: str
    reason: str = ""


def ask_slurm(*command: str) -> str:
    """Return the output of a Slurm command, run without the user's own filters and defaults."""
    env = {k: value for k, value in os.environ.items() if not k.startswith(("SQUEUE_", "SBATCH_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=_SECONDS_TO_ANSWER
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{command[0]} gave no answer in {_SECONDS_TO_ANSWER} s.") from None
    if done.returncode:
        raise UserError(f"{' '.join(done.stderr.split()).rstrip('.') or command[0] + ' failed'}.")
    return done.stdout


def failure_files(folder: Path, job: str) -> list[Path]:
    """Return the files in which a job's first failing task says why, one for each attempt."""
    return list(folder.glob(f"{job}_failure*.txt"))


class Queue:
    """A study's jobs. Anyone may read them, but only the holder of the study's folder may write."""

    def __init__(self, study: Path, clock: Clock = time) -> None:
        self.folder, self.clock = study.absolute() / "slurm", clock
        self._file = self.folder / "jobs.json"
        self._recent: dict[str, QueuedJob] = {}
        self._queried = -math.inf
        self._outage: str | None = None

    def jobs(self) -> dict[str, QueuedJob]:
        """Return the jobs by the name of their run. On a machine without Slurm there are none."""
        submissions = self._submissions()
        if not submissions or not shutil.which("squeue"):
            return {}
        arrays = ",".join(sorted({each.array for each in submissions.values()}))
        options = ["--noheader", "--all", "--array", "--states=all", "--format=%j|%K|%i|%T|%r"]
        listed = {}
        for line in ask_slurm("squeue", *options, f"--name={arrays}").splitlines():
            if line.count("|") >= 4:  # A heading, such as a cluster's name, has fewer.
                array, index, *job = line.strip().split("|", 4)
                listed[array, int(index) if index.isdecimal() else 0] = QueuedJob(*job)
        return {
            run: listed.get((each.array, each.index)) or QueuedJob(str(each.id), FORGOTTEN)
            for run, each in submissions.items()
            if each.id or (each.array, each.index) in listed
        }

    def recent(self, run: str) -> QueuedJob | None:
        """Return a run's job as of the last `squeue`, which is called every few seconds at most."""
        if self.clock.monotonic() - self._queried >= _SECONDS_BETWEEN_QUERIES:
            try:
                self._recent = {name: _requeue_preempted(job) for name, job in self.jobs().items()}
                self._outage = None
            except UserError as error:  # Jobs go on while the controller is away.
                if str(error) != self._outage:
                    logger.warning("warning: %s Still waiting for the study's jobs.", error)
                self._outage = str(error)
            self._queried = self.clock.monotonic()
        return self._recent.get(run)

    def status(self, job: QueuedJob) -> tuple[Literal["queued", "running", "failed"], str | None]:
        """Return the status of a job's run, which has not ended, and the reason for it."""
        if job.state in _ENDED:
            return "failed", self.explain(job)
        if job.state in (*RUNNING, "COMPLETING"):
            return "running", None
        has_reason = job.state == "PENDING" and job.reason != "None"
        return "queued", job.reason if has_reason else job.state.lower()

    def explain(self, job: QueuedJob) -> str:
        """Say why a job ended before its run did."""
        if failures := failure_files(self.folder, job.id):
            return read_text(failures[0])
        log = self.folder / f"{job.id}_0_log.out"
        cause = _ENDINGS.get(job.state) or trainer.log_tail(log)
        return f"{cause} (job {job.id}, {f'see {log}' if log.exists() else 'which left no log'})"

    @contextlib.contextmanager
    def adopt(self, runs: Path) -> Iterator[Mapping[Path, trainer.Job]]:
        """Take over the live jobs. If the block is cut short, say how to cancel those it leaves."""
        try:
            yield {runs / name: SlurmJob(self, runs / name) for name in self._forget_ended()}
        except BaseException:
            with contextlib.suppress(UserError):
                if live := self._live().values():
                    logger.warning(
                        "Slurm goes on with %s. To cancel: scancel %s\n"
                        "The study's later runs are submitted only while this command is running.",
                        formatting.count(len(live), "queued or running job"),
                        " ".join(sorted({job.id.partition("_")[0] for job in live}, key=int)),
                    )
            raise

    def _live(self) -> dict[str, QueuedJob]:
        return {run: job for run, job in self.jobs().items() if job.state not in _ENDED}

    def _forget_ended(self) -> dict[str, QueuedJob]:
        """Drop the record of every job that has ended, and return the others."""
        for _ in range(_SECONDS_TO_COMPLETE):
            try:
                live = self._live()
            except UserError as error:
                advice = "This study may have jobs in the queue, so try again once Slurm answers."
                raise UserError(f"{error} {advice}") from None
            # A job that has just been cancelled is to be submitted again, not adopted.
            if all(job.state != "COMPLETING" for job in live.values()):
                break
            self.clock.sleep(1)
        if (stored := self._submissions()) and shutil.which("squeue"):
            kept = {run: stored[run].model_copy(update={"id": live[run].id}) for run in live}
            _JobsFile(jobs=kept).write(self._file)
        return live

    def add(self, submissions: Mapping[str, Submission]) -> None:
        _JobsFile(jobs=self._submissions() | dict(submissions)).write(self._file)

    def _submissions(self) -> dict[str, Submission]:
        return _JobsFile.read(self._file, _REMEDY).jobs if self._file.exists() else {}


def _requeue_preempted(job: QueuedJob) -> QueuedJob:
    """Requeue a preempted job, which some partitions cancel instead."""
    if job.state == "PREEMPTED":
        with contextlib.suppress(UserError):
            ask_slurm("scontrol", "requeue", job.id)
            return QueuedJob(job.id, "PENDING")
    return job


class SlurmJob(trainer.Job):
    """A job in the queue. It outlives the study's process, so stopping leaves it alone."""

    def __init__(self, queue: Queue, run: Path) -> None:
        self._queue, self._run = queue, run
        self._stale_until: float | None = None

    def poll(self) -> str | None:
        job, now = self._queue.recent(self._run.name), self._queue.clock.monotonic()
        if not job or job.state not in _ENDED:
            return None
        if job.state in ("COMPLETED", FORGOTTEN):
            self._stale_until = self._stale_until or now + _SECONDS_STALE
            with contextlib.suppress(UserError):  # The study reports any damage.
                record = StoredRun(self._run).record()
                if (not record or record.status == "running") and now < self._stale_until:
                    return None
        return self._queue.explain(job)
