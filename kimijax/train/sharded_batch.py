"""Which sequences of a batch this process reads, and how they reach its devices."""

from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from kimijax import sharding

Rows = TypeVar("Rows")
"""A batch: a pytree of arrays whose first axis counts rows."""


def _own_shards() -> tuple[list[int], int]:
    """The shards of a microbatch that this process's devices hold, and how many there are."""
    mesh = jax.sharding.get_mesh()
    placement = NamedSharding(mesh, sharding.spec("batch"))
    (length,) = placement.shard_shape((mesh.size,))
    held = placement.addressable_devices_indices_map((mesh.size,)).values()
    return sorted({(index[0].start or 0) // length for index in held if index}), mesh.size // length


def own_rows(batch_size: int, microbatches: int = 1) -> list[int]:
    shards, count = _own_shards()
    return np.arange(batch_size).reshape(microbatches, count, -1)[:, shards].ravel().tolist()


def to_devices(batch: Rows, microbatches: int = 1) -> Rows:
    """From each process's `own_rows` to the whole batch, as [microbatch, sequence, position]."""
    shards, count = _own_shards()

    def place(path: tuple[object, ...], x: np.ndarray) -> jax.Array:
        layout = "_ batch" if jax.tree_util.GetAttrKey("media") in path else "_ batch time"
        placement = NamedSharding(jax.sharding.get_mesh(), sharding.spec(layout))
        x = x.reshape(microbatches, len(shards), -1, *x.shape[1:])
        rows, *rest = x.shape[2:]

        def read(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index
            within = (slice(None), slice(None), *index[2:])
            return x[:, shards.index((index[1].start or 0) // rows)][within]

        return jax.make_array_from_callback((microbatches, count * rows, *rest), placement, read)

    return jax.tree.map_with_path(place, batch)
