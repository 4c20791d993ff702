"""Opening the corpus of a config, through the cache or a folder that `prepare` wrote."""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from kimijax.config.base import digest
from kimijax.data import shards
from kimijax.data.cache import cache_in, cached, remedy_for
from kimijax.data.chat.conversations import MessageText
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.config import BYTES, CHAT, PYTHON, DataConfig, Source, TextConfig, bpe_size
from kimijax.data.corpus import Corpus, Part, reweighted
from kimijax.data.shards import prepared_folder, prepared_record
from kimijax.data.sources.files import files_fingerprint
from kimijax.data.sources.readers import CORPUS_RECORD
from kimijax.data.splits import index, mixture
from kimijax.data.splits.mixture import Scored, groups_of, raw_texts, scored_texts, texts_in
from kimijax.data.splits.texts import VERSION, PreparedText, Text
from kimijax.data.synthetic_corpus import TaskCorpus
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.data.tokenizer.kimi import with_chat
from kimijax.data.tokenizer.loading import load_tokenizer, train_bpe
from kimijax.errors import UserError, warn_once
from kimijax.storage.files import atomic_folder
from kimijax.storage.integrity import seal, verify

logger = logging.getLogger(__name__)

# Raise the first with any change to how a BPE is trained. A text's key covers how it is split.
_VERSIONS = [1, shards.ShardsRecord.format_version]


def open_corpus(config: DataConfig, after: Sequence[TextConfig] = ()) -> Corpus:
    """Open the corpus of a config. Raw text is tokenized into the cache, unless it is there.

    No text is scored that this mixture, or those that it comes `after`, train on.
    """
    if config.task:
        return TaskCorpus(config.task)
    if config.format == "chat":
        return _open_conversations(config)
    prepared = [folder for source in config.sources if (folder := prepared_folder(source))]
    texts = {} if config.only_media and not bpe_size(config.tokenizer) else raw_texts(config)
    if prepared:
        tokenizer = _prepared_tokenizer(config.tokenizer, prepared)
        for folder in prepared if config.held_out != DataConfig().held_out else ():
            if (share := prepared_record(folder).config["held_out"]) != config.held_out:
                warn_once(f"{folder} keeps its own held_out, {share}. To change it, prepare again.")
    else:
        tokenizer = _raw_tokenizer(config.tokenizer, texts.items())
    if config.only_media:
        return Corpus(tokenizer, [])

    groups = mixture.prepared_groups(config)
    groups += [(weight, {text: 1.0}) for text, weight in texts.items()]
    own = [text for _, group in groups for text in group]
    # A prepared folder on its own is taken with the split that it was given.
    is_one_folder = len(groups) == 1 and all(isinstance(text, PreparedText) for text in own)
    plain = (other for other in after if other.format == "text")
    before = texts_in([group for other in plain for group in groups_of(other)])
    earlier = [text for text in before if text not in own]
    keeps_split = (is_one_folder and not earlier) or config.split_version == 1
    scored = None if keeps_split else scored_texts(own, earlier)
    parts = []
    for weight, group in groups:
        found = [_part(text, scored, tokenizer, share) for text, share in group.items()]
        tokens = sum(len(part.train) for part in found)
        parts += reweighted(found, (weight or 1.0) if config.is_weighted else tokens)
    return Corpus(tokenizer, parts, config)


def prepare_corpus(config: DataConfig, out: Path) -> Corpus:
    """Tokenize into a self-contained folder, which appears only once it is complete.

    If this is interrupted, the same call resumes it.
    """
    if config.task:
        raise UserError("A task needs no preparing. Train on it with --set data.task=KIND.")
    if config.format == "chat":
        raise UserError("Conversations need no preparing. Train with --set data.format=chat.")
    if config.vision:
        raise UserError("Images need no preparing. Set data.vision when you train.")
    if config.eval:
        raise UserError("Evaluation sets need no preparing. Set data.eval when you train.")
    for source in filter(prepared_folder, config.sources):
        raise UserError(f"{source.path} is already prepared. Pass it to --data as it is.")
    given = None if bpe_size(config.tokenizer) else load_tokenizer(config.tokenizer)
    job = digest(
        [VERSION, config.to_raw(), files_fingerprint(config.sources), given and given.fingerprint]
    )
    with atomic_folder(out, job) as folder:
        with cache_in(work := folder / ".work"):
            texts = raw_texts(config)
            tokenizer = given or _raw_tokenizer(config.tokenizer, texts.items())
            tokenizer.save(folder)
            scored = scored_texts(list(texts)) if config.split_version > 1 else None
            for number, text in enumerate(texts):
                part = folder / f"part-{number}"
                if not (part / shards.RECORD).exists():
                    pairs = itertools.chain(_training(text), scored[text]) if scored else text
                    logger.info("Tokenizing %s", text.name)
                    shards.write_shards(part, pairs, tokenizer)
                indexed = index.index_of(text).folder
                shutil.copytree(indexed, part / index.FOLDER, dirs_exist_ok=True)
        seal(folder, [file.name for file in folder.glob("[!.]*.*") if file.name != CORPUS_RECORD])
        record = shards.CorpusRecord(config=config.to_raw(), weights=list(texts.values()))
        record.write(folder / CORPUS_RECORD)
        shutil.rmtree(work)
    return open_corpus(DataConfig(sources=(Source(path=str(out.absolute())),)))


def _raw_tokenizer(spec: str, texts: Collection[tuple[Text, float]]) -> Tokenizer:
    """Load a tokenizer, or for `bpe:N` train one on the weighted texts."""
    if not (size := bpe_size(spec)):
        return load_tokenizer(spec)
    key = [*_VERSIONS, [size, [text.key for text, _ in texts], [weight for _, weight in texts]]]
    folder = cached("tokenizers", key, lambda out: train_bpe(texts, size).save(out))
    return _as_named(load_tokenizer(folder), spec)


def _part(text: Text, scored: Scored | None, tokenizer: Tokenizer, weight: float) -> Part:
    """Tokenize one part. What is scored depends on the whole mixture, so it is cached apart."""

    def streams(
        key: object, pairs: Iterable[tuple[str, bool]], name: str | None = None
    ) -> tuple[shards.TokenStream, shards.TokenStream]:
        def tokenize(out: Path) -> None:
            if name:
                logger.info("Tokenizing %s", name)
            shards.write_shards(out, pairs, tokenizer)

        key = [*_VERSIONS, [key, tokenizer.fingerprint]]
        folder = cached("shards", key, tokenize, resumes=True)
        return shards.open_shards(folder, remedy_for(folder))

    if isinstance(text, PreparedText):
        train, held_out = shards.open_shards(text.folder)
    elif scored:
        train, held_out = streams(["training", text.key], _training(text), text.name)
    else:
        train, held_out = streams(text.key, text, text.name)
    if scored:
        _, held_out = streams(scored[text].key, scored[text])
    return Part(train, held_out, weight)


def _training(text: Text) -> Iterator[tuple[str, bool]]:
    yield from ((document, False) for document, is_held_out in text if not is_held_out)


def _open_conversations(config: DataConfig) -> Corpus:
    if any(source.path == PYTHON or prepared_folder(source) for source in config.sources):
        raise UserError("data.format is chat. Give JSON Lines or Parquet files with --data.")
    texts = [(MessageText(each, config.held_out), each.weight or 1.0) for each in config.sources]
    return ChatCorpus(config, _raw_tokenizer(config.tokenizer, texts))


def _prepared_tokenizer(spec: str, folders: Sequence[Path]) -> Tokenizer:
    """Return the tokenizer that the folders share. A config may not name another."""
    for folder in folders:
        verify(folder, remedy=shards.PREPARE_AGAIN)
    # Control tokens come last and text never gives them, so the shards hold with them added.
    tokenizer = _as_named(load_tokenizer(folders[0]), spec)
    made_with = prepared_record(folders[0]).config["tokenizer"]
    if bpe_size(spec):
        agrees = spec in (made_with, made_with + CHAT)
    else:
        agrees = spec == BYTES or load_tokenizer(spec).fingerprint == tokenizer.fingerprint
    if not agrees:
        raise UserError(
            f"data.tokenizer is {spec}, but {folders[0]} was prepared with another ({made_with}). "
            f"Set data.tokenizer={folders[0]}, or prepare the text again."
        )
    for folder in folders[1:]:
        if _as_named(load_tokenizer(folder), spec).fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"{folder} and {folders[0]} have different tokenizers. "
                f"Prepare the first again with --tokenizer {folders[0]}"
            )
    return tokenizer


def _as_named(tokenizer: Tokenizer, spec: str) -> Tokenizer:
    return with_chat(tokenizer) if spec.endswith(CHAT) else tokenizer
