"""Cutting sequences into blocks of tokens, and multiplying those blocks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped


def split(
    x: Shaped[Array, "B T H *channels"], size: int, fill: float = 0
) -> Shaped[Array, "blocks B H size *channels"]:
    """Blocks of `size` tokens, the last one padded with `fill`."""
    padding = [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2)
    x = jnp.pad(x, padding, constant_values=fill)
    return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), (1, 2), (0, 3))


def join(
    x: Shaped[Array, "blocks B H size *channels"], length: int
) -> Shaped[Array, "B T H *channels"]:
    """Undo `split`."""
    x = jnp.moveaxis(x, (0, 3), (1, 2))
    return x.reshape(len(x), -1, *x.shape[3:])[:, :length]


def matmul(a: Float[Array, "... M K"], b: Float[Array, "... K N"]) -> Float[Array, "... M N"]:
    """A product that accumulates in at least float32, and never rounds its operands."""
    exact = jnp.promote_types(a.dtype, jnp.float32)
    precision = "highest" if a.dtype == exact else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=exact)
