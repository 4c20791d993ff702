"""The cache: folders of derived data, each built once, and built again if it is damaged."""

import contextlib
import contextvars
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from kimijax.config.base import digest
from kimijax.errors import DamagedError
from kimijax.storage import eviction
from kimijax.storage.files import atomic_folder, cache_dir, write_atomic
from kimijax.storage.integrity import SUMS_SUFFIX, seal, verify

logger = logging.getLogger(__name__)

_VALUE = "value.json"
_elsewhere: contextvars.ContextVar[Path | None] = contextvars.ContextVar("cache", default=None)


def cached(kind: str, key: object, build: Callable[[Path], None], *, resumes: bool = False) -> Path:
    """Return the cache's folder for a key. One process builds it while any others wait.

    Its files are verified here, except those that a `CheckedArray` verifies as it reads them. A
    build that `resumes` is given what an interrupted one left.
    """
    folder = (_elsewhere.get() or cache_dir()) / kind / digest(key)
    eviction.keep(folder)
    if _is_intact(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_intact(folder):
            if folder.exists():
                logger.info("%s is damaged, so it is built again.", folder)
                shutil.rmtree(folder)
            with atomic_folder(folder, folder.name if resumes else None) as scratch:
                build(scratch)
                files = filter(Path.is_file, scratch.glob("[!.]*"))
                seal(scratch, [f.name for f in files if not f.with_suffix(SUMS_SUFFIX).exists()])
            eviction.trim_after(folder)
    return folder


def cached_json(kind: str, key: object, compute: Callable[[], Any]) -> Any:
    """Return a JSON value that is computed only once for a key."""
    folder = cached(
        kind, ["json", key], lambda out: write_atomic(out / _VALUE, json.dumps(compute()))
    )
    return json.loads((folder / _VALUE).read_text())


@contextlib.contextmanager
def cache_in(folder: Path) -> Iterator[None]:
    """Use another folder as the cache, for work that is too large for a home folder's disk."""
    before = _elsewhere.set(folder)
    try:
        yield
    finally:
        _elsewhere.reset(before)


def remedy_for(folder: Path) -> str:
    """Return the advice for damage that shows only while a cached folder is read."""
    return f"Delete {folder}, which is a cache, and repeat the command."


def _is_intact(folder: Path) -> bool:
    try:
        verify(folder)
    except DamagedError:
        return False
    return folder.exists()
