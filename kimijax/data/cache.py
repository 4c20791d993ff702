"""Folders of derived data, each built once."""

from collections.abc import Callable
from pathlib import Path

import filelock

from kimijax.config import digest
from kimijax.files import atomic_folder, cache_dir


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """A folder of the cache. One process builds it while the others wait."""
    folder = cache_dir() / kind / digest(key)
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic_folder(folder) as scratch:
                build(scratch)
    return folder
