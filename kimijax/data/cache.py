"""Folders of derived data, each built once, and built again if it is damaged."""

import contextlib
import contextvars
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from kimijax.config.base import digest
from kimijax.data import checked
from kimijax.errors import DamagedError
from kimijax.storage import eviction
from kimijax.storage.files import atomic_folder, cache_dir
from kimijax.storage.integrity import seal, verify

logger = logging.getLogger(__name__)

_elsewhere: contextvars.ContextVar[Path | None] = contextvars.ContextVar("cache", default=None)


def cached(kind: str, key: object, build: Callable[[Path], None], *, resumes: bool = False) -> Path:
    """A folder of the cache. One process builds it while the others wait.

    Its files are checked here, except those with sums of their own: see `CheckedArray`. A build
    that `resumes` is given what an interrupted one left.
    """
    folder = (_elsewhere.get() or cache_dir()) / kind / digest(key)
    eviction.keep(folder)
    if _is_sound(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_sound(folder):
            if folder.exists():
                logger.info("%s is damaged, so it is built again.", folder)
                shutil.rmtree(folder)
            with atomic_folder(folder, folder.name if resumes else None) as scratch:
                build(scratch)
                small = (file for file in scratch.glob("[!.]*") if not _has_sums(file))
                seal(scratch, [file.name for file in small if file.is_file()])
            eviction.trim_after(folder)
    return folder


@contextlib.contextmanager
def cache_in(folder: Path) -> Iterator[None]:
    """Build there for a while, for work that is too large for the disk of a home folder."""
    before = _elsewhere.set(folder)
    try:
        yield
    finally:
        _elsewhere.reset(before)


def remedy_for(folder: Path) -> str:
    """What to do about damage that shows only while a cached folder is read."""
    return f"Delete {folder}, which is a cache, and repeat the command."


def _has_sums(file: Path) -> bool:
    return file.with_suffix(checked.SUFFIX).exists()


def _is_sound(folder: Path) -> bool:
    try:
        verify(folder)
    except DamagedError:
        return False
    return folder.exists()
