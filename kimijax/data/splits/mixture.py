"""The texts behind a config, before any tokenizer."""

from pathlib import Path

import numpy as np

from kimijax.config.base import Raw
from kimijax.data.config import PYTHON, TRAIN, Source, TextConfig
from kimijax.data.overlap import pieces, spans_of, with_margin
from kimijax.data.shards import FORMAT_VERSION, PREPARE_AGAIN
from kimijax.data.sources.documents import SplitText
from kimijax.data.sources.readers import CORPUS_RECORD, is_prepared
from kimijax.data.splits.decontaminate import without_copies
from kimijax.data.splits.index import held_out_sample, overlap
from kimijax.data.splits.texts import PreparedText, Realigned, Text
from kimijax.errors import UserError
from kimijax.storage.integrity import read_record


def prepared_folder(source: Source) -> Path | None:
    if source.path == PYTHON or not is_prepared(folder := Path(source.path).expanduser()):
        return None
    if source.split != TRAIN:
        raise UserError(f"{folder} holds prepared shards, which have no other split. Remove split.")
    return folder


def prepared_record(folder: Path) -> Raw:
    return read_record(folder / CORPUS_RECORD, version=FORMAT_VERSION, remedy=PREPARE_AGAIN)


def prepared_texts(folder: Path) -> dict[PreparedText, float]:
    weights = prepared_record(folder)["weights"]
    return {PreparedText(folder / f"part-{i}"): weight for i, weight in enumerate(weights)}


def raw_texts(config: TextConfig) -> dict[Text, float]:
    """The text to tokenize, with weights. Without any, the sources are pooled into one."""
    raw = [source for source in config.sources if not prepared_folder(source)]
    pools: list[tuple[tuple[Source, ...], float]] = [((s,), s.weight or 1.0) for s in raw]
    if raw and not config.is_weighted:
        pools = [(tuple(dict.fromkeys(raw)), 1.0)]
    texts: dict[Text, float] = {}
    for sources, weight in pools:
        text = realigned(SplitText(sources, config.held_out, config.split_version), config)
        texts[text] = texts.get(text, 0.0) + weight
    if config.split_version == 1 or not texts:
        return texts
    for text in texts:
        _ = text.key  # A wrong path should not wait for the sources before it to be read.
    return without_copies(texts, [text for _, parts in prepared_groups(config) for text in parts])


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
    return Realigned(text, tuple(passages)) if passages else text


Group = tuple[float | None, dict[Text, float]]
"""A weight, or None to count by size, and the texts that share it in their own proportions."""


def groups_of(config: TextConfig) -> list[Group]:
    groups: list[Group] = [(weight, {text: 1.0}) for text, weight in raw_texts(config).items()]
    groups += prepared_groups(config)
    return groups if config.is_weighted else [(None, texts) for _, texts in groups]


def prepared_groups(config: TextConfig) -> list[Group]:
    return [
        (source.weight or 1.0, {realigned(t, config): w for t, w in prepared_texts(folder).items()})
        for source in config.sources
        if (folder := prepared_folder(source))
    ]
