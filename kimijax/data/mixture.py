"""The text behind a config, before any tokenizer, and a sample of what it holds out."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from kimijax.config import digest
from kimijax.data.bpe import sample_passages
from kimijax.data.cache import cached
from kimijax.data.config import PYTHON, Source, TextConfig
from kimijax.data.documents import SplitText
from kimijax.data.formats import CORPUS_RECORD, is_prepared
from kimijax.data.overlap import Finder, Mask, pieces, spans_of, with_margin
from kimijax.data.shards import FORMAT_VERSION, open_shards
from kimijax.data.tokenizer_files import load_tokenizer
from kimijax.integrity import read_record

# Raise this with any change to how text is sampled or found.
VERSION = 1
SAMPLE_SIZE = 2**22
SAMPLE_PASSAGE = 2**16


class Text(Protocol):
    """Documents, each with whether it is held out. The key changes whenever they do."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> object: ...

    def __iter__(self) -> Iterator[tuple[str, bool]]: ...

    def __hash__(self) -> int: ...


class Overlap(NamedTuple):
    """Of some documents' bytes, end to end, those that a text trains on and holds out."""

    trained: Mask
    held_out: Mask
    size: int
    """Of the whole text, in characters."""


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
class _Realigned:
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


def prepared_folder(source: Source) -> Path | None:
    folder = Path(source.path).expanduser()
    return folder if source.path != PYTHON and is_prepared(folder) else None


def prepared_texts(folder: Path) -> dict[PreparedText, float]:
    weights = read_record(folder / CORPUS_RECORD, version=FORMAT_VERSION)["weights"]
    return {PreparedText(folder / f"part-{i}"): weight for i, weight in enumerate(weights)}


def raw_texts(config: TextConfig) -> dict[Text, float]:
    """The text to tokenize, with weights. Without any, the sources are pooled into one."""
    raw = [source for source in config.sources if not prepared_folder(source)]
    if raw and not config.is_weighted:
        return {realigned(SplitText(tuple(dict.fromkeys(raw)), config.held_out), config): 1.0}
    texts: dict[Text, float] = {}
    for source in raw:
        text = realigned(SplitText((source,), config.held_out), config)
        texts[text] = texts.get(text, 0.0) + (source.weight or 1.0)
    return texts


def realigned(text: Text, config: TextConfig) -> Text:
    """With what the config's `also_held_out` adds to the held-out side."""
    passages: list[str] = []
    for other in config.also_held_out:
        parts = [part for _, group in groups_of(other) for part in group]
        documents = [document for part in parts for document in held_out_sample(part)]
        # What the other trains on as well, such as a licence, stays where it is.
        trained = np.any([overlap(documents, part).trained for part in parts], axis=0)
        for document, span in zip(documents, spans_of(documents), strict=True):
            passages += pieces(document, ~with_margin(trained[span]))
    return _Realigned(text, tuple(passages)) if passages else text


Group = tuple[float | None, dict[Text, float]]
"""A weight, or None to count by size, and the texts that share it in their own proportions."""


def groups_of(config: TextConfig) -> list[Group]:
    groups: list[Group] = [(weight, {text: 1.0}) for text, weight in raw_texts(config).items()]
    for source in config.sources:
        if folder := prepared_folder(source):
            parts = {realigned(text, config): w for text, w in prepared_texts(folder).items()}
            groups.append((source.weight or 1.0, parts))
    return groups if config.is_weighted else [(None, texts) for _, texts in groups]


def held_out_sample(
    text: Text, size: int = SAMPLE_SIZE, passage: int = SAMPLE_PASSAGE
) -> list[str]:
    """All of its held-out side, or passages from all over it, up to a number of characters."""

    def write(folder: Path) -> None:
        documents = (document for document, is_held_out in text if is_held_out)
        (folder / "sample.json").write_text(json.dumps(sample_passages(documents, size, passage)))

    folder = cached("samples", [VERSION, text.key, size, passage], write)
    return json.loads((folder / "sample.json").read_text())


def overlap(documents: Sequence[str], text: Text) -> Overlap:
    """This reads the whole text, once for any run that shares the cache."""

    def write(folder: Path) -> None:
        size = 0

        def counted() -> Iterator[tuple[str, bool]]:
            nonlocal size
            for document, is_held_out in text:
                size += len(document)
                yield document, is_held_out

        masks = Finder(documents).found_in(counted())
        np.savez_compressed(folder / "overlap.npz", masks=masks, size=size)

    folder = cached("overlaps", [VERSION, text.key, digest(documents)], write)
    with np.load(folder / "overlap.npz") as stored:
        trained, held_out = stored["masks"]
        return Overlap(trained, held_out, int(stored["size"]))
