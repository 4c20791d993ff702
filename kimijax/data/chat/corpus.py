"""Conversations as a corpus: whole examples packed into rows, and only their replies scored."""

import bisect
import functools
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from kimijax.config import digest
from kimijax.data.batches import Batch, MediaBatch
from kimijax.data.chat.conversations import Examples, Piece
from kimijax.data.chat.format import Chat
from kimijax.data.chat.split import held_out
from kimijax.data.config import DataConfig
from kimijax.data.corpus import Corpus
from kimijax.data.shuffle import permuted
from kimijax.data.tokenizer import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import MERGE, PatchConfig, Patches, Placed, pack

logger = logging.getLogger(__name__)

Row = list[Piece]

_SPLITS = 48  # A mesh splits a row's patches as it does its tokens: in 2, 3, 4, 6, 8, 12 or 16.


class ChatCorpus(Corpus):
    """An example is never cut: one that is longer than a row is left out.

    If any has images, the batches are `MediaBatch`es. That takes `vision`, which `seen_by` adds.
    """

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, vision: PatchConfig | None = None
    ) -> None:
        super().__init__(tokenizer, parts=[])
        chat, self._config, self._vision = Chat(tokenizer), config, vision
        self._sources = [
            _Split(Examples(source, chat, vision), config.held_out, source.path)
            for source in config.sources
        ]
        self._sizes = [source.tokens(held=False) for source in self._sources]
        weights = [source.weight or 1.0 for source in config.sources]
        weights = weights if any(source.weight for source in config.sources) else self._sizes
        self._weights = [float(f"{weight / sum(weights):.9g}") for weight in weights]
        self.train_tokens = round(sum(self._sizes))
        self.held_out_tokens = round(sum(source.tokens(held=True) for source in self._sources))
        contents = [source.examples.fingerprint for source in self._sources]
        self.fingerprint = digest([tokenizer.fingerprint, contents, self._weights, config.held_out])

    def seen_by(self, vision: PatchConfig | None) -> "ChatCorpus":
        """As a model with this tower, or with none, is given it."""
        if not any(source.examples.has_images for source in self._sources):
            return self
        self._check_tower(vision)
        return ChatCorpus(self._config, self.tokenizer, vision)

    def epochs(self, tokens: int) -> float:
        """As if rows had no room to spare."""
        return max(tokens * w / size for w, size in zip(self._weights, self._sizes, strict=True))

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        rows: list[tuple[_Split, list[int]]] = []
        for source, weight in zip(self._sources, self._weights, strict=True):
            packed = source.packed(seq_len, seed=0, held=True)
            rows += [(source, row) for row in packed[: max(int(weight * max_tokens / seq_len), 1)]]
        batch = self._batcher(seq_len, seed=0, held=True)
        for first in range(0, len(rows), batch_size):
            chosen = [source.row(row) for source, row in rows[first : first + batch_size]]
            yield batch(chosen + [unscored(chosen[0])] * (batch_size - len(chosen)))

    def check_length(self, seq_len: int) -> None:
        for source in self._sources:
            source.packed(seq_len, seed=0, held=True)

    def _reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        import grain

        streams = [
            grain.MapDataset.source(_ShuffledRows(source, seq_len, seed, index))
            for index, source in enumerate(self._sources)
        ]
        rows: Any = grain.MapDataset.mix(streams, self._weights) if streams[1:] else streams[0]
        batch = self._batcher(seq_len, seed=seed, held=False)
        return lambda numbers: batch([rows[number] for number in numbers])

    def _batcher(self, seq_len: int, *, seed: int, held: bool) -> Callable[[Sequence[Row]], Any]:
        """Every row has room for the patches of the fullest, so all batches have one shape."""
        self._check_tower(vision := self._vision)
        if vision is None:
            return lambda rows: batch_of(rows, seq_len)
        needed = max(
            source.examples.patches[row].sum()
            for source in self._sources
            for row in source.packed(seq_len, seed=seed, held=held)
        )
        step = math.gcd(seq_len, _SPLITS)
        sizes = (MERGE**2 * n for n in range(step, seq_len + 1, step) if seq_len % n == 0)
        room = next(size for size in sizes if size >= needed)
        return lambda rows: MediaBatch(*batch_of(rows, seq_len), patches_of(rows, vision, room))

    def _check_tower(self, vision: PatchConfig | None) -> None:
        for source in self._sources:
            if source.examples.has_images and vision is None:
                raise UserError(f"{source.name} has images, which need a tower. Set model.vision.")


class _Split:
    def __init__(self, examples: Examples, share: float, name: str) -> None:
        self.examples, self.name = examples, name
        self._held = held_out(examples.tickets, share, name)
        self.packed = functools.lru_cache(4)(self._packed)

    def tokens(self, *, held: bool) -> float:
        return float(self.examples.lengths[self._held == held].sum())

    def row(self, numbers: Sequence[int]) -> Row:
        return [self.examples[number] for number in numbers]

    def _packed(self, seq_len: int, *, seed: int, held: bool) -> list[list[int]]:
        # An example's last token is only a target, and takes no place.
        sizes, side = self.examples.lengths - 1, self._held == held
        fitting = np.flatnonzero(side & (sizes <= seq_len))
        which = f"{'held-out' if held else 'training'} examples of {self.name}"
        advice = f"The longest needs train.seq_len={sizes.max()}."
        if not len(fitting):
            raise UserError(f"None of the {which} fits in {seq_len} tokens. {advice}")
        if dropped := side.sum() - len(fitting):
            message = "warning: %d of the %d %s are too long, and are left out. %s"
            logger.warning(message, dropped, side.sum(), which, advice)
        return best_fit(sizes, np.random.default_rng(seed).permutation(fitting).tolist(), seq_len)


class _ShuffledRows:
    """An endless Grain source. Rows are packed once, and come in a fresh order each epoch."""

    def __init__(self, source: _Split, seq_len: int, seed: int, index: int) -> None:
        self._source, self._key = source, f"{seed} {index}"
        self._rows = source.packed(seq_len, seed=seed, held=False)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, row: Any) -> Row:
        epoch, index = divmod(int(row), len(self._rows))
        return self._source.row(
            self._rows[permuted(index, len(self._rows), f"{self._key} {epoch}")]
        )


def best_fit(sizes: Int[np.ndarray, " n"], order: Iterable[int], room: int) -> list[list[int]]:
    """Puts each item into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # The different amounts that rows have left, in order.
    having: dict[int, list[list[int]]] = {}
    for item in order:
        if (at := bisect.bisect_left(rooms, size := int(sizes[item]))) < len(rooms):
            left, row = rooms[at], having[rooms[at]].pop()
            if not having[left]:
                del rooms[at]
        else:
            left, row = room, []
            rows.append(row)
        row.append(item)
        if not having.setdefault(left - size, []):
            bisect.insort(rooms, left - size)
        having[left - size].append(row)
    return rows


def unscored(row: Row) -> Row:
    return [piece._replace(scored=np.zeros_like(piece.scored)) for piece in row]


def patches_of(rows: Sequence[Row], vision: PatchConfig, room: int) -> Patches:
    """The images of `batch_of`'s rows. Their unscored repeats go without."""

    def media(row: Row) -> list[Placed]:
        starts = itertools.accumulate((len(piece.ids) - 1 for piece in row), initial=0)
        pairs = zip(starts, row, strict=False)
        return [(start + place, item) for start, piece in pairs for place, item in piece.media]

    return pack(list(map(media, rows)), vision, room)


def batch_of(rows: Sequence[Row], seq_len: int) -> Batch:
    """Spare room holds the row again, unscored: one padding token would swamp its experts."""
    tokens, targets, positions, weights = np.zeros((4, len(rows), seq_len), np.int32)
    for index, row in enumerate(rows):
        tokens[index] = np.resize(np.concatenate([p.ids[:-1] for p in row]), seq_len)
        targets[index] = np.resize(np.concatenate([p.ids[1:] for p in row]), seq_len)
        places = np.concatenate([np.arange(len(p.ids) - 1) for p in row])
        positions[index] = np.resize(places, seq_len)
        weights[index, : len(places)] = np.concatenate([p.scored[1:] for p in row])
    segment_ids = np.cumsum(positions == 0, axis=1, dtype=np.int32)
    return Batch(tokens, targets, segment_ids, positions, weights.astype(np.float32))
