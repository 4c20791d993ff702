"""Token streams on disk: raw little-endian ids in shards, described by a versioned record."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int

from kimijax.data.tokenizer import Tokenizer
from kimijax.errors import UserError
from kimijax.integrity import read_record, write_record

FORMAT_VERSION = 1
SHARD_TOKENS = 2**30

_RECORD = "shards.json"
_SPLITS = ("train", "held-out")
_BATCH_CHARACTERS = 2**20
_BATCH_DOCUMENTS = 2**10


@dataclasses.dataclass
class StreamRecord:
    """What a stream holds. Its tokens are its documents, each with an eos in front."""

    dtype: str
    shard_tokens: int
    tokens: int = 0
    documents: int = 0
    sha256: str = ""


def _shard_path(folder: Path, split: str, index: int) -> Path:
    return folder / f"{split}-{index:05d}.bin"


class TokenStream:
    """Random access to a split. It is a ring, so the first eos also ends the last document."""

    def __init__(self, folder: Path, split: str, record: StreamRecord) -> None:
        self.record = record
        self._paths = []
        for index, start in enumerate(range(0, record.tokens, record.shard_tokens)):
            path = _shard_path(folder, split, index).absolute()
            size = min(record.shard_tokens, record.tokens - start) * np.dtype(record.dtype).itemsize
            if not path.is_file() or path.stat().st_size != size:
                raise UserError(
                    f"{path} is missing or has the wrong size. Copy it again, or delete "
                    f"{folder} and tokenize the text again."
                )
            self._paths.append(path)
        # Each map holds a file descriptor, and a process may have few.
        self._shard = functools.lru_cache(maxsize=64)(self._map)

    def __len__(self) -> int:
        return self.record.tokens

    def _map(self, index: int) -> Int[np.ndarray, " tokens"]:
        return np.asarray(np.memmap(self._paths[index], self.record.dtype, mode="r"))

    def read(self, start: int, count: int) -> Int[np.ndarray, " count"]:
        tokens = np.empty(count, np.int32)
        done = 0
        while done < count:
            shard, offset = divmod((start + done) % len(self), self.record.shard_tokens)
            piece = self._shard(shard)[offset : offset + count - done]
            tokens[done : done + len(piece)] = piece
            done += len(piece)
        return tokens

    def documents(self, eos_id: int) -> Iterator[list[Int[np.ndarray, " length"]]]:
        """All of them without their eos, a bounded batch at a time."""
        rest = np.zeros(0, np.int32)
        for start in range(1, len(self) + 1, _BATCH_CHARACTERS):
            count = min(_BATCH_CHARACTERS, len(self) + 1 - start)
            tokens = np.append(rest, self.read(start, count))
            *whole, rest = np.split(tokens, np.flatnonzero(tokens == eos_id) + 1)
            yield [document[:-1] for document in whole]


def open_shards(folder: Path) -> tuple[TokenStream, TokenStream]:
    """The training and the held-out stream of a folder that `write_shards` filled."""
    records = read_record(folder / _RECORD, version=FORMAT_VERSION)
    train, held_out = (TokenStream(folder, name, StreamRecord(**records[name])) for name in _SPLITS)
    return train, held_out


class _StreamWriter:
    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer) -> None:
        self._folder, self._split, self._tokenizer = folder, split, tokenizer
        self._hash = hashlib.sha256()
        self.record = StreamRecord("<u2" if tokenizer.vocab_size <= 2**16 else "<u4", SHARD_TOKENS)

    def write(self, documents: list[str]) -> None:
        if not documents:
            return
        eos = np.array([self._tokenizer.eos_id])
        pieces = [piece for ids in self._tokenizer.encode_batch(documents) for piece in (eos, ids)]
        tokens = np.concatenate(pieces, dtype=self.record.dtype, casting="unsafe")
        self._hash.update(tokens.data)
        self.record.documents += len(documents)
        self.record.sha256 = self._hash.hexdigest()
        while len(tokens):
            shard, offset = divmod(self.record.tokens, SHARD_TOKENS)
            piece, tokens = np.split(tokens, [SHARD_TOKENS - offset])
            with _shard_path(self._folder, self._split, shard).open("ab") as file:
                file.write(piece.data)
            self.record.tokens += len(piece)


def write_shards(folder: Path, text: Iterable[tuple[str, bool]], tokenizer: Tokenizer) -> None:
    """Tokenize pairs of a document and whether it is held out, a bounded batch at a time."""
    folder.mkdir(exist_ok=True)
    train, held_out = writers = [_StreamWriter(folder, split, tokenizer) for split in _SPLITS]
    for batch in _in_batches(text):
        train.write([document for document, is_held_out in batch if not is_held_out])
        held_out.write([document for document, is_held_out in batch if is_held_out])
    for path in folder.glob("*.bin"):
        with path.open("ab") as file:
            os.fsync(file.fileno())
    records = [dataclasses.asdict(writer.record) for writer in writers]
    write_record(folder / _RECORD, dict(zip(_SPLITS, records, strict=True)), version=FORMAT_VERSION)


def _in_batches(text: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch: list[tuple[str, bool]] = []
    size = 0
    for document, is_held_out in text:
        if size + len(document) > _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
        batch.append((document, is_held_out))
        size += len(document)
    yield batch
