"""Conversations as a corpus: whole examples packed into rows, and only their replies scored."""

import bisect
import copy
import functools
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from kimijax.config.base import digest
from kimijax.config.vision import MERGE, PatchConfig
from kimijax.data.batches import Batch, MediaBatch
from kimijax.data.chat.conversations import Examples, Piece
from kimijax.data.chat.format import Chat
from kimijax.data.config import DataConfig
from kimijax.data.corpus import Corpus
from kimijax.data.shuffle import permuted
from kimijax.data.splits.examples import NOTHING, Seen, Sides, split
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Patches, Placed, pack
from kimijax.storage.integrity import checksum

logger = logging.getLogger(__name__)

Row = list[Piece]

_SPLITS = 48  # A mesh splits a row's patches as it does its tokens: in 2, 3, 4, 6, 8, 12 or 16.
_LONG_TAIL = 0.05  # To leave out a larger share of the examples would change what is taught.


class ChatCorpus(Corpus):
    """An example is never cut: the few that are longer than a row are left out.

    If any has images, the batches are `MediaBatch`es. That takes `vision`, which `seen_by` adds.
    """

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, vision: PatchConfig | None = None
    ) -> None:
        super().__init__(tokenizer, parts=[])
        chat, self._config, self._vision = Chat(tokenizer), config, vision
        self._examples = [Examples(source, chat, vision) for source in config.sources]
        self._split(NOTHING)

    def _split(self, before: Seen) -> None:
        config = self._config
        sides, self.seen = split([each.lots for each in self._examples], config.held_out, before)
        self._sources = list(map(_Split, self._examples, sides))
        self._sizes = [source.tokens(held=False) for source in self._sources]
        weights = [source.weight or 1.0 for source in config.sources]
        weights = weights if any(source.weight for source in config.sources) else self._sizes
        self._weights = [float(f"{weight / sum(weights):.9g}") for weight in weights]
        self.train_tokens = round(sum(self._sizes))
        self.held_out_tokens = round(sum(source.tokens(held=True) for source in self._sources))
        contents = [
            [each.fingerprint for each in self._examples],
            [checksum(s.codes) for s in sides],
        ]
        self.fingerprint = digest([self.tokenizer.fingerprint, contents, self._weights])

    def seen_by(self, vision: PatchConfig | None, before: Seen = NOTHING) -> "ChatCorpus":
        """As a model with this tower, or with none, is given it after some earlier stages."""
        self._check_tower(vision)
        has_images = any(each.has_images for each in self._examples)
        corpus = ChatCorpus(self._config, self.tokenizer, vision) if has_images else copy.copy(self)
        corpus._split(before)
        return corpus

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

    def check_training_length(self, seq_len: int) -> None:
        for source in self._sources:
            source.fitting(seq_len, held=False)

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
    def __init__(self, examples: Examples, sides: Sides) -> None:
        self.examples, self.name = examples, examples.lots.name
        self._sides = [side[examples.origins] for side in sides]
        self.packed = functools.lru_cache(4)(self._packed)

    def tokens(self, *, held: bool) -> float:
        return float(self.examples.lengths[self._sides[held]].sum())

    def row(self, numbers: Sequence[int]) -> Row:
        return [self.examples[number] for number in numbers]

    def fitting(self, seq_len: int, *, held: bool) -> Int[np.ndarray, " n"]:
        # An example's last token is only a target, and takes no place.
        sizes, side = self.examples.lengths - 1, self._sides[held]
        found, total = np.flatnonzero(side & (sizes <= seq_len)), side.sum()
        if len(found) < (1 if held else (1 - _LONG_TAIL) * total):
            raise UserError(
                f"Of the {total:,} {_named(held)} examples of {self.name}, {total - len(found):,} "
                f"do not fit in {seq_len} tokens. Shorten or remove the long ones, or raise the "
                f"length: the longest needs train.seq_len={sizes.max()}."
            )
        return found

    def _packed(self, seq_len: int, *, seed: int, held: bool) -> list[list[int]]:
        found, total = self.fitting(seq_len, held=held), self._sides[held].sum()
        if len(found) < total:
            message = "%d of the %d %s examples of %s are too long, and are left out."
            logger.info(message, total - len(found), total, _named(held), self.name)
        order = np.random.default_rng(seed).permutation(found).tolist()
        return best_fit(self.examples.lengths - 1, order, seq_len)


def _named(held: bool) -> str:
    return "held-out" if held else "training"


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
