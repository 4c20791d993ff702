"""Running a study: start what is ready, note what ends, and write the verdict."""

import contextlib
import logging
import time
from pathlib import Path

from kimijax.config import Raw, digest, to_yaml
from kimijax.files import read_text, write_atomic
from kimijax.sweeps import folder
from kimijax.sweeps.cost import cost_of, default_folder
from kimijax.sweeps.design import Design
from kimijax.sweeps.held_out import write_predictions
from kimijax.sweeps.launch import Job, Launcher, LocalLauncher
from kimijax.sweeps.outcome import StudyOutcome, conclude
from kimijax.sweeps.progress import StudyProgress
from kimijax.sweeps.runs import Ledger, Run
from kimijax.sweeps.study import Study
from kimijax.train import RunFolder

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
    design = Design(study)
    with folder.claim(out):
        ledger = Ledger(design, out)
        launcher = launcher or LocalLauncher(study.workers)
        folder.write_runs(ledger)
        if _waiting(ledger):
            logger.info("%s\n", cost_of(ledger, launcher).summary())
            folder.write_verdict(out, conclude(ledger).to_raw())
        _Dispatcher(ledger, launcher).run()
        outcome = conclude(ledger)
        folder.write_verdict(out, outcome.to_raw())
    return outcome


def _waiting(ledger: Ledger) -> list[Run]:
    return [run for run in ledger.distinct() if run.name and ledger.status(run) == "waiting"]


class _Dispatcher:
    def __init__(self, ledger: Ledger, launcher: Launcher) -> None:
        self._ledger = ledger
        self._launcher = launcher
        self._progress = StudyProgress(ledger, launcher)
        self._jobs: dict[Run, Job] = {}
        self._predicted = False

    def run(self) -> None:
        with self._progress:
            try:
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

    def _start_what_is_ready(self) -> None:
        ledger = self._ledger
        waiting = _waiting(ledger)
        if lower := [run for run in waiting if run.purpose != "held_out"]:
            waiting = lower
        elif not self._predicted:
            write_predictions(ledger)
            self._predicted = True
        running = {run.name for run in self._jobs}
        unfinished = running | {run.name for run in waiting}
        ready = [
            run
            for run in waiting
            if run.name not in running and not (run.parent and run.parent.name in unfinished)
        ]
        # Tuning holds up the rest. After it, the longest first, so that workers end together.
        ready.sort(key=lambda run: (run.purpose != "tuning", -_trunk_flops(run)))
        for run in ready[: self._launcher.workers - len(self._jobs)]:
            self._jobs[run] = self._start(run)
            self._progress.started(run)

    def _start(self, run: Run) -> Job:
        path = self._ledger.path(run)
        plugins = [self._copy_plugin(code) for code in run.cell.plugin_code]
        config = run.config.override({"plugins": plugins, "train.fork": self._fork(run)})
        write_atomic(path.with_suffix(".yaml"), to_yaml(config.to_raw()))
        return self._launcher.start(path.with_suffix(".yaml"), path, path.with_suffix(".log"))

    def _copy_plugin(self, code: str) -> str:
        copy = self._ledger.folder / "plugins" / f"{digest(code)}.py"
        write_atomic(copy, code)
        return str(copy.resolve())

    def _fork(self, run: Run) -> Raw | None:
        """Start from the latest checkpoint on the trunk, which a shorter budget has left."""
        parent = run.parent
        while parent:
            path = self._ledger.path(parent)
            steps = [s for s in RunFolder(path).checkpoint_steps() if s <= parent.branch_step]
            if steps:
                return {"run": str(path.resolve()), "step": max(steps)}
            parent = parent.parent
        return None

    def _await_an_end(self) -> None:
        while True:
            codes = {run: job.poll() for run, job in self._jobs.items()}
            if ended := {run: code for run, code in codes.items() if code is not None}:
                break
            self._progress.update()
            time.sleep(_SECONDS_BETWEEN_POLLS)
        self._ledger.refresh()
        for run, code in ended.items():
            self._jobs.pop(run).close()
            self._progress.ended(run, self._settle(run, code))
        self._ledger.refresh()
        folder.write_runs(self._ledger)

    def _settle(self, run: Run, code: int) -> str:
        """Record a failure, if it is one, and say how the run ended."""
        record = self._ledger.record(run)
        if record and record.status == "finished":
            return f"loss {record.loss:.4f}, {record.bits_per_byte:.3f} bits per byte"
        if record:
            return f"diverged at step {record.step} ({record.reason})"
        log = self._ledger.path(run).with_suffix(".log")
        self._ledger.failures[run.name] = reason = _why(code, log)
        return f"failed: {reason}"


def _trunk_flops(run: Run) -> float:
    """The work that has to follow in order, from this run to the end of its longest budget."""
    if run.purpose == "tuning" or not run.trunk:
        return run.flops
    inherited = run.steps - run.own_steps
    return (max(run.cell.steps.values()) - inherited) * run.cell.flops_per_step


def _why(code: int, log: Path) -> str:
    if code == 128 + 9:
        return f"it was killed, perhaps for want of memory; try --set workers=1 (see {log})"
    lines = read_text(log).strip().splitlines() if log.exists() else []
    return f"{lines[-1][:300] if lines else 'no output'} (exit code {code}, see {log})"
