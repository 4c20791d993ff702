"""Keeping the cache within its size limit, by evicting the least recently used entries."""

import contextlib
import functools
import math
import os
import shutil
import threading
import time
from pathlib import Path

from kimijax.errors import UserError
from kimijax.storage.files import cache_dir
from kimijax.storage.integrity import CHECKSUMS

DEFAULT_GB = 50
IN_USE_SECONDS = 3600
"""An entry used this recently is never evicted. Each process renews those that it uses."""

_HASH = "[0-9a-f]" * 12
# The cache may have been put among a user's files, so only what kimijax makes is recognized.
_ENTRIES = (f"shards/{_HASH}", f"tokenizers/{_HASH}", f"*/.{_HASH}.*.partial", "compiled/*-cache")
_LARGE = 2**26
_in_use: set[Path] = set()


def keep(entry: Path) -> None:
    """Mark an entry as in use for as long as this process lives."""
    _in_use.add(entry)
    _touch(entry)
    _start_renewing(os.getpid())


def trim_after(built: Path) -> None:
    """Trim after an entry is built. That takes time, so small ones trim only once per process."""
    if _size(built) > _LARGE:
        trim()
    else:
        trim_once(cache_dir())


def trim() -> None:
    found = {record.parent for record in cache_dir().glob(f"*/{_HASH}/{CHECKSUMS}")}
    found.update(*map(cache_dir().glob, _ENTRIES))
    entries = sorted((_last_used(entry), _size(entry), entry) for entry in found)
    excess = sum(size for _, size, _ in entries) - _limit()
    for used, size, entry in entries:
        if excess <= 0 or used > time.time() - IN_USE_SECONDS:
            return
        excess -= size
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if entry.is_file():
                entry.unlink()
            else:  # Renamed first, so that a kill leaves no half of it under its name.
                gone = entry.with_name(f".{entry.name.strip('.')[:12]}.removed.partial")
                shutil.rmtree(entry.rename(gone))


@functools.cache
def trim_once(folder: Path) -> None:
    trim()


def _limit() -> float:
    given = os.environ.get("KIMIJAX_CACHE_GB", DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if not math.isnan(size := float(given)):
            return size * 1e9
    raise UserError(f"KIMIJAX_CACHE_GB is {given!r}. Set it to a number of gigabytes.")


def _statuses(entry: Path) -> list[os.stat_result]:
    try:
        return [each.stat() for each in (entry, *(entry.iterdir() if entry.is_dir() else ()))]
    except OSError:
        return []


def _size(entry: Path) -> int:
    return sum(status.st_size for status in _statuses(entry))


def _last_used(entry: Path) -> float:
    """Return when an entry was last used. For a compiled program, only the access time shows."""
    statuses = _statuses(entry)
    read = [status.st_atime for status in statuses if entry.is_file()]
    return max([*read, *(status.st_mtime for status in statuses)], default=math.inf)


def _touch(entry: Path) -> None:
    with contextlib.suppress(OSError):  # It is not built yet, or the cache is read-only.
        os.utime(entry)


@functools.cache
def _start_renewing(process: int) -> None:
    def renew() -> None:
        while True:
            time.sleep(IN_USE_SECONDS / 6)
            for entry in list(_in_use):
                _touch(entry)

    threading.Thread(target=renew, name="cache", daemon=True).start()
