"""Choosing a back end, and checking arguments before one is traced."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax

Backend = Literal["auto", "reference", "xla", "tpu", "gpu"]

logger = logging.getLogger(__name__)


def choose(
    op: str, backend: str, available: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """The named back end, or for "auto" the fastest. A named one never falls back."""
    if backend == "auto":
        backend = "xla"
        _log_once(op, backend)
    if backend not in available:
        choices = ", ".join(repr(name) for name in ("auto", *available))
        raise ValueError(f"{op} has no back end {backend!r}. Choose from: {choices}.")
    return available[backend]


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
