"""What one pass over a text leaves behind, so that no search in it has to read it again."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kimijax.config.base import digest
from kimijax.data.cache import cached, remedy_for
from kimijax.data.checked import CheckedArray, write_sums
from kimijax.data.overlap import Finder, Hashes, Mask, hashes_of
from kimijax.data.shards import PREPARE_AGAIN, in_batches
from kimijax.data.sources.sampling import sample_in_order, sample_passages
from kimijax.data.splits.texts import VERSION, PreparedText, Text
from kimijax.errors import Limit
from kimijax.storage.integrity import read_record, write_record

HELD_OUT_CHARACTERS = Limit(
    "Held-out characters that are kept for scoring, for each source", 2**25, "The rest is unused."
)
SAMPLE_SIZE = 2**22
SAMPLE_PASSAGE = 2**16
FOLDER = "index"
"""Its place beside prepared shards."""

_SIDES = ("train.bin", "held-out.bin")
_BATCH_HASHES = 2**20


@dataclasses.dataclass(frozen=True)
class Index:
    folder: Path
    remedy: str

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """The characters of the training side and of the held-out side."""
        return tuple(
            read_record(self.folder / "sizes.json", version=1, remedy=self.remedy)["sizes"]
        )

    def held_out(self) -> list[str]:
        """All of those documents, or as many as the limit allows."""
        record = read_record(self.folder / "sample.json", version=1, remedy=self.remedy)
        return list(record["documents"])

    def hashes(self, *, held_out: bool) -> Iterator[Hashes]:
        stored = CheckedArray(self.folder / _SIDES[held_out], "<u8", self.remedy)
        for start in range(0, len(stored), _BATCH_HASHES):
            yield stored.read(start, start + _BATCH_HASHES)


class Overlap(NamedTuple):
    """Of some documents' bytes, end to end, those that a text trains on and holds out."""

    trained: Mask
    held_out: Mask
    size: int
    """Of the whole text, in characters."""


def index_of(text: Text) -> Index:
    if isinstance(text, PreparedText) and (text.folder / FOLDER).exists():
        return Index(text.folder / FOLDER, PREPARE_AGAIN)
    folder = cached("indexes", [VERSION, text.key], lambda out: _write(out, text))
    return Index(folder, remedy_for(folder))


def _write(folder: Path, text: Text) -> None:
    sizes = [0, 0]

    def held_out() -> Iterator[str]:
        for batch in in_batches(text):
            for side, name in enumerate(_SIDES):
                documents = [document for document, is_held_out in batch if is_held_out == side]
                sizes[side] += sum(map(len, documents))
                with (folder / name).open("ab") as file:
                    file.write(hashes_of(documents).astype("<u8").data)
            yield from documents

    sample = sample_in_order(held_out(), HELD_OUT_CHARACTERS.most)
    write_record(folder / "sample.json", {"documents": sample}, version=1)
    write_record(folder / "sizes.json", {"sizes": sizes}, version=1)
    for name in _SIDES:
        write_sums(folder / name)


def held_out_sample(
    text: Text, size: int = SAMPLE_SIZE, passage: int = SAMPLE_PASSAGE
) -> list[str]:
    """All of its held-out side, or passages from all over it, up to a number of characters."""

    def write(folder: Path) -> None:
        documents = (document for document, is_held_out in text if is_held_out)
        is_indexed = size <= HELD_OUT_CHARACTERS.most
        sample = sample_passages(
            index_of(text).held_out() if is_indexed else documents, size, passage
        )
        (folder / "sample.json").write_text(json.dumps(sample))

    folder = cached("samples", [VERSION, text.key, size, passage], write)
    return json.loads((folder / "sample.json").read_text())


def overlap(documents: Sequence[str], text: Text) -> Overlap:
    def write(folder: Path) -> None:
        finder, index = Finder(documents), index_of(text)
        masks = [finder.found_in(index.hashes(held_out=side)) for side in (False, True)]
        np.savez_compressed(folder / "overlap.npz", masks=masks, size=sum(index.sizes))

    folder = cached("overlaps", [VERSION, text.key, digest(documents)], write)
    with np.load(folder / "overlap.npz") as stored:
        trained, held_out = stored["masks"]
        return Overlap(trained, held_out, int(stored["size"]))
