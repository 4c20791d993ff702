"""Decoding images, videos and PDFs into patches, with Kimi K2.5's preprocessing.

Nothing is enlarged, tiled or cropped.
"""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from jaxtyping import UInt8
from more_itertools import chunked

from kimijax.config.vision import LONGEST_SIDE, MERGE, PatchConfig
from kimijax.data.config import MediaLimits
from kimijax.errors import Limit, UserError, require
from kimijax.patches import Item

Kind = Literal["image", "video", "pdf"]

Frame = UInt8[np.ndarray, "height width 3"]

_IMAGES = ("avif", "bmp", "gif", "jpeg", "jpg", "png", "ppm", "tif", "tiff", "webp")
_VIDEOS = ("avi", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_IMAGES, "image"),
    **dict.fromkeys(_VIDEOS, "video"),
    "pdf": "pdf",
}
# Other formats can start a program (EPS) or name further files and addresses (playlists).
_PILLOW_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_CONTAINERS = "avi,gif,matroska,mov,mpeg,mpegts,ogg"
_PIXELS_PER_POINT = 2  # 144 dots per inch

FILE_BYTES = Limit(
    "Bytes in an image file, or a member of a tar file", 2**29, "Shrink or split it."
)


class BadMediaError(UserError):
    """A media file is missing, corrupt or too large."""


class Media(NamedTuple):
    """A media file, with a `name` for messages. Decoded frames are taken to be at `fps`."""

    kind: Kind
    name: str
    content: Path | bytes | list[Frame]


class TimedItem(NamedTuple):
    """An item and, if it is a clip, the time of its first frame."""

    item: Item
    seconds: float | None = None


def kind_of(name: str | Path) -> Kind | None:
    return _KINDS.get(str(name).rpartition(".")[2].lower())


def media_file(path: str | Path) -> Media:
    if (kind := kind_of(path)) is None:
        raise UserError(f"{path} is no image, video or PDF. Give one of: {', '.join(_KINDS)}.")
    return Media(kind, str(path), Path(path).expanduser())


def decode(media: Media, config: PatchConfig, limits: MediaLimits | None = None) -> list[TimedItem]:
    """Return one item for an image, one for each page of a PDF, or one for each clip of a video."""
    size, budget = config.patch_size, config.image_patches
    frames = _frames(media, config.fps, limits or MediaLimits())
    if media.kind != "video":
        return [TimedItem(to_item([shrunk(frame, size, budget)], size)) for frame, _ in frames]
    small = ((shrunk(frame, size, config.frame_patches), seconds) for frame, seconds in frames)
    clips = chunked(small, config.frames)
    return [TimedItem(to_item([frame for frame, _ in clip], size), clip[0][1]) for clip in clips]


def shrunk(frame: Frame, patch_size: int, budget: int) -> Frame:
    """Shrink a frame to about `budget` patches at most. Padding may then exceed that."""
    sides, longest = frame.shape[:2], LONGEST_SIDE * patch_size
    patches = math.prod(max(side // patch_size, 1) for side in sides)
    if (scale := min(math.sqrt(budget / patches), longest / max(sides))) >= 1:
        return frame
    height, width = (min(max(int(side * scale), 1), longest) for side in sides)
    image = require("PIL.Image", extra="vision", purpose="Resizing images")
    return np.asarray(image.fromarray(frame).resize((width, height), image.Resampling.BICUBIC))


def to_item(frames: Sequence[Frame], patch_size: int) -> Item:
    """Pad frames with black, below and to the right, to whole tokens, and cut them into patches."""
    height, width = frames[0].shape[:2]
    rows, columns = (MERGE * math.ceil(side / (MERGE * patch_size)) for side in (height, width))
    padded = np.zeros((len(frames), rows * patch_size, columns * patch_size, 3), np.uint8)
    padded[:, :height, :width] = frames
    patches = padded.reshape(-1, rows, patch_size, columns, patch_size, 3)
    return Item(patches.transpose(0, 1, 3, 5, 2, 4).reshape(len(frames), rows, columns, -1))


def content_of(image: Media) -> bytes:
    if isinstance(image.content, bytes):
        return image.content
    with _opened(image) as file:
        if os.fstat(file.fileno()).st_size > FILE_BYTES.most:
            raise BadMediaError(str(FILE_BYTES.refusal(image.name)))
        return file.read()


def page_texts(media: Media) -> list[str]:
    pdfium = _library("pypdfium2", media)
    with _opened(media) as file, pdfium.PdfDocument(file) as pages:
        return [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in pages]


def _frames(media: Media, fps: float, limits: MediaLimits) -> Iterator[tuple[Frame, float]]:
    if isinstance(media.content, list):
        return ((frame, number / fps) for number, frame in enumerate(media.content))
    if media.kind == "video":
        return _video(media, fps, limits)
    stills = _pages(media, limits) if media.kind == "pdf" else [pixels_of(media, limits)]
    return ((frame, 0.0) for frame in stills)


def _library(module: str, media: Media) -> Any:
    return require(module, extra="vision", purpose=f"Reading {media.name}")


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[IO[bytes]]:
    content = media.content
    assert not isinstance(content, list)
    # Path.is_file raises for too long a name, such as base64 that lacks its "data:".
    if isinstance(content, Path) and not os.path.isfile(content):  # noqa: PTH113
        raise BadMediaError(f"{media.name}: there is no file {str(content)[:300]}. Check the path.")
    try:
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            yield file
    except UserError:
        raise
    except Exception as error:  # Decoders raise all sorts on damaged input.
        cause = str(error).partition(" <")[0]  # Pillow appends the file object.
        raise BadMediaError(
            f"{media.name} is not a readable {media.kind} ({cause}). Fetch it again or remove it."
        ) from error


def _check_size(media: Media, limits: MediaLimits, width: int, height: int, count: int) -> None:
    if width * height > limits.max_pixels:
        raise BadMediaError(
            f"{media.name} is too large: {width} x {height} pixels, where "
            f"data.vision.max_pixels is {limits.max_pixels:,}. Shrink it."
        )
    if count > limits.max_frames:
        raise BadMediaError(
            f"{media.name} is too long: {count} frames or pages, where "
            f"data.vision.max_frames is {limits.max_frames}. Split it."
        )


@contextlib.contextmanager
def _unread_image(media: Media, limits: MediaLimits) -> Iterator[Any]:
    pillow = _library("PIL.Image", media)
    pillow.init()
    formats = [name for name in _PILLOW_FORMATS if name in pillow.OPEN]
    with _opened(media) as file, warnings.catch_warnings(action="ignore"):
        image = pillow.open(file, formats=formats)
        _check_size(media, limits, image.width, image.height, count=1)
        yield image


def mime_type(media: Media) -> str:
    """Return an image's MIME type. Only its header is read, so this is also a quick check."""
    with _unread_image(media, MediaLimits()) as image:
        return str(image.get_format_mimetype())


def pixel_count(media: Media) -> int:
    """Count an image's pixels from its header."""
    with _unread_image(media, MediaLimits()) as image:
        return int(image.width * image.height)


def pixels_of(media: Media, limits: MediaLimits | None = None) -> Frame:
    """Decode an image upright and in 8-bit RGB, with white behind whatever is transparent."""
    pillow, operations = _library("PIL.Image", media), _library("PIL.ImageOps", media)
    with _unread_image(media, limits or MediaLimits()) as image:
        image = operations.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def _pages(media: Media, limits: MediaLimits) -> Iterator[Frame]:
    pdfium = _library("pypdfium2", media)
    with _opened(media) as file, pdfium.PdfDocument(file) as pages:
        for page in pages:
            width, height = (math.ceil(_PIXELS_PER_POINT * side) for side in page.get_size())
            _check_size(media, limits, width, height, len(pages))
            yield np.asarray(page.render(scale=_PIXELS_PER_POINT).to_pil().convert("RGB"))


def _video(media: Media, fps: float, limits: MediaLimits) -> Iterator[tuple[Frame, float]]:
    """Yield evenly spaced frames, upright, with their times."""
    av = _library("av", media)
    options = {"mode": "r", "container_options": {"format_whitelist": _CONTAINERS}}
    with _opened(media) as file:
        with av.open(file, **options) as video:
            if not video.streams.video:
                raise ValueError("it holds no pictures")
            stream = video.streams.video[0]
            rate = float(stream.average_rate or stream.guessed_rate)
            size = {"width": stream.codec_context.width, "height": stream.codec_context.height}
            # Some containers state no count, and a trimmed video holds frames that it never shows.
            hidden = [packet.is_discard for packet in video.demux(stream) if packet.size]
            total = (stream.frames or len(hidden)) - sum(hidden)
        count = max(min(int(total / rate * fps), total), 1)
        _check_size(media, limits, **size, count=count)
        wanted = {number * total // count for number in range(count)}
        last = max(wanted)
        file.seek(0)
        with av.open(file, **options) as video:
            for number, frame in enumerate(video.decode(video=0)):
                if number in wanted:
                    pixels = frame.to_ndarray(format="rgb24", **size)
                    yield np.rot90(pixels, round(frame.rotation / 90)), number / rate
                if number == last:
                    return
        raise EOFError(f"it ends before the last of its {total} frames")
