"""The device mesh, and the one table that maps logical axes onto it.

A layout is a string of logical axis names, such as "batch time heads". An underscore is an axis
that is never split.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec
from pydantic import PositiveInt

from kimijax.config import Config
from kimijax.errors import UserError, suggest

MESH_AXES: dict[str, tuple[str, ...]] = {
    "_": (),
    "batch": ("data", "fsdp", "expert"),
    "time": ("context",),
    # The model's width on a weight. Activations keep that axis whole.
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "experts": ("expert",),
    # A token mixer needs whole sequences, so there the context axis splits heads instead of time.
    "mixer_heads": ("tensor", "context"),
}


class MeshConfig(Config):
    """How many ways each kind of parallelism splits. `data` defaults to the devices left over."""

    data: PositiveInt | None = None
    fsdp: PositiveInt = 1
    expert: PositiveInt = 1
    tensor: PositiveInt = 1
    context: PositiveInt = 1

    def build(self) -> Mesh:
        devices, sizes = jax.devices(), self.to_raw()
        others = math.prod(size for name, size in sizes.items() if name != "data")
        sizes["data"] = self.data or max(len(devices) // others, 1)
        if (needed := sizes["data"] * others) > len(devices):
            raise UserError(
                f"mesh: {sizes} needs {needed} devices, but JAX sees {len(devices)}. Lower the "
                f"sizes, or on a CPU simulate devices with JAX_NUM_CPU_DEVICES={needed}."
            )
        types = (AxisType.Explicit,) * len(sizes)
        return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices[:needed])


def single_device() -> Mesh:
    return MeshConfig(data=1).build()


def _mesh_axes(axis: str) -> tuple[str, ...]:
    if axis not in MESH_AXES:
        raise ValueError(f"Unknown logical axis {axis!r}. {suggest(axis, MESH_AXES)}")
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in MESH_AXES[axis] if mesh.shape.get(name, 1) > 1)


def spec(layout: str) -> PartitionSpec:
    """A layout's placement on the current mesh."""
    return PartitionSpec(*(_mesh_axes(axis) or None for axis in layout.split()))


def check_divisible(what: str, shape: Sequence[int], layout: str) -> None:
    """Explain, before JAX would, that a size cannot be split as the mesh asks."""
    mesh = jax.sharding.get_abstract_mesh()
    for size, axis in zip(shape, layout.split(), strict=True):
        names = _mesh_axes(axis)
        if size % (ways := math.prod(mesh.shape[name] for name in names)):
            settings = " x ".join(f"mesh.{name}" for name in names)
            raise UserError(
                f"{what} ({size}) cannot be split {ways} ways, as {settings} asks. "
                f"Make it a multiple of {ways}, or change the mesh."
            )


def place(x: jax.Array, layout: str) -> jax.Array:
    """Move an array to a layout."""
    return jax.sharding.reshard(x, spec(layout))


def on_shards(
    function: Callable[..., Any], *inputs: tuple[jax.Array, str], out: str | tuple[str, ...]
) -> Any:
    """Run a function on each device's piece of the `(array, layout)` inputs.

    `out` gives the layout of the result, or of each result. Kernels are called this way.
    """
    if jax.sharding.get_abstract_mesh().size <= 1:  # spares the all-reduces of a lone device
        return function(*(x for x, _ in inputs))
    sharded = jax.shard_map(
        function,
        in_specs=tuple(spec(layout) for _, layout in inputs),
        out_specs=jax.tree.map(spec, out),
        check_vma=False,
    )
    return sharded(*(place(x, layout) for x, layout in inputs))
