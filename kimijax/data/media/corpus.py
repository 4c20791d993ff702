"""Rows of media among rows of text, in an order that the seed and the step alone decide."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kimijax.config.base import digest
from kimijax.config.vision import PatchConfig
from kimijax.data.batches import MediaBatch
from kimijax.data.config import DataConfig, VisionData
from kimijax.data.corpus import Corpus
from kimijax.data.media.decode import BadMediaError
from kimijax.data.media.rows import Room, Row, fill_rows, to_batch
from kimijax.data.media.store import Store, open_store
from kimijax.data.shuffle import permuted
from kimijax.data.splits.examples import NOTHING, Seen, split
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.storage.integrity import checksum


class Draw(NamedTuple):
    """A stretch of `rows` rows, after others that took so many of text and of media."""

    seed: int
    rows: int
    first_text: int = 0
    first_media: int = 0


class MediaCorpus(Corpus):
    """The methods of `Corpus` give its text alone, of which there may be none."""

    def __init__(
        self,
        text: Corpus,
        data: DataConfig,
        config: PatchConfig,
        seq_len: int,
        before: Seen = NOTHING,
    ) -> None:
        assert data.vision
        super().__init__(text.tokenizer, text._parts, text.config)
        self.text, self.settings, self._config = text, data.vision, config
        self._room = Room(seq_len, data.vision.row_patches(seq_len))
        self._stores = [
            open_store(source, data.vision, config, text.tokenizer)
            for source in data.vision.sources
        ]
        weights = [source.weight for source in data.vision.sources]
        self._sides, self.seen = split([each.lots for each in self._stores], data.held_out, before)
        stored = [store.fingerprint for store in self._stores]
        sides = [checksum(each.codes) for each in self._sides]
        self.media_fingerprint = digest([stored, weights, sides, data.vision.patches])
        schedule = data.vision.start, data.vision.rising
        self.fingerprint = digest([self.contents, schedule])

    @property
    def contents(self) -> str:
        return digest([self.text.fingerprint, self.media_fingerprint, self.settings.share])

    def _rows(self, *, held_out: bool) -> list[list[Row]]:
        pairs = zip(self._stores, self._sides, strict=True)
        return [_side(store, sides[held_out].tobytes(), self._room) for store, sides in pairs]

    @functools.cached_property
    def _weights(self) -> list[float]:
        given = [source.weight for source in self.settings.sources]
        sizes = map(len, self._rows(held_out=False))
        weights = [weight or 1.0 for weight in given] if any(given) else list(sizes)
        return [weight / sum(weights) for weight in weights]

    def epochs(self, tokens: int) -> float:
        drawn = tokens * self.settings.share / self._room.tokens
        sources = zip(self._weights, self._rows(held_out=False), strict=True)
        passes = [drawn * weight / len(rows) for weight, rows in sources]
        return max(self.text.epochs(round(tokens * (1 - self.settings.share))), *passes)

    def mixed_reader(self, draw: Draw, group: int) -> Callable[[Sequence[int]], MediaBatch]:
        """Makes a batch of rows by their numbers, which come in runs of `group`.

        Rows of media are evenly spread, so each run needs only a few rows of patches.
        """
        import grain

        settings = self.settings
        streams = [
            grain.MapDataset.source(_ShuffledRows(rows, f"{draw.seed} media {index}"))
            for index, rows in enumerate(self._rows(held_out=False))
        ]
        media: Any = (
            streams[0] if len(streams) == 1 else grain.MapDataset.mix(streams, self._weights)
        )
        read_text = self.text._reader(draw.seed, self._room.tokens) if settings.share < 1 else None

        def read(numbers: Sequence[int]) -> MediaBatch:
            rows: list[Row | None] = []
            texts = {}
            for place, number in enumerate(n % draw.rows for n in numbers):
                before = settings.rows_among(number, draw.rows)
                is_media = settings.rows_among(number + 1, draw.rows) > before
                rows.append(media[draw.first_media + before] if is_media else None)
                if not is_media:
                    texts[place] = draw.first_text + number - before
            batch = to_batch(rows, self._room, self._config, _owners(rows, group, settings))
            if read_text and texts:
                for whole, part in zip(batch[:-1], read_text(texts.values()), strict=True):
                    whole[list(texts)] = part
            return self._framed(batch)

        return read

    def eval_media(self, *, batch_size: int, max_tokens: int) -> Iterator[MediaBatch]:
        """Held-out rows, shared out by the weights. Every source gives at least one."""
        chosen: list[Row | None] = []
        for weight, rows in zip(self._weights, self._rows(held_out=True), strict=True):
            chosen += rows[: max(int(weight * max_tokens / self._room.tokens), 1)]
        return map(self._framed, _batched(chosen, batch_size, self._room, self._config))

    def _framed(self, batch: MediaBatch) -> MediaBatch:
        """Its documents begin as those of the text do."""
        batch.tokens[batch.tokens == self.tokenizer.eos_id] = self.start_id
        return batch


def whole_sources(
    settings: VisionData, config: PatchConfig, tokenizer: Tokenizer, seq_len: int, batch_size: int
) -> Iterator[MediaBatch]:
    """Every document, whether it is held out or not. The room for patches grows as needed."""
    try:
        stores = [open_store(source, settings, config, tokenizer) for source in settings.sources]
    except UserError as error:  # Its advice is for a run.
        raise error.__cause__ if isinstance(error.__cause__, BadMediaError) else error from None
    largest = max(int(store.items["grid"].prod(1).max()) for store in stores)
    each = settings.row_patches(seq_len)
    room = Room(seq_len, each * math.ceil(largest / each))
    rows = [row for s in stores for row in fill_rows(s, np.ones(len(s.documents), bool), room)]
    return _batched(rows, batch_size, room, config)


def _batched(
    rows: Sequence[Row | None], batch_size: int, room: Room, config: PatchConfig
) -> Iterator[MediaBatch]:
    """The last batch is filled up with empty rows."""
    for first in range(0, len(rows), batch_size):
        some = [*rows[first : first + batch_size], *[None] * batch_size][:batch_size]
        yield to_batch(some, room, config, range(batch_size))


@functools.lru_cache(16)  # A study opens its data for every run.
def _side(store: Store, chosen: bytes, room: Room) -> list[Row]:
    return fill_rows(store, np.frombuffer(chosen, bool), room)


def _owners(rows: Sequence[Row | None], group: int, settings: VisionData) -> list[int]:
    """Equally many rows from each group: all those of media, and then any others."""
    is_text = np.reshape([row is None for row in rows], (-1, group))
    order = np.argsort(is_text, kind="stable")[:, : math.ceil(group * settings.peak)]
    return (order + np.arange(0, len(rows), group)[:, None]).ravel().tolist()


class _ShuffledRows:
    """An endless Grain source, in a fresh order each epoch."""

    def __init__(self, rows: list[Row], key: str) -> None:
        self._rows, self._key = rows, key

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, number: Any) -> Row:
        epoch, index = divmod(int(number), len(self._rows))
        return self._rows[permuted(index, len(self._rows), key=f"{self._key} {epoch}")]
