"""Packing a store's documents into rows with fixed room for tokens and for patches."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from kimijax import patches
from kimijax.config.vision import PatchConfig
from kimijax.data.batches import MediaBatch
from kimijax.data.media.store import Store
from kimijax.errors import UserError
from kimijax.patches import Placed


class Room(NamedTuple):
    tokens: int
    patches: int


class Piece(NamedTuple):
    """A document, or as much of one as a row holds, by its positions and items in a store."""

    tokens: range
    items: range
    patches: int


class Row(NamedTuple):
    store: Store
    pieces: list[Piece]


def fill_rows(store: Store, chosen: Bool[np.ndarray, " documents"], room: Room) -> list[Row]:
    """Documents come in the order of their lots, which has nothing to do with that of the files."""
    rows: list[Row] = []
    left = Room(0, 0)
    for piece in _pieces(store, np.sort(store.documents[chosen], order="lottery"), room):
        if len(piece.tokens) > left.tokens or piece.patches > left.patches:
            rows.append(Row(store, []))
            left = room
        rows[-1].pieces.append(piece)
        left = Room(left.tokens - len(piece.tokens), left.patches - piece.patches)
    return rows


def _pieces(store: Store, documents: np.ndarray, room: Room) -> Iterator[Piece]:
    """A long document is cut anywhere but in an item."""
    starts, stops = store.items["start"].tolist(), store.items["stop"].tolist()
    sizes = store.items["grid"].prod(1).tolist()
    needed = Room(int(np.subtract(stops, starts).max()) + 1, max(sizes))
    if needed.tokens > room.tokens or needed.patches > room.patches:
        raise UserError(
            f"{store.name} has images or clips that take {needed.tokens} tokens and "
            f"{needed.patches} patches, but a row holds {room.tokens} (train.seq_len) and "
            f"{room.patches} (data.vision.patches). Raise those, or lower "
            "model.vision.image_patches and model.vision.frame_patches."
        )
    for start, end in documents[["start", "stop"]].tolist():
        item = bisect.bisect_left(starts, start)
        while start < end:
            stop, first, used = min(start + room.tokens, end), item, 0
            while item < len(starts) and starts[item] < stop:
                if stops[item] > stop or used + sizes[item] > room.patches:
                    stop = starts[item]
                else:
                    item, used = item + 1, used + sizes[item]
            yield Piece(range(start, stop), range(first, item), used)
            start = stop


def to_batch(
    rows: Sequence[Row | None], room: Room, config: PatchConfig, owners: Sequence[int]
) -> MediaBatch:
    """Each piece is a segment, and so is the padding. Only `owners` get a row of patches."""
    tokens, targets, segment_ids, positions = np.zeros((4, len(rows), room.tokens), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    placed: list[list[Placed]] = [[] for _ in rows]
    for number, row in enumerate(rows):
        if row is None:
            continue
        end = 0
        for segment, piece in enumerate(row.pieces, 1):
            own = number, slice(end, end + len(piece.tokens))
            stream = row.store.tokens.read(piece.tokens.start, piece.tokens.stop + 1)
            tokens[own], targets[own] = stream["id"][:-1], stream["id"][1:]
            weights[own], positions[own] = stream["scored"][1:], np.arange(len(piece.tokens))
            segment_ids[own] = segment
            for item in piece.items:
                place = end + row.store.items["place"][item] - piece.tokens.start
                placed[number].append((place, row.store.item(item)))
            end += len(piece.tokens)
        segment_ids[number, end:] = len(row.pieces) + 1
        positions[number, end:] = np.arange(room.tokens - end)
    media = patches.pack([placed[owner] for owner in owners], config, room.patches)
    media.owners[:] = owners
    return MediaBatch(tokens, targets, segment_ids, positions, weights, media)
