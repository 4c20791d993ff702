"""A tokenized mixture of sources, and the order in which a run sees it."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from kimijax.config.base import digest
from kimijax.data.batches import Batch, pack
from kimijax.data.config import DataConfig
from kimijax.data.shards import TokenStream
from kimijax.data.shuffle import permuted
from kimijax.data.synthetic_tasks import TaskConfig
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Part:
    """One ingredient of a mixture."""

    train: TokenStream
    held_out: TokenStream
    weight: float


def reweighted(parts: Sequence[Part], total: float) -> list[Part]:
    """The same proportions, with weights that add up to `total`."""
    present = sum(part.weight for part in parts)
    return [dataclasses.replace(part, weight=total * part.weight / present) for part in parts]


class Corpus:
    """A batch's rows are windows of `seq_len` targets, cut end to end from each stream."""

    task: TaskConfig | None = None
    """What generates the rows, if they are not text."""

    def __init__(
        self, tokenizer: Tokenizer, parts: Sequence[Part], config: DataConfig | None = None
    ) -> None:
        self.tokenizer, self.config = tokenizer, config or DataConfig()
        start = self.config.start_token
        self.start_id = tokenizer.eos_id if start is None else start
        # Rounding makes weights of 2:1 and of 0.6:0.3 the very same mixture.
        self._parts = [
            dataclasses.replace(part, weight=float(f"{part.weight:.9g}"))
            for part in reweighted(parts, 1.0)
        ]
        self.train_tokens = sum(len(part.train) for part in parts)
        self.held_out_tokens = sum(len(part.held_out) for part in parts)
        contents = [
            (part.train.record.sha256, part.held_out.record.sha256, part.weight)
            for part in self._parts
        ]
        framing = [self.start_id] if self.start_id != tokenizer.eos_id else []
        self.fingerprint = digest([tokenizer.fingerprint, contents, *framing])

    @functools.cached_property
    def token_bytes(self) -> Float[np.ndarray, " vocab"]:
        """The tokenizer's, scaled so that over the held-out text they add up to its own bytes."""
        rates = [
            (part.weight / record.tokens) * np.array([record.text_bytes, record.token_bytes])
            for part in self._parts
            if (record := part.held_out.record).token_bytes and self.config.split_version > 1
        ]
        return self.tokenizer.token_bytes * (np.divide(*np.sum(rates, axis=0)) if rates else 1.0)

    @property
    def contents(self) -> str:
        """The fingerprint, without when things are seen: equal for arms that compare fairly."""
        return self.fingerprint

    def epochs(self, tokens: int) -> float:
        """The passes over the most repeated source that so many training tokens make."""
        return max((tokens * part.weight / len(part.train) for part in self._parts), default=0.0)

    def train_batches(
        self,
        *,
        seed: int,
        batch_size: int,
        seq_len: int,
        start_step: int = 0,
        shard: tuple[int, int] = (0, 1),
        rows: Sequence[int] | None = None,
    ) -> Iterator[Batch]:
        """Endless batches, or part of each: some `rows`, or an even `shard=(index, count)`.

        The seed fixes one sequence of rows, and step s takes the s-th `batch_size` of them. So the
        step is all the state there is. Rows are read on demand, with no threads or workers.
        """
        index, count = shard
        if batch_size % count:
            raise UserError(
                f"train.batch_size: {batch_size} rows do not divide among {count} processes. "
                f"Choose a multiple of {count}."
            )
        read = self._reader(seed, seq_len)
        size = batch_size // count
        wanted = range(index * size, (index + 1) * size) if rows is None else rows
        firsts = itertools.count(start_step * batch_size, batch_size)
        return (read(first + row for row in wanted) for first in firsts)

    def check_length(self, seq_len: int) -> None:
        """Refuse rows that are too short to be scored on, before any training is spent."""

    def _reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        """Makes a batch of any of the rows that a run will ever see, by their numbers."""
        import grain

        streams = [
            grain.MapDataset.source(_ShuffledWindows(part.train, seq_len, key=f"{seed} {index}"))
            for index, part in enumerate(self._parts)
        ]
        weights = [part.weight for part in self._parts]
        rows: Any = streams[0] if len(streams) == 1 else grain.MapDataset.mix(streams, weights)
        return lambda numbers: self._pack(np.stack([rows[n] for n in numbers]))

    def _pack(
        self,
        windows: Int[np.ndarray, "batch time+1"],
        lengths: Int[np.ndarray, " batch"] | None = None,
    ) -> Batch:
        """As an input, the eos before a document only begins it, so a start token can stand in."""
        batch = pack(windows, self.tokenizer.eos_id, lengths)
        if self.start_id != self.tokenizer.eos_id:
            batch.tokens[batch.tokens == self.tokenizer.eos_id] = self.start_id
        return batch

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        """Held-out windows, evenly spaced over each source and shared out by the weights.

        No token is scored twice, and every source that has any gives at least one window.
        """
        chosen = []
        unscored = sum(part.weight for part in self._parts if not len(part.held_out))
        for part in self._parts:
            available = _window_count(part.held_out, seq_len)
            share = part.weight / (1 - unscored) * max_tokens / seq_len
            wanted = min(max(int(share), 1), available)
            middles = ((2 * index + 1) * available // (2 * wanted) for index in range(wanted))
            chosen += [(part.held_out, window * seq_len) for window in middles]

        for first in range(0, len(chosen), batch_size):
            windows = np.full((batch_size, seq_len + 1), self.tokenizer.eos_id, np.int32)
            lengths = np.zeros(batch_size, np.int32)
            for row, (stream, start) in enumerate(chosen[first : first + batch_size]):
                lengths[row] = length = min(seq_len, len(stream) - start)
                windows[row, : length + 1] = stream.read(start, length + 1)
            yield self._pack(windows, lengths)


def _window_count(stream: TokenStream, seq_len: int) -> int:
    return -(-len(stream) // seq_len)


@dataclasses.dataclass(frozen=True)
class _ShuffledWindows:
    """An endless Grain source: a stream's windows, in a fresh order each epoch.

    The last window runs on into the stream's start, so training rows need no padding.
    """

    stream: TokenStream
    seq_len: int
    key: str

    def __len__(self) -> int:
        return sys.maxsize  # What Grain takes to mean endless.

    def __getitem__(self, row: Any) -> Int[np.ndarray, " time+1"]:
        count = _window_count(self.stream, self.seq_len)
        epoch, index = divmod(int(row), count)
        window = permuted(index, count, key=f"{self.key} {epoch}")
        return self.stream.read(window * self.seq_len, self.seq_len + 1)
