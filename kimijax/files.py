"""Reading and writing files so that nothing is lost: atomic writes, locks and format versions."""

import codecs
import contextlib
import glob
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from kimijax.errors import UserError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def cache_dir() -> Path:
    """Where token shards and compiled programs are kept. Safe to delete between runs."""
    if chosen := os.environ.get("KIMIJAX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kimijax"


def encoding_of(head: bytes) -> str:
    """The codec that a file's first bytes announce; UTF-8 if they announce none."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
    return next(marked, "utf-8-sig")


def read_text(path: Path) -> str:
    """A small text file, however an editor or a spreadsheet saved it, with plain newlines."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from error
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace a file in one step: a reader, or a crash, sees the old content or the new."""
    scratch = _scratch_beside(path)
    try:
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_vacant(folder: Path) -> bool:
    """Whether a folder is absent or holds nothing but hidden files."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir())


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` only if the block finishes. Never overwrites.

    It first frees the disk of what killed attempts at the same path left behind.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists and is not empty. Choose another with --out.")
    path = path.resolve()
    for lock in list(path.parent.glob(f".{glob.escape(path.name)}.????????.partial/.lock")):
        with contextlib.suppress(UserError), exclusive(lock.parent):  # its writer may be alive
            shutil.rmtree(lock.parent, ignore_errors=True)
    scratch = _scratch_beside(path)
    try:
        with exclusive(scratch):
            yield scratch
        (scratch / ".lock").unlink(missing_ok=True)
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder against other processes. The lock ends with the process, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"{folder} is in use by another process. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: arrays become lists, paths strings, and NaN and infinities null."""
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
    return str(value) if isinstance(value, Path) else value


def write_record(path: Path, record: Mapping[str, Any], *, version: int) -> None:
    """Write a JSON object, stamped with the version of its format."""
    write_atomic(path, to_json({"format_version": version, **record}, indent=2) + "\n")


def read_record(path: Path, *, version: int) -> dict[str, Any]:
    """Read what `write_record` wrote, refusing a format newer than `version`."""
    try:
        record = json.loads(read_text(path))
        found = int(record.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged or was not written by kimijax. Restore it from a copy."
        ) from error
    if found > version:
        raise UserError(
            f"{path} has format version {found}, and this kimijax reads up to {version}. "
            "Upgrade kimijax."
        )
    return record
