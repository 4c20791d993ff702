"""A tokenized mixture of sources, the order in which a run reads it, and its batches."""

import dataclasses
import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int
from more_itertools import chunked

from kimijax.config.base import digest
from kimijax.data.config import DataConfig
from kimijax.data.shards import TokenStream
from kimijax.data.synthetic_tasks import TaskConfig
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.patches import Patches

_FEISTEL_ROUNDS = 8


class Batch(NamedTuple):
    """A batch of sequences of packed documents. Each begins with eos, and predicts the next eos."""

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    """The documents of a sequence are numbered from 1."""
    positions: Int[np.ndarray, "batch time"]
    """Positions restart from 0 in each document."""
    weights: Float[np.ndarray, "batch time"]
    """A weight is 1 where the target is scored, and 0 on padding."""


class MediaBatch(NamedTuple):
    """A `Batch` with the images and clips whose placeholders are among its tokens."""

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    positions: Int[np.ndarray, "batch time"]
    weights: Float[np.ndarray, "batch time"]
    media: Patches


AnyBatch = Batch | MediaBatch
B = TypeVar("B", Batch, MediaBatch)


def pack(
    windows: Int[np.ndarray, "batch time+1"],
    eos_id: int,
    lengths: Int[np.ndarray, " batch"] | None = None,
) -> Batch:
    """Find the documents in windows of tokens. A window's targets past its length are padding."""
    tokens, targets = windows[:, :-1].copy(), windows[:, 1:].copy()
    time = np.arange(tokens.shape[1], dtype=np.int32)
    starts = (tokens == eos_id) | (time == 0)
    segment_ids = np.cumsum(starts, axis=1, dtype=np.int32)
    positions = time - np.maximum.accumulate(starts * time, axis=1)
    weights = np.ones(tokens.shape, np.float32)
    if lengths is not None:
        weights *= time < lengths[:, None]
    return Batch(tokens, targets, segment_ids, positions, weights)


@dataclasses.dataclass(frozen=True)
class Part:
    """A part is one source of a mixture, or a pool of sources without weights."""

    train: TokenStream
    held_out: TokenStream
    weight: float


def reweighted(parts: Sequence[Part], total: float) -> list[Part]:
    """Scale the parts' weights so that they add up to `total`."""
    present = sum(part.weight for part in parts)
    return [dataclasses.replace(part, weight=total * part.weight / present) for part in parts]


class Corpus:
    """A corpus gives batches of sequences, each a window of `seq_len` targets from one part."""

    task: TaskConfig | None = None
    """A synthetic task generates the sequences, if they are not text."""

    def __init__(
        self, tokenizer: Tokenizer, parts: Sequence[Part], config: DataConfig | None = None
    ) -> None:
        self.tokenizer, self.config = tokenizer, config or DataConfig()
        start = self.config.start_token
        self.start_id = tokenizer.eos_id if start is None else start
        # Rounding makes weights of 2:1 and of 0.6:0.3 the very same mixture.
        self.parts = [
            dataclasses.replace(part, weight=float(f"{part.weight:.9g}"))
            for part in reweighted(parts, 1.0)
        ]
        self.train_tokens = sum(len(part.train) for part in parts)
        self.held_out_tokens = sum(len(part.held_out) for part in parts)
        contents = [
            (part.train.record.sha256, part.held_out.record.sha256, part.weight)
            for part in self.parts
        ]
        framing = [self.start_id] if self.start_id != tokenizer.eos_id else []
        self.fingerprint = digest([tokenizer.fingerprint, contents, *framing])

    @functools.cached_property
    def token_bytes(self) -> Float[np.ndarray, " vocab"]:
        """The length of each token, scaled so that the held-out text has its true size."""
        rates = [
            (part.weight / record.tokens) * np.array([record.text_bytes, record.token_bytes])
            for part in self.parts
            if (record := part.held_out.record).token_bytes and self.config.split_version > 1
        ]
        return self.tokenizer.token_bytes * (np.divide(*np.sum(rates, axis=0)) if rates else 1.0)

    @property
    def contents(self) -> str:
        """A fingerprint that ignores the schedule, and so is equal for arms that compare fairly."""
        return self.fingerprint

    def epochs(self, tokens: int) -> float:
        """Count the passes that so many training tokens make over the most repeated source."""
        return max((tokens * part.weight / len(part.train) for part in self.parts), default=0.0)

    def train_batches(
        self,
        *,
        seed: int,
        batch_size: int,
        seq_len: int,
        start_step: int = 0,
        rows: Sequence[int] | None = None,
    ) -> Iterator[Batch]:
        """Yield batches without end, or only the sequences at the indices `rows` of each.

        The seed fixes one order of sequences, and step s takes the s-th `batch_size` of them. So
        the step is the only state. Sequences are read on demand, with no threads or workers.
        """
        read, indices = self.reader(seed, seq_len), range(batch_size) if rows is None else rows
        firsts = itertools.count(start_step * batch_size, batch_size)
        return (read(first + index for index in indices) for first in firsts)

    def check_length(self, seq_len: int) -> None:
        """Refuse a length that is too short to evaluate with, before any training is spent."""

    def reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        """Return a function that makes a batch of training sequences, given their numbers."""
        counts = [_window_count(part.train, seq_len) for part in self.parts]
        order = data_order(counts, [part.weight for part in self.parts], str(seed))

        def window(number: int) -> Int[np.ndarray, " time+1"]:
            part, index = order[number]
            # The last window wraps around to the stream's start, so that none is padded.
            return self.parts[part].train.read(index * seq_len, seq_len + 1)

        def read(numbers: Iterable[int]) -> Batch:
            windows = np.stack(list(map(window, numbers)))
            return self._with_start_token(pack(windows, self.tokenizer.eos_id))

        return read

    def _with_start_token(self, batch: B) -> B:
        """As an input, eos only begins a document, so a start token may stand in for it."""
        batch.tokens[batch.tokens == self.tokenizer.eos_id] = self.start_id
        return batch

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        """Yield held-out windows, evenly spaced over each source and shared out by the weights.

        No token is scored twice, and every source that has any gives at least one window.
        """
        chosen = []
        unscored = sum(part.weight for part in self.parts if not len(part.held_out))
        for part in self.parts:
            available = _window_count(part.held_out, seq_len)
            share = part.weight / (1 - unscored) * max_tokens / seq_len
            wanted = min(max(int(share), 1), available)
            middles = ((2 * index + 1) * available // (2 * wanted) for index in range(wanted))
            chosen += [(part.held_out, window * seq_len) for window in middles]

        for some in chunked(chosen, batch_size):
            windows = np.full((batch_size, seq_len + 1), self.tokenizer.eos_id, np.int32)
            lengths = np.zeros(batch_size, np.int32)
            for slot, (stream, start) in enumerate(some):
                lengths[slot] = length = min(seq_len, len(stream) - start)
                windows[slot, : length + 1] = stream.read(start, length + 1)
            yield self._with_start_token(pack(windows, self.tokenizer.eos_id, lengths))


def _window_count(stream: TokenStream, seq_len: int) -> int:
    return -(-len(stream) // seq_len)


def data_order(counts: Sequence[int], weights: Sequence[float], key: str) -> Any:
    """Return an endless list of (source, index) that mixes sources of these sizes by weight."""
    sources = [_Epochs(source, count, key) for source, count in enumerate(counts)]
    if len(sources) == 1:
        return sources[0]
    import grain  # which imports JAX

    return grain.MapDataset.mix(list(map(grain.MapDataset.source, sources)), weights)


@dataclasses.dataclass(frozen=True)
class _Epochs:
    """An endless Grain source, which shuffles the indices of one source afresh in each epoch."""

    source: int
    count: int
    key: str

    def __len__(self) -> int:
        return sys.maxsize  # Grain takes this to mean endless.

    def __getitem__(self, number: Any) -> tuple[int, int]:
        epoch, index = divmod(int(number), self.count)
        return self.source, permuted(index, self.count, f"{self.key} {self.source} {epoch}")


def permuted(index: int, length: int, key: str) -> int:
    """Return where `index` goes in the permutation of `range(length)` that `key` selects.

    A Feistel network permutes the numbers of an even count of bits, and cycle walking restricts it
    to the range, in fewer than four tries on average. Grain's shuffle is not used: in 0.2.19 it
    drops an index at some lengths (65,537), and its steps are less varied than chance.
    """
    half = max((length - 1).bit_length() + 1, 2) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        index = left << half | right
        if index < length:
            return index
