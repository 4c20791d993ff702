"""Building a model from PyTorch's tensors, one device's shard of one weight at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from kimijax import params, sharding
from kimijax.config.ffn import GROUP
from kimijax.export.hf.quantized import PackedRows
from kimijax.export.hf.weight_map import Tensor
from kimijax.layers.ffn.moe import MoE
from kimijax.layers.ffn.quantization import PER_WORD, Packed, packed_layout
from kimijax.models import LanguageModel

Read = Callable[[Tensor, slice], np.ndarray]
"""A reader returns some rows of a tensor, in PyTorch's layout."""
ReadPacked = Callable[[Tensor, slice], PackedRows]


def assemble(
    outline: LanguageModel,
    tensors: Iterable[Tensor],
    read: Read,
    read_packed: ReadPacked | None = None,
) -> LanguageModel:
    """Fill in an abstract model. With `read_packed`, quantized experts stay packed for decoding."""
    by_path: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        by_path.setdefault(tensor.path, []).append(tensor)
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
        target = tensor.oriented(shard[place])
        rows, *others = own[::-1] if tensor.transposed else own
        columns = [slice(part.start, part.stop) for part in others]
        for block in tensor.row_blocks():
            start, stop = max(block.start, rows.start), min(block.stop, rows.stop)
            if start < stop:
                values = read(tensor, slice(start, stop))
                target[start - rows.start : stop - rows.start] = values[:, *columns]
    return shard
