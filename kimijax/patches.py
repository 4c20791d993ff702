"""Images and clips as patches, packed into arrays whose shapes do not depend on their sizes.

The data pipeline makes these with NumPy alone, and the vision tower reads them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from kimijax.config.vision import MERGE, PatchConfig


class Item(NamedTuple):
    """An item is an image, or a clip of a few frames. A patch is laid out as [colour, y, x]."""

    pixels: UInt8[np.ndarray, "frames rows columns values"]

    @property
    def patches(self) -> int:
        return math.prod(self.pixels.shape[:3])

    @property
    def tokens(self) -> int:
        return math.prod(self.pixels.shape[1:3]) // MERGE**2


class Patches(NamedTuple):
    """R sequences of P patches. Each makes up to P / 4 tokens, all for one sequence of text.

    Attributes:
        coordinates: a patch's frame, row and column in its item.
        grids: the frames, rows and columns of its item.
        firsts: the number of its item's first token, which serves as a segment id. Each patch of
            padding has a number of its own past the last token, so it attends only to itself.
        places: the position of each token in the sequence of text, or -1.
        owners: the index of that sequence. On a mesh, both must lie on the same devices.
    """

    pixels: UInt8[np.ndarray, "R P values"]
    coordinates: Int[np.ndarray, "R P 3"]
    grids: Int[np.ndarray, "R P 3"]
    firsts: Int[np.ndarray, "R P"]
    places: Int[np.ndarray, "R P/4"]
    owners: Int[np.ndarray, " R"]


Placed = tuple[int, Item]
"""A placed item is the position of its first placeholder token, and the item."""


def pack(
    sequences: Sequence[Sequence[Placed]], config: PatchConfig, size: int | None = None
) -> Patches:
    """Pack the items of each sequence of text into a sequence of `size` patches.

    By default, that is the next power of two, so that few shapes are ever compiled.
    """
    needed = max(sum(item.patches for _, item in items) for items in sequences)
    size = size or max(1 << (needed - 1).bit_length(), 64)
    if size < needed or size % MERGE**2:
        raise ValueError(f"size must be a multiple of {MERGE**2}, and at least {needed}.")
    count = len(sequences)
    packed = Patches(
        pixels=np.zeros((count, size, config.patch_values), np.uint8),
        coordinates=np.zeros((count, size, 3), np.int32),
        grids=np.ones((count, size, 3), np.int32),
        firsts=np.tile(np.arange(size, 2 * size, dtype=np.int32), (count, 1)),
        places=np.full((count, size // MERGE**2), -1, np.int32),
        owners=np.arange(count, dtype=np.int32),
    )
    for number, items in enumerate(sequences):
        patch = token = 0
        for place, item in items:
            grid, own = item.pixels.shape[:3], (number, slice(patch, patch + item.patches))
            packed.pixels[own] = item.pixels.reshape(item.patches, -1)
            packed.coordinates[own] = np.indices(grid).reshape(3, -1).T
            packed.grids[own], packed.firsts[own] = grid, token
            packed.places[number, token : token + item.tokens] = place + np.arange(item.tokens)
            patch, token = patch + item.patches, token + item.tokens
    return packed


def stacked(parts: Sequence[Patches], config: PatchConfig) -> Patches:
    """Concatenate packed patches along the batch, padding them to the longest."""
    starts = np.cumsum([0, *(len(part.owners) for part in parts)])
    whole = pack([[]] * starts[-1], config, max(part.firsts.shape[1] for part in parts))
    for start, part in zip(starts, parts, strict=False):
        for into, x in zip(whole[:-1], part[:-1], strict=True):
            into[start : start + len(x), : x.shape[1]] = x
    return whole
