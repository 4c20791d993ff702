"""Tools that work on the images that an episode has shown, at their full size."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from kimijax.data.chat.images import Part, image_part, images_of
from kimijax.data.media.decode import Frame, pixels_of
from kimijax.rollouts.tools.base import ToolError

_CONTRAST = 48  # levels of 255, in any colour
Box = Annotated[list[float], Field(min_length=4, max_length=4)]


def crop(episode: Any, box: Box, image: int = -1) -> list[Part]:
    """Show part of an image. box is left, top, right and bottom, from 0 to 1.
    Images are numbered from 0, and -1 is the latest."""
    left, top, right, bottom = box
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise ToolError("box needs 0 <= left < right <= 1 and 0 <= top < bottom <= 1")
    pixels = _image(episode, image)
    rows, columns = _span(top, bottom, pixels.shape[0]), _span(left, right, pixels.shape[1])
    return [image_part(pixels[rows, columns])]


def count(episode: Any, image: int = -1) -> int:
    """Count the separate shapes on an image's background.
    Images are numbered from 0, and -1 is the latest."""
    from scipy import ndimage

    pixels = _image(episode, image)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = np.median(border, axis=0).astype(np.int16)
    shapes = np.abs(pixels - background).max(-1) > _CONTRAST
    return int(ndimage.label(shapes, np.ones((3, 3)))[1])


def _image(episode: Any, number: int) -> Frame:
    images = images_of(episode.messages)
    if not -len(images) <= number < len(images):
        raise ToolError(f"there is no image {number}, as {len(images)} have been shown")
    return pixels_of(images[number])


def _span(low: float, high: float, size: int) -> slice:
    """Round an interval to the nearest pixels, and keep at least one."""
    start = min(math.floor(low * size + 0.5), size - 1)
    return slice(start, max(math.floor(high * size + 0.5), start + 1))
