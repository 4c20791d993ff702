"""A source as a stream of documents, and its division into training and held-out text."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence

from kimijax.data.config import PYTHON, Source
from kimijax.data.overlap import BLOCK
from kimijax.data.sources import first_split
from kimijax.data.sources.listing import files_fingerprint, list_files
from kimijax.data.sources.python_corpus import python_documents
from kimijax.data.sources.readers import holds_records, read_file
from kimijax.data.sources.selection import mention
from kimijax.errors import UserError, warn_once
from kimijax.storage.text import NotTextError

# With fewer held-out documents than this, the held-out set would depend too much on luck.
_ENOUGH_DOCUMENTS = 8
_SHORTEST_STRETCH = 2000
_MOST_STRETCHES = 16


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
    mention(name_of(sources), {"as files that cannot be read": unread} if unread else {})


def _read_files(source: Source, version: int, unread: list[str]) -> Iterator[str]:
    files = list((first_split.list_files if version == 1 else list_files)(source))
    read = first_split.read_file if version == 1 else read_file
    if source.text_field != "text" and not any(map(holds_records, files)):
        warn_once(f"{source.path} has no records, so its files are read whole, with no text_field.")
    for path in files:
        try:
            yield from read(path, source.text_field)
        except NotTextError as error:
            unread.append(str(error))


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].path + (f" (with {len(sources) - 1} more)" if len(sources) > 1 else "")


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
    version: int = 2

    @property
    def name(self) -> str:
        return name_of(self.sources)

    @functools.cached_property
    def key(self) -> object:
        if self.version == 1:
            return [first_split.stamp(self.sources), self.held_out]
        return [files_fingerprint(self.sources), self.held_out, self.version]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        if (length := self._length_if_few) is not None:
            return self._by_stretch(length)
        return ((text, lottery(text) < self.held_out) for text in self._documents())

    def _documents(self) -> Iterator[str]:
        return read_sources(self.sources, self.version)

    @functools.cached_property
    def _length_if_few(self) -> int | None:
        """The characters to divide, or None as soon as both sides have enough documents."""
        length = 0
        sides: dict[bool, set[float]] = {False: set(), True: set()}
        for text in self._documents():
            side = sides[(ticket := lottery(text)) < self.held_out]
            length += len(text) if ticket not in side or self.version == 1 else 0
            side.add(ticket)
            if min(map(len, sides.values())) == _ENOUGH_DOCUMENTS:
                return None
        if length < 2:
            raise UserError(f"{self.name} is too short to hold any of it out. Give more text.")
        if length * self.held_out < _SHORTEST_STRETCH:
            warn_once(
                f"{self.name} has only {length:,} characters, so its held-out loss will be noisy. "
                "Give more text, or raise data.held_out."
            )
        return length

    def _by_stretch(self, length: int) -> Iterator[tuple[str, bool]]:
        """Divide the text into equal periods and hold out the end of each."""
        periods = min(max(int(length * self.held_out) // _SHORTEST_STRETCH, 1), _MOST_STRETCHES)
        period = -(-length // periods)
        training = period - max(int(period * self.held_out), 1)
        for text, start in self._placed():
            # Part of a short document could not be found in other text, so it stays whole.
            if start and len(text) < 2 * BLOCK and self.version > 1:
                yield text, (start + len(text) - 1) % period >= training
                continue
            offset = start % period
            while text:
                is_held_out = offset >= training
                piece = text[: (period if is_held_out else training) - offset]
                yield piece, is_held_out
                text = text[len(piece) :]
                offset = (offset + len(piece)) % period

    def _placed(self) -> Iterator[tuple[str, int]]:
        """Each document with its place in the whole text. A copy has the place of the first."""
        places: dict[float, int] = {}
        end = 0
        for number, text in enumerate(self._documents()):
            start = places.setdefault(lottery(text) if self.version > 1 else number, end)
            end += len(text) if start == end else 0
            yield text, start
