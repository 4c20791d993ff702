"""Running a study: start what is ready, note what ends, and write the verdict."""

import contextlib
import logging
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from kimijax.display import formatting
from kimijax.launch import trainer
from kimijax.launch.base import Job, Launcher
from kimijax.launch.slurm.queue import Queue
from kimijax.launch.slurm.watch import Watch, left_behind, naming_what_goes_on
from kimijax.plan.mesh_search import mesh_for
from kimijax.sweeps import folder
from kimijax.sweeps.config import Study
from kimijax.sweeps.cost import cost_of, default_folder
from kimijax.sweeps.grid import Cell, Design, blame
from kimijax.sweeps.outcome import StudyOutcome, conclude
from kimijax.sweeps.progress import StudyProgress
from kimijax.sweeps.ready import Frontier, waiting
from kimijax.sweeps.runs import Ledger, Run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_POLLS = 0.1


def run_study(
    study: Study, out: Path | None = None, launcher: Launcher | None = None
) -> StudyOutcome:
    """Train whatever the study still lacks, then fit it. Safe to kill and repeat.

    A run that fails does not stop the others; it is listed in the outcome's `failures`.
    """
    out = out or default_folder(study)
    folder.check(out)
    design = Design(study, out)
    launcher = launcher or study.launch.build(design, out)
    _check_meshes(Ledger(design, out), launcher.devices)
    queue = Queue(out)
    with folder.claim(out), naming_what_goes_on(queue):
        # The queue comes first, so that a job which ends in between is not started again.
        in_queue = left_behind(queue)
        ledger = Ledger(design, out)
        folder.write_runs(ledger)
        if waiting(ledger):
            logger.info("%s\n", cost_of(ledger, launcher).summary())
            folder.write_verdict(out, conclude(ledger).to_raw())
        _Dispatcher(ledger, launcher).run(_adopt(ledger, queue, in_queue))
        return _conclude(ledger)


def next_commands(study: Study, out: Path | None = None) -> tuple[list[str], StudyOutcome]:
    """Shell commands for the runs that can start now, and the outcome so far. Trains nothing.

    The commands are independent of each other. Once they have run, ask again for the next.
    """
    out = out or default_folder(study)
    folder.check(out)
    design = Design(study, out)
    _check_meshes(Ledger(design, out), lambda cell: None)
    with folder.claim(out):
        if in_queue := left_behind(Queue(out)):
            logger.info("Left out: %s in Slurm's queue.", formatting.count(len(in_queue), "run"))
        ledger = Ledger(design, out)
        folder.write_runs(ledger)
        ready = Frontier(ledger).ready(in_queue)
        return [shlex.join(trainer.command(run)) for run in ready], _conclude(ledger)


def _check_meshes(ledger: Ledger, devices: Callable[[Cell], int | None]) -> None:
    """Refuse now what would otherwise fail only when its turn comes."""
    for cell in dict.fromkeys(run.cell for run in ledger.runs if ledger.status(run) == "waiting"):
        with blame(f"arm {cell.arm.name}, rung {cell.rung}"):
            count = devices(cell) or cell.fewest_devices
            if max(count, cell.fewest_devices) > 1:
                mesh_for(cell.config, count)


def _adopt(ledger: Ledger, queue: Queue, in_queue: set[str]) -> dict[Run, Job]:
    watch = Watch(queue)
    runs = [run for run in waiting(ledger) if run.name in in_queue]
    if runs:
        logger.info("Following %s already in Slurm's queue.", formatting.count(len(runs), "run"))
    return {run: watch.job(ledger.path(run)) for run in runs}


def _conclude(ledger: Ledger) -> StudyOutcome:
    outcome = conclude(ledger)
    folder.write_verdict(ledger.folder, outcome.to_raw())
    return outcome


class _Dispatcher:
    def __init__(self, ledger: Ledger, launcher: Launcher) -> None:
        self._ledger = ledger
        self._launcher = launcher
        self._frontier = Frontier(ledger)
        self._progress = StudyProgress(ledger, launcher)
        self._jobs: dict[Run, Job] = {}

    def run(self, adopted: dict[Run, Job]) -> None:
        with self._progress:
            try:
                for run, job in adopted.items():
                    self._follow(run, job)
                self._start_what_is_ready()
                while self._jobs:
                    self._await_an_end()
                    self._start_what_is_ready()
            finally:
                self._stop()

    def _stop(self) -> None:
        with contextlib.ExitStack() as closing:
            for job in self._jobs.values():
                closing.callback(job.close)
                job.interrupt()

    def _follow(self, run: Run, job: Job) -> None:
        self._jobs[run] = job
        self._progress.started(run)

    def _start_what_is_ready(self) -> None:
        ready = self._frontier.ready({run.name for run in self._jobs})
        cells = {path: run.cell for path, run in ready.items()}
        room = max(self._launcher.workers - len(self._jobs), 0)
        with self._progress.paused():
            for path, job in self._launcher.start(cells, room):
                self._follow(ready[path], job)

    def _await_an_end(self) -> None:
        while True:
            polls = {run: job.poll() for run, job in self._jobs.items()}
            if ended := {run: reason for run, reason in polls.items() if reason is not None}:
                break
            self._progress.update()
            time.sleep(_SECONDS_BETWEEN_POLLS)
        self._ledger.refresh()
        for run, reason in ended.items():
            self._jobs.pop(run).close()
            self._progress.ended(run, self._settle(run, reason))
        self._ledger.refresh()
        folder.write_runs(self._ledger)

    def _settle(self, run: Run, reason: str) -> str:
        """Record a failure, if it is one, and say how the run ended."""
        record = self._ledger.record(run)
        if record and self._ledger.status(run) == "finished":
            return record.scores()
        if record and record.status != "finished":
            return f"diverged at step {record.step} ({record.reason})"
        return f"failed: {self._ledger.failures.setdefault(run.name, reason)}"
