"""Runs as subprocesses of this machine, side by side on its cores or its GPUs."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from kimijax.errors import UserError
from kimijax.launch import trainer
from kimijax.launch.base import (
    SPEED_OF_A_CORE,
    SPEED_OF_AN_ACCELERATOR,
    Job,
    LaunchConfig,
    Launcher,
)
from kimijax.launch.machine import Machine, this_machine, usable_cores

if TYPE_CHECKING:
    from kimijax.sweeps.grid import Cell, Design

_GUARD = Path(__file__).with_name("guard.py")
_SECONDS_TO_CHECKPOINT = 30


class LocalConfig(LaunchConfig):
    """`gpus` is for one run. By default it gets as many as its `mesh` asks for, or else one."""

    kind: str = "local"
    gpus: PositiveInt | None = None

    def build(self, design: Design, folder: Path) -> Launcher:
        machine, workers = this_machine(), design.study.workers
        asked = {rung: config.gpus for rung, config in self.by_rung(design).items()}
        if machine.gpus:
            return GpuLauncher(machine.gpus, asked, workers)
        if any(asked.values()):
            raise UserError(
                "launch.gpus is set, but JAX finds no GPU here. Check CUDA_VISIBLE_DEVICES and "
                "JAX_PLATFORMS, and that the extra `cuda` is installed."
            )
        return CpuLauncher(machine, workers) if machine.platform == "cpu" else SoloLauncher(machine)


class LocalJob:
    """A command that cannot outlive this process."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        cores: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._log = log
        guard = [sys.executable, "-I", "-S", str(_GUARD), ",".join(map(str, cores))]
        with log.open("ab") as output:
            # In a group of its own, Ctrl-C reaches the trainer once, through `interrupt`.
            self._guard = subprocess.Popen(
                [*guard, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})},
            )

    @property
    def running(self) -> bool:
        return self._guard.poll() is None

    def poll(self) -> str | None:
        if self.running:
            return None
        return trainer.explain(self._guard.returncode, self._log, "try --set workers=1")

    def interrupt(self) -> None:
        assert self._guard.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._guard.stdin.fileno(), b"!")

    def close(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.wait(_SECONDS_TO_CHECKPOINT)
        finally:
            self._guard.communicate()


def _train(run: Path, cores: Sequence[int] = (), env: Mapping[str, str] | None = None) -> LocalJob:
    return LocalJob(trainer.command(run), trainer.log_file(run), cores, env)


class CpuLauncher:
    """Each worker keeps to its own cores.

    Compiling uses one core, and a small model keeps few busy, so runs side by side finish
    sooner than the same runs in turn.
    """

    def __init__(self, machine: Machine, workers: int | None) -> None:
        cores = usable_cores()
        self._machine = machine
        self.workers = workers or default_workers(len(cores))
        each = max(1, len(cores) // self.workers)
        self.speed = each * SPEED_OF_A_CORE
        pinned = 1 < self.workers <= len(cores) and sys.platform == "linux"
        # A quota limits time, not places: the system knows better which cores are free.
        pinned = pinned and len(cores) == len(os.sched_getaffinity(0))
        self._cores = [
            cores[slot * each : (slot + 1) * each] if pinned else [] for slot in range(self.workers)
        ]
        self._jobs: list[LocalJob | None] = [None] * self.workers

    def devices(self, cell: Cell) -> int | None:
        return self._machine.devices

    def start(self, ready: Mapping[Path, Cell], most: int) -> Iterator[tuple[Path, Job]]:
        free = [slot for slot, job in enumerate(self._jobs) if not (job and job.running)]
        for run, slot in zip(ready, free[:most], strict=False):
            job = self._jobs[slot] = _train(run, self._cores[slot])
            yield run, job


def default_workers(cores: int) -> int:
    """One per core on a laptop. Each takes a gigabyte or more, so larger machines get fewer."""
    return min(cores, max(4, cores // 4), 8)


class GpuLauncher:
    """Each run sees only its own GPUs. With more workers than GPUs, runs share them."""

    speed = SPEED_OF_AN_ACCELERATOR

    def __init__(
        self, gpus: Sequence[str], asked: Mapping[str, int | None], workers: int | None
    ) -> None:
        self._gpus, self._asked = gpus, asked
        self.workers = workers or len(gpus)
        self._runs_per_gpu = math.ceil(self.workers / len(gpus))
        self._held: dict[LocalJob, list[str]] = {}

    def devices(self, cell: Cell) -> int:
        if (count := self._asked[cell.rung] or cell.fewest_devices) > len(self._gpus):
            raise UserError(
                f"a run asks for {count} GPUs, but {len(self._gpus)} are visible. "
                "Lower launch.gpus or the mesh, or check CUDA_VISIBLE_DEVICES."
            )
        return count

    def start(self, ready: Mapping[Path, Cell], most: int) -> Iterator[tuple[Path, Job]]:
        self._held = {job: gpus for job, gpus in self._held.items() if job.running}
        limit = len(self._held) + most
        for run, cell in ready.items():
            if len(self._held) < limit and (gpus := self._free(self.devices(cell))):
                env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
                if self._runs_per_gpu > 1:  # or the first would take most of the memory
                    env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
                job = _train(run, env=env)
                self._held[job] = gpus
                yield run, job

    def _free(self, count: int) -> list[str]:
        """The least busy GPUs, or none if too few have room."""
        load = collections.Counter(gpu for gpus in self._held.values() for gpu in gpus)
        free = [gpu for gpu in self._gpus if load[gpu] < self._runs_per_gpu]
        return sorted(free, key=load.__getitem__)[:count] if len(free) >= count else []


class SoloLauncher:
    """One run at a time, with every device: a process that starts on a TPU host takes all of it."""

    workers = 1
    speed = SPEED_OF_AN_ACCELERATOR

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def devices(self, cell: Cell) -> int | None:
        return self._machine.devices

    def start(self, ready: Mapping[Path, Cell], most: int) -> Iterator[tuple[Path, Job]]:
        for run in list(ready)[:most]:
            yield run, _train(run)
