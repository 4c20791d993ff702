"""A checkpoint's arrays, read and written slice by slice through TensorStore, which Orbax uses."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from kimijax.buckets import kvstore
from kimijax.errors import UserError
from kimijax.export.fields import read_json
from kimijax.export.tensors import Precision, Shape, Tensor
from kimijax.files import absolute

# Few threads and a small cache of decoded chunks, so that memory does not grow with the machine.
_LIMITS = {
    "cache_pool": {"total_bytes_limit": 2**28},
    "data_copy_concurrency": {"limit": 2},
    "file_io_concurrency": {"limit": 2},
}


def _damaged(folder: Path, cause: object) -> UserError:
    return UserError(
        f"{folder} is damaged, or belongs to a model of another shape: {str(cause)[:300]}\n"
        "Use the config it was trained with, or move this step's folder away."
    )


class SliceReader:
    def __init__(self, folder: Path, shapes: Mapping[str, Shape]) -> None:
        self._folder = folder
        metadata = read_json(folder / "_METADATA")
        if (count := len(metadata.get("tree_metadata", ()))) != len(shapes):
            raise _damaged(folder, f"it holds {count} arrays, not {len(shapes)}")
        store: Any = kvstore(folder)
        if (folder / "manifest.ocdbt").exists():  # as Orbax tells; older metadata does not say
            store = {"driver": "ocdbt", "base": store}
        driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
        spec = {
            "driver": driver,
            "kvstore": store,
            "recheck_cached_data": False,
            "fill_missing_data_reads": False,  # a lost chunk is an error, not zeros
        }
        context = tensorstore.Context(_LIMITS)
        self._arrays = {}
        for path, shape in shapes.items():
            try:
                opening = tensorstore.open(spec | {"path": path}, read=True, context=context)
                self._arrays[path] = array = opening.result()
            except ValueError as error:
                raise _damaged(folder, error) from error
            if array.shape != shape:
                raise _damaged(folder, f"{path} is {array.shape}, not {shape}")

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self._arrays[tensor.path].dtype.numpy_dtype

    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        try:
            return tensor.oriented(self._arrays[tensor.path][tensor.region(rows)].read().result())
        except ValueError as error:
            raise _damaged(self._folder, error) from error


def _save_stand_ins(folder: Path, paths: Iterable[str]) -> None:
    """Have Orbax write its own metadata, around tiny arrays that can then be replaced."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in record.getMessage()  # said of any plain checkpoint

    stand_ins = {path: np.zeros(1, np.float32) for path in paths}
    logging.getLogger("absl").addFilter(is_news)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as orbax:
            orbax.save(absolute(folder), args=ocp.args.PyTreeSave(stand_ins))
    finally:
        logging.getLogger("absl").removeFilter(is_news)


class SliceWriter:
    """Makes an item that `checkpoint.restore` reads. Each band of a tensor is one chunk."""

    def __init__(
        self,
        folder: Path,
        shapes: Mapping[str, Shape],
        tensors: Sequence[Tensor],
        precision: Precision,
    ) -> None:
        self._folder = folder
        _save_stand_ins(folder, shapes)
        context = tensorstore.Context(_LIMITS | {"cache_pool": {"total_bytes_limit": 0}})
        self._arrays = {}
        for path, tensor in {tensor.path: tensor for tensor in tensors}.items():
            band = (tensor.bands()[0].stop, *tensor.plain_shape[1:])
            chunk = (1,) * len(tensor.index) + (band[::-1] if tensor.transposed else band)
            spec = {
                "driver": "zarr",
                "kvstore": kvstore(folder / path),
                "metadata": {"chunks": chunk, "compressor": None},
                "store_data_equal_to_fill_value": True,
            }
            self._arrays[path] = tensorstore.open(
                spec,
                shape=shapes[path],
                dtype=tensor.dtype(precision),
                create=True,
                delete_existing=True,
                context=context,
            ).result()

    def write(self, tensor: Tensor, rows: slice, values: np.ndarray) -> None:
        array = self._arrays[tensor.path]
        values = tensor.oriented(values.astype(array.dtype.numpy_dtype, copy=False))
        try:
            array[tensor.region(rows)].write(values).result()
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"{self._folder}: {str(error)[:300]}") from error
