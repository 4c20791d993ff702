"""Folders of derived data, each built once, and built again if it is damaged."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from kimijax.config import digest
from kimijax.data import checked
from kimijax.errors import DamagedError
from kimijax.files import atomic_folder, cache_dir
from kimijax.integrity import seal, verify

logger = logging.getLogger(__name__)


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """A folder of the cache. One process builds it while the others wait.

    Its files are checked here, except those with sums of their own: see `CheckedArray`.
    """
    folder = cache_dir() / kind / digest(key)
    if _is_sound(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_sound(folder):
            if folder.exists():
                logger.info("%s is damaged, so it is built again.", folder)
                shutil.rmtree(folder)
            with atomic_folder(folder) as scratch:
                build(scratch)
                small = (file for file in scratch.glob("[!.]*") if not _has_sums(file))
                seal(scratch, [file.name for file in small if file.is_file()])
    return folder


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
