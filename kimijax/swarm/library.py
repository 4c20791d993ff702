"""Documents by title, and the two tools with which an agent finds and reads them."""

import re
import threading
from collections.abc import Mapping
from typing import Any

from kimijax.config.base import digest
from kimijax.data.sources.readers import cut, to_nfc
from kimijax.rollouts import ToolError
from kimijax.storage.integrity import checksum

PAGE = 2000
"""In characters."""

_HITS = 5
# Chinese and Japanese put no spaces between words, so each of their characters is indexed as one.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_GAP = "\N{ZERO WIDTH SPACE}"


class Library:
    """The index is SQLite's, with BM25. It is made in memory, for the first search."""

    def __init__(self, documents: Mapping[str, str]) -> None:
        self._pages = {
            to_nfc(title): list(cut([to_nfc(text)], PAGE)) for title, text in documents.items()
        }
        self.fingerprint = digest(
            {t: checksum("".join(p).encode(errors="replace")) for t, p in self._pages.items()}
        )
        self._index: Any = None
        self._lock = threading.Lock()

    def search(self, query: str) -> str:
        """Find the pages that best match some keywords."""
        words = re.findall(r"\w+", to_nfc(query))[:64]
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
        if not (pages := self._pages.get(to_nfc(title))):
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
