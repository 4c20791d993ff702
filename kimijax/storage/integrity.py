"""Checksums and format versions of what kimijax stores, and whether a checkpoint is whole.

Older files have no checksums. Nothing here needs JAX.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pydantic
import xxhash

from kimijax.errors import DamagedError, UserError
from kimijax.storage.files import absolute, is_remote, to_json, write_atomic

CHECKSUMS = "checksums.json"
RESTORE = "Restore it from a copy."
SUMS_SUFFIX = ".sums"
_PAGE = 2**12  # The system reads this much anyway, so checking reads no more of the disk.

COMMIT_MARKER = "commit_success.txt"
_TRAIN_AGAIN = "Restore it from a copy, or train or import it again with another --out."
_UNCHECKED = "Remove that file, and the checkpoint opens with its chunks' own checksums."
# TensorStore's statuses that blame the machine or the network, and not what is stored.
_NO_ACCESS = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED"
    "|UNAVAILABLE"
)


def checksum(content: Any) -> str:
    """Hash bytes or a contiguous array with XXH3, which runs at the speed of memory."""
    return xxhash.xxh3_64_hexdigest(content)


def file_checksum(path: Path) -> str:
    found = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            found.update(block)
    return found.hexdigest()


def damaged(path: object, remedy: str = RESTORE) -> DamagedError:
    return DamagedError(f"{path} is damaged: it is not as kimijax wrote it. {remedy}")


def write_record(path: Path, record: Mapping[str, Any], *, version: int) -> None:
    """Write a JSON object with the version of its format. Its first entry checks the rest."""
    rest = to_json({"format_version": version, **record}, indent=2).removeprefix("{\n") + "\n"
    write_atomic(path, f'{{\n  "checksum": "{checksum(rest.encode())}",\n{rest}')


def read_record(path: Path, *, version: int, remedy: str = RESTORE) -> dict[str, Any]:
    """Read what `write_record` wrote, refusing damage and a format newer than `version`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}. Check the path.") from error
    if b"\r" in content:  # as Git checks files out on Windows
        content = content.replace(b"\r\n", b"\n")
    try:
        record = json.loads(content)
        is_intact = next(iter(record)) == "format_version"
        if "checksum" in record:
            is_intact = record.pop("checksum") == checksum(content.split(b"\n", 2)[2])
        found = int(record.pop("format_version"))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        is_intact = False
    if not is_intact:
        raise damaged(path, remedy)
    if found > version:
        raise UserError(
            f"{path} has format version {found}, and this kimijax reads up to {version}. "
            "Upgrade kimijax."
        )
    return dict(record)


class Record(pydantic.BaseModel, defer_build=True):
    """A subclass is the schema of one stored JSON file, for both its writer and its reader."""

    format_version: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        write_record(path, self.model_dump(by_alias=True), version=self.format_version)

    @classmethod
    def read(cls, path: Path, remedy: str = RESTORE) -> Self:
        try:
            return cls.model_validate(read_record(path, version=cls.format_version, remedy=remedy))
        except pydantic.ValidationError as error:
            raise damaged(path, remedy) from error


class _Checksums(Record):
    files: dict[str, str]


def seal(folder: Path, names: Iterable[str]) -> None:
    """Record the checksums of these files of a folder."""
    files = {name: file_checksum(folder / name) for name in sorted(set(names) - {CHECKSUMS})}
    _Checksums(files=files).write(folder / CHECKSUMS)


def sealed(folder: Path, remedy: str = RESTORE) -> dict[str, str]:
    """Return the checksums that `seal` recorded, by file name."""
    return _Checksums.read(path, remedy).files if (path := folder / CHECKSUMS).exists() else {}


def verify(folder: Path, names: Iterable[str] | None = None, remedy: str = RESTORE) -> None:
    """Refuse a sealed folder in which one of these files, or else any, has changed or gone."""
    expected = sealed(folder, remedy)
    for name in expected if names is None else filter(expected.__contains__, names):
        if not (file := folder / name).exists() or file_checksum(file) != expected[name]:
            raise damaged(file, remedy)


def write_sums(path: Path) -> None:
    """Flush a finished file to the disk, and write a checksum of each of its pages beside it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        pages = iter(lambda: file.read(_PAGE), b"")
        sums = np.fromiter(map(xxhash.xxh3_64_intdigest, pages), "<u8")
    write_atomic(path.with_suffix(SUMS_SUFFIX), sums.tobytes())


class CheckedArray:
    """A memory-mapped array, whose pages are checked on first use if the file has checksums."""

    def __init__(self, path: Path, dtype: np.typing.DTypeLike, remedy: str) -> None:
        sums_file = path.with_suffix(SUMS_SUFFIX)
        self._name, self._remedy = f"{path}, or {sums_file.name} beside it,", remedy
        content = _mapped(path)
        self._itemsize, self._bytes = np.dtype(dtype).itemsize, content.data
        pages = -(-len(content) // _PAGE)
        self._unchecked = bytearray(pages)
        if len(content) % self._itemsize:
            raise damaged(path, remedy)
        self._array = content.view(dtype)
        if sums_file.exists():
            if len(sums := _mapped(sums_file)) != 8 * pages:
                raise damaged(self._name, remedy)
            self._sums, self._unchecked = sums.view("<u8"), bytearray(b"\1") * pages

    def __len__(self) -> int:
        return len(self._array)

    def read(self, start: int, stop: int) -> np.ndarray:
        page, end = start * self._itemsize // _PAGE, -(-stop * self._itemsize // _PAGE)
        while (page := self._unchecked.find(1, page, end)) >= 0:
            content = self._bytes[page * _PAGE : (page + 1) * _PAGE]
            if xxhash.xxh3_64_intdigest(content) != self._sums.item(page):
                raise damaged(self._name, self._remedy)
            self._unchecked[page] = 0
        return self._array[start:stop]


def _mapped(path: Path) -> np.ndarray:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def steps_in(folder: Path) -> list[int]:
    """List the steps that have a complete checkpoint, oldest first."""
    return sorted(int(entry.name) for entry in folder.glob("*") if is_complete(entry))


def is_complete(step: Path) -> bool:
    """Return whether a save finished. An imported step 0 has no commit marker: run.json serves."""
    if not step.name.isdigit():
        return False
    return not is_remote(step) or step.name == "0" or (step / COMMIT_MARKER).exists()


@contextlib.contextmanager
def reading(item: Path) -> Iterator[None]:
    """Explain a failure to read an item. Orbax reports damage in any way, even as `Exception`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | MemoryError) or type(error).__name__ == "JaxRuntimeError":
            raise
        cause = error.__cause__ or error
        if _NO_ACCESS.search(str(cause)) or isinstance(cause, PermissionError | ConnectionError):
            raise UserError(
                f"{item} cannot be read now: {str(cause)[:300]}\nCheck the access, and try again."
            ) from error
        raise damaged(item, _TRAIN_AGAIN) from error


def verify_item(item: Path) -> None:
    names = sealed(item.parent, _UNCHECKED)
    verify(item.parent, [n for n in names if n.startswith(f"{item.name}/")], _TRAIN_AGAIN)


def read_progress(step: Path) -> dict[str, Any]:
    """Read the seconds trained so far, and the objective's state."""
    with reading(path := absolute(step / "progress")):
        verify_item(path)
        return dict(json.loads((path / "metadata").read_bytes()))
