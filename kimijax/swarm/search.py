"""What agents are set to find, how an answer is scored, and a BM25 index to search."""

import abc
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from kimijax.config.base import Component, digest
from kimijax.data.sources.readers import cut, to_nfc
from kimijax.rollouts import Task, ToolError
from kimijax.storage.integrity import checksum

_PAGE_CHARACTERS = 2000
_HITS = 5
# Chinese and Japanese put no spaces between words, so each of their characters is indexed as one.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_GAP = "\N{ZERO WIDTH SPACE}"
_DECORATION = re.compile(r"^\s*([-*•]|\d+[.)])\s+|[*`]|\.\s*$")


class Search(Component):
    """A search holds the tasks and tools of a swarm, and of the baselines it is compared with."""

    instructions: ClassVar[str] = "Answer from what the tools give you."

    @abc.abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Return tasks that each have a `prompt`, and an `answer` if it can be scored.

        Subagents' tasks inherit a task's field `shared`, which is for the tools.
        """

    @abc.abstractmethod
    def tools(self) -> Sequence[Callable[..., Any]]: ...

    def contents(self) -> Any:
        """Return what the tools can find, or a digest of it, as `Environment.contents` does."""
        return None

    def score(self, answer: str, truth: Any) -> float:
        return item_f1(answer, truth)


def item_f1(answer: str, truth: Any) -> float:
    """Return the F1 of lines. The truth is an item, a list, or a mapping for `name: value`."""
    if isinstance(truth, Mapping):
        truth = [f"{name}: {_as_text(value)}" for name, value in truth.items()]
    wanted = _items("\n".join(map(_as_text, truth if isinstance(truth, list) else [truth])))
    given = _items(answer)
    return 2 * len(given & wanted) / (len(given) + len(wanted)) if given or wanted else 1.0


def _as_text(value: Any) -> str:
    """Write 12.0 as 12, since a table saves it so if its column has any fraction or gap."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _items(text: str) -> set[str]:
    """Return the lines without case, bullets, emphasis and differences of spacing."""
    lines = (_DECORATION.sub("", line).casefold() for line in to_nfc(text).splitlines())
    return {" ".join(line.replace(":", " : ").split()) for line in lines} - {""}


class DocumentIndex:
    """Documents by title, with two tools. The first search builds an SQLite index in memory."""

    def __init__(self, documents: Mapping[str, str]) -> None:
        self._pages = {
            to_nfc(title): list(cut([to_nfc(text)], _PAGE_CHARACTERS))
            for title, text in documents.items()
        }
        self.fingerprint = digest(
            {t: checksum("".join(p).encode(errors="replace")) for t, p in self._pages.items()}
        )
        self._index: Any = None
        self._lock = threading.Lock()

    def search(self, query: str) -> str:
        """Find the pages that best match some keywords."""
        words = re.findall(r"\w+", to_nfc(query))[:64]
        phrases = [_segmented(word) for word in words]
        for word in filter(_UNSPACED.search, words):
            phrases += [_segmented(word[at : at + 2]) for at in range(min(len(word) - 1, 64))]
        with self._lock:
            hits = self._database().execute(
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

    def _database(self) -> Any:
        import sqlite3  # which some clusters' Python lacks, and the trainer imports this file

        if self._index is None:
            index = sqlite3.connect(":memory:", check_same_thread=False)
            index.execute(
                "CREATE VIRTUAL TABLE pages USING "
                "fts5(title UNINDEXED, page UNINDEXED, heading, text, tokenize=porter)"
            )
            rows = (
                (title, number, _segmented(title), _segmented(text))
                for title, pages in self._pages.items()
                for number, text in enumerate(pages, 1)
            )
            index.executemany("INSERT INTO pages VALUES (?, ?, ?, ?)", rows)
            self._index = index
        return self._index


def _segmented(text: str) -> str:
    return _UNSPACED.sub(rf"{_GAP}\g<0>{_GAP}", text)
