"""Reading users' files as text, whatever their encoding, newlines and compression."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from kimijax.errors import Limit, UserError, warn_once

FILE_BYTES = Limit("Bytes in a file that is read whole", 2**28, "Check the path, or split it.")
LINE_CHARACTERS = Limit(
    "Characters in one line of a file of records", 2**27, "Write each record on its own line."
)
_CHUNK = 2**16

Decode = Callable[[bytes, object], str]


class NotTextError(UserError):
    """A file is in no format that can be read. Among other files, it is left out."""


def decode(content: bytes, source: object) -> str:
    """Decode as UTF-8 if that is valid, or by a byte-order mark, or else by a detected encoding."""
    if content.isascii():
        return content.decode()
    from bs4.dammit import UnicodeDammit  # slow to import

    found = UnicodeDammit(content, user_encodings=["utf-8"])
    if found.unicode_markup and not str(found.original_encoding).startswith("utf"):
        warn_once(f"{source} is not all UTF-8, and is read as {found.original_encoding}.")
    return found.unicode_markup or ""


def read_text(path: Path, limit: Limit = FILE_BYTES) -> str:
    """Read a whole file, with its newlines normalized."""
    try:
        with path.open("rb") as file:
            content = file.read(limit.most + 1)
    except OSError as error:
        raise UserError(
            f"{path}: {error.strerror or 'it cannot be read'}. Check the path."
        ) from error
    limit.check(len(content), path)
    return decode(content, path).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that came with a model or a tokenizer."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Download it again.")
    return content


def read_chunks(path: Path, decode: Decode = decode) -> Iterator[str]:
    """Stream a file of any size, compressed or not, with its newlines normalized."""
    from bs4.dammit import EncodingDetector

    try:
        with xopen(path, "rb", threads=0) as raw:
            head = raw.peek(2**12)[: 2**12]  # type: ignore[attr-defined]
            marked = EncodingDetector.strip_byte_order_mark(head)[1]
            if b"\0" in head and marked in (None, "utf-8"):
                raise NotTextError(f"{path} is not text. If it is meant to be, save it as UTF-8.")
            # This only finds where lines and characters end. It keeps every byte for `decode`.
            file = io.TextIOWrapper(raw, marked or "utf-8", "surrogateescape")
            while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
                yield decode(chunk.encode(errors="surrogateescape"), path)
    except UserError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(
            f"{path} cannot be read ({error}). Check its permissions and that it is complete."
        ) from error


def read_lines(path: Path, decode: Decode = decode) -> Iterator[str]:
    """Stream a file's lines, each with its newline if it has one."""
    begun: list[str] = []
    size = 0
    for chunk in read_chunks(path, decode):
        *whole, rest = chunk.split("\n")
        if whole:
            whole[0], begun, size = "".join([*begun, whole[0]]), [], 0
            # Files joined with `cat` have byte-order marks in the middle.
            yield from (line.lstrip("\ufeff") + "\n" for line in whole)
        begun.append(rest)
        LINE_CHARACTERS.check(size := size + len(rest), path)
    if last := "".join(begun).lstrip("\ufeff"):
        yield last
