"""Small records on disk that hold for one kind of device, one compiler and these very kernels."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax


def versions(device: jax.Device) -> dict[str, str]:
    """All the software that decides what a kernel computes."""
    found = {"kernels": _source_digest(), "runtime": device.client.platform_version}
    for package in ("jax", "jaxlib", "libtpu", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def folder(device: jax.Device) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kimijax"
    root = Path(os.environ.get("KIMIJAX_CACHE") or cache).expanduser()
    kind = re.sub(r"\W+", "-", device.device_kind.lower())
    return root / "kernels" / f"{kind}-{digest(versions(device))}"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def read(path: Path) -> dict[str, Any]:
    """A record that is missing or damaged is empty."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    return {}


def write(path: Path, record: dict[str, Any]) -> bool:
    """Replace a record in one step. A cache that cannot be written must not stop the work."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=2))
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


@contextlib.contextmanager
def turn(path: Path) -> Iterator[bool]:
    """Wait until no other live process works on a record. False if the disk has no locks."""
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
            locked = True
        except (ImportError, OSError):
            locked = False
        yield locked


@functools.cache
def _source_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
