"""From a config to a corpus: through the cache, or through a folder that `prepare` wrote."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kimijax.data.bpe import train_bpe
from kimijax.data.cache import cached
from kimijax.data.chat.conversations import Passages
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.config import BYTES, CHAT, PYTHON, DataConfig, bpe_size
from kimijax.data.corpus import Corpus, Part, reweighted
from kimijax.data.formats import CORPUS_RECORD
from kimijax.data.kimi_tokenizer import with_chat
from kimijax.data.listing import stamp
from kimijax.data.mixture import Text, prepared_folder, prepared_texts, raw_texts, realigned
from kimijax.data.shards import FORMAT_VERSION, open_shards, write_shards
from kimijax.data.task_corpus import TaskCorpus
from kimijax.data.tokenizer import Tokenizer
from kimijax.data.tokenizer_files import load_tokenizer
from kimijax.errors import UserError
from kimijax.files import atomic_folder
from kimijax.integrity import read_record, write_record

logger = logging.getLogger(__name__)

# Raise this with any change to what text is read, how it is split or how a BPE is trained.
_CACHE_VERSION = 1


def open_corpus(config: DataConfig) -> Corpus:
    """The corpus of a config. Raw text is tokenized into the cache, unless it is there already."""
    if config.task:
        return TaskCorpus(config.task)
    if config.format == "chat":
        return _open_conversations(config)
    prepared = [(f, source.weight) for source in config.sources if (f := prepared_folder(source))]
    texts = raw_texts(config)
    keys = [text.key for text in texts]

    size = bpe_size(config.tokenizer)
    if prepared:
        tokenizer = _prepared_tokenizer(config.tokenizer, [folder for folder, _ in prepared])
    elif size:
        key = [size, keys, list(texts.values())]
        folder = _cached("tokenizers", key, lambda out: _train(texts, size).save(out))
        tokenizer = _as_named(load_tokenizer(folder), config.tokenizer)
    else:
        tokenizer = load_tokenizer(config.tokenizer)
    if config.only_media:
        return Corpus(tokenizer, [])

    groups = [(_prepared_parts(f, config, tokenizer), weight or 1.0) for f, weight in prepared]
    for text, weight in texts.items():
        groups.append(([Part(*open_shards(_cached_shards(text, tokenizer)), 1.0)], weight))
    parts = []
    for group, weight in groups:
        tokens = sum(len(part.train) for part in group)
        parts += reweighted(group, weight if config.is_weighted else tokens)
    return Corpus(tokenizer, parts)


def prepare_corpus(config: DataConfig, out: Path) -> Corpus:
    """Tokenize into a folder that stands alone. It appears only once it is complete."""
    if config.task:
        raise UserError("A task needs no preparing. Train on it with --set data.task=KIND.")
    if config.format == "chat":
        raise UserError("Conversations need no preparing. Train with --set data.format=chat.")
    if config.eval:
        raise UserError("Evaluation sets need no preparing. Set data.eval when you train.")
    for source in filter(prepared_folder, config.sources):
        raise UserError(f"{source.path} is already prepared. Pass it to --data as it is.")
    stamp(config.sources)  # A wrong path should not wait for the sources before it.
    texts = raw_texts(config)
    with atomic_folder(out) as folder:
        spec, size = config.tokenizer, bpe_size(config.tokenizer)
        tokenizer = _as_named(_train(texts, size), spec) if size else load_tokenizer(spec)
        tokenizer.save(folder)
        for index, text in enumerate(texts):
            _tokenize(folder / f"part-{index}", text, tokenizer)
        record = {"config": config.to_raw(), "weights": list(texts.values())}
        write_record(folder / CORPUS_RECORD, record, version=FORMAT_VERSION)
    return Corpus(tokenizer, _prepared_parts(out, DataConfig(), tokenizer))


def _open_conversations(config: DataConfig) -> Corpus:
    if any(source.path == PYTHON or prepared_folder(source) for source in config.sources):
        raise UserError("data.format is chat. Give JSON Lines or Parquet files with --data.")
    if not (size := bpe_size(config.tokenizer)):
        return ChatCorpus(config, load_tokenizer(config.tokenizer))
    texts = {Passages(source, config.held_out): source.weight or 1.0 for source in config.sources}
    key = ["chat", size, stamp(config.sources), config.held_out, list(texts.values())]
    folder = _cached("tokenizers", key, lambda out: train_bpe(texts, size).save(out))
    return ChatCorpus(config, _as_named(load_tokenizer(folder), config.tokenizer))


def _prepared_parts(folder: Path, config: DataConfig, tokenizer: Tokenizer) -> list[Part]:
    """Its own shards, unless more is to be held out of them."""
    parts = []
    for text, weight in prepared_texts(folder).items():
        changed = realigned(text, config)
        shards = text.folder if changed is text else _cached_shards(changed, tokenizer)
        parts.append(Part(*open_shards(shards), weight))
    return parts


def _prepared_tokenizer(spec: str, folders: Sequence[Path]) -> Tokenizer:
    """The tokenizer that the folders share. A config that names one must name that one."""
    record = read_record(folders[0] / CORPUS_RECORD, version=FORMAT_VERSION)
    # Control tokens come last and text never gives them, so the shards hold with them added.
    tokenizer = _as_named(load_tokenizer(folders[0]), spec)
    made_with = record["config"]["tokenizer"]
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


def _cached_shards(text: Text, tokenizer: Tokenizer) -> Path:
    key = [text.key, tokenizer.fingerprint]
    return _cached("shards", key, lambda out: _tokenize(out, text, tokenizer))


def _cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    return cached(kind, [_CACHE_VERSION, FORMAT_VERSION, key], build)


def _train(texts: Mapping[Text, float], vocab_size: int) -> Tokenizer:
    logger.info("Training a BPE of %d tokens", vocab_size)
    return train_bpe(texts, vocab_size)


def _tokenize(folder: Path, text: Text, tokenizer: Tokenizer) -> None:
    logger.info("Tokenizing %s", text.name)
    console = Console(stderr=True)
    read = TextColumn("{task.completed:,.0f} characters")
    columns = (SpinnerColumn(), read, TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def counted() -> Iterator[tuple[str, bool]]:
            for document, is_held_out in text:
                bar.advance(task, len(document))
                yield document, is_held_out

        write_shards(folder, counted(), tokenizer)
