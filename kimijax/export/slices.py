"""Moving weights one block of rows at a time: into a model's shards, or through a checkpoint."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from more_itertools import map_reduce

from kimijax import checkpoint, params, sharding
from kimijax.config.ffn import GROUP
from kimijax.export.hf.quantized import PackedRows
from kimijax.export.hf.weight_map import Precision, Tensor, weight_shapes
from kimijax.layers.ffn.moe import MoE
from kimijax.layers.ffn.quantization import PER_WORD, Packed, packed_layout
from kimijax.models import LanguageModel, ModelConfig
from kimijax.storage.files import absolute
from kimijax.storage.gcs import kvstore
from kimijax.storage.integrity import reading

Read = Callable[[Tensor, slice], np.ndarray]
"""A reader returns some rows of a tensor, in PyTorch's layout."""
ReadPacked = Callable[[Tensor, slice], PackedRows]

# Few threads and a small cache of decoded chunks, so that memory does not grow with the machine.
_LIMITS = {
    "cache_pool": {"total_bytes_limit": 2**28},
    "data_copy_concurrency": {"limit": 2},
    "file_io_concurrency": {"limit": 2},
}
_AS_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def assemble(
    outline: LanguageModel,
    tensors: Iterable[Tensor],
    read: Read,
    read_packed: ReadPacked | None = None,
) -> LanguageModel:
    """Fill in an abstract model. With `read_packed`, quantized experts stay packed for decoding."""
    by_path = map_reduce(tensors, lambda tensor: tensor.path)
    shapes: dict[str, Any] = params.arrays(outline)
    roles = params.roles(outline)

    def packed(mixture: str, name: str) -> Packed:
        assert read_packed
        path = f"{mixture}.experts.{name}"
        return _packed(shapes.pop(path), roles[path].layout, by_path[path], read_packed)

    model = params.with_arrays(outline, {})
    for path, part in model.parts().items():
        if read_packed and isinstance(part, MoE) and part.config.quantize:
            part.experts = part.experts.packed(functools.partial(packed, path))
    return params.with_arrays(model, {k: _weight(x, by_path[k], read) for k, x in shapes.items()})


def _packed(
    outline: jax.ShapeDtypeStruct, layout: str, tensors: list[Tensor], read_packed: ReadPacked
) -> Packed:
    mesh, (*stack, inputs, outputs) = outline.sharding.mesh, outline.shape

    @functools.cache  # Words and scales are read together, but placed in turn.
    def block(tensor: Tensor, start: int, stop: int) -> PackedRows:
        return read_packed(tensor, slice(start, stop))

    def part(number: int, weights_each: int, dtype: type) -> jax.Array:
        shape = (*stack, inputs // weights_each, outputs)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            placement = jax.NamedSharding(mesh, sharding.stored(shape, f"_ {layout}"))
        return _weight(
            jax.ShapeDtypeStruct(shape, dtype, sharding=placement),
            tensors,
            lambda tensor, rows: block(tensor, rows.start, rows.stop)[number],
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        layout = packed_layout(outline.shape, layout)
    return Packed(part(0, PER_WORD, np.uint32), part(1, GROUP, np.float32), layout)


def _weight(outline: jax.ShapeDtypeStruct, tensors: list[Tensor], read: Read) -> jax.Array:
    # Cached, for replicas.
    read_once = functools.cache(functools.partial(_read_shard, tensors, read, outline.dtype))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        parts = zip(index or (), outline.shape, strict=True)
        return read_once(*(range(size)[part] for part, size in parts))

    return jax.make_array_from_callback(outline.shape, outline.sharding, shard)


def _read_shard(tensors: list[Tensor], read: Read, dtype: np.dtype, *ranges: range) -> np.ndarray:
    shard = np.empty([len(part) for part in ranges], dtype)
    for tensor in tensors:
        stacks, own = ranges[: len(tensor.index)], ranges[len(tensor.index) :]
        if any(i not in stack for i, stack in zip(tensor.index, stacks, strict=True)):
            continue
        place = tuple(stack.index(i) for i, stack in zip(tensor.index, stacks, strict=True))
        if tensor.is_scalar:
            [shard[place]] = read(tensor, slice(0, 1))
            continue
        target = tensor.oriented(shard[place])
        rows, *others = own[::-1] if tensor.transposed else own
        columns = [slice(part.start, part.stop) for part in others]
        for block in tensor.row_blocks():
            start, stop = max(block.start, rows.start), min(block.stop, rows.stop)
            if start < stop:
                values = read(tensor, slice(start, stop))
                target[start - rows.start : stop - rows.start] = values[:, *columns]
    return shard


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


def write_slices(
    folder: Path,
    config: ModelConfig,
    precision: Precision,
    blocks: Iterable[tuple[Tensor, slice, np.ndarray]],
) -> None:
    """Write an item that `checkpoint.restore` reads. Each block of rows becomes one chunk."""
    shapes, arrays = weight_shapes(config), {}
    context = tensorstore.Context(_LIMITS | {"cache_pool": {"total_bytes_limit": 0}})
    # Orbax writes its own metadata, around tiny arrays that are then replaced.
    placeholders = {path: np.zeros(1, np.float32) for path in shapes}
    plain = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    with checkpoint.writing(folder), ocp.Checkpointer(plain) as orbax:
        orbax.save(absolute(folder), args=ocp.args.PyTreeSave(placeholders))
    for tensor, rows, values in blocks:
        dtype = tensor.dtype(precision)
        with checkpoint.writing(folder):
            if tensor.path not in arrays:
                arrays[tensor.path] = tensorstore.open(
                    _zarr_spec(folder / tensor.path, tensor),
                    shape=shapes[tensor.path],
                    dtype=dtype,
                    create=True,
                    delete_existing=True,
                    context=context,
                ).result()
            region = arrays[tensor.path][tensor.region(rows)]
            region.write(tensor.oriented(values.astype(dtype, copy=False))).result()
    with checkpoint.writing(folder):
        checkpoint.seal_step(folder.parent)


def _zarr_spec(folder: Path, tensor: Tensor) -> dict[str, object]:
    block = () if tensor.is_scalar else (tensor.row_blocks()[0].stop, *tensor.plain_shape[1:])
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
