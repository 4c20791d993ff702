"""The libraries and the hardware that a run was trained with."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import platform
import re
import subprocess
from pathlib import Path

import jax

from kimijax.runs.schema import RunRecord

logger = logging.getLogger(__name__)

_LIBRARIES = ("kimijax", "jax", "jaxlib", "flax", "optax", "numpy", "tokenizers", "grain")
_BACK_ENDS = {"gpu": ("jax-cuda12-plugin", "jax-cuda13-plugin"), "tpu": ("libtpu",)}
_THEN = ", then "


def with_provenance(record: RunRecord, earlier: RunRecord | None = None) -> RunRecord:
    """Fill in today's, after those of an earlier run from whose checkpoint this one resumes."""
    device, found = jax.devices()[0], {"python": platform.python_version()}
    for name in (*_LIBRARIES, *_BACK_ENDS.get(device.platform, ())):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    found["hardware"] = _processor() if device.platform == "cpu" else device.device_kind
    if earlier:
        found = _joined(earlier.versions | {"hardware": earlier.hardware or "unknown"}, found)
    hardware = found.pop("hardware")
    return dataclasses.replace(record, versions=found, hardware=hardware)


def _joined(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    joined, changes = dict(old), []
    for name, now in new.items():
        if (last := joined.setdefault(name, "unknown").rpartition(_THEN)[2]) != now:
            joined[name] += _THEN + now
            changes += [f"{name} was {last} and is now {now}"] * (last != "unknown")
    if changes:
        logger.info("Since the checkpoint, %s. The record keeps both.", "; ".join(changes))
    return joined


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if platform.system() == "Darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1].strip()
    return platform.processor() or platform.machine()
