"""Images and clips in a prompt. All placeholders look alike, so each gets an id of its own."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from kimijax.config.vision import MERGE, PatchConfig
from kimijax.errors import UserError
from kimijax.patches import Item, Placed


def check_media(media: Sequence[Placed], length: int, config: PatchConfig | None) -> None:
    if not media:
        return
    if config is None:
        raise UserError("This model has no vision tower. Give it only text.")
    for entry in media:
        match entry:
            case (int() | np.integer(), Item(np.ndarray() as pixels)) if _fits(pixels, config):
                continue
        raise UserError(
            "media must list pairs of a position and an item that was cut up for this model. "
            "Make the prompt with kimijax.data.media_prompt."
        )
    spans = sorted((place, place + item.tokens) for place, item in media)
    bounds = [0, *itertools.chain(*spans), length]
    if bounds != sorted(bounds):
        raise UserError("The media overlap, or lie outside the prompt. Give each its placeholders.")


def _fits(pixels: np.ndarray, config: PatchConfig) -> bool:
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or not pixels.size:
        return False
    frames, rows, columns, values = pixels.shape
    is_whole = rows % MERGE == columns % MERGE == 0
    return is_whole and frames <= config.frames and values == config.patch_values


def keyed(prompt: Sequence[int], media: Sequence[Placed]) -> list[int]:
    """With each placeholder as minus a hash of its item, for the prefix cache to go by."""
    tokens = [*map(int, prompt)]
    for place, item in media:
        content = hashlib.sha256(repr(item.pixels.shape).encode() + item.pixels.tobytes())
        first = int.from_bytes(content.digest())
        tokens[place : place + item.tokens] = [-1 - first - n for n in range(item.tokens)]
    return tokens
