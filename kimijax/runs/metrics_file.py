"""Writing and reading metrics.jsonl.

It holds plain rows, for users' own tools. A spare copy gives each row a checksum.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kimijax.errors import warn_once
from kimijax.storage.files import to_json, write_atomic
from kimijax.storage.integrity import checksum
from kimijax.storage.text import decode

METRICS, _SPARE_METRICS = "metrics.jsonl", "spare/metrics.txt"


def warn_of_spare(file: Path, spare: Path, advice: str = "Copy that over it.") -> None:
    problem = f"{file} is not as kimijax wrote it, so {spare} is read in its place."
    warn_once(f"warning: {problem} {advice}")


def _plain(line: bytes) -> bytes:
    return line + b"\n"


def _checked(line: bytes) -> bytes:
    return b"%s %s\n" % (checksum(line).encode(), line)


class JsonLines(contextlib.ExitStack):
    """Appends to both files, starting from the rows that led to the restored checkpoint."""

    def __init__(self, folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        super().__init__()
        lines = [to_json(row).encode() for row in rows]
        self._files = []
        for name, frame in ((_SPARE_METRICS, _checked), (METRICS, _plain)):
            write_atomic(folder / name, b"".join(map(frame, lines)))
            self._files.append((self.enter_context((folder / name).open("ab")), frame))

    def write(self, row: Mapping[str, Any]) -> None:
        line = to_json(row).encode()
        for file, frame in self._files:
            file.write(frame(line))
            file.flush()

    def sync(self) -> None:
        """Make sure that no power cut leaves a checkpoint without its rows."""
        for file, _ in self._files:
            os.fsync(file.fileno())


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """Read every complete row. Damage to one of the two files loses nothing."""
    plain, spare = (_whole_lines(folder / name) for name in (METRICS, _SPARE_METRICS))
    sound = _sound_lines(spare)
    if sound is None or plain.startswith(sound):
        return _parse(plain, folder / METRICS)
    if not sound.startswith(plain):
        warn_of_spare(
            folder / METRICS, folder / _SPARE_METRICS, "A row there follows its checksum."
        )
    return _parse(sound, folder / _SPARE_METRICS)


def _whole_lines(file: Path) -> bytes:
    content = file.read_bytes() if file.exists() else b""
    return content[: content.rfind(b"\n") + 1]


def _sound_lines(spare: bytes) -> bytes | None:
    """Return what the plain file should hold, unless the spare one is damaged."""
    lines = []
    for entry in spare.splitlines():
        expected, _, line = entry.partition(b" ")
        if checksum(line).encode() != expected:
            return None
        lines.append(line)
    return b"".join(map(_plain, lines))


def _parse(content: bytes, file: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(decode(content, file).split("\n"), 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip():
            warn_once(f"warning: {file}, line {number}: not a row of metrics. It is left out.")
    return rows
