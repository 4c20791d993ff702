"""Rotary position embeddings (RoPE, arXiv 2104.09864)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Rotation = tuple[Float[Array, "B T 1 D/2"], Float[Array, "B T 1 D/2"]]


def cos_sin(angles: Float[Array, "B T 1 D/2"], amplitude: float = 1.0) -> Rotation:
    # Without the barrier, XLA computes these again for every head.
    return jax.lax.optimization_barrier((amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)))


def apply_rope(
    x: Float[Array, "B T H D"], rotation: Rotation, *, interleaved: bool
) -> Float[Array, "B T H D"]:
    """Rotate pair i, which is dimensions (2i, 2i + 1) if interleaved, and (i, i + D/2) if not."""
    cos, sin = rotation
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = jnp.unstack(x.reshape(*x.shape[:-1], *pairs), axis=axis)
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis)
    return rotated.reshape(x.shape).astype(x.dtype)
