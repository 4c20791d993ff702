"""Token shards on disk: raw little-endian ids, and the records that describe them."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pydantic
from jaxtyping import Int
from more_itertools import constrained_batches

from kimijax.config.base import Raw
from kimijax.data.cache import cached
from kimijax.data.config import PYTHON, TRAIN, Source
from kimijax.data.sources.files import state_of
from kimijax.data.sources.readers import CORPUS_RECORD
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import DamagedError, UserError
from kimijax.storage.integrity import SUMS_SUFFIX, CheckedArray, Record, damaged, write_sums

logger = logging.getLogger(__name__)

SHARD_TOKENS = 2**30

PREPARE_AGAIN = "Restore it from a copy, or prepare the text again into another folder."

RECORD = "shards.json"
_PROGRESS = "progress.json"
_PROGRESS_SECONDS = 10.0
_TRAIN, _HELD_OUT = "train", "held-out"
_BATCH_CHARACTERS = 2**20
_BATCH_DOCUMENTS = 2**10


@dataclasses.dataclass
class StreamRecord:
    """A stream's tokens are its documents, each with an eos in front.

    Held-out text also has its size in `text_bytes`, and its tokens' total length in `token_bytes`.
    """

    dtype: str
    shard_tokens: int
    tokens: int = 0
    documents: int = 0
    sha256: str = ""
    text_bytes: int = 0
    token_bytes: int = 0


class ShardsRecord(Record, validate_by_name=True):
    """The schema of shards.json, and of progress.json while the shards are being written."""

    train: StreamRecord
    held_out: StreamRecord = pydantic.Field(alias="held-out")


class CorpusRecord(Record):
    """The schema of a prepared folder's kimijax-corpus.json. Each part has one of the `weights`."""

    config: Raw
    weights: list[float]


def prepared_folder(source: Source) -> Path | None:
    folder = Path(source.path).expanduser()
    if source.path == PYTHON or not (folder / CORPUS_RECORD).is_file():
        return None
    if source.split != TRAIN:
        raise UserError(f"{folder} holds prepared shards, which have no other split. Remove split.")
    return folder


def prepared_record(folder: Path) -> CorpusRecord:
    return CorpusRecord.read(folder / CORPUS_RECORD, PREPARE_AGAIN)


def _shard_path(folder: Path, split: str, index: int) -> Path:
    return folder / f"{split}-{index:05d}.bin"


def _shard_sizes(folder: Path, split: str, record: StreamRecord) -> dict[Path, int]:
    """Return the size in bytes that each shard of a stream should have."""
    width, most = np.dtype(record.dtype).itemsize, record.shard_tokens
    return {
        _shard_path(folder, split, index): min(most, record.tokens - start) * width
        for index, start in enumerate(range(0, record.tokens, most))
    }


def _sha256(paths: Iterable[Path]) -> "hashlib._Hash":
    found = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: found)
    return found


class TokenStream:
    """Random access to one split. It wraps around, so the first eos also ends the last document."""

    def __init__(self, folder: Path, split: str, record: StreamRecord, remedy: str) -> None:
        self.record = record
        self._paths = []
        for path, size in _shard_sizes(folder.absolute(), split, record).items():
            if not path.is_file() or path.stat().st_size != size:
                raise DamagedError(f"{path} is missing or has the wrong size. {remedy}")
            self._paths.append(path)
        if not all(path.with_suffix(SUMS_SUFFIX).exists() for path in self._paths):
            self._check_whole(folder / f"{split}-*.bin", remedy)
        # Each map holds a file descriptor, and a process may have few.
        self._shard = functools.lru_cache(maxsize=64)(
            lambda index: CheckedArray(self._paths[index], record.dtype, remedy)
        )

    def __len__(self) -> int:
        return self.record.tokens

    def _check_whole(self, name: Path, remedy: str) -> None:
        """Verify shards that have no page checksums by one full read, until they change."""

        def check(_: Path) -> None:
            logger.info("Checking %s", name)
            if _sha256(self._paths).hexdigest() != self.record.sha256:
                raise damaged(name if len(self._paths) > 1 else self._paths[0], remedy)

        cached("checked", [self.record.sha256, repr([*map(state_of, self._paths)])], check)

    def read(self, start: int, count: int) -> Int[np.ndarray, " count"]:
        tokens = np.empty(count, np.int32)
        done = 0
        while done < count:
            shard, offset = divmod((start + done) % len(self), self.record.shard_tokens)
            piece = self._shard(shard).read(offset, offset + count - done)
            tokens[done : done + len(piece)] = piece
            done += len(piece)
        return tokens

    def documents(self, eos_id: int) -> Iterator[list[Int[np.ndarray, " length"]]]:
        """Yield all documents without their eos, in batches of bounded size."""
        rest = np.zeros(0, np.int32)
        for start in range(1, len(self) + 1, _BATCH_CHARACTERS):
            count = min(_BATCH_CHARACTERS, len(self) + 1 - start)
            tokens = np.append(rest, self.read(start, count))
            *whole, rest = np.split(tokens, np.flatnonzero(tokens == eos_id) + 1)
            yield [document[:-1] for document in whole]


def open_shards(folder: Path, remedy: str = PREPARE_AGAIN) -> tuple[TokenStream, TokenStream]:
    """Open the training and the held-out stream of a folder that `write_shards` filled."""
    record = ShardsRecord.read(folder / RECORD, remedy)
    train = TokenStream(folder, _TRAIN, record.train, remedy)
    return train, TokenStream(folder, _HELD_OUT, record.held_out, remedy)


class _StreamWriter:
    def __init__(
        self, folder: Path, split: str, tokenizer: Tokenizer, begun: StreamRecord | None = None
    ) -> None:
        """Truncate the files to what the record `begun` describes, and continue from there."""
        self._folder, self._split, self._tokenizer = folder, split, tokenizer
        dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
        self.record = begun or StreamRecord(dtype, SHARD_TOKENS)
        sizes = _shard_sizes(folder, split, self.record)
        for path in set(folder.glob(f"{split}-*")) - sizes.keys():
            path.unlink()
        for path, size in sizes.items():
            os.truncate(path, size)
        self._hash = _sha256(sizes)
        if sizes and self._hash.hexdigest() != self.record.sha256:
            raise damaged(folder)

    def write(self, documents: list[str]) -> None:
        if not documents:
            return
        eos = np.array([self._tokenizer.eos_id])
        pieces = [piece for ids in self._tokenizer.encode_batch(documents) for piece in (eos, ids)]
        tokens = np.concatenate(pieces, dtype=self.record.dtype, casting="unsafe")
        self._hash.update(tokens.data)
        self.record.documents += len(documents)
        self.record.sha256 = self._hash.hexdigest()
        if self._split == _HELD_OUT:
            self.record.text_bytes += sum(len(document.encode()) for document in documents)
            self.record.token_bytes += int(self._tokenizer.token_bytes[tokens].sum())
        while len(tokens):
            shard, offset = divmod(self.record.tokens, SHARD_TOKENS)
            piece, tokens = np.split(tokens, [SHARD_TOKENS - offset])
            with _shard_path(self._folder, self._split, shard).open("ab") as file:
                file.write(piece.data)
            self.record.tokens += len(piece)


def write_shards(folder: Path, text: Iterable[tuple[str, bool]], tokenizer: Tokenizer) -> None:
    """Tokenize (document, is held out) pairs, in batches of bounded size.

    In a folder where this was interrupted, it skips the documents that are done.
    """
    from kimijax.display.progress import ProgressBar  # slow to import

    folder.mkdir(exist_ok=True)
    train, held_out = _resumed(folder, tokenizer)
    if done := train.record.documents + held_out.record.documents:
        logger.info("Resuming after %s documents", f"{done:,}")
    record = ShardsRecord(train=train.record, held_out=held_out.record)  # which the writers update
    recorded_at = time.monotonic()
    with ProgressBar() as bar:
        for batch in in_batches(itertools.islice(text, done, None)):
            train.write([document for document, is_held_out in batch if not is_held_out])
            held_out.write([document for document, is_held_out in batch if is_held_out])
            bar.update(f"{train.record.documents + held_out.record.documents:,} documents")
            if time.monotonic() - recorded_at >= _PROGRESS_SECONDS:
                record.write(folder / _PROGRESS)
                recorded_at = time.monotonic()
    for path in folder.glob("*.bin"):
        write_sums(path)
    record.write(folder / RECORD)
    (folder / _PROGRESS).unlink(missing_ok=True)


def _resumed(folder: Path, tokenizer: Tokenizer) -> tuple[_StreamWriter, _StreamWriter]:
    """Continue an interrupted attempt, or start over if its checksums show that data was lost."""
    writer = functools.partial(_StreamWriter, folder, tokenizer=tokenizer)
    if (folder / _PROGRESS).exists():
        with contextlib.suppress(DamagedError, FileNotFoundError):
            begun = ShardsRecord.read(folder / _PROGRESS)
            return writer(_TRAIN, begun=begun.train), writer(_HELD_OUT, begun=begun.held_out)
    return writer(_TRAIN), writer(_HELD_OUT)


def in_batches(text: Iterable[tuple[str, bool]]) -> Iterator[tuple[tuple[str, bool], ...]]:
    return constrained_batches(
        text, _BATCH_CHARACTERS, _BATCH_DOCUMENTS, get_len=lambda pair: len(pair[0]), strict=False
    )
