"""Large files that are read in small pieces, with a checksum for each page."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import Shaped
from xxhash import xxh3_64_intdigest

from kimijax.storage.files import write_atomic
from kimijax.storage.integrity import damaged

SUFFIX = ".sums"
_PAGE = 2**12  # What the system reads anyway, so checking reads no more of the disk.


def write_sums(path: Path) -> None:
    """Flush a finished file to the disk, with 8 bytes for each of its pages beside it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        pages = iter(lambda: file.read(_PAGE), b"")
        sums = np.fromiter(map(xxh3_64_intdigest, pages), "<u8")
    write_atomic(path.with_suffix(SUFFIX), sums.tobytes())


class CheckedArray:
    """A mapped file of numbers. A page is checked when it is first read, if the file has sums."""

    def __init__(self, path: Path, dtype: np.typing.DTypeLike, remedy: str) -> None:
        self._path, self._remedy = path, remedy
        content = _mapped(path)
        self._itemsize, self._bytes = np.dtype(dtype).itemsize, content.data
        pages = -(-len(content) // _PAGE)
        self._unchecked = bytearray(pages)
        if len(content) % self._itemsize:
            raise damaged(path, remedy)
        self._array = content.view(dtype)
        if (sums_file := path.with_suffix(SUFFIX)).exists():
            if len(sums := _mapped(sums_file)) != 8 * pages:
                raise damaged(f"{path}, or {sums_file.name} beside it,", remedy)
            self._sums, self._unchecked = sums.view("<u8"), bytearray(b"\1") * pages

    def __len__(self) -> int:
        return len(self._array)

    def read(self, start: int, stop: int) -> Shaped[np.ndarray, " count"]:
        page, end = start * self._itemsize // _PAGE, -(-stop * self._itemsize // _PAGE)
        while (page := self._unchecked.find(1, page, end)) >= 0:
            content = self._bytes[page * _PAGE : (page + 1) * _PAGE]
            if xxh3_64_intdigest(content) != self._sums.item(page):
                name = self._path.with_suffix(SUFFIX).name
                raise damaged(f"{self._path}, or {name} beside it,", self._remedy)
            self._unchecked[page] = 0
        return self._array[start:stop]


def _mapped(path: Path) -> Shaped[np.ndarray, " bytes"]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))
