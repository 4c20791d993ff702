"""Streams of documents that are split into training and held-out text."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from kimijax.config.base import digest
from kimijax.data.overlap import Finder, pieces
from kimijax.data.shards import open_shards
from kimijax.data.tokenizer.loading import load_tokenizer

# Raise this with any change to how text is sampled or found.
VERSION = 2


class Text(Protocol):
    """Documents, each with whether it is held out. The key changes whenever they do."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> object: ...

    def __iter__(self) -> Iterator[tuple[str, bool]]: ...

    def __hash__(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class PreparedText:
    """One part of a prepared folder, read back from its tokens."""

    folder: Path

    @property
    def name(self) -> str:
        return str(self.folder.parent)

    @property
    def key(self) -> object:
        hashes = [stream.record.sha256 for stream in open_shards(self.folder)]
        return [hashes, str(self.folder.resolve())]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        tokenizer = load_tokenizer(self.folder.parent)
        for stream, is_held_out in zip(open_shards(self.folder), (False, True), strict=True):
            for documents in stream.documents(tokenizer.eos_id):
                yield from zip(tokenizer.decode_batch(documents), itertools.repeat(is_held_out))


@dataclasses.dataclass(frozen=True)
class Realigned:
    """A text that also holds out some passages, wherever they occur in it."""

    text: Text
    passages: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.text.name

    @functools.cached_property
    def key(self) -> object:
        return [VERSION, self.text.key, digest(self.passages)]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        finder = Finder(self.passages)
        for document, is_held_out in self.text:
            mask = finder.within(document) | is_held_out
            yield from zip(pieces(document, ~mask), itertools.repeat(False))
            yield from zip(pieces(document, mask), itertools.repeat(True))


@dataclasses.dataclass(frozen=True)
class Training:
    """The training side of a text alone."""

    text: Text

    @property
    def name(self) -> str:
        return self.text.name

    @property
    def key(self) -> object:
        return ["training", self.text.key]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        return (pair for pair in self.text if not pair[1])
