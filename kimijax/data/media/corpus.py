"""Sequences with media: how documents are packed into them, and their order among text."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from more_itertools import grouper

from kimijax.config.base import digest
from kimijax.config.vision import PatchConfig
from kimijax.data.config import DataConfig, VisionData
from kimijax.data.corpus import Corpus, MediaBatch, data_order
from kimijax.data.media.decode import BadMediaError
from kimijax.data.media.store import MediaStore, open_store
from kimijax.data.splits.examples import NOTHING, Seen, split
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Placed, pack
from kimijax.storage.integrity import checksum


class Capacity(NamedTuple):
    tokens: int
    patches: int


class Span(NamedTuple):
    """A span of a store's tokens and items is a document, or as much of one as a sequence holds."""

    tokens: range
    items: range
    patches: int


class PackedSequence(NamedTuple):
    store: MediaStore
    spans: list[Span]


def pack_documents(
    store: MediaStore, chosen: Bool[np.ndarray, " documents"], capacity: Capacity
) -> list[PackedSequence]:
    """Pack documents in the order of their split keys, which is unrelated to that of the files."""
    sequences: list[PackedSequence] = []
    left = Capacity(0, 0)
    for span in _spans(store, np.sort(store.documents[chosen], order="key"), capacity):
        if len(span.tokens) > left.tokens or span.patches > left.patches:
            sequences.append(PackedSequence(store, []))
            left = capacity
        sequences[-1].spans.append(span)
        left = Capacity(left.tokens - len(span.tokens), left.patches - span.patches)
    return sequences


def _spans(store: MediaStore, documents: np.ndarray, capacity: Capacity) -> Iterator[Span]:
    """Cut long documents to the capacity, anywhere but inside an item."""
    starts, stops = store.items["start"].tolist(), store.items["stop"].tolist()
    sizes = store.items["grid"].prod(1).tolist()
    needed = Capacity(int(np.subtract(stops, starts).max()) + 1, max(sizes))
    if needed.tokens > capacity.tokens or needed.patches > capacity.patches:
        raise UserError(
            f"{store.name} has images or clips that take {needed.tokens} tokens and "
            f"{needed.patches} patches, but a sequence holds {capacity.tokens} (train.seq_len) and "
            f"{capacity.patches} (data.vision.patches). Raise those, or lower "
            "model.vision.image_patches and model.vision.frame_patches."
        )
    for start, end in documents[["start", "stop"]].tolist():
        item = bisect.bisect_left(starts, start)
        while start < end:
            stop, first, used = min(start + capacity.tokens, end), item, 0
            while item < len(starts) and starts[item] < stop:
                if stops[item] > stop or used + sizes[item] > capacity.patches:
                    stop = starts[item]
                else:
                    item, used = item + 1, used + sizes[item]
            yield Span(range(start, stop), range(first, item), used)
            start = stop


def to_batch(
    sequences: Sequence[PackedSequence | None],
    capacity: Capacity,
    config: PatchConfig,
    owners: Sequence[int] | None = None,
) -> MediaBatch:
    """Make each span a segment, and the padding another. Any `owners` alone get patches."""
    shape = len(sequences), capacity.tokens
    tokens, targets, segment_ids, positions = np.zeros((4, *shape), np.int32)
    weights = np.zeros(shape, np.float32)
    placed: list[list[Placed]] = [[] for _ in sequences]
    for number, (store, spans) in ((n, each) for n, each in enumerate(sequences) if each):
        end = 0
        for segment, span in enumerate(spans, 1):
            own = number, slice(end, end + len(span.tokens))
            stream = store.tokens.read(span.tokens.start, span.tokens.stop + 1)
            tokens[own], targets[own] = stream["id"][:-1], stream["id"][1:]
            weights[own], positions[own] = stream["scored"][1:], np.arange(len(span.tokens))
            segment_ids[own] = segment
            for item in span.items:
                place = end + store.items["place"][item] - span.tokens.start
                placed[number].append((place, store.item(item)))
            end += len(span.tokens)
        segment_ids[number, end:] = len(spans) + 1
        positions[number, end:] = np.arange(capacity.tokens - end)
    owners = range(len(sequences)) if owners is None else owners
    media = pack([placed[owner] for owner in owners], config, capacity.patches)
    media.owners[:] = owners
    return MediaBatch(tokens, targets, segment_ids, positions, weights, media)


class StageRange(NamedTuple):
    """A stage reads `length` sequences, after earlier stages took so many of text and of media."""

    seed: int
    length: int
    first_text: int = 0
    first_media: int = 0


class MediaCorpus(Corpus):
    """A corpus with media. The methods of `Corpus` give its text alone, which may be empty."""

    def __init__(
        self,
        text: Corpus,
        data: DataConfig,
        config: PatchConfig,
        seq_len: int,
        before: Seen = NOTHING,
    ) -> None:
        assert data.vision
        super().__init__(text.tokenizer, text.parts, text.config)
        self.text, self.settings, self._config = text, data.vision, config
        self._capacity = Capacity(seq_len, data.vision.patch_capacity(seq_len))
        sources = data.vision.sources
        self.stores = [open_store(each, data.vision, config, text.tokenizer) for each in sources]
        self._splits, self.seen = split([each.keys for each in self.stores], data.held_out, before)
        stored, weights = [s.fingerprint for s in self.stores], [s.weight for s in sources]
        splits = [checksum(each.to_bytes()) for each in self._splits]
        self.media_fingerprint = digest([stored, weights, splits, data.vision.patches])
        self.fingerprint = digest([self.contents, (data.vision.start, data.vision.rising)])

    @property
    def contents(self) -> str:
        return digest([self.text.fingerprint, self.media_fingerprint, self.settings.share])

    def sequences(self, *, held_out: bool) -> list[list[PackedSequence]]:
        """Return each source's sequences with media, of one split."""
        pairs = zip(self.stores, self._splits, strict=True)
        return [_packed(store, masks[held_out].tobytes(), self._capacity) for store, masks in pairs]

    @functools.cached_property
    def _weights(self) -> list[float]:
        given = [source.weight for source in self.settings.sources]
        sizes = map(len, self.sequences(held_out=False))
        weights = [weight or 1.0 for weight in given] if any(given) else list(sizes)
        return [weight / sum(weights) for weight in weights]

    def epochs(self, tokens: int) -> float:
        drawn = tokens * self.settings.share / self._capacity.tokens
        sources = zip(self._weights, self.sequences(held_out=False), strict=True)
        passes = [drawn * weight / len(sequences) for weight, sequences in sources]
        return max(self.text.epochs(round(tokens * (1 - self.settings.share))), *passes)

    def mixed_reader(self, stage: StageRange, group: int) -> Callable[[Sequence[int]], MediaBatch]:
        """Return a function that makes a batch, given its sequences' numbers in runs of `group`.

        Media are evenly spread, so only a few sequences of each run need patches.
        """
        settings, packed = self.settings, self.sequences(held_out=False)
        order = data_order(list(map(len, packed)), self._weights, f"{stage.seed} media")
        has_text = settings.share < 1
        read_text = self.text.reader(stage.seed, self._capacity.tokens) if has_text else None

        def read(numbers: Sequence[int]) -> MediaBatch:
            media: list[PackedSequence | None] = [None] * len(numbers)
            texts = {}
            for slot, number in enumerate(n % stage.length for n in numbers):
                before = settings.media_among(number, stage.length)
                if settings.media_among(number + 1, stage.length) > before:
                    source, index = order[stage.first_media + before]
                    media[slot] = packed[source][index]
                else:
                    texts[slot] = stage.first_text + number - before
            batch = to_batch(media, self._capacity, self._config, _owners(media, group, settings))
            if read_text and texts:
                for whole, part in zip(batch[:-1], read_text(texts.values()), strict=True):
                    whole[list(texts)] = part
            return self._with_start_token(batch)

        return read

    def eval_media(self, *, batch_size: int, max_tokens: int) -> Iterator[MediaBatch]:
        """Yield held-out sequences in proportion to the weights, and at least one per source."""
        chosen = []
        for weight, sequences in zip(self._weights, self.sequences(held_out=True), strict=True):
            chosen += sequences[: max(int(weight * max_tokens / self._capacity.tokens), 1)]
        for some in grouper(chosen, batch_size):
            yield self._with_start_token(to_batch(some, self._capacity, self._config))


def whole_sources(
    settings: VisionData, config: PatchConfig, tokenizer: Tokenizer, seq_len: int, batch_size: int
) -> Iterator[MediaBatch]:
    """Yield every document, held out or not. The capacity for patches grows as needed."""
    try:
        stores = [open_store(source, settings, config, tokenizer) for source in settings.sources]
    except UserError as error:  # Its advice is for a run.
        raise error.__cause__ if isinstance(error.__cause__, BadMediaError) else error from None
    largest = max(int(store.items["grid"].prod(1).max()) for store in stores)
    usual = settings.patch_capacity(seq_len)
    capacity = Capacity(seq_len, usual * math.ceil(largest / usual))
    packed = (pack_documents(s, np.ones(len(s.documents), bool), capacity) for s in stores)
    groups = grouper([each for some in packed for each in some], batch_size)
    return (to_batch(some, capacity, config) for some in groups)


@functools.lru_cache(16)  # A study opens its data for every run.
def _packed(store: MediaStore, chosen: bytes, capacity: Capacity) -> list[PackedSequence]:
    return pack_documents(store, np.frombuffer(chosen, bool), capacity)


def _owners(media: Sequence[PackedSequence | None], group: int, settings: VisionData) -> list[int]:
    """Choose equally many sequences of each group to get patches, those with media first."""
    is_text = np.reshape([sequence is None for sequence in media], (-1, group))
    order = np.argsort(is_text, kind="stable")[:, : math.ceil(group * settings.peak)]
    return (order + np.arange(0, len(media), group)[:, None]).ravel().tolist()
