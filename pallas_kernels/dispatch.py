"""Choosing a back end, and checking arguments before one is traced."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import jax

from pallas_kernels import backends, chips, first_use, problems
from pallas_kernels.backends import Interpret, Kernel

Backend = Literal["auto", "reference", "xla", "tpu", "gpu"]

_VARIABLE = "PALLAS_KERNELS_BACKEND"
_FEWEST_TOKENS = 16  # in a shorter sequence, a kernel's block would be nearly all padding

logger = logging.getLogger(__name__)
_meaning_of_auto = jax.make_user_context(None)  # part of the key of jit's cache


class BackendError(ValueError):
    """A back end was named that does not exist, or cannot do what is asked."""


def use(backend: Backend, interpret: Interpret = False) -> contextlib.AbstractContextManager[None]:
    """Inside this context, `backend="auto"` means the given back end."""
    _check_name("use", backend)
    return _meaning_of_auto((backend, interpret))


def run(op: str, backend: str, interpret: Interpret, *arrays: Any, **options: Any) -> Any:
    """Call the named back end, or for "auto" the fastest. A named one never falls back."""
    _check_name(op, backend)
    if backend == "auto" and _meaning_of_auto.value:
        backend, interpret = _meaning_of_auto.value
    elif backend == "auto":
        backend = os.environ.get(_VARIABLE) or "auto"
        _check_name(_VARIABLE, backend)
        if backend in backends.PALLAS and (why := backends.unfit(backend, chips.traced_for()[1])):
            raise BackendError(f"{_VARIABLE}={backend} cannot be met: {why}. Unset it.")
    if not all(x.size for x in arrays if x is not None):  # nothing to compute, or to tile
        kernel = backends.load(op, "reference")
    elif backend in backends.PORTABLE:
        kernel = backends.load(op, backend)
    elif backend == "auto":
        kernel = _automatic(op, interpret, arrays, options)
    else:
        kernel = _named(op, backend, interpret, arrays, options)
    return kernel(*arrays, **options)


def _check_name(owner: str, backend: str) -> None:
    if backend not in get_args(Backend):
        choices = ", ".join(map(repr, get_args(Backend)))
        raise BackendError(f"{owner} has no back end {backend!r}. Choose from: {choices}.")


def _automatic(
    op: str, interpret: Interpret, arrays: Sequence[Any], options: Mapping[str, Any]
) -> Kernel:
    def xla(level: int, why: str) -> Kernel:
        _log_once(level, f"{op}: using the xla back end{why}")
        return backends.load(op, "xla")

    backend, kind = chips.traced_for()
    if backend not in backends.PALLAS:
        return xla(logging.INFO, "")
    if (
        reason := backends.unfit(backend, kind)
        or _not_local(arrays)
        or _refusal(op, backend, interpret, arrays)
    ):
        return xla(logging.INFO, f", not {backend}: {reason}")
    if op != "grouped_matmul" and arrays[0].shape[1] < _FEWEST_TOKENS:
        return xla(logging.INFO, f" for fewer than {_FEWEST_TOKENS} tokens")
    kernel, failure = _checked(op, backend, interpret, arrays, options)
    if failure:
        return xla(logging.WARNING, f", WHICH IS SLOWER. {failure}")
    _log_once(logging.INFO, f"{op}: using the {backend} back end")
    return kernel


def _named(
    op: str, backend: str, interpret: Interpret, arrays: Sequence[Any], options: Mapping[str, Any]
) -> Kernel:
    platform, kind = chips.traced_for()
    # A trace on a CPU may yet be lowered for other hardware, as `jax.export` does.
    exportable = platform == "cpu" and any(isinstance(x, jax.core.Tracer) for x in arrays)
    if reason := _refusal(op, backend, interpret, arrays):
        raise BackendError(f"{op} cannot use the {backend} back end: {reason}.")
    if not (interpret or exportable) and (reason := backends.unfit(backend, kind)):
        raise BackendError(
            f"{op} cannot use the {backend} back end: {reason}. "
            'Pass backend="auto", or interpret=True to run it slowly on a CPU.'
        )
    kernel, failure = _checked(op, backend, interpret, arrays, options)
    if failure:
        _log_once(logging.WARNING, f"{op}: running as asked, but DO NOT TRUST IT. {failure}")
    return kernel


def _refusal(op: str, backend: str, interpret: Interpret, arrays: Sequence[Any]) -> str | None:
    missing = backends.unavailable(backend, interpret)
    return missing or backends.module(op, backend).unsupported(*arrays)


def _not_local(arrays: Sequence[Any]) -> str | None:
    """XLA can split its own ops over devices, but not a kernel."""
    shared = any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in _meshes(arrays))
    if shared or any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)):
        return "on several devices it must be called in shard_map(check_vma=False), over all axes"
    return None


def _meshes(arrays: Sequence[Any]) -> list[jax.sharding.AbstractMesh]:
    of_arrays = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return [jax.sharding.get_abstract_mesh(), *of_arrays]


def _outside_the_mesh(kernel: Kernel, arrays: Sequence[Any]) -> Kernel:
    """Even on one device, explicit axes are part of an array's type, and Pallas trips on them."""
    mesh = next((each for each in _meshes(arrays) if each.explicit_axes), None)
    if mesh is None or mesh.size > 1:
        return kernel

    def call(*arrays: Any, **options: Any) -> Any:
        local, whole = functools.partial(kernel, **options), jax.P()
        sharded = jax.shard_map(local, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.jit(lambda *xs: sharded(*jax.sharding.reshard(xs, whole)))(*arrays)

    return call


def _checked(
    op: str, backend: str, interpret: Interpret, arrays: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Kernel, str | None]:
    """A kernel with its tuned tiles and, if its device is really here, why not to trust it."""
    device = jax.local_devices()[0]
    if interpret or chips.traced_for() != (backend, device.device_kind):
        return _outside_the_mesh(backends.load(op, backend, interpret), arrays), None
    tiles, failure = first_use.settle(problems.posed_by(op, arrays, options), backend)
    if failure:
        failure = (
            f"The {backend} kernel failed its check on this {device.device_kind}: {failure}. "
            "To check again, run `kimijax doctor`."
        )
    return _outside_the_mesh(backends.load(op, backend, tiles=tiles), arrays), failure


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)


def check_shapes(op: str, **arguments: tuple[jax.Array | None, str]) -> None:
    """Check arrays against layouts such as "B T H K", where a repeated name means one size."""
    sizes: dict[str, int] = {}
    for name, (array, layout) in arguments.items():
        if array is None:
            continue
        axes = layout.split()
        known = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
        if array.ndim != len(axes) or any(
            sizes.setdefault(axis, size) != size
            for axis, size in zip(axes, array.shape, strict=True)
        ):
            raise ValueError(f"{op}: {name} must have shape [{known}], but has {array.shape}.")
