"""Paths, atomic writes and locks, which keep a crash or a second process from losing data."""

import contextlib
import glob
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import filelock

from kimijax.errors import UserError, require

LOCK = ".lock"


def is_url(path: str | Path) -> bool:
    return bool(re.match(r"\w\w+://", str(path)))


def is_remote(path: str | Path) -> bool:
    """Return whether the path is in a Google Cloud Storage bucket."""
    return str(path).startswith("gs://")


def as_path(path: str | Path) -> Path:
    """Return a local path, or etils' path for gs://, from which `Path` would drop a slash."""
    if not is_url(path):
        return Path(path).expanduser()
    if not re.match(r"gs://\w", str(path)):
        raise UserError(f"{path}: give a local path, or one that begins with gs://BUCKET.")
    require("gcsfs", extra="gcs", purpose=str(path))
    import fsspec.config
    from etils import epath

    # By default, listings are remembered, and would miss what other processes write.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(path))


def local_path(path: str | Path, what: str) -> Path:
    """Return the path of something that a bucket cannot hold, or refuse a URL."""
    if is_url(path):
        raise UserError(f"{path}: {what} must be on a file system. Give a local or shared path.")
    return Path(path).expanduser()


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def cache_dir() -> Path:
    """Return the folder of token shards and compiled programs. It can be deleted between runs."""
    if chosen := os.environ.get("KIMIJAX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kimijax"


def free_bytes(folder: Path) -> float:
    """Return the free space of a folder's disk, or infinity if it has no known limit."""
    return math.inf if is_remote(folder) else shutil.disk_usage(folder).free or math.inf


def _scratch_beside(path: Path, job: str | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{(job or uuid.uuid4().hex)[:8]}.partial")


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace a file in one step: a reader, or a crash, sees the old content or the new."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    scratch = _scratch_beside(path)
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomic(path, to_json(content, indent=2) + "\n")


def is_vacant(folder: Path) -> bool:
    """Return whether a folder is absent or holds nothing but hidden files."""
    if not folder.exists():
        return True
    if not folder.is_dir():
        return False
    visible = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    # In a bucket, a folder that was made by hand lists itself.
    return all(is_remote(entry) and not entry.exists() for entry in visible)


@contextlib.contextmanager
def atomic_folder(path: Path, job: str | None = None) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only if the block finishes. It never overwrites.

    What killed attempts at the same path left behind is removed first. With `job`, a hash of the
    work, an interrupted attempt is kept instead, and the next attempt at that work continues it.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists and is not empty. Choose another with --out.")
    path = path.resolve()
    scratch = _scratch_beside(path, job)
    locks = path.parent.glob(f".{glob.escape(path.name)}.????????.partial/{LOCK}")
    for other in {lock.parent for lock in locks} - {scratch}:
        with contextlib.suppress(UserError), exclusive(other):  # its writer may be alive
            shutil.rmtree(other, ignore_errors=True)
    with exclusive(scratch):
        try:
            yield scratch
            (scratch / LOCK).unlink(missing_ok=True)
            scratch.replace(path)
        except BaseException as error:
            if job is None or isinstance(error, UserError):
                shutil.rmtree(scratch, ignore_errors=True)
            raise


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes. The lock ends with the process, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise in_use(folder) from None
    with lock:
        yield


def in_use(folder: Path) -> UserError:
    return UserError(
        f"{folder} is in use by another process. Wait for it, or choose another --out."
    )


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON: arrays become lists, paths strings, and NaN and infinities null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, os.PathLike) else value
