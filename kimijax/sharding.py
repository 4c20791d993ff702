"""The device mesh, and the one table that maps logical axes onto it.

A layout is a string of logical axis names, such as "batch time heads". An underscore is an axis
that is never sharded, and "time" is the sequence axis.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError, suggest
from pallas_kernels.hardware import chips, plugins

plugins.leave_unstarted()  # Whatever uses a device imports this module first.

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
"""These are sharded only to save memory (FSDP), and are all-gathered for use."""

# XLA would join the products for q, k and v, and then copy their results apart for our kernels.
_SEPARATE_PRODUCTS = {"xla_gpu_dot_merger_threshold_mb": 0}

# Between GPU nodes, XLA would replace a ragged all-to-all with an all-gather of every node's
# tokens, which takes as many times the memory and the traffic as there are nodes.
_RAGGED_BETWEEN_NODES = {
    "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
}
_LLVM_LEVEL = "xla_backend_optimization_level"


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    sizes = config.sizes(len(devices))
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
    """Later mesh axes communicate more, so they get the nearer devices."""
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


def of_weights(mesh: AbstractMesh) -> AbstractContextManager[Any]:
    """Make a model's mesh the current one while tracing, if no other is in the way."""
    current = jax.sharding.get_abstract_mesh()
    if not (mesh.empty or current.empty) and mesh.size != current.size:
        raise UserError(
            f"The model is for {mesh.size} of the devices, and the current mesh has "
            f"{current.size}. Create or load the model with that `mesh`."
        )
    return jax.sharding.use_abstract_mesh(mesh)


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. A plan traces for hardware that is absent."""
    return chips.traced_for()[0] == "cpu"


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a whole program, with the compiler's options that the current mesh needs."""
    if chips.traced_for()[0] == "gpu":
        needed = _SEPARATE_PRODUCTS | (_RAGGED_BETWEEN_NODES if _size(["expert"]) > 1 else {})
        options["compiler_options"] = dict(pair for pair in needed.items() if _is_accepted(*pair))
    if on_cpu() and _LLVM_LEVEL not in os.getenv("XLA_FLAGS", ""):
        # Level 3 compiles more slowly. It also unrolls a short inner axis, such as a small head,
        # and then fails to vectorize it.
        options["compiler_options"] = {_LLVM_LEVEL: 1}
    return jax.jit(function, **options)


@functools.cache
def _is_accepted(option: str, value: int) -> bool:
    """XLA refuses an option that its version does not have."""
    try:
        with jax.set_mesh(single_device()):
            jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _size(names: Iterable[str]) -> int:
    """A user's own mesh may have automatic axes, which are left to XLA whatever their names."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape.get(name, 1) for name in names if name not in mesh.auto_axes)


def _known(axis: str) -> tuple[str, ...]:
    if axis not in MESH_AXES:
        raise ValueError(f"Unknown logical axis {axis!r}. {suggest(axis, MESH_AXES)}")
    return MESH_AXES[axis]


def _mesh_axes(axis: str) -> tuple[str, ...]:
    return tuple(name for name in _known(axis) if _size([name]) > 1)


def shard_count(axis: str) -> int:
    """Return the number of shards of a logical axis on the current mesh."""
    return _size(_mesh_axes(axis))


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def spec(layout: Layout) -> PartitionSpec:
    """Return a layout's `PartitionSpec` on the current mesh."""
    if isinstance(layout, PartitionSpec):
        return layout
    taken = jax.sharding.get_abstract_mesh().manual_axes  # by `on_replicas`
    entries = (tuple(n for n in _mesh_axes(axis) if n not in taken) for axis in layout.split())
    return PartitionSpec(*(entry or None for entry in entries))


def stored(shape: Sequence[int], layout: str) -> PartitionSpec:
    """Return a weight's sharding at rest. Its storage axis takes each unused mesh axis too.

    Weights and optimizer state therefore shrink with every mesh axis but `data`.
    """
    entries = [_mesh_axes(axis) for axis in layout.split()]
    for place, axis in enumerate(layout.split()):
        for name in ("fsdp", "expert", "context", "tensor") if axis in STORAGE_AXES else ():
            wider = (*entries[place], name)
            free = _size([name]) > 1 and not any(name in entry for entry in entries)
            if free and shape[place] % _size(wider) == 0:
                entries[place] = wider
    return PartitionSpec(*(entry or None for entry in entries))


def in_use(layout: str) -> str:
    """Return a weight's layout once it has been all-gathered."""
    return " ".join("_" if axis in STORAGE_AXES else axis for axis in layout.split())


def split_fault(what: str, size: int, axis: str, mesh: Mapping[str, int]) -> str | None:
    """Say why a mesh of these sizes cannot split `size` along a logical axis, if it cannot."""
    names = [name for name in _known(axis) if mesh.get(name, 1) > 1]
    if size % (shards := math.prod(mesh[name] for name in names)) == 0:
        return None
    settings = " x ".join(f"mesh.{name}" for name in names)
    return (
        f"{what} ({size}) cannot be split {shards} ways, as {settings} asks. "
        f"Make it a multiple of {shards}, or change the mesh."
    )


def check_divisible(what: str, shape: Sequence[int], layout: str) -> None:
    """Explain, before JAX would, that a size cannot be split as the current mesh asks."""
    sizes = {name: _size([name]) for name in jax.sharding.get_abstract_mesh().axis_names}
    for size, axis in zip(shape, layout.split(), strict=True):
        if fault := split_fault(what, size, axis, sizes):
            raise UserError(fault)


def out_sharding(layout: Layout) -> PartitionSpec | None:
    """Return a layout as JAX's argument of this name, which is None without explicit axes."""
    return spec(layout) if jax.sharding.get_abstract_mesh().explicit_axes else None


def place(x: jax.Array, layout: Layout) -> jax.Array:
    """Reshard an array to a layout."""
    return x if (to := out_sharding(layout)) is None else jax.sharding.reshard(x, to)


def on_shards(
    function: Callable[..., Any],
    *inputs: tuple[Any, Layout],
    out: Layout | tuple[Layout, ...],
) -> Any:
    """Run a function on each device's shard of the `(array, layout)` inputs.

    `out` gives the layout of the result, or of each result. Kernels are called this way. An input
    may be a pytree, whose layout is then that of its arrays' leading axes.
    """
    free = set(jax.sharding.get_abstract_mesh().explicit_axes)
    if _size(free) <= 1:  # spares the all-reduces of a lone device
        return function(*(x for x, _ in inputs))
    if not all(hasattr(x, "shape") for x, _ in inputs):
        structure = jax.tree.structure([x for x, _ in inputs])
        leaves = [
            (leaf, PartitionSpec(*spec(layout), *[None] * (np.ndim(leaf) - len(spec(layout)))))
            for x, layout in inputs
            for leaf in map(jax.numpy.asarray, jax.tree.leaves(x))
        ]
        return on_shards(lambda *xs: function(*jax.tree.unflatten(structure, xs)), *leaves, out=out)
    # A weight is split more finely than it is used. Gathered in here, it gets its gradient by a
    # reduce-scatter; gathered outside, by an all-reduce of twice the bytes.
    finer = [_finer_axes(jax.typeof(x).sharding.spec, spec(layout)) for x, layout in inputs]
    placed = [x if axes else place(x, to) for (x, to), axes in zip(inputs, finer, strict=True)]

    def gather(x: jax.Array, axes: dict[int, tuple[str, ...]]) -> jax.Array:
        for axis, names in axes.items():
            x = jax.lax.all_gather(x, names, axis=axis, tiled=True)
        return x

    return jax.shard_map(
        lambda *shards: function(*map(gather, shards, finer)),
        in_specs=tuple(jax.typeof(x).sharding.spec for x in placed),
        out_specs=jax.tree.map(spec, out),
        axis_names=free,
        check_vma=False,
    )(*placed)


def on_replicas(function: Callable[[Any, Any], Any], shared: Any, microbatches: Any) -> Any:
    """Run a function on each replica's rows of the microbatches, and stack the results.

    A replica is a group of devices that holds all the weights once: one place on the data axis.
    Inside, the other axes work as ever, but nothing is summed over replicas, not even gradients.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return jax.shard_map(
        lambda *inputs: jax.tree.map(lambda x: x[None], function(*inputs)),
        in_specs=(jax.P(), jax.P(None, "data")),
        out_specs=jax.P("data"),
        axis_names={name for name, size in mesh.shape.items() if name == "data" or size == 1},
        check_vma=False,
    )(shared, microbatches)


def _finer_axes(present: PartitionSpec, wanted: PartitionSpec) -> dict[int, tuple[str, ...]]:
    """Return the mesh axes to gather along each array axis, if gathering is all that it takes."""
    pairs = list(zip(map(axis_names, present), map(axis_names, wanted), strict=True))
    if any(has[: len(needs)] != needs for has, needs in pairs):
        return {}
    return {axis: has[len(needs) :] for axis, (has, needs) in enumerate(pairs) if has != needs}
