"""The scheduler of a study: it starts the runs that are ready, and records those that end."""

import contextlib
import functools
import logging
import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.config.loading import to_yaml
from kimijax.display.formatting import count
from kimijax.errors import UserError, error_context
from kimijax.launch import trainer
from kimijax.launch.base import Allocation, Launcher, Request
from kimijax.launch.machine import Host
from kimijax.launch.slurm.queue import Queue
from kimijax.runs.folder import RunFolder
from kimijax.runs.stages import stages_of
from kimijax.storage.files import exclusive, write_atomic
from kimijax.sweeps import folder
from kimijax.sweeps.analysis import StudyOutcome, conclude, write_predictions
from kimijax.sweeps.config import Study
from kimijax.sweeps.cost import StudyProgress, cost_of
from kimijax.sweeps.grid import Design, GridPoint
from kimijax.sweeps.runs import Run
from kimijax.sweeps.state import StudyState

logger = logging.getLogger(__name__)

_LOOK_AHEAD_SECONDS = 10


def run_study(
    study: Study, out: Path | None = None, launcher: Launcher | None = None
) -> StudyOutcome:
    """Train whatever the study still lacks, and then fit it. It is safe to kill and repeat.

    A run that fails does not stop the others; it is listed in the outcome's `failures`.
    """
    out = folder.checked(study, out)
    design = Design(study, out)
    launcher = launcher or design.launcher(out)
    with _opened(design, out, launcher) as (state, live):
        if _waiting(state):
            logger.info("%s\n", cost_of(state, launcher).summary())
            conclude(state)
        _Scheduler(state, launcher).run(live)
        return conclude(state)


def next_commands(study: Study, out: Path | None = None) -> tuple[list[str], StudyOutcome]:
    """Return shell commands for the runs that can start now, and the outcome so far.

    The commands are independent of each other. Once they have run, ask again for the next.
    """
    out = folder.checked(study, out)
    launcher = Launcher(Queue(out))
    with _opened(Design(study, out), out, launcher) as (state, live):
        if live:
            logger.info("Left out: %s in the cluster's queue.", count(len(live), "run"))
        ready = _Scheduler(state, launcher).ready({path.name for path in live})
        return [shlex.join(trainer.command(run)) for run in ready], conclude(state)


@contextlib.contextmanager
def _opened(
    design: Design, out: Path, launcher: Launcher
) -> Iterator[tuple[StudyState, Mapping[Path, trainer.Job]]]:
    """Check the meshes, lock the folder, and yield its state and the jobs that are still live."""
    state = StudyState(design, out)
    for point in dict.fromkeys(run.point for run in state.with_status("waiting", state.runs)):
        with error_context(point.label):
            _check_mesh(point, launcher.allocation(point.request))
    with exclusive(folder.checked(design.study, out)):
        folder.clear_damage(out)
        # The jobs are listed before the runs, so that none that ends in between is started again.
        with launcher.queue.adopt(out / "runs") as live:
            state = StudyState(design, out)
            folder.write_runs(state)
            yield state, live


def _check_mesh(point: GridPoint, allocation: Allocation) -> None:
    """Refuse now a mesh that would otherwise fail only when its run starts."""
    devices = allocation.devices or point.request.min_devices
    if max(devices, point.request.min_devices) == 1:
        return
    from kimijax.plan.mesh_search import mesh_for  # It imports JAX, which planning does without.

    used = math.prod(mesh_for(point.config, devices).sizes(devices).values())
    if used <= devices - devices // allocation.processes:
        raise UserError(
            f"the mesh takes {used} of {devices} devices, which leaves a process with none. "
            "Lower launch.nodes, raise train.batch_size, or state a mesh that fills them."
        )


def _memory_on_a_gpu(point: GridPoint, budget: str, machine: Host) -> float:
    from kimijax.plan.mesh_search import memory_on_a_gpu

    config = point.config.override(point.step_overrides(point.stage_steps[budget]))
    return max(memory_on_a_gpu(stage, machine.kind, machine.memory) for stage in stages_of(config))


def _waiting(state: StudyState) -> list[Run]:
    """Return the runs that have not ended, except those whose settings are yet to be chosen."""
    return [run for run in state.with_status("waiting", state.distinct()) if run.name]


class _Scheduler:
    def __init__(self, state: StudyState, launcher: Launcher) -> None:
        self._state, self._launcher = state, launcher
        self._progress = StudyProgress(state, launcher)
        self._jobs: dict[Run, trainer.Job] = {}
        self._predicted = False
        self._written: set[Run] = set()
        self._memory = functools.cache(_memory_on_a_gpu)

    def run(self, live: Mapping[Path, trainer.Job]) -> None:
        with self._progress.bar, contextlib.ExitStack() as stack:
            stack.callback(self._launcher.close)
            if adopted := [run for run in _waiting(self._state) if self._state.path(run) in live]:
                logger.info("Following %s already in the queue.", count(len(adopted), "run"))
            for run in adopted:
                self._follow(run, live[self._state.path(run)])
            try:
                self._start_ready_runs()
                while self._jobs:
                    self._wait_for_an_end()
                    self._start_ready_runs()
            finally:  # All jobs are interrupted before any is waited for.
                for job in self._jobs.values():
                    stack.callback(job.close)
                    job.interrupt()

    def _follow(self, run: Run, job: trainer.Job) -> None:
        self._jobs[run] = job
        self._progress.started(run)

    def _start_ready_runs(self) -> None:
        ready = self.ready({run.name for run in self._jobs})
        requests = {path: self._request(run) for path, run in ready.items()}
        launcher, runs = self._launcher, [*ready.values(), *self._jobs]
        launcher.expect({self._state.path(run): self._progress.training_left(run) for run in runs})
        room = max(launcher.workers + launcher.ahead - len(self._jobs), 0)
        with self._progress.bar.paused():
            for path, job in launcher.start(requests, room):
                self._follow(ready[path], job)

    def _request(self, run: Run) -> Request:
        memory = functools.partial(self._memory, run.point, run.budget)
        return run.point.request._replace(memory=memory)

    def _wait_for_an_end(self) -> None:
        """A launcher that starts runs ahead of their turn is not kept waiting so long."""
        clock = self._launcher.queue.clock
        deadline = clock.monotonic() + (_LOOK_AHEAD_SECONDS if self._launcher.ahead else math.inf)
        while True:
            polls = {run: job.poll() for run, job in self._jobs.items()}
            if ended := {run: reason for run, reason in polls.items() if reason is not None}:
                break
            if clock.monotonic() > deadline:
                return
            self._progress.update()
            clock.sleep(self._launcher.poll_seconds)
        self._state.refresh()
        for run, reason in ended.items():
            self._jobs.pop(run).close()
            self._progress.ended(run, self._record_end(run, reason))
        self._state.refresh()
        folder.write_runs(self._state)

    def _record_end(self, run: Run, reason: str) -> str:
        """Record a failure, if it is one, and say how the run ended."""
        record = self._state.record(run)
        if record and self._state.status(run) == "finished":
            return record.scores()
        if record and record.status != "finished":
            return f"diverged at step {record.step} ({record.reason})"
        if run.name not in self._state.failures and self._launcher.retries(self._state.path(run)):
            return f"it will be tried again, on its own, after this: {reason}"
        return f"failed: {self._state.failures.setdefault(run.name, reason)}"

    def ready(self, under_way: Collection[str | None]) -> dict[Path, Run]:
        """Find the runs that wait for no search, trunk or prediction, and write their configs."""
        runs = _waiting(self._state)
        if lower := [run for run in runs if run.purpose != "held_out"]:
            runs = lower
        elif not self._predicted:
            write_predictions(self._state)
            self._predicted = True
        unfinished = {*under_way, *(run.name for run in runs)}
        runs = [run for run in runs if not (run.parent and run.parent.name in unfinished)]
        runs = [run for run in runs if run.name not in under_way]
        # Tuning holds up the rest. After it the longest go first, so that workers end together.
        runs.sort(key=lambda run: (run.purpose != "tuning", -self._critical_path_seconds(run)))
        for run in set(runs) - self._written:
            self._write_config(run)
        self._written.update(runs)
        return {self._state.path(run): run for run in runs}

    def _critical_path_seconds(self, run: Run) -> float:
        """Arms have equal FLOPs, but one may be much the slower."""
        return _critical_path_flops(run) / self._progress.estimator.speed(run.point)

    def _write_config(self, run: Run) -> None:
        copies = (self._state.folder / "plugins").resolve()
        plugins = [str(copies / each.copy_to(copies, each.digest)) for each in run.point.plugins]
        config = run.config.override({"plugins": plugins, "train.fork": self._fork(run)})
        write_atomic(trainer.config_file(self._state.path(run)), to_yaml(config.to_raw()))

    def _fork(self, run: Run) -> Raw | None:
        """Return the latest checkpoint that a shorter budget or a leader has left to start from."""
        if not (parent := run.parent):
            return None
        path = self._state.path(parent)
        steps = [step for step in RunFolder(path).checkpoint_steps() if step <= parent.branch_step]
        return {"run": str(path.resolve()), "step": max(steps)} if steps else self._fork(parent)


def _critical_path_flops(run: Run) -> float:
    """Return the work that must follow in order, from this run to the end of its longest budget."""
    if run.purpose == "tuning" or not run.trunk:
        return run.flops
    inherited = run.steps - run.own_steps
    return (max(run.point.steps.values()) - inherited) * run.point.flops_per_step
