"""Launches runs as subprocesses of this machine, side by side on its cores or its GPUs."""

import collections
import contextlib
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from kimijax.errors import UserError
from kimijax.launch import trainer
from kimijax.launch.base import CORE_FLOPS, Allocation, Clock, LaunchConfig, Launcher, Request
from kimijax.launch.slurm.queue import Queue

# Importing kimijax.sharding first keeps JAX from trying a plugin whose hardware is absent.
_PROBE = "import kimijax.sharding, jax; print(jax.default_backend(), jax.local_device_count())"
_GUARD = Path(__file__).with_name("guard.py")
_SECONDS_TO_SAVE = 30


@dataclass(frozen=True)
class Machine:
    """The platform and devices that JAX finds here. Both are None if it cannot start."""

    platform: str | None
    devices: int | None

    @property
    def gpus(self) -> list[str]:
        """The GPUs as CUDA_VISIBLE_DEVICES names them: by number, or by UUID."""
        count = self.devices if self.platform == "gpu" and self.devices else 0
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return [name.strip() for name in visible.split(",")][:count]
        return [str(number) for number in range(count)]


def this_machine() -> Machine:
    """Find the devices from another process, since this one would hold them from then on."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        forced = re.search(r"force_host_platform_device_count=(\d+)", os.getenv("XLA_FLAGS", ""))
        return Machine("cpu", int(os.getenv("JAX_NUM_CPU_DEVICES") or (forced[1] if forced else 1)))
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, env=env
    )
    if probe.returncode:
        return Machine(None, None)
    platform, devices = probe.stdout.split()[-2:]
    return Machine(platform, int(devices))


def usable_cores() -> list[int]:
    """Return this process's cores, or as many of them as its container may keep busy."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return cores[: math.ceil(int(quota) / int(period))]
    return cores


class LocalConfig(LaunchConfig):
    """The settings for this machine. A run gets `gpus`, or else as many as its `mesh` asks for."""

    kind: str = "local"
    gpus: PositiveInt | None = None

    def build(
        self, sizes: Mapping[str, int], out: Path, clock: Clock, workers: int | None
    ) -> Launcher:
        gpus = {rung: config.gpus for rung, config in self.by_rung(sizes).items()}
        return LocalLauncher(Queue(out, clock), gpus, workers)


class LocalJob(trainer.Job):
    """A local job is a command that cannot outlive this process."""

    def __init__(
        self, command: list[str], log: Path, cores: Sequence[int] = (), **env: str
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
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env},
            )

    def poll(self) -> str | None:
        if self._guard.poll() is None:
            return None
        return trainer.explain(self._guard.returncode, self._log, "try --set workers=1")

    def interrupt(self) -> None:
        assert self._guard.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._guard.stdin.fileno(), b"!")

    def close(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.wait(_SECONDS_TO_SAVE)
        finally:
            self._guard.communicate()


class LocalLauncher(Launcher):
    """A pool of slots: one for each GPU, one for each share of the cores, or a whole TPU host.

    With more workers than GPUs, runs share them. On a CPU, runs finish sooner side by side than in
    turn, since compiling uses one core and a small model keeps few busy.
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
        self._held: dict[LocalJob, list[int]] = {}
        if self._gpus:
            self.workers = workers or len(self._gpus)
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

    def start(self, ready: Mapping[Path, Request], most: int) -> Iterator[tuple[Path, LocalJob]]:
        self._held = {job: slots for job, slots in self._held.items() if job.poll() is None}
        limit = len(self._held) + most
        for run, request in ready.items():
            load = collections.Counter(slot for slots in self._held.values() for slot in slots)
            free = [slot for slot in range(len(self._slots)) if load[slot] < self._runs_per_slot]
            if len(self._held) >= limit or len(free) < (count := self._slots_for(request)):
                continue
            slots, env = sorted(free, key=load.__getitem__)[:count], {}
            if self._gpus:
                env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[slot] for slot in slots)
            if self._gpus and self._runs_per_slot > 1:  # The first would take most of the memory.
                env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            cores = self._slots[slots[0]]
            job = LocalJob(trainer.command(run), trainer.log_file(run), cores, **env)
            self._held[job] = slots
            yield run, job


def default_workers(cores: int) -> int:
    """Return one worker per core on a laptop. Each takes a gigabyte, so servers get fewer."""
    return min(cores, max(4, cores // 4), 8)
