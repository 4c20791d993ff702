"""Streaming readers for one file: plain text, JSON Lines or Parquet, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import math
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from kimijax.errors import UserError, require, suggest
from kimijax.files import encoding_of

MAX_DOCUMENT = 2**20
"""Longer documents, in characters, are cut into several. This bounds memory."""

CORPUS_RECORD = "kimijax-corpus.json"
"""The file that marks a prepared folder."""

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_OTHER_FORMATS = {".arrow", ".csv", ".docx", ".pdf", ".tar", ".tgz", ".tsv", ".xlsx", ".zip"}


class NotTextError(UserError):
    """A file in no format that can be read. It is skipped when it comes with others."""


def is_prepared(folder: Path) -> bool:
    return (folder / CORPUS_RECORD).is_file()


def holds_records(path: Path) -> bool:
    """Whether a file's name says that it holds many documents."""
    return _suffix(path) in {*_JSON_LINES, ".parquet"}


def read_file(path: Path, text_field: str) -> Iterator[str]:
    """A file's documents, none longer than `MAX_DOCUMENT`."""
    suffix = _suffix(path)
    if suffix in _OTHER_FORMATS:
        raise NotTextError(f"{path}: cannot read {suffix}. Convert it to text or JSON Lines.")
    if suffix == ".parquet":
        texts = _read_parquet(path, text_field)
    elif suffix in _JSON_LINES:
        texts = _read_json_lines(path, text_field)
    else:
        texts = _read_text(path)
    for text in texts:
        yield from cut([text], MAX_DOCUMENT)


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The whole records of a JSON Lines or Parquet file, each after its place in the file."""
    if _suffix(path) == ".parquet":
        yield from ((f"row {n}", row) for n, row in enumerate(_parquet_rows(path, None), start=1))
        return
    with _open_text(path) as file:
        for number, line in enumerate((line.lstrip("\ufeff") for line in file), start=1):
            if line.strip():
                yield f"line {number}", json_object(line, f"{path}, line {number}")


def json_object(text: str, name: str) -> dict[str, Any]:
    try:
        return _parse(text, "text")
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None


def as_text(content: bytes) -> str:
    return content.decode(encoding_of(content), _WINDOWS_FALLBACK).replace("\r\n", "\n")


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


def _read_text(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        yield from cut(iter(lambda: file.read(2**16), ""), MAX_DOCUMENT)


def _read_json_lines(path: Path, field: str) -> Iterator[str]:
    with _open_text(path) as file:
        # Files joined with `cat` have byte order marks in the middle.
        lines = enumerate((line.lstrip("\ufeff") for line in file), start=1)
        # Many a .json file is settings or metadata, so it has to prove itself with a first record.
        error_type = NotTextError if _suffix(path) == ".json" else UserError
        for number, line in lines:
            if not line.strip():
                continue
            try:
                text = _text_of(line, field)
            except ValueError as error:
                raise error_type(f"{path}, line {number}: {error}") from None
            error_type = UserError
            yield text


def _parse(line: str, field: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        if line.strip() == "[":
            raise ValueError("opens a JSON array. Write one object per line: jq -c '.[]'") from None
        raise ValueError(f"not JSON ({error.msg}). Write one whole object per line.") from None
    if not isinstance(record, dict):
        raise ValueError(f'not a JSON object. Write one per line, such as {{"{field}": "..."}}.')
    return record


def _text_of(line: str, field: str) -> str:
    if field not in (record := _parse(line, field)):
        raise ValueError(_no_field(field, record))
    if not isinstance(text := record[field], str | None):
        raise ValueError(_not_strings(field, type(text).__name__))
    return well_formed(text or "")


def _read_parquet(path: Path, field: str) -> Iterator[str]:
    for row in _parquet_rows(path, field):
        if isinstance(text := row[field], bytes):
            text = text.decode(errors=_WINDOWS_FALLBACK)
        if not isinstance(text, str | None):
            raise UserError(f"{path}: {_not_strings(field, type(text).__name__)}")
        yield text or ""


def _parquet_rows(path: Path, field: str | None) -> Iterator[dict[str, Any]]:
    """With one column, or with all."""
    arrow = require("pyarrow", extra="parquet", purpose=f"Reading {path}")
    parquet = require("pyarrow.parquet", extra="parquet", purpose=f"Reading {path}")
    try:
        # Without a buffer size, a whole row group is read at once, however large it is.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if field is not None and field not in file.schema_arrow.names:
                raise UserError(f"{path}: {_no_field(field, file.schema_arrow.names)}")
            columns = None if field is None else [field]
            for rows in file.iter_batches(batch_size=32, columns=columns, use_threads=False):
                yield from rows.to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Fetch it again.") from error


def _no_field(field: str, found: Iterable[str]) -> str:
    if "messages" in (found := list(found)):
        return f"no field {field!r}. For conversations, set data.format=chat."
    return f"no field {field!r}. Set the source's text_field. {suggest(field, found)}"


def _not_strings(field: str, kind: str) -> str:
    return f"{field!r} holds {kind}, not text. Set the source's text_field to one that does."


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 were most likely saved on Windows."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


_WINDOWS_FALLBACK = "kimijax-cp1252"
codecs.register_error(_WINDOWS_FALLBACK, _as_windows_text)


class _ZstandardFile(io.RawIOBase):
    """Reads every frame, and unlike the library's own reader notices a file that was cut short."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame: Any = None
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            between_frames = self._frame is None or self._frame.eof
            left_over = self._frame.unused_data if self._frame else b""
            # Small reads, since repetitive text expands thousands of times.
            if not (packed := left_over or self._file.read(2**10)):
                if between_frames:
                    return 0
                raise EOFError("it ends in the middle of a frame")
            if between_frames:
                self._frame = self._decompressor.decompressobj()
            self._pending = memoryview(self._frame.decompress(packed))
        size = min(len(buffer), len(self._pending))
        buffer[:size] = self._pending[:size]
        self._pending = self._pending[size:]
        return size

    def close(self) -> None:
        with contextlib.suppress(AttributeError):  # The file may have failed to open.
            self._file.close()
        super().close()


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".bz2": bz2.open,
    ".dz": gzip.open,  # dictzip, in which Debian ships its dictionaries
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(_ZstandardFile(path)),
    ".zstd": lambda path: io.BufferedReader(_ZstandardFile(path)),
}


def _suffix(path: Path) -> str:
    """The suffix that names the format, under any compression."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = Path(path.stem)
    return path.suffix.lower()


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    """A file as text with plain newlines, whatever its compression and encoding."""
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as raw:
            head = raw.peek(2**12)[: 2**12]
            encoding = encoding_of(head)
            if encoding == "utf-8-sig" and b"\0" in head:
                raise NotTextError(f"{path} is not text. If it is meant to be, save it as UTF-8.")
            yield io.TextIOWrapper(raw, encoding=encoding, errors=_WINDOWS_FALLBACK)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(
            f"{path} cannot be read ({error}). Check its permissions and that it is complete."
        ) from error
