"""Reads CSV, TSV and JSON Lines, as people save them, into a header and rows of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimijax.errors import Limit, UserError
from kimijax.storage.text import read_text

ROWS = Limit(
    "Rows in a fit",
    100_000,
    "Export only the last row of each run, or only the runs of one experiment.",
)
CELLS = Limit("Cells in a table of results", 2**23, "Export fewer columns.")

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_RULE = re.compile(r"[-:]{3,}")
_COMMENT = re.compile(r"(?m)^[ \t]*(#|//).*")

Line = tuple[int, list[str]]
"""A line is its number in the file, and its cells."""


@dataclass(frozen=True)
class Cells:
    header: list[str]
    rows: list[Line]
    commented: list[int]
    """The line numbers of the rows that are commented out."""
    separator: str | None = None


def read_cells(path: Path, recognised: Callable[[Sequence[str]], int]) -> Cells:
    """Read a file, taking the early row with the most `recognised` names as its header."""
    text = read_text(path)
    if text.startswith(("PK\x03\x04", "PAR1")) or "\0" in text:
        raise UserError(f"{path} is not text. Save the table as CSV, TSV or JSON Lines.")
    if not text.strip():
        raise UserError(f"{path} is empty. It needs a header row and a row for each run.")
    text = re.sub(r"(?m)^```\w*$", "", _INVISIBLE.sub("", text))
    if re.match(r"(\s|(#|//).*\n)*(\{|\[(\s|(#|//).*\n)*[{\]])", text):
        return _json_cells(path, text)
    return _delimited_cells(path, text, recognised)


def _delimited_cells(path: Path, text: str, recognised: Callable[[Sequence[str]], int]) -> Cells:
    head = "\n".join(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    candidates = [
        ((recognised(cells), sum(map(bool, cells)), -number), separator, number, cells)
        for separator in _SEPARATORS
        for number, cells in _split(path, head, separator)
    ]
    if not candidates:
        raise UserError(f"{path} has no header in its first {_HEADER_WITHIN} lines. Add one.")
    _, separator, start, header = max(candidates)
    rows, commented = [], []
    for number, cells in _split(path, text, separator):
        if number <= start or cells == header or _RULE.fullmatch("".join(cells)):
            continue
        if cells[0].startswith("#"):
            commented += [number] if any(cells[1:]) else []
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around any value that holds {separator!r}."
            )
        rows.append((number, cells + [""] * (len(header) - len(cells))))
        ROWS.check(len(rows), path)
        CELLS.check(len(header) * len(rows), path)
    return Cells(header, rows, commented, separator)


def _split(path: Path, text: str, separator: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [_clean(cell.strip()) for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Close every quote.") from None


def _clean(cell: str) -> str:
    """Undo what spreadsheets add, and the apostrophe that keeps text from being a formula."""
    if not cell.startswith(("'", "=")):
        return cell
    return re.sub(r"^'(?=[-+=@])", "", re.sub(r'^="(.*)"$', r"\1", cell))


def _json_cells(path: Path, text: str) -> Cells:
    records: list[tuple[int, dict[str, str]]] = []
    lines = enumerate(text.split("\n"), start=1)
    commented = [number for number, line in lines if re.match(r"\s*(#|//)\s*\{", line)]
    text = _COMMENT.sub("", text)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    end, number, counted = 0, 1, 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, start), start
        try:
            record, end = decoder.raw_decode(text, start)
            flat = _flatten(record) if isinstance(record, dict) else None
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or remove it."
            ) from None
        except (ValueError, RecursionError):
            flat = None
        if flat is None:
            raise UserError(f'{path}, line {number}: write each run as {{"loss": 2.5, ...}}.')
        records.append((number, flat))
        ROWS.check(len(records), path)
    header = list(dict.fromkeys(key for _, record in records for key in record))
    CELLS.check(len(header) * len(records), path)
    rows = [(number, [record.get(key, "") for key in header]) for number, record in records]
    return Cells(header, rows, commented)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[(prefix + key).lower()] = "" if value is None else str(value).strip()
    return flat
