"""Two small data sets made from Fashion-MNIST (arXiv 1708.07747), with its test set held out."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from kimijax.data.media.decode import Frame, Media
from kimijax.data.media.records import Document
from kimijax.errors import UserError

NAMES = (
    *("top", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "boot"),
)
_VARIABLE = "KIMIJAX_FASHION_MNIST"
_SIDE, _STRIDE = 28, 7
_CLIPS_FROM = 10  # one image in so many

Grey = UInt8[np.ndarray, "height width"]


def files() -> list[Path]:
    folder = Path(os.environ.get(_VARIABLE) or "/usr/share/datasets/fashion-mnist").expanduser()
    kinds = ("images-idx3", "labels-idx1")
    found = [folder / f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    if missing := [path for path in found if not path.is_file()]:
        raise UserError(
            f"Fashion-MNIST is not here: there is no {missing[0]}. On Debian or Ubuntu, run "
            "`sudo apt install dataset-fashion-mnist`. Elsewhere, fetch the four .gz files from "
            f"github.com/zalandoresearch/fashion-mnist and set {_VARIABLE} to their folder."
        )
    return found


def _garments() -> Iterator[tuple[Grey, str, bool]]:
    def values(path: Path, header: int) -> np.ndarray:
        try:
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"{path} cannot be read ({error}). Fetch it again.") from error

    paths = files()
    for held_out, (images, labels) in ((False, paths[:2]), (True, paths[2:])):
        pairs = zip(values(images, 16).reshape(-1, _SIDE, _SIDE), values(labels, 8), strict=True)
        yield from ((image, NAMES[label], held_out) for image, label in pairs)


def _on_canvas(image: Grey, height: int, width: int, top: int, left: int) -> Frame:
    canvas = np.zeros((height, width, 3), np.uint8)
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image[..., None]
    return canvas


def captions() -> Iterator[Document]:
    """Yield each garment with its name, at a multiple of 7 pixels on a canvas of 28, 35 or 42."""
    rng = np.random.RandomState(0)  # whose stream is the same in every NumPy
    for image, name, held_out in _garments():
        margins = rng.randint(3, size=2)
        height, width = _SIDE + _STRIDE * margins
        top, left = _STRIDE * rng.randint(margins + 1)
        canvas = _on_canvas(image, height, width, top, left)
        yield Document([Media("image", name, [canvas]), name], held_out)


def clips() -> Iterator[Document]:
    """Yield a half-size garment sliding right over four frames, and the same frames in reverse."""
    rng = np.random.RandomState(0)
    for number, (image, name, held_out) in enumerate(_garments()):
        if number % _CLIPS_FROM == 0:
            small, step = image[::2, ::2], rng.randint(2, 5)
            left = rng.randint(len(small) - 3 * step + 1)
            frames = [_on_canvas(small, len(small), _SIDE, 0, left + n * step) for n in range(4)]
            yield Document([Media("video", name, frames), "right"], held_out)
            yield Document([Media("video", name, frames[::-1]), "left"], held_out)


BUILT_IN: dict[str, Callable[[], Iterator[Document]]] = {
    "fashion-mnist": captions,
    "fashion-mnist-clips": clips,
}
