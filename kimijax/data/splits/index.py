"""A text's index: block hashes and held-out documents, so that no search reads it again."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kimijax.config.base import digest
from kimijax.data.cache import cached, cached_json, remedy_for
from kimijax.data.shards import PREPARE_AGAIN, in_batches
from kimijax.data.sources.files import sample_in_order, sample_passages
from kimijax.data.splits.overlap import BlockMatcher, Hashes, Mask, hashes_of
from kimijax.data.splits.texts import VERSION, PreparedText, Text
from kimijax.errors import Limit
from kimijax.storage.integrity import CheckedArray, Record, write_sums

HELD_OUT_CHARACTERS = Limit(
    "Held-out characters that are kept for scoring, for each source", 2**25, "The rest is unused."
)
SAMPLE_SIZE = 2**22
SAMPLE_PASSAGE = 2**16
FOLDER = "index"
"""This subfolder holds the index of prepared shards."""

_HASH_FILES = ("train.bin", "held-out.bin")
_BATCH_HASHES = 2**20


class _Sizes(Record):
    sizes: tuple[int, int]


class _Sample(Record):
    documents: list[str]


@dataclasses.dataclass(frozen=True)
class Index:
    folder: Path
    remedy: str

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """The characters of the training split and of the held-out split."""
        return _Sizes.read(self.folder / "sizes.json", self.remedy).sizes

    def held_out(self) -> list[str]:
        """Return the held-out documents, or as many as the limit allows."""
        return _Sample.read(self.folder / "sample.json", self.remedy).documents

    def hashes(self, *, held_out: bool) -> Iterator[Hashes]:
        stored = CheckedArray(self.folder / _HASH_FILES[held_out], "<u8", self.remedy)
        for start in range(0, len(stored), _BATCH_HASHES):
            yield stored.read(start, start + _BATCH_HASHES)


class Overlap(NamedTuple):
    """Masks over some documents' bytes, of those that a text trains on and that it holds out."""

    trained: Mask
    held_out: Mask
    size: int
    """This is the length of that whole text, in characters."""


def index_of(text: Text) -> Index:
    if isinstance(text, PreparedText) and (text.folder / FOLDER).exists():
        return Index(text.folder / FOLDER, PREPARE_AGAIN)
    folder = cached("indexes", [VERSION, text.key], lambda out: _write(out, text))
    return Index(folder, remedy_for(folder))


def _write(folder: Path, text: Text) -> None:
    sizes = [0, 0]

    def held_out() -> Iterator[str]:
        for batch in in_batches(text):
            for split, name in enumerate(_HASH_FILES):
                documents = [document for document, is_held_out in batch if is_held_out == split]
                sizes[split] += sum(map(len, documents))
                with (folder / name).open("ab") as file:
                    file.write(hashes_of(documents).astype("<u8").data)
            yield from documents

    sample = sample_in_order(held_out(), HELD_OUT_CHARACTERS.most)
    _Sample(documents=sample).write(folder / "sample.json")
    _Sizes(sizes=(sizes[0], sizes[1])).write(folder / "sizes.json")
    for name in _HASH_FILES:
        (folder / name).touch()  # A text may have no documents.
        write_sums(folder / name)


def held_out_sample(
    text: Text, size: int = SAMPLE_SIZE, passage: int = SAMPLE_PASSAGE
) -> list[str]:
    """Return passages from all over the held-out split, up to `size` characters in all."""

    def sample() -> list[str]:
        if size <= HELD_OUT_CHARACTERS.most:
            return sample_passages(index_of(text).held_out(), size, passage)
        return sample_passages((each for each, is_held_out in text if is_held_out), size, passage)

    return cached_json("samples", [VERSION, text.key, size, passage], sample)


def overlap(documents: Sequence[str], text: Text) -> Overlap:
    def write(folder: Path) -> None:
        matcher, index = BlockMatcher(documents), index_of(text)
        masks = [matcher.found_in(index.hashes(held_out=split)) for split in (False, True)]
        np.savez_compressed(folder / "overlap.npz", masks=masks, size=sum(index.sizes))

    folder = cached("overlaps", [VERSION, text.key, digest(documents)], write)
    with np.load(folder / "overlap.npz") as stored:
        trained, held_out = stored["masks"]
        return Overlap(trained, held_out, int(stored["size"]))
