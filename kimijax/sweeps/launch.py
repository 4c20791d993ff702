"""Where runs are trained: the protocol, and subprocesses on this machine."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

_GUARD = Path(__file__).with_name("guard.py")
_SECONDS_TO_CHECKPOINT = 30
_SPEED_OF_A_CORE = 20e9
_SPEED_OF_AN_ACCELERATOR = 100e12


class Job(Protocol):
    def poll(self) -> int | None:
        """The exit code, or None while the job waits or runs."""

    def interrupt(self) -> None:
        """Ask the job to save its work and end."""

    def close(self) -> None:
        """Return once the job has ended, by force if need be."""


class Launcher(Protocol):
    workers: int
    """How many jobs may run at once."""
    speed: float
    """A rough guess at one job's FLOP/s, used until some have been measured."""

    def start(self, config: Path, folder: Path, log: Path) -> Job:
        """Start `kimijax train CONFIG --out FOLDER`, adding its output to `log`."""


class LocalJob:
    """A command that cannot outlive this process."""

    def __init__(self, command: Sequence[str], log: Path, cores: Sequence[int] = ()) -> None:
        guard = [sys.executable, "-I", "-S", str(_GUARD), ",".join(map(str, cores))]
        with log.open("ab") as output:
            # In a group of its own, Ctrl-C reaches the trainer once, through `interrupt`.
            self._guard = subprocess.Popen(
                [*guard, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def poll(self) -> int | None:
        return self._guard.poll()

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


class LocalLauncher:
    """One subprocess per run. On a CPU, each worker keeps to its own cores.

    Compiling uses one core, and a small model keeps few busy, so runs side by side finish
    sooner than the same runs in turn.
    """

    def __init__(self, workers: int | None = None) -> None:
        on_cpu = _trains_on_cpu()
        cores = _usable_cores()
        self.workers = workers or (default_workers(len(cores)) if on_cpu else 1)
        each = max(1, len(cores) // self.workers)
        self.speed = each * _SPEED_OF_A_CORE if on_cpu else _SPEED_OF_AN_ACCELERATOR
        pinned = on_cpu and 1 < self.workers <= len(cores) and sys.platform == "linux"
        # A quota limits time, not places: the system knows better which cores are free.
        pinned = pinned and len(cores) == len(os.sched_getaffinity(0))
        self._cores = [
            cores[slot * each : (slot + 1) * each] if pinned else [] for slot in range(self.workers)
        ]
        self._jobs: list[LocalJob | None] = [None] * self.workers

    def start(self, config: Path, folder: Path, log: Path) -> Job:
        slot = next(i for i, job in enumerate(self._jobs) if not job or job.poll() is not None)
        # With -P it imports what this process does, and not a stray `random.py` where it runs.
        trainer = [sys.executable, "-P", "-m", "kimijax", "train"]
        command = [*trainer, str(config.absolute()), "--out", str(folder.absolute())]
        job = self._jobs[slot] = LocalJob(command, log, self._cores[slot])
        return job


def default_workers(cores: int) -> int:
    """One per core on a laptop. Each takes a gigabyte or more, so larger machines get fewer."""
    return min(cores, max(4, cores // 4), 8)


def _usable_cores() -> list[int]:
    """The cores of this process, or as many of them as its container may keep busy."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return cores[: math.ceil(int(quota) / int(period))]
    return cores


def _trains_on_cpu() -> bool:
    """Ask another process, since this one would hold the accelerator from then on."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(probe, capture_output=True, text=True).stdout.split()[-1:] == ["cpu"]
