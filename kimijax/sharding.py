"""The device mesh, and the one table that maps logical axes onto it.

A layout is a string of logical axis names, such as "batch time heads". An underscore is an axis
that is never split.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec
from pydantic import PositiveInt

from kimijax.config import Config
from kimijax.errors import UserError, suggest

Layout = str | PartitionSpec

MESH_AXES: dict[str, tuple[str, ...]] = {
    "_": (),
    "batch": ("data", "fsdp", "expert"),
    "time": ("context",),
    # The model's width on a weight. Activations keep that axis whole.
    "embed": ("fsdp",),
    # The narrow side of a low-rank weight, which may be too small to split.
    "rank": (),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "experts": ("expert",),
}
STORAGE_AXES = ("embed", "rank")
"""Split only to save memory, and gathered for use."""


class MeshConfig(Config):
    """How many ways each kind of parallelism splits. `data` defaults to the devices left over."""

    data: PositiveInt | None = None
    fsdp: PositiveInt = 1
    expert: PositiveInt = 1
    tensor: PositiveInt = 1
    context: PositiveInt = 1

    def sizes(self, devices: int) -> dict[str, int]:
        sizes = self.to_raw()
        others = math.prod(size for name, size in sizes.items() if name != "data")
        return sizes | {"data": self.data or max(devices // others, 1)}

    def build(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        """A mesh over the first of these devices, by default those that JAX sees."""
        devices = jax.devices() if devices is None else devices
        sizes = self.sizes(len(devices))
        if (needed := math.prod(sizes.values())) > len(devices):
            raise UserError(
                f"mesh: {sizes} needs {needed} devices, but JAX sees {len(devices)}. Lower the "
                f"sizes, or on a CPU simulate devices with JAX_NUM_CPU_DEVICES={needed}."
            )
        grid = _arranged(devices[:needed], list(sizes.values()))
        return Mesh(grid, tuple(sizes), (AxisType.Explicit,) * len(sizes))


def count_slices(devices: Sequence[jax.Device]) -> int:
    """TPU slices are joined only by a slow network, so nothing but the data axis may span them."""
    return len({getattr(d, "slice_index", 0) for d in devices if d.platform == "tpu"}) or 1


def _arranged(devices: Sequence[jax.Device], shape: list[int]) -> np.ndarray:
    """Later axes talk more, and get the nearer devices."""
    if devices[0].platform != "tpu" or len(devices) == 1:
        return np.reshape(np.array(devices), shape)
    slices = count_slices(devices)
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    within, across = [shape[0] // slices, *shape[1:]], [slices] + [1] * (len(shape) - 1)
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def single_device() -> Mesh:
    return MeshConfig(data=1).build(jax.local_devices())


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. A plan traces for hardware that is absent."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def _size(names: Sequence[str]) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape.get(name, 1) for name in names)


def _mesh_axes(axis: str) -> tuple[str, ...]:
    if axis not in MESH_AXES:
        raise ValueError(f"Unknown logical axis {axis!r}. {suggest(axis, MESH_AXES)}")
    return tuple(name for name in MESH_AXES[axis] if _size([name]) > 1)


def ways(axis: str) -> int:
    """Into how many pieces the current mesh cuts a logical axis."""
    return _size(_mesh_axes(axis))


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def spec(layout: Layout) -> PartitionSpec:
    """A layout's placement on the current mesh."""
    if isinstance(layout, PartitionSpec):
        return layout
    return PartitionSpec(*(_mesh_axes(axis) or None for axis in layout.split()))


def stored(shape: Sequence[int], layout: str) -> PartitionSpec:
    """Where a weight rests: its storage axis also takes each unused mesh axis that divides it.

    Weights and optimizer state therefore shrink with every mesh axis but `data`.
    """
    entries = [_mesh_axes(axis) for axis in layout.split()]
    for place, axis in enumerate(layout.split()):
        for name in ("fsdp", "expert", "tensor", "context") if axis in STORAGE_AXES else ():
            wider = (*entries[place], name)
            free = _size([name]) > 1 and not any(name in entry for entry in entries)
            if free and shape[place] % _size(wider) == 0:
                entries[place] = wider
    return PartitionSpec(*(entry or None for entry in entries))


def in_use(layout: str) -> str:
    """A weight's layout once it has been gathered."""
    return " ".join("_" if axis in STORAGE_AXES else axis for axis in layout.split())


def check_divisible(what: str, shape: Sequence[int], layout: str) -> None:
    """Explain, before JAX would, that a size cannot be split as the mesh asks."""
    for size, axis in zip(shape, layout.split(), strict=True):
        if size % (pieces := ways(axis)):
            settings = " x ".join(f"mesh.{name}" for name in _mesh_axes(axis))
            raise UserError(
                f"{what} ({size}) cannot be split {pieces} ways, as {settings} asks. "
                f"Make it a multiple of {pieces}, or change the mesh."
            )


def place(x: jax.Array, layout: Layout) -> jax.Array:
    """Move an array to a layout."""
    return jax.sharding.reshard(x, spec(layout))


def on_shards(
    function: Callable[..., Any], *inputs: tuple[jax.Array, Layout], out: str | tuple[str, ...]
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
