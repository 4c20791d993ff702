"""A source as a stream of documents, and deterministic samples of such a stream."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence

from kimijax.data.config import PYTHON, Source
from kimijax.data.sources import version_1
from kimijax.data.sources.built_in import python_documents
from kimijax.data.sources.files import list_files
from kimijax.data.sources.readers import cut, holds_records, read_file
from kimijax.data.sources.selection import warn_left_out
from kimijax.errors import UserError, warn_once
from kimijax.storage.text import NotTextError


def read_documents(source: Source) -> Iterator[str]:
    """Stream a source's documents. Blank ones, and files that are not text, are left out."""
    return read_sources([source])


def read_sources(sources: Sequence[Source], version: int = 2) -> Iterator[str]:
    unread: list[str] = []
    is_empty = True
    for source in sources:
        is_built_in = source.path == PYTHON
        for text in python_documents() if is_built_in else _read_files(source, version, unread):
            if not text.isspace():
                is_empty = False
                yield text
    if is_empty:
        empty = f"{name_of(sources)} holds no text. Give text, JSON, CSV or Parquet files."
        raise UserError(unread[0] if unread else empty)
    warn_left_out(name_of(sources), {"as files that cannot be read": unread} if unread else {})


def _read_files(source: Source, version: int, unread: list[str]) -> Iterator[str]:
    files = list((version_1.list_files if version == 1 else list_files)(source))
    read = version_1.read_file if version == 1 else read_file
    if source.text_field != "text" and not any(map(holds_records, files)):
        warn_once(f"{source.path} has no records, so its files are read whole, with no text_field.")
    for path in files:
        try:
            yield from read(path, source.text_field)
        except NotTextError as error:
            unread.append(str(error))


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].path + (f" (with {len(sources) - 1} more)" if len(sources) > 1 else "")


def hash_to_unit(text: str) -> float:
    """Hash a text to a number in [0, 1)."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


def sample_passages(documents: Iterable[str], characters: int, limit: int) -> list[str]:
    """Return a shuffled sample of so many characters, in passages of at most `limit` each."""
    passages = (passage for document in documents for passage in cut([document], limit))
    return [passage for _, _, passage in sorted(_reservoir(passages, characters))]


def sample_in_order(documents: Iterable[str], characters: int) -> list[str]:
    """Return a sample of so many characters, as whole documents in their own order."""
    return [text for _, _, text in sorted(_reservoir(documents, characters), key=lambda k: k[1])]


def _reservoir(texts: Iterable[str], characters: int) -> list[tuple[float, int, str]]:
    """Sample from all over a stream in bounded memory, by reservoir sampling."""
    kept: list[tuple[float, int, str]] = []
    size = 0
    for number, text in enumerate(texts):
        heapq.heappush(kept, (hash_to_unit(str(number)), number, text))
        size += len(text)
        while size > characters and len(kept) > 1:
            size -= len(heapq.heappop(kept)[2])
    return kept
