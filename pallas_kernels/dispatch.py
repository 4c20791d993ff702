"""Choosing a back end, and checking arguments before one is traced."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax

from pallas_kernels import backends
from pallas_kernels.backends import Interpret, Kernel

Backend = Literal["auto", "reference", "xla", "tpu", "gpu"]

logger = logging.getLogger(__name__)


def choose(op: str, backend: str, interpret: Interpret, arrays: Sequence[Any]) -> Kernel:
    """The named back end, or for "auto" the fastest. A named one never falls back."""
    if backend not in get_args(Backend):
        choices = ", ".join(map(repr, get_args(Backend)))
        raise ValueError(f"{op} has no back end {backend!r}. Choose from: {choices}.")
    if backend == "auto":
        backend = "xla"
        _log_once(op, backend)
    if backend in backends.PALLAS and (
        reason := backends.unavailable(backend) or backends.module(op, backend).unsupported(*arrays)
    ):
        raise ValueError(f"{op} cannot use the {backend} back end: {reason}.")
    return backends.load(op, backend, interpret)


@functools.cache
def _log_once(op: str, backend: str) -> None:
    logger.info("%s: using the %s back end", op, backend)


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
