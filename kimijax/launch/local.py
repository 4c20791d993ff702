"""Launches runs as subprocesses of this machine, side by side on its cores or its GPUs."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import PositiveInt

from kimijax.errors import UserError, warn_once
from kimijax.launch import trainer
from kimijax.launch.base import CORE_FLOPS, Allocation, Clock, LaunchConfig, Launcher, Request
from kimijax.launch.local_job import LocalJob
from kimijax.launch.machine import Host, this_machine, usable_cores
from kimijax.launch.slurm.queue import Queue

_SOON = 120  # seconds, which is about the longest that a small run takes to start and compile
# A longer run gains little by joining, and could win the GPU from a brief one for good.
_LONG = 1200
_POOL_SLACK = 2  # times the estimate, since a pool that grows on demand doubles its regions
_PROCESS_GPU_BYTES = 3e9  # outside the estimate: a CUDA context, autotuning and kernels' checks
_PROCESS_HOST_BYTES = 6e9
_PROCESS_CORES = 2
_MOST_PER_GPU = 4
_CROWDED_SHARE = 0.9  # of a GPU, for all its runs together
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_STOPPED = 130
"""The exit code of a trainer that a signal has asked to stop."""


class LocalConfig(LaunchConfig):
    """The settings for this machine. A run gets `gpus`, or else as many as its `mesh` asks for."""

    kind: str = "local"
    gpus: PositiveInt | None = None

    def build(
        self, sizes: Mapping[str, int], out: Path, clock: Clock, workers: int | None
    ) -> Launcher:
        gpus = {rung: config.gpus for rung, config in self.by_rung(sizes).items()}
        return LocalLauncher(Queue(out, clock), gpus, workers)


@dataclass(eq=False)
class _Worker:
    """A trainer's process, with its latest run.

    Attributes:
        memory: the bytes set aside for it on a GPU that it shares. Infinite if it shares none.
        is_reused: whether an earlier run has had the process.
    """

    job: LocalJob
    slots: list[int]
    run: Path
    request: Request
    memory: float
    is_reused: bool = False

    @property
    def shares(self) -> bool:
        return math.isfinite(self.memory)


class _Load(NamedTuple):
    """What a slot holds. The least loaded is taken first."""

    runs: int
    seconds: float
    idle_trainers: int


class LocalLauncher(Launcher):
    """A pool of slots: one for each GPU, one for each share of the cores, or a whole TPU host.

    On a CPU, runs finish sooner side by side than in turn, since compiling uses one core and a
    small model keeps few busy. Small runs share a GPU, as `kimijax.runtime.turns` describes: one
    joins when the others there will soon be done, and compiles meanwhile. A trainer whose run has
    ended is handed the next of that shape, for which it has nothing left to trace or compile.
    """

    def __init__(self, queue: Queue, gpus: Mapping[str, int | None], workers: int | None) -> None:
        super().__init__(queue)
        machine = this_machine()
        if any(gpus.values()) and not machine.gpus:
            raise UserError(
                "launch.gpus is set, but JAX finds no GPU here. Check CUDA_VISIBLE_DEVICES and "
                "JAX_PLATFORMS, and that the extra `cuda` is installed."
            )
        self._machine, self._asked, self._gpus = machine, gpus, machine.gpus
        self._slots: list[Sequence[int]] = [()] * max(len(self._gpus), 1)
        """The cores that each slot is pinned to, if any."""
        self._turns_per_gpu = _trainers_per_gpu(machine) if self._gpus and not workers else 1
        if self._gpus:
            self.workers = workers or len(self._gpus)
            self.ahead = (self._turns_per_gpu - 1) * len(self._gpus)
        elif machine.platform == "cpu":
            cores = usable_cores()
            self.workers = workers or default_workers(len(cores))
            each = max(1, len(cores) // self.workers)
            self.speed = each * CORE_FLOPS
            pinned = 1 < self.workers <= len(cores) and sys.platform == "linux"
            # A quota limits time, not cores, and the kernel then knows better which are free.
            if pinned and len(cores) == len(os.sched_getaffinity(0)):
                self._slots = [cores[i * each : (i + 1) * each] for i in range(self.workers)]
        self._runs_per_slot = math.ceil(self.workers / len(self._slots))
        self._busy: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._seconds: Mapping[Path, float] = {}
        self._apart: set[Hashable] = {None}
        """The shapes whose runs get a process and GPUs of their own."""
        self._resources = contextlib.ExitStack()
        self._locks: Path | None = None

    def allocation(self, request: Request) -> Allocation:
        return Allocation(self._slots_for(request) if self._gpus else self._machine.devices)

    def _slots_for(self, request: Request) -> int:
        count = (self._asked[request.rung] or request.min_devices) if self._gpus else 1
        if count > len(self._slots):
            raise UserError(
                f"a run asks for {count} GPUs, but {len(self._slots)} are visible. "
                "Lower launch.gpus or the mesh, or check CUDA_VISIBLE_DEVICES."
            )
        return count

    def expect(self, seconds: Mapping[Path, float]) -> None:
        self._seconds = seconds

    def retries(self, run: Path) -> bool:
        """A run may have failed for its company: for want of memory, or in a spoilt process."""
        worker = next((each for each in self._busy if each.run == run), None)
        if not worker or worker.job.exit_code == _STOPPED:
            return False
        if had_company := worker.shares or worker.is_reused:
            self._apart.add(worker.request.shape)
        return had_company

    def start(self, ready: Mapping[Path, Request], most: int) -> Iterator[tuple[Path, LocalJob]]:
        self._idle += [worker for worker in self._busy if worker.job.is_closed]
        self._busy = [worker for worker in self._busy if not worker.job.is_closed]
        self._dismiss([worker for worker in self._idle if worker.job.exit_code is not None])
        waiting = dict(ready)
        while len(ready) - len(waiting) < most and (worker := self._start_one(waiting)):
            del waiting[worker.run]
            self._busy.append(worker)
            yield worker.run, worker.job
        self._dismiss(self._idle)

    def _start_one(self, waiting: Mapping[Path, Request]) -> _Worker | None:
        may_join = True
        for run, request in sorted(waiting.items(), key=lambda item: self._rank(*item)):
            if worker := self._place(run, request, may_join=may_join):
                return worker
            # If later runs kept joining, no GPU might ever have room for this one.
            may_join &= bool(_with_shape(self._busy, request))
        return None

    def _rank(self, run: Path, request: Request) -> int:
        """A brief run is best left to a trainer that has its step, now or when that is free."""
        if self._seconds.get(run, math.inf) > _SOON or request.shape in self._apart:
            return 1
        if _with_shape(self._idle, request):
            return 0
        return 2 if _with_shape(self._busy, request) else 1

    def _place(self, run: Path, request: Request, *, may_join: bool) -> _Worker | None:
        """Start a run if there is room, in an idle trainer if one suits it."""
        may_join &= self._seconds.get(run, math.inf) < _LONG
        free = [
            slot
            for slot in range(len(self._slots))
            if len(_on(self._busy, slot)) < self._runs_per_slot
            or (may_join and self._can_join(slot, request))
        ]
        if len(free) < (count := self._slots_for(request)):
            return None
        memory = self._memory(request)
        suited = [w for w in self._idle if set(w.slots) <= set(free) and self._suits(w, request)]
        suited = [worker for worker in suited if worker.memory >= memory]
        worker = next(iter(_with_shape(suited, request) or suited), None)
        slots = worker.slots if worker else sorted(free, key=self._load)[:count]
        if not worker:
            self._dismiss([each for each in self._idle if set(each.slots) & set(slots)])
            return _Worker(self._spawn(run, slots, memory), slots, run, request, memory)
        self._idle.remove(worker)
        worker.job.hand_over(run)
        return _Worker(worker.job, slots, run, request, worker.memory, is_reused=True)

    def _suits(self, worker: _Worker, request: Request) -> bool:
        """Without GPUs, whose memory is set aside by shape, another shape still saves a start."""
        both = worker.request, request
        if any(each.shape in self._apart for each in both):
            return False
        is_plain = not (self._gpus or any(each.has_plugins for each in both))
        return is_plain or worker.request.shape == request.shape

    def _memory(self, request: Request) -> float:
        """Return the bytes to set aside on a shared GPU, or infinity if the run shares none."""
        if not self.ahead or request.shape in self._apart or self._slots_for(request) > 1:
            return math.inf
        memory = _POOL_SLACK * request.memory(self._machine) + _PROCESS_GPU_BYTES
        return memory if memory + _PROCESS_GPU_BYTES < self._machine.memory else math.inf

    def _can_join(self, slot: int, request: Request) -> bool:
        others = _on(self._busy, slot)
        return (
            len(others) < self._turns_per_gpu
            and self._load(slot).seconds < _SOON
            and not _with_shape(others, request)
            and self._memory(request) + sum(each.memory for each in others) <= self._machine.memory
        )

    def _load(self, slot: int) -> _Load:
        busy = _on(self._busy, slot)
        seconds = sum(self._seconds.get(worker.run, math.inf) for worker in busy)
        return _Load(len(busy), seconds, len(_on(self._idle, slot)))

    def _spawn(self, run: Path, slots: list[int], memory: float) -> LocalJob:
        command, env = trainer.command(run), {}
        if self._gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[slot] for slot in slots)
        if is_crowded := bool(self._gpus) and self._runs_per_slot > 1:
            warn_once(
                "warning: with more workers than GPUs, runs slow each other down. Judge the arms "
                "by FLOPs, not by wall time, or leave `workers` unset."
            )
        if takes_turns := math.isfinite(memory):
            self._locks = self._locks or Path(
                self._resources.enter_context(tempfile.TemporaryDirectory(prefix="kimijax-"))
            )
            command += ["--turns", str(self._locks / str(slots[0]))]
        if is_crowded or takes_turns:  # The first would take most of the memory.
            env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if is_crowded and not any(name in os.environ for name in _FRACTIONS):
            # A trainer fills the memory that it is given, to recompute less.
            env[_FRACTIONS[0]] = f"{_CROWDED_SHARE / self._runs_per_slot:.3g}"
        return LocalJob(command, trainer.log_file(run), self._slots[slots[0]], **env)

    def _dismiss(self, workers: Sequence[_Worker]) -> None:
        self._idle = [worker for worker in self._idle if worker not in workers]
        for worker in workers:
            worker.job.dismiss()

    def close(self) -> None:
        with self._resources:
            self._dismiss([*self._idle, *self._busy])
        self._busy, self._locks = [], None


def _on(workers: Sequence[_Worker], slot: int) -> list[_Worker]:
    return [worker for worker in workers if slot in worker.slots]


def _with_shape(workers: Sequence[_Worker], request: Request) -> list[_Worker]:
    return [worker for worker in workers if worker.request.shape == request.shape]


def default_workers(cores: int) -> int:
    """Return one worker per core on a laptop. Each takes a gigabyte, so servers get fewer."""
    return min(cores, max(4, cores // 4), 8)


def _trainers_per_gpu(machine: Host) -> int:
    """Compiling must leave the host enough memory, and the cores that feed the GPUs."""
    room = min(len(usable_cores()) / _PROCESS_CORES, machine.host_memory / _PROCESS_HOST_BYTES)
    return max(1, min(int(room / len(machine.gpus)), _MOST_PER_GPU))
