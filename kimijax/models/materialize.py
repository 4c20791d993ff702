"""Initializing declared variables as sharded arrays, or making them abstract.

Values are drawn with NumPy, one matrix at a time, each seeded by its name and place. They are
therefore the same on any hardware and mesh, a host draws only the matrices it holds a part of, and
nothing is compiled: on a CPU, compiling a small model's random draws takes longer than its step.
"""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from kimijax import sharding
from kimijax.errors import UserError
from kimijax.params import ParamSpec, dotted

Module = TypeVar("Module")


def stack(layer: Module, indices: Sequence[int]) -> Module:
    """Give a declared layer a leading axis, seeding each entry by its index in the whole model."""

    def stacked(path: tuple[Any, ...], leaf: Any) -> ParamSpec:
        spec = declared(path, leaf)
        names = tuple(f"{index}.{dotted(path[:-1])}" for index in indices)
        return ParamSpec((len(names), *spec.shape), f"_ {spec.layout}", spec.initializer, names)

    return jax.tree.map_with_path(stacked, layer)


def abstract(module: Module, mesh: Mesh) -> Module:
    def shape_of(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        spec = declared(path, leaf)
        with sharding.of_weights(mesh.abstract_mesh):
            sharding.check_divisible(f"an axis of {dotted(path[:-1])}", spec.shape, spec.layout)
            placement = NamedSharding(mesh, sharding.stored(spec.shape, spec.layout))
        return jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=placement)

    return jax.tree.map_with_path(shape_of, module)


def initialize(module: Module, seed: int, mesh: Mesh) -> Module:
    def fill(path: tuple[Any, ...], spec: ParamSpec, shape: jax.ShapeDtypeStruct) -> jax.Array:
        shard = functools.partial(draw_shard, spec, dotted(path[:-1]), seed)
        return jax.make_array_from_callback(shape.shape, shape.sharding, shard)

    return jax.tree.map_with_path(fill, module, abstract(module, mesh))


def declared(path: tuple[Any, ...], leaf: Any) -> ParamSpec:
    if not isinstance(leaf, ParamSpec):
        raise UserError(
            f"{dotted(path)} has no role. Declare it with init.matrix, or with gain, parameter or "
            "buffer from kimijax.params. Keep a constant as a tuple, or outside the module."
        )
    return leaf


def draw_shard(spec: ParamSpec, name: str, seed: int, index: tuple[slice, ...]) -> np.ndarray:
    ranges = [range(*part.indices(size)) for part, size in zip(index, spec.shape, strict=True)]
    leading = max(len(spec.shape) - 2, 1 if spec.stack else 0)
    matrices = []
    for place in itertools.product(*ranges[:leading]):
        label, rest = (spec.stack[place[0]], place[1:]) if spec.stack else (name, place)
        rng = np.random.default_rng([seed, zlib.crc32(label.encode()), *rest])
        matrices.append(
            spec.initializer(rng, spec.shape[leading:])[index[leading:]].astype(np.float32)
        )
    return np.reshape(matrices, [len(part) for part in ranges])
