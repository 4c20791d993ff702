"""What this machine offers a trainer, found without taking any of it."""

import contextlib
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jax

# Importing the kernels first keeps JAX from trying a plugin whose hardware is absent.
_PROBE = "import pallas_kernels, jax; print(jax.default_backend(), jax.local_device_count())"


@dataclass(frozen=True)
class Machine:
    """Both are None if JAX cannot start here. The trainers' logs will then say why."""

    platform: str | None
    devices: int | None

    @property
    def gpus(self) -> list[str]:
        """As CUDA_VISIBLE_DEVICES names them: by number, or by the UUID of a GPU or a MIG slice."""
        count = self.devices if self.platform == "gpu" and self.devices else 0
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return [name.strip() for name in visible.split(",")][:count]
        return [str(number) for number in range(count)]


def this_machine() -> Machine:
    """Ask another process, since this one would hold the accelerators from then on."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return Machine("cpu", jax.local_device_count())
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, env=env
    )
    if probe.returncode:
        return Machine(None, None)
    platform, devices = probe.stdout.split()[-2:]
    return Machine(platform, int(devices))


def usable_cores() -> list[int]:
    """The cores of this process, or as many of them as its container may keep busy."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return cores[: math.ceil(int(quota) / int(period))]
    return cores
