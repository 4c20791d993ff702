"""Building a model from PyTorch's tensors, one device's shard of one weight at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from kimijax import params
from kimijax.export.tensors import Tensor
from kimijax.models import LanguageModel

Read = Callable[[Tensor, slice], np.ndarray]
"""Gives some rows of a tensor, in PyTorch's layout."""


def assemble(outline: LanguageModel, tensors: Iterable[Tensor], read: Read) -> LanguageModel:
    by_path: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        by_path.setdefault(tensor.path, []).append(tensor)
    shapes: dict[str, Any] = params.arrays(outline)
    return params.with_arrays(outline, {k: _weight(x, by_path[k], read) for k, x in shapes.items()})


def _weight(outline: jax.ShapeDtypeStruct, tensors: list[Tensor], read: Read) -> jax.Array:
    read_once = functools.cache(functools.partial(_read_shard, tensors, read))  # for replicas

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        parts = zip(index or (), outline.shape, strict=True)
        return read_once(*(range(size)[part] for part, size in parts))

    return jax.make_array_from_callback(outline.shape, outline.sharding, shard)


def _read_shard(tensors: list[Tensor], read: Read, *ranges: range) -> np.ndarray:
    shard = np.empty([len(part) for part in ranges], np.float32)
    for tensor in tensors:
        stacks, own = ranges[: len(tensor.index)], ranges[len(tensor.index) :]
        if any(i not in stack for i, stack in zip(tensor.index, stacks, strict=True)):
            continue
        place = tuple(stack.index(i) for i, stack in zip(tensor.index, stacks, strict=True))
        target = tensor.oriented(shard[place])
        rows, *others = own[::-1] if tensor.transposed else own
        columns = [slice(part.start, part.stop) for part in others]
        for band in tensor.bands():
            start, stop = max(band.start, rows.start), min(band.stop, rows.stop)
            if start < stop:
                values = read(tensor, slice(start, stop))
                target[start - rows.start : stop - rows.start] = values[:, *columns]
    return shard
