"""MoonViT's position encodings: an interpolated table, a temporal embedding and 2D RoPE."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimijax.layers.rope import Rotation, cos_sin

_CUBIC = -0.75  # PyTorch's. `jax.image.resize` has another kernel, and treats edges otherwise.


def cubic_weights(
    index: Int[Array, "..."], length: Int[Array, "..."], size: int
) -> Float[Array, "... size"]:
    """The mix of `size` entries that gives entry `index` when they are resampled to `length`."""
    centre = (index + 0.5) * size / length - 0.5
    taps = jnp.floor(centre)[..., None] + np.arange(-1, 3)
    z = jnp.abs(centre[..., None] - taps)
    near = ((_CUBIC + 2) * z - (_CUBIC + 3)) * z**2 + 1
    far = _CUBIC * (((z - 5) * z + 8) * z - 4)
    hits = jnp.clip(taps, 0, size - 1)[..., None] == np.arange(size)
    return jnp.sum(jnp.where(z <= 1, near, far)[..., None] * hits, -2)


def interpolated(
    table: Float[Array, "G G D"], coordinates: Int[Array, "R P 3"], grids: Int[Array, "R P 3"]
) -> Float[Array, "R P D"]:
    """The table, resampled bicubically to each item's grid.

    As a product it costs 1% of the published tower, and its gradient needs no scatter.
    """
    size, _, width = table.shape
    weights = cubic_weights(coordinates[..., 1:], grids[..., 1:], size)
    mix = (weights[..., 0, :, None] * weights[..., 1, None, :]).astype(table.dtype)
    return (mix.reshape(-1, size**2) @ table.reshape(-1, width)).reshape(*mix.shape[:2], width)


def temporal(
    coordinates: Int[Array, "R P 3"], grids: Int[Array, "R P 3"], frames: int, width: int
) -> Float[Array, "R P width"]:
    """Fixed sinusoids of the frame's number. An item of one frame gets none."""
    angles = np.outer(np.arange(frames), 10_000.0 ** (-np.arange(0, width, 2) / width))
    table = jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], 1), jnp.float32)
    return table[coordinates[..., 0]] * (grids[..., :1] > 1)


def rope_2d(coordinates: Int[Array, "R P 3"], head_dim: int, theta: float) -> Rotation:
    """In 2D RoPE, even pairs of dimensions turn with the column, and odd ones with the row."""
    frequencies = np.repeat(theta ** (-np.arange(0, head_dim, 4) / head_dim), 2).astype(np.float32)
    _, row, column = jnp.split(coordinates[:, :, None], 3, axis=-1)
    angles = jnp.where(np.arange(head_dim // 2) % 2, row, column) * frequencies
    return cos_sin(angles)
