"""Checksums on what kimijax stores. What was stored without one is read as it is."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from kimijax.errors import DamagedError, UserError
from kimijax.storage.files import to_json, write_atomic

CHECKSUMS = "checksums.json"
RESTORE = "Restore it from a copy."
_VERSION = 1


def checksum(content: Any) -> str:
    """Of bytes or of a contiguous array. XXH3 runs at the speed of memory."""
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
        sound = next(iter(record)) == "format_version"
        if "checksum" in record:
            sound = record.pop("checksum") == checksum(content.split(b"\n", 2)[2])
        found = int(record.pop("format_version"))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        sound = False
    if not sound:
        raise damaged(path, remedy)
    if found > version:
        raise UserError(
            f"{path} has format version {found}, and this kimijax reads up to {version}. "
            "Upgrade kimijax."
        )
    return dict(record)


def seal(folder: Path, names: Iterable[str] | None = None) -> None:
    """Record the checksums of these files of a folder, or else of all that it holds."""
    if names is None:
        found = (file for file in folder.rglob("[!.]*") if file.is_file())
        names = (file.relative_to(folder).as_posix() for file in found)
    files = {name: file_checksum(folder / name) for name in sorted(set(names) - {CHECKSUMS})}
    write_record(folder / CHECKSUMS, {"files": files}, version=_VERSION)


def sealed(folder: Path, remedy: str = RESTORE) -> dict[str, str]:
    """The checksums that `seal` recorded, for a reader that checks the bytes it reads anyway."""
    if not (path := folder / CHECKSUMS).exists():
        return {}
    return dict(read_record(path, version=_VERSION, remedy=remedy)["files"])


def verify(folder: Path, names: Iterable[str] | None = None, remedy: str = RESTORE) -> None:
    """Refuse a sealed folder in which one of these files, or else any, has changed or gone."""
    expected = sealed(folder, remedy)
    for name in expected if names is None else filter(expected.__contains__, names):
        if not (file := folder / name).exists() or file_checksum(file) != expected[name]:
            raise damaged(file, remedy)
