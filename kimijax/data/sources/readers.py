"""Reading the documents and records of one file: text, JSON, CSV or Parquet."""

import contextlib
import csv
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

from kimijax.errors import Limit, UserError, require, suggest
from kimijax.storage.text import LINE_CHARACTERS, NotTextError, decode, read_chunks, read_lines

MAX_DOCUMENT = 2**20
"""A document of more characters is cut into several, which bounds memory."""

ARRAY_CHARACTERS = Limit(
    "Characters in a JSON array of records", 2**27, "Write one object per line: jq -c '.[]'"
)

CORPUS_RECORD = "kimijax-corpus.json"
"""This file marks a prepared folder."""

JSON = {".jsonl", ".ndjson", ".json"}
TABLES = {".csv", ".tsv"}
DOUBTFUL = {".json", *TABLES}
"""Many files of these formats hold settings or results, and not records."""
CONTAINERS = {".arc", ".ipynb", ".mbox", ".rtf", ".warc", ".wat", ".wet"}
"""These formats are text, but much of it is markup around their documents."""
BINARY = {".arrow", ".docx", ".pdf", ".tar", ".tgz", ".xlsx", ".zip"}
_COMPRESSED = {".bz2", ".dz", ".gz", ".xz", ".zst", ".zstd"}
_ASIDE = re.compile(r"(?m)^[^\S\n]*($|(#|//|```).*)")  # a blank line, a comment or a fence

SEPARATORS = ",\t;|"
HEADER_WITHIN = 50
"""A table's header is looked for in this many lines, as titles and notes may precede it."""
_NAME = re.compile(r"[^\W\d][\w .()-]{0,63}")

Record = tuple[str, dict[str, Any]]
"""A record is its place in the file, for messages, and its fields."""


def suffix_of(path: PurePath) -> str:
    """Return the suffix that names a file's format, ignoring any compression."""
    return (PurePath(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def holds_records(path: PurePath) -> bool:
    """Return whether a file's name says that it holds many documents."""
    return suffix_of(path) in {*JSON, *TABLES, ".parquet"}


def read_file(path: Path, text_field: str) -> Iterator[str]:
    """Yield a file's documents, none longer than `MAX_DOCUMENT`."""
    if (suffix := suffix_of(path)) in BINARY | CONTAINERS:
        raise NotTextError(f"{path}: cannot read {suffix}. Convert it to text or JSON Lines.")
    if not holds_records(path):
        return cut(read_chunks(path), MAX_DOCUMENT)
    return (piece for text in _texts(path, text_field) for piece in cut([text], MAX_DOCUMENT))


def read_records(path: Path, fields: Collection[str] = ()) -> Iterator[Record]:
    """Yield a file's records. The expected `fields` help to find a table's header."""
    if (suffix := suffix_of(path)) == ".parquet":
        return _parquet_records(path, None)
    return _csv_records(path, fields) if suffix in TABLES else _json_records(path)


def json_object(text: str, name: str) -> dict[str, Any]:
    return _as_object(_parse(text, name), name)


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_nfc(text: str) -> str:
    """Normalize a text for comparison, as some systems store é as an e and an accent."""
    return unicodedata.normalize("NFC", text)


def is_blank(value: Any) -> bool:
    """Return whether a record's field is an empty cell, however its table was saved."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def from_cell(value: Any) -> Any:
    """Parse a list, object, boolean or number that a table holds as text. Blank gives None."""
    if not isinstance(value, str) or is_blank(value):
        return None if is_blank(value) else value
    try:
        return json.loads(value.lower() if value.isalpha() else value, strict=False)
    except (ValueError, RecursionError):
        return value


def cut(chunks: Iterable[str], limit: int) -> Iterator[str]:
    """Cut a stream of text into pieces of at most `limit`, at a paragraph, line or word if any."""
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > limit:
            end = _last_break(text, start + limit // 2, start + limit)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _last_break(text: str, start: int, stop: int) -> int:
    for separator in ("\n\n", "\n", " "):
        if (found := text.rfind(separator, start, stop)) >= 0:
            return found + len(separator)
    return stop


def _texts(path: Path, field: str) -> Iterator[str]:
    is_parquet = suffix_of(path) == ".parquet"
    records = _parquet_records(path, field) if is_parquet else read_records(path, [field])
    is_doubtful = suffix_of(path) in DOUBTFUL  # until a first record proves the file to be data
    try:
        for place, record in records:
            if field not in record:
                error_type = NotTextError if is_doubtful else UserError
                raise error_type(f"{path}, {place}: {_no_field(field, record)}")
            is_doubtful = False
            yield _as_text(record[field], field, f"{path}, {place}", path)
    except UserError as error:
        if is_doubtful and not _mentions(path, field):
            raise NotTextError(str(error)) from None
        raise


def _mentions(path: Path, field: str) -> bool:
    """Return whether a file that cannot be parsed names the field, and so is meant as data."""
    name = re.escape(field)
    pattern = rf'"{name}"\s*:' if suffix_of(path) in JSON else rf"(?i)\A.*\b{name}\b"
    return bool(re.search(pattern, next(read_chunks(path), "")))


def _as_text(value: Any, field: str, place: str, path: Path) -> str:
    if isinstance(value, str):
        return value if value.isascii() else well_formed(value)
    if isinstance(value, bytes):
        return decode(value, path)
    if is_blank(value):
        return ""
    raise UserError(
        f"{place}: {field!r} holds {type(value).__name__}, not text. "
        "Set the source's text_field to one that does."
    )


def _json_records(path: Path) -> Iterator[Record]:
    """Yield the objects of a file that has one on each line, one array of them, or just one."""
    numbered = enumerate(read_lines(path), start=1)
    lines = ((number, line) for number, line in numbered if not _ASIDE.match(line))
    if (first := next(lines, None)) is None:
        return
    if not (first[1].lstrip().startswith("[") or first[1].strip() == "{"):
        for number, line in itertools.chain([first], lines):
            yield f"line {number}", json_object(line, f"{path}, line {number}")
        return
    chunks, size = [], 0
    for chunk in read_chunks(path):
        chunks.append(chunk)
        ARRAY_CHARACTERS.check(size := size + len(chunk), path)
    whole = _parse(_ASIDE.sub("", "".join(chunks)), str(path))
    for number, item in enumerate(whole if isinstance(whole, list) else [whole], start=1):
        yield f"item {number}", _as_object(item, f"{path}, item {number}")


_DECODER = json.JSONDecoder(strict=False)


def _parse(text: str, name: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = error.msg + (f" in line {error.lineno}" if "\n" in text.strip() else "")
    except (ValueError, RecursionError):
        cause = "it is nested too deeply, or a number is too long"
    raise UserError(f"{name}: not JSON ({cause}). Write one whole object per line.")


def _as_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f'{name}: not a JSON object. Write each record as {{"text": "..."}}.')
    return value


def _parquet_records(path: Path, field: str | None) -> Iterator[Record]:
    """Yield the rows of a Parquet file, with only one column if `field` names it."""
    arrow = require("pyarrow", extra="parquet", purpose=f"Reading {path}")
    parquet = require("pyarrow.parquet", extra="parquet", purpose=f"Reading {path}")
    try:
        # Without a buffer size, a whole row group is read at once, however large it is.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if field is not None and field not in file.schema_arrow.names:
                raise UserError(f"{path}: {_no_field(field, file.schema_arrow.names)}")
            columns = None if field is None else [field]
            batches = file.iter_batches(batch_size=32, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Fetch it again.") from error


def _no_field(field: str, found: Iterable[str]) -> str:
    if "messages" in (found := list(found)):
        return f"no field {field!r}. For conversations, set data.format=chat."
    return f"no field {field!r}. Set the source's text_field. {suggest(field, found)}"


def _csv_records(path: Path, fields: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the rows of a CSV or TSV file. Column names match `fields` in any letter case."""
    csv.field_size_limit(LINE_CHARACTERS.most)
    spellings = {field.casefold(): field for field in fields}
    lines = read_lines(path)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    start, separator = _find_header(head, spellings)
    reader = csv.reader(
        itertools.chain(head[start:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in "".join(head[start : start + 1]),
        strict=True,
    )
    try:
        first = next(reader, [])
        header = [spellings.get(name.strip().casefold(), name.strip()) for name in first]
        for name in (name for name in set(header) if name and header.count(name) > 1):
            raise UserError(f"{path}: two columns are named {name!r}. Rename one.")
        for cells in reader:
            place = f"line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, {place}: {len(cells)} cells under a header of {len(header)}. "
                    f"Put quotes around any value that holds {separator!r}."
                )
            if cells not in (first, ["```"]) and any(cell.strip() for cell in cells):
                row = itertools.zip_longest(header, cells, fillvalue="")
                yield place, {name: cell for name, cell in row if name}
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start + reader.line_num}: {error}. A value that begins with a quote "
            'must end with one, and spell its own quotes "".'
        ) from None


def _find_header(head: Sequence[str], expected: Collection[str]) -> tuple[int, str]:
    """Return the first line with an expected name, or else with several, and its separator."""
    candidates = [((False, False, -HEADER_WITHIN, 0), 0, SEPARATORS[0])]
    for (index, line), separator in itertools.product(enumerate(head), SEPARATORS):
        with contextlib.suppress(csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
            is_known = any(cell.casefold() in expected for cell in cells)
            names = sum(bool(_NAME.fullmatch(cell)) for cell in cells)
            if is_known or names:
                rank = (is_known, is_known or names > 1, -index, len(cells))
                candidates.append((rank, index, separator))
    _, start, separator = max(candidates, key=lambda candidate: candidate[0])
    return start, separator
