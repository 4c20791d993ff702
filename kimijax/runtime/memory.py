"""How much memory is left."""

import contextlib
from pathlib import Path

import psutil


def free_memory() -> float:
    """Return the free bytes, within the limit of a container or a scheduler's job."""
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
            for folder in (own, *own.parents):
                for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
                    if file.is_file() and (limit := file.read_text().strip()).isdigit():
                        limits.append(int(limit))
    return min(limits)
