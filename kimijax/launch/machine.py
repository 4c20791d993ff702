"""The devices and cores of this machine, found without taking hold of any."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Importing kimijax.sharding first keeps JAX from trying a plugin whose hardware is absent.
_PROBE = """
import kimijax.sharding, jax, json
from kimijax.runtime.process import free_memory
devices = jax.local_devices()
kind = devices[0].device_kind
memory = min((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)
print(json.dumps([jax.default_backend(), len(devices), kind, memory, free_memory()]))
"""


@dataclass(frozen=True)
class Host:
    """The platform and devices that JAX finds on one machine. Both are None if it cannot start.

    Attributes:
        kind: an accelerator's name.
        memory, host_memory: the bytes that JAX may use on each accelerator, and those that are
            free on its host. Each is 0 if it is not known.
    """

    platform: str | None
    devices: int | None
    kind: str = ""
    memory: float = 0
    host_memory: float = 0

    @property
    def gpus(self) -> list[str]:
        """The GPUs as CUDA_VISIBLE_DEVICES names them: by number, or by UUID."""
        count = self.devices if self.platform == "gpu" and self.devices else 0
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return [name.strip() for name in visible.split(",")][:count]
        return [str(number) for number in range(count)]


def python_env() -> dict[str, str]:
    """Return the environment in which another Python imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def this_machine() -> Host:
    """Find the devices from another process, since this one would hold them from then on."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        forced = re.search(r"force_host_platform_device_count=(\d+)", os.getenv("XLA_FLAGS", ""))
        return Host("cpu", int(os.getenv("JAX_NUM_CPU_DEVICES") or (forced[1] if forced else 1)))
    env = python_env() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, env=env
    )
    if probe.returncode:
        return Host(None, None)
    return Host(*json.loads(re.findall(r'(?m)^\[".*\]$', probe.stdout)[-1]))


def usable_cores() -> list[int]:
    """Return this process's cores, or as many of them as its container may keep busy."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return cores[: math.ceil(int(quota) / int(period))]
    return cores
