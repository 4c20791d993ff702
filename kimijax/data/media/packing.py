"""Packing a store's documents into sequences with a fixed capacity for tokens and for patches."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from kimijax.config.vision import PatchConfig
from kimijax.data.batches import MediaBatch
from kimijax.data.media.store import MediaStore
from kimijax.errors import UserError
from kimijax.patches import Placed, pack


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
    owners: Sequence[int],
) -> MediaBatch:
    """Make each span a segment, and the padding another. Only `owners` get patches."""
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
    media = pack([placed[owner] for owner in owners], config, capacity.patches)
    media.owners[:] = owners
    return MediaBatch(tokens, targets, segment_ids, positions, weights, media)
