"""The documents and records of one file: text, JSON, CSV or Parquet, compressed or not."""

import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from kimijax.data.sources.delimited import read_rows
from kimijax.errors import Limit, UserError, require, suggest
from kimijax.storage.text import NotTextError, decode, read_chunks, read_lines

MAX_DOCUMENT = 2**20
"""Longer documents, in characters, are cut into several. This bounds memory."""

ARRAY_CHARACTERS = Limit(
    "Characters in a JSON array of records", 2**27, "Write one object per line: jq -c '.[]'"
)

CORPUS_RECORD = "kimijax-corpus.json"
"""The file that marks a prepared folder."""

JSON = {".jsonl", ".ndjson", ".json"}
TABLES = {".csv", ".tsv"}
CONTAINERS = {".arc", ".ipynb", ".mbox", ".rtf", ".warc", ".wat", ".wet"}
"""These are text, but much of it is not their documents'."""
BINARY = {".arrow", ".docx", ".pdf", ".tar", ".tgz", ".xlsx", ".zip"}
_COMPRESSED = {".bz2", ".dz", ".gz", ".xz", ".zst", ".zstd"}
_ASIDE = re.compile(r"(?m)^[^\S\n]*($|(#|//|```).*)")  # a blank line, a comment or a fence

Record = tuple[str, dict[str, Any]]
"""Its place in the file, and its fields."""


def is_prepared(folder: Path) -> bool:
    return (folder / CORPUS_RECORD).is_file()


def suffix_of(path: PurePath) -> str:
    """The suffix that names the format, under any compression."""
    return (PurePath(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def holds_records(path: PurePath) -> bool:
    """Whether a file's name says that it holds many documents."""
    return suffix_of(path) in {*JSON, *TABLES, ".parquet"}


def read_file(path: Path, text_field: str) -> Iterator[str]:
    """A file's documents, none longer than `MAX_DOCUMENT`."""
    if (suffix := suffix_of(path)) in BINARY | CONTAINERS:
        raise NotTextError(f"{path}: cannot read {suffix}. Convert it to text or JSON Lines.")
    if not holds_records(path):
        return cut(read_chunks(path), MAX_DOCUMENT)
    return (piece for text in _texts(path, text_field) for piece in cut([text], MAX_DOCUMENT))


def read_records(path: Path, fields: Collection[str] = ()) -> Iterator[Record]:
    """The records of a file. The `fields` that are expected help to find a table's header."""
    if (suffix := suffix_of(path)) == ".parquet":
        return _parquet_records(path, None)
    return read_rows(path, fields) if suffix in TABLES else _json_records(path)


def json_object(text: str, name: str) -> dict[str, Any]:
    return _as_object(_parse(text, name), name)


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def composed(text: str) -> str:
    """For comparing texts: some systems store é as an e and an accent."""
    return unicodedata.normalize("NFC", text)


def is_blank(value: Any) -> bool:
    """Whether a record's field is an empty cell, however its table was saved."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def cut(chunks: Iterable[str], limit: int) -> Iterator[str]:
    """Join chunks and cut them into pieces of at most `limit`, at the best break near its end."""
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
    # Many such files are settings or results, so they have to prove themselves with a first record.
    is_doubtful = suffix_of(path) in {".json", *TABLES}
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
    """Whether a file that cannot be parsed seems to be meant as data."""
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
    """One object on each line, or else one array of them, or one that spans its lines."""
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
    """With one column, or with all."""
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
