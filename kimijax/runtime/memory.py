"""How much memory is left."""

import contextlib
import math
import os
import re
from pathlib import Path


def free_memory() -> float:
    """In bytes, within the limit of a container or a scheduler's job."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError):
        available = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        limits += [1024 * int(size) for size in available]
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
            for folder in (own, *own.parents):
                for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
                    if file.is_file() and (limit := file.read_text().strip()).isdigit():
                        limits.append(int(limit))
    return min(limits)
