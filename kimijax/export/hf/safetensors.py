"""Sharded safetensors files, read and written a few rows at a time.

The safetensors library checks each file. It cannot write part of a tensor or give FP8 to NumPy,
so the bytes are moved here. An export's header has a checksum for each page of its data. Whatever
saves the model again writes a header of its own, so fine-tuning in place is not taken for damage.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np
import safetensors
from more_itertools import constrained_batches

from kimijax.errors import UserError
from kimijax.export.hf.weight_map import Shape
from kimijax.storage.files import write_json
from kimijax.storage.integrity import checksum, damaged
from kimijax.storage.text import read_json

SHARD_BYTES = 4 * 10**9

_PAGE = 2**20
_SUMS = "kimijax_checksums"
_SUM_LENGTH = len(checksum(b""))
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES: dict[str, np.dtype] = {
    "F64": jnp.dtype("float64"),
    "F32": jnp.dtype("float32"),
    "F16": jnp.dtype("float16"),
    "BF16": jnp.dtype("bfloat16"),
    "F8_E4M3": jnp.dtype("float8_e4m3fn"),
    "I64": np.dtype("int64"),
    "I32": np.dtype("int32"),
    "U8": np.dtype("uint8"),
}
CODES = {dtype: code for code, dtype in _DTYPES.items()}


class _Pages:
    """The data of one file, of which each page is checked when it is first read."""

    def __init__(self, start: int, sums: str) -> None:
        self.start = start
        self._unchecked = dict(enumerate(sums.split()))

    def read(self, file: BinaryIO, offset: int, size: int) -> bytes:
        file.seek(self.start + offset)
        content = file.read(size)
        for page in range(offset // _PAGE, -(-(offset + size) // _PAGE)):
            if expected := self._unchecked.get(page):
                if 0 <= (at := page * _PAGE - offset) <= size - _PAGE:
                    found = checksum(memoryview(content)[at : at + _PAGE])
                else:
                    file.seek(self.start + page * _PAGE)
                    found = checksum(file.read(_PAGE))
                if found != expected:
                    raise damaged(file.name, "Copy or export it again.")
                self._unchecked.pop(page, None)
        return content


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """The location of one tensor's bytes. `code` is safetensors' name for its dtype."""

    file: Path
    pages: _Pages
    offset: int
    code: str
    shape: Shape

    @property
    def dtype(self) -> np.dtype | None:
        """The dtype, or None unless it is one of the floating-point types that weights come in."""
        return _DTYPES.get(self.code) if "F" in self.code else None

    def read(self, shape: Shape, rows: slice) -> np.ndarray:
        """Read some rows of the tensor, viewed as having `shape`."""
        dtype, width = _DTYPES[self.code], math.prod(shape[1:])
        start, stop = (row * width * dtype.itemsize for row in (rows.start, rows.stop))
        with self.file.open("rb") as file:
            content = self.pages.read(file, self.offset + start, stop - start)
        return np.frombuffer(content, dtype).reshape(-1, *shape[1:])

    def write(self, values: np.ndarray, first_row: int) -> None:
        content = np.ascontiguousarray(values, _DTYPES[self.code])
        with self.file.open("r+b") as file:
            file.seek(self.pages.start + self.offset + first_row * content[:1].nbytes)
            file.write(content.view(np.uint8).data)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """List every tensor of a Hugging Face folder, after checking that its files are whole."""
    if (folder / _SINGLE).is_file():
        return _read_header(folder / _SINGLE)
    if not (folder / _INDEX).is_file():
        raise UserError(
            f"{folder} has no {_SINGLE} or {_INDEX}. Pickled weights (.bin, .pt) are never read: "
            "load them in transformers and call save_pretrained."
        )
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(name)).name != name for name in files.values()):
        raise UserError(f"{folder / _INDEX}: weight_map must name files in the same folder.")
    found: dict[str, StoredTensor] = {}
    for file in sorted(set(files.values())):
        for name, stored in _read_header(folder / file).items():
            if found.setdefault(name, stored) is not stored:
                raise UserError(
                    f"{name} is in both {found[name].file} and {file}. Download the model again."
                )
    return found


def _read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise UserError(f"{path} is missing, although {_INDEX} lists it. Download it again.")
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is truncated or damaged ({error}). Download it again; in a git clone, run "
            "`git lfs pull`."
        ) from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    pages = _Pages(8 + size, (header.pop("__metadata__", None) or {}).get(_SUMS, ""))
    return {
        name: StoredTensor(path, pages, at["data_offsets"][0], at["dtype"], tuple(at["shape"]))
        for name, at in header.items()
    }


def lay_out(folder: Path, tensors: Mapping[str, tuple[np.dtype, Shape]]) -> dict[str, StoredTensor]:
    """Write the headers and the index. The tensors can then be filled in, in any order."""
    sizes = {name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in tensors.items()}
    shards = list(constrained_batches(sizes, SHARD_BYTES, get_len=sizes.__getitem__, strict=False))
    placed: dict[str, StoredTensor] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else _SINGLE
        # The widest types come first, which keeps every tensor aligned.
        ordered = sorted(names, key=lambda name: -tensors[name][0].itemsize)
        placed |= _write_header(folder / file, {name: tensors[name] for name in ordered})
    if shards[1:]:
        files = {name: placed[name].file.name for name in tensors}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / _INDEX, index)
    return placed


def _write_header(
    path: Path, tensors: Mapping[str, tuple[np.dtype, Shape]]
) -> dict[str, StoredTensor]:
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    space = " " * (_SUM_LENGTH + 1) * math.ceil(end / _PAGE)
    header = json.dumps({"__metadata__": {"format": "pt", _SUMS: space}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return _read_header(path)


def seal(tensors: Mapping[str, StoredTensor]) -> None:
    """Write the checksums into the space that the headers left, once all tensors are filled in."""
    for path, start in {stored.file: stored.pages.start for stored in tensors.values()}.items():
        with path.open("r+b") as file:
            before, key, _ = file.read(start).partition(f'"{_SUMS}": "'.encode())
            sums = " ".join(map(checksum, iter(functools.partial(file.read, _PAGE), b"")))
            file.seek(len(before + key))
            file.write(sums.encode())
            file.flush()
            os.fsync(file.fileno())
