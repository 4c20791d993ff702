"""A source as a stream of documents, and its division into training and held-out text."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from functools import cached_property

from kimijax.data.config import PYTHON, Source
from kimijax.data.formats import NotTextError, read_file
from kimijax.data.listing import list_files
from kimijax.data.python_corpus import python_documents
from kimijax.errors import UserError

logger = logging.getLogger(__name__)

# With fewer held-out documents than this, the held-out set would depend too much on luck.
_ENOUGH_DOCUMENTS = 8


def read_documents(source: Source) -> Iterator[str]:
    """Stream a source's documents. Blank ones, and files that are not text, are left out."""
    if source.path == PYTHON:
        yield from python_documents()
        return
    first_skipped = None
    skipped = documents = 0
    for path in list_files(source):
        try:
            for text in read_file(path, source.text_field):
                if not text.isspace():
                    documents += 1
                    yield text
        except NotTextError as error:
            first_skipped = first_skipped or error
            skipped += 1
    if not documents:
        raise first_skipped or UserError(
            f"{source.path} holds no text. Give text, JSON Lines or Parquet files."
        )
    if skipped:
        logger.warning("Skipped %d file(s) of %s. First: %s", skipped, source.path, first_skipped)


def lottery(text: str) -> float:
    """A number in [0, 1) that depends on the text alone."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


@dataclasses.dataclass(frozen=True)
class SplitText:
    """The documents of some sources, each marked as held out or not.

    A document's own text decides its side. So copies never leak across, and adding, moving or
    renaming files changes nothing for the others. Where that would leave too few documents on a
    side, as with a single file, evenly spaced stretches of the text are held out instead.
    """

    sources: tuple[Source, ...]
    held_out: float

    @property
    def name(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0].path + (f" and {more} more" if more else "")

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        if (length := self._length_if_few) is not None:
            return self._by_stretch(length)
        return self._by_document()

    def _documents(self) -> Iterator[str]:
        for source in self.sources:
            yield from read_documents(source)

    def _by_document(self) -> Iterator[tuple[str, bool]]:
        return ((text, lottery(text) < self.held_out) for text in self._documents())

    @cached_property
    def _length_if_few(self) -> int | None:
        """The number of characters, or None as soon as both sides have enough documents."""
        length = 0
        sides: dict[bool, set[float]] = {False: set(), True: set()}
        for text, is_held_out in self._by_document():
            length += len(text)
            if len(sides[is_held_out]) < _ENOUGH_DOCUMENTS:
                sides[is_held_out].add(lottery(text))
            if min(map(len, sides.values())) == _ENOUGH_DOCUMENTS:
                return None
        if length < 2:
            raise UserError(f"{self.name} is too short to hold any of it out. Give more text.")
        return length

    def _by_stretch(self, length: int) -> Iterator[tuple[str, bool]]:
        """Hold out the end of each of up to 16 equal periods, with at least 2,000 characters."""
        periods = min(max(int(length * self.held_out) // 2000, 1), 16)
        period = -(-length // periods)
        training = period - max(int(period * self.held_out), 1)
        offset = 0
        for text in self._documents():
            while text:
                is_held_out = offset >= training
                piece = text[: (period if is_held_out else training) - offset]
                yield piece, is_held_out
                text = text[len(piece) :]
                offset = (offset + len(piece)) % period
