"""Documents by title, and the two tools with which an agent finds and reads them."""

import logging
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from kimijax.data import Source
from kimijax.data.formats import composed, cut, read_file
from kimijax.data.listing import list_files
from kimijax.data.media.decode import media_file, page_texts
from kimijax.errors import UserError
from kimijax.rollouts import ToolError
from kimijax.text import read_text

logger = logging.getLogger(__name__)

PAGE = 2000
"""In characters."""

_HITS = 5
_MOST_NAMED = 20
# Chinese and Japanese put no spaces between words, so each of their characters is indexed as one.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_GAP = "\N{ZERO WIDTH SPACE}"


class Library:
    """The index is SQLite's, with BM25. It is made in memory, for the first search."""

    def __init__(self, documents: Mapping[str, str]) -> None:
        self._pages = {
            composed(title): list(cut([composed(text)], PAGE)) for title, text in documents.items()
        }
        self._index: Any = None
        self._lock = threading.Lock()

    @classmethod
    def of_files(cls, path: str) -> Self:
        """A title is a file's path below their common folder, and a record's number if any."""
        files, documents, skipped = list(list_files(Source(path=path))), {}, []
        root = os.path.commonpath([file.absolute().parent for file in files] or [Path()])
        for file in files:
            try:
                texts = [text for text in _texts(file) if text.strip()]
            except UserError as error:
                skipped.append(error)
                continue
            name = file.absolute().relative_to(root).as_posix().encode(errors="replace").decode()
            for number, text in enumerate(texts, 1):
                documents[f"{name}#{number}" if len(texts) > 1 else name] = text
        if not documents:
            raise skipped[0] if skipped else UserError(f"{path} holds no text. Give documents.")
        if skipped:
            reasons = "".join(f"\n  {error}" for error in skipped[:_MOST_NAMED])
            logger.warning("Skipped %d file(s), which no agent can read:%s", len(skipped), reasons)
        return cls(documents)

    def search(self, query: str) -> str:
        """Find the pages that best match some keywords."""
        words = re.findall(r"\w+", composed(query))[:64]
        phrases = [_apart(word) for word in words]
        for word in filter(_UNSPACED.search, words):
            phrases += [_apart(word[at : at + 2]) for at in range(min(len(word) - 1, 64))]
        with self._lock:
            hits = self._indexed().execute(
                "SELECT title, page, snippet(pages, 3, '', '', '...', 32) FROM pages "
                "WHERE pages MATCH ? ORDER BY bm25(pages, 0, 0, 5, 1) LIMIT ?",
                (" OR ".join(f'"{phrase}"' for phrase in phrases or [""]), _HITS),
            )
            lines = [
                f"{title}, page {page}: {' '.join(excerpt.replace(_GAP, '').split())}"
                for title, page, excerpt in hits
            ]
        return "\n".join(lines) or "Nothing matches."

    async def read(self, title: str, page: int = 1) -> str:
        """Read one page of a document, by its exact title."""
        if not (pages := self._pages.get(composed(title))):
            raise ToolError("no document has that title. Search for it.")
        if not 1 <= page <= len(pages):
            raise ToolError(f"its pages are 1 to {len(pages)}.")
        return pages[page - 1] + (f"\n[Page {page} of {len(pages)}]" if len(pages) > 1 else "")

    def _indexed(self) -> Any:
        import sqlite3  # which some clusters' Python lacks, and the trainer imports this file

        if self._index is None:
            index = sqlite3.connect(":memory:", check_same_thread=False)
            index.execute(
                "CREATE VIRTUAL TABLE pages USING "
                "fts5(title UNINDEXED, page UNINDEXED, heading, text, tokenize=porter)"
            )
            rows = (
                (title, number, _apart(title), _apart(text))
                for title, pages in self._pages.items()
                for number, text in enumerate(pages, 1)
            )
            index.executemany("INSERT INTO pages VALUES (?, ?, ?, ?)", rows)
            self._index = index
        return self._index


def _apart(text: str) -> str:
    return _UNSPACED.sub(rf"{_GAP}\g<0>{_GAP}", text)


def _texts(file: Path) -> list[str]:
    if (suffix := file.suffix.lower()) == ".pdf":
        if not (text := "\n\n".join(page_texts(media_file(file)))).strip():
            raise UserError(f"{file} holds no text. If it is a scan, run it through OCR first.")
        return [text]
    if suffix in (".csv", ".tsv", ".json"):
        return [read_text(file)]
    return list(read_file(file, "text"))
