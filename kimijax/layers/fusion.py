"""Fused functions of a token, on a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels
from kimijax import sharding


def fused(function: Callable[..., Any], *arguments: Any, **constants: Any) -> Any:
    """Run `pallas_kernels.fused` on each device's tokens. The others are split as the first is.

    Tokens that several devices hold are left to XLA, since `shard_map` would all-reduce their
    gradients. Under tensor parallelism, those are the residual stream's.
    """
    if "window" in constants:
        raise ValueError(
            "fused: a window would cross documents and devices here. Use kimijax.layers.short_conv."
        )
    run = functools.partial(pallas_kernels.fused, function, **constants)
    arrays, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
    first, mesh = jax.typeof(arrays[0]).sharding.spec, jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or any(x.ndim > len(first) for x in arrays):
        return run(*arguments)

    def like_first(x: jax.Array) -> jax.P:
        axes = zip(x.shape, first[len(first) - x.ndim :], strict=True)
        return jax.P(*(None if size == 1 else axis for size, axis in axes))

    def local(*arrays: jax.Array) -> Any:
        return run(*jax.tree.unflatten(structure, arrays))

    split = {
        *mesh.manual_axes,
        *(name for axis in first[:-1] for name in sharding.axis_names(axis)),
    }
    if any(size > 1 and name not in split for name, size in mesh.shape.items()):
        return local(*(sharding.place(x, like_first(x)) for x in arrays))
    return sharding.on_shards(local, *((x, like_first(x)) for x in arrays), out=first)
