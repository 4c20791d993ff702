"""The weighted texts that a config's sources give, before any tokenizer."""

from pathlib import Path

import numpy as np

from kimijax.data.config import PYTHON, TRAIN, Source, TextConfig
from kimijax.data.shards import PREPARE_AGAIN, CorpusRecord
from kimijax.data.sources.readers import CORPUS_RECORD, is_prepared
from kimijax.data.splits.decontaminate import without_copies
from kimijax.data.splits.index import held_out_sample, overlap
from kimijax.data.splits.overlap import pieces, spans_of, with_margin
from kimijax.data.splits.texts import AlsoHeldOut, PreparedText, SplitText, Text
from kimijax.errors import UserError

Group = tuple[float | None, dict[Text, float]]
"""A group is a weight, or None to count by size, and the texts that share it in proportion."""


def prepared_folder(source: Source) -> Path | None:
    if source.path == PYTHON or not is_prepared(folder := Path(source.path).expanduser()):
        return None
    if source.split != TRAIN:
        raise UserError(f"{folder} holds prepared shards, which have no other split. Remove split.")
    return folder


def prepared_record(folder: Path) -> CorpusRecord:
    return CorpusRecord.read(folder / CORPUS_RECORD, PREPARE_AGAIN)


def raw_texts(config: TextConfig) -> dict[Text, float]:
    """Return the texts to tokenize, with their weights. Sources without any are pooled."""
    raw = [source for source in config.sources if not prepared_folder(source)]
    pools: list[tuple[tuple[Source, ...], float]] = [((s,), s.weight or 1.0) for s in raw]
    if raw and not config.is_weighted:
        pools = [(tuple(dict.fromkeys(raw)), 1.0)]
    texts: dict[Text, float] = {}
    for sources, weight in pools:
        text = with_also_held_out(SplitText(sources, config.held_out, config.split_version), config)
        texts[text] = texts.get(text, 0.0) + weight
    if config.split_version == 1 or not texts:
        return texts
    for text in texts:
        _ = text.key  # A wrong path should not wait for the sources before it to be read.
    return without_copies(texts, [text for _, parts in prepared_groups(config) for text in parts])


def with_also_held_out(text: Text, config: TextConfig) -> Text:
    """Move what the config's `also_held_out` names into a text's held-out split."""
    passages: list[str] = []
    for other in config.also_held_out:
        parts = [part for _, group in groups_of(other) for part in group]
        documents = [document for part in parts for document in held_out_sample(part)]
        # What the other trains on as well, such as a licence, stays where it is.
        trained = np.any([overlap(documents, part).trained for part in parts], axis=0)
        for document, span in zip(documents, spans_of(documents), strict=True):
            passages += pieces(document, ~with_margin(trained[span]))
    return AlsoHeldOut(text, tuple(passages)) if passages else text


def groups_of(config: TextConfig) -> list[Group]:
    groups: list[Group] = [(weight, {text: 1.0}) for text, weight in raw_texts(config).items()]
    groups += prepared_groups(config)
    return groups if config.is_weighted else [(None, texts) for _, texts in groups]


def prepared_groups(config: TextConfig) -> list[Group]:
    groups: list[Group] = []
    for source in config.sources:
        if folder := prepared_folder(source):
            weights = prepared_record(folder).weights
            texts = (PreparedText(folder / f"part-{number}") for number in range(len(weights)))
            parts = zip((with_also_held_out(t, config) for t in texts), weights, strict=True)
            groups.append((source.weight or 1.0, dict(parts)))
    return groups
