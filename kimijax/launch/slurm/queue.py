"""A study's Slurm jobs: its own note of what it submitted, joined with what `squeue` says.

`sacct` needs an accounting database, which a cluster may lack, so it is never asked.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pydantic

from kimijax.errors import UserError
from kimijax.launch import trainer
from kimijax.storage.integrity import damaged, read_record, write_record
from kimijax.storage.text import read_text

_VERSION = 1
_REMEDY = "Once the study's jobs have ended, remove it."
_SECONDS_TO_ANSWER = 120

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


class Ticket(pydantic.BaseModel, frozen=True):
    """A run's place in a job array.

    It is written down before `sbatch` is called, so a study that is killed before it learns the
    `id` still finds the job, by the array's name.
    """

    array: str
    index: int
    id: str | None = pydantic.Field(None, pattern=r"^\d+(_\d+)?$")


@dataclass(frozen=True)
class Entry:
    """A submitted job, with Slurm's words for its state and for why it waits."""

    ticket: Ticket
    state: str
    reason: str = ""

    @property
    def id(self) -> str:
        return str(self.ticket.id)

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def ask_slurm(*command: str) -> str:
    """The output of one of Slurm's commands, without the user's own filters and defaults."""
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


def failure_file(folder: Path, job: str, requeues: int = 0) -> Path:
    """Where the first task of a job to fail says why. A requeued job keeps its id."""
    return folder / f"{job}_failure{requeues or ''}.txt"


def failure_files(folder: Path, job: str) -> list[Path]:
    return list(folder.glob(f"{job}_failure*.txt"))


class Queue:
    """Anyone may read it. Only the process that holds the study's folder may write."""

    def __init__(self, study: Path) -> None:
        self.folder = study / "slurm"
        self._file = self.folder / "jobs.json"

    def entries(self) -> dict[str, Entry]:
        """By the name of the run. On a machine without Slurm there are none."""
        tickets = self._tickets()
        if not tickets or not shutil.which("squeue"):
            return {}
        arrays = ",".join(sorted({ticket.array for ticket in tickets.values()}))
        options = ["--noheader", "--all", "--array", "--states=all", "--format=%j|%K|%i|%T|%r"]
        listed = {}
        for line in ask_slurm("squeue", *options, f"--name={arrays}").splitlines():
            if line.count("|") >= 4:  # and not a heading, such as a cluster's name
                array, index, job, state, reason = line.strip().split("|", 4)
                listed[array, int(index) if index.isdecimal() else 0] = job, state, reason

        entries = {}
        for run, ticket in tickets.items():
            unlisted = ticket.id, FORGOTTEN, ""
            known, state, reason = listed.get((ticket.array, ticket.index), unlisted)
            if known:
                entries[run] = Entry(ticket.model_copy(update={"id": known}), state, reason)
        return entries

    def live(self) -> dict[str, Entry]:
        return {run: entry for run, entry in self.entries().items() if not entry.ended}

    def explain(self, entry: Entry) -> str:
        """Why a job ended, if its run has not."""
        if failures := failure_files(self.folder, entry.id):
            return read_text(failures[0])
        log = self.folder / f"{entry.id}_0_log.out"
        cause = _ENDINGS.get(entry.state) or trainer.last_words(log)
        return f"{cause} (job {entry.id}, {f'see {log}' if log.exists() else 'which left no log'})"

    def add(self, tickets: Mapping[str, Ticket]) -> None:
        self._write(self._tickets() | dict(tickets))

    def keep_only(self, entries: Mapping[str, Entry]) -> None:
        if self._file.exists() and shutil.which("squeue"):
            self._write({run: entry.ticket for run, entry in entries.items()})

    def _write(self, tickets: Mapping[str, Ticket]) -> None:
        jobs = {run: ticket.model_dump() for run, ticket in tickets.items()}
        write_record(self._file, {"jobs": jobs}, version=_VERSION)

    def _tickets(self) -> dict[str, Ticket]:
        if not self._file.exists():
            return {}
        jobs = read_record(self._file, version=_VERSION, remedy=_REMEDY).get("jobs")
        try:
            return pydantic.TypeAdapter(dict[str, Ticket]).validate_python(jobs)
        except pydantic.ValidationError:
            raise damaged(self._file, _REMEDY) from None
