"""The images in messages. A part names a file or holds a data: URL, and nothing is fetched."""

import base64
import functools
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kimijax.config.vision import PatchConfig
from kimijax.data.chat.messages import IMAGE_TYPES, Message
from kimijax.data.media.decode import Media, content_of, decode, mime_type
from kimijax.data.media.records import named_media
from kimijax.data.sources.readers import from_cell
from kimijax.errors import UserError, require
from kimijax.patches import Item, Placed

PAD = "<|media_pad|>"
# As OpenAI, transformers and the datasets library name an image.
_KEYS = ("image_url", "image", "url", "path")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
_LONGEST_KEPT = 2**14

Part = dict[str, Any]


def image_part(image: Any) -> Part:
    """Make a part of a message from a path, a file's bytes, a Pillow image or an array of uint8."""
    if isinstance(image, np.ndarray):
        image = require("PIL.Image", extra="vision", purpose="An image").fromarray(image)
    if hasattr(image, "save"):
        image.save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    if isinstance(image, bytes):
        kind = mime_type(Media("image", "An image", image))
        image = f"data:{kind};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": os.fspath(image)}}


def image_parts(messages: Sequence[Message]) -> Iterator[tuple[str, Part]]:
    """Yield the image parts of checked messages, each after its place for errors."""
    for number, message in enumerate(messages):
        for index, part in enumerate(() if isinstance(c := message["content"], str) else c):
            if part["type"] != "text":
                yield f"messages.{number}.content.{index}", part


def count_images(messages: Sequence[Message]) -> int:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return sum(part["type"] in IMAGE_TYPES for parts in lists for part in parts)


def given_in(part: Part) -> Any:
    """Return a part's path, URL or bytes, or None if it has none."""
    value = next((part[key] for key in _KEYS if part.get(key)), None)
    return value["url"] if isinstance(value, Mapping) and "url" in value else value


def images_of(messages: Sequence[Message]) -> list[Media]:
    return [named_media("image", given_in(part), place) for place, part in image_parts(messages)]


def with_images(messages: list[Message], record: Mapping[str, Any], folder: Path) -> list[Message]:
    """Inline the images of checked messages in place, so that they need no record or folder.

    The record's own `image` or `images` go to the parts that name none. If there are no parts for
    images, they come first in what the user says.
    """
    listed = from_cell(record.get("images")) or record.get("image") or []
    listed = listed if isinstance(listed, list) else [listed]
    if listed and not count_images(messages):
        for first in [message for message in messages if message["role"] == "user"][:1]:
            text = {"type": "text", "text": first["content"]}
            first["content"] = [*({"type": "image"} for _ in listed), text]
    blank = [part for _, part in image_parts(messages) if given_in(part) is None]
    if blank and len(blank) != len(listed):
        raise UserError(
            f'{len(blank)} part(s) name no image, and "images" lists {len(listed)}. '
            'Write each as {"type": "image_url", "image_url": {"url": "cat.jpg"}}.'
        )
    for part, value in zip(blank, listed, strict=False):
        part["image"] = value
    for place, part in image_parts(messages):
        media = named_media("image", value := given_in(part), place, folder)
        mime_type(media)
        is_url = isinstance(value, str) and value.startswith("data:")
        part.clear()
        part |= image_part(value if is_url else media.content)
    return messages


def item_of(image: Media, config: PatchConfig) -> Item:
    """Decode an image through a cache, so that the episodes of a group share one item."""
    return _item(image.name, content_of(image), config)


@functools.lru_cache(16)
def _item(name: str, content: bytes, config: PatchConfig) -> Item:
    return decode(Media("image", name, content), config)[0].item


def placed(items: Sequence[Item], ids: ArrayLike, pad: int, first: int = 0) -> list[Placed]:
    """Pair each item with the position of its first placeholder, in ids that begin at `first`."""
    places = first + np.flatnonzero(np.asarray(ids) == pad)
    before = np.cumsum([0, *(item.tokens for item in items)])[:-1]
    return list(zip(places[before].tolist(), items, strict=True))


def abridged(value: Any) -> Any:
    """Cut the long data: URLs of a JSON value short, for people to read."""
    if isinstance(value, Mapping):
        return {key: abridged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(abridged, value))
    if isinstance(value, str) and len(value) > _LONGEST_KEPT and (head := _DATA_URL.match(value)):
        return f"{head[0]}... ({len(value):,} characters)"
    return value
