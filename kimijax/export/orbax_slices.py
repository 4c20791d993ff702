"""A checkpoint's arrays, read and written slice by slice through TensorStore, which Orbax uses."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from kimijax import checkpoint
from kimijax.export.hf.weight_map import Precision, Tensor, weight_shapes
from kimijax.models import ModelConfig
from kimijax.storage.checkpoints import reading
from kimijax.storage.files import absolute
from kimijax.storage.gcs import kvstore

# Few threads and a small cache of decoded chunks, so that memory does not grow with the machine.
_LIMITS = {
    "cache_pool": {"total_bytes_limit": 2**28},
    "data_copy_concurrency": {"limit": 2},
    "file_io_concurrency": {"limit": 2},
}
_AS_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


class SliceReader:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._config = folder, config

    @functools.cached_property
    def _arrays(self) -> Mapping[str, tensorstore.TensorStore]:
        shapes = weight_shapes(self._config)
        return checkpoint.open_arrays(self._folder, shapes, tensorstore.Context(_LIMITS))

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self._arrays[tensor.path].dtype.numpy_dtype

    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        region = self._arrays[tensor.path][tensor.region(rows)]
        with reading(self._folder):
            values = region.read().result()
        return tensor.oriented(values)


def _save_placeholders(folder: Path, paths: Iterable[str]) -> None:
    """Have Orbax write its own metadata, around tiny arrays that can then be replaced."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in record.getMessage()  # said of any plain checkpoint

    placeholders = {path: np.zeros(1, np.float32) for path in paths}
    logging.getLogger("absl").addFilter(is_news)
    try:
        plain = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
        with ocp.Checkpointer(plain) as orbax:
            orbax.save(absolute(folder), args=ocp.args.PyTreeSave(placeholders))
    finally:
        logging.getLogger("absl").removeFilter(is_news)


class SliceWriter:
    """The writer makes an item that `checkpoint.restore` reads. A block of rows is one chunk."""

    def __init__(
        self, folder: Path, config: ModelConfig, tensors: Sequence[Tensor], precision: Precision
    ) -> None:
        self._folder, shapes = folder, weight_shapes(config)
        context = tensorstore.Context(_LIMITS | {"cache_pool": {"total_bytes_limit": 0}})
        self._arrays = {}
        with checkpoint.writing(folder):
            _save_placeholders(folder, shapes)
            for path, tensor in {tensor.path: tensor for tensor in tensors}.items():
                self._arrays[path] = tensorstore.open(
                    _zarr_spec(folder / path, tensor),
                    shape=shapes[path],
                    dtype=tensor.dtype(precision),
                    create=True,
                    delete_existing=True,
                    context=context,
                ).result()
            checkpoint.seal_step(folder.parent)

    def write(self, tensor: Tensor, rows: slice, values: np.ndarray) -> None:
        array = self._arrays[tensor.path]
        values = tensor.oriented(values.astype(array.dtype.numpy_dtype, copy=False))
        with checkpoint.writing(self._folder):
            array[tensor.region(rows)].write(values).result()


def _zarr_spec(folder: Path, tensor: Tensor) -> dict[str, object]:
    block = (tensor.row_blocks()[0].stop, *tensor.plain_shape[1:])
    chunk = (1,) * len(tensor.index) + (block[::-1] if tensor.transposed else block)
    return {
        "driver": "zarr3",
        "kvstore": kvstore(folder),
        "metadata": {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "v2"},  # one folder for each array
            "codecs": [_AS_BYTES, checkpoint.CRC],
        },
        "store_data_equal_to_fill_value": True,
    }
