"""Kimi K2.5's preprocessing. Nothing is enlarged, tiled or cropped."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from kimijax.config.vision import LONGEST_SIDE, MERGE
from kimijax.errors import require
from kimijax.patches import Item

Frame = UInt8[np.ndarray, "height width 3"]


def shrunk(frame: Frame, patch_size: int, budget: int) -> Frame:
    """To about `budget` patches at most. Padding may then take it over."""
    sides, longest = frame.shape[:2], LONGEST_SIDE * patch_size
    patches = math.prod(max(side // patch_size, 1) for side in sides)
    if (scale := min(math.sqrt(budget / patches), longest / max(sides))) >= 1:
        return frame
    height, width = (min(max(int(side * scale), 1), longest) for side in sides)
    image = require("PIL.Image", extra="vision", purpose="Resizing images")
    return np.asarray(image.fromarray(frame).resize((width, height), image.Resampling.BICUBIC))


def to_item(frames: Sequence[Frame], patch_size: int) -> Item:
    """Pad with black, below and to the right, to whole tokens. Then cut into patches."""
    height, width = frames[0].shape[:2]
    rows, columns = (MERGE * math.ceil(side / (MERGE * patch_size)) for side in (height, width))
    padded = np.zeros((len(frames), rows * patch_size, columns * patch_size, 3), np.uint8)
    padded[:, :height, :width] = frames
    patches = padded.reshape(-1, rows, patch_size, columns, patch_size, 3)
    return Item(patches.transpose(0, 1, 3, 5, 2, 4).reshape(len(frames), rows, columns, -1))
