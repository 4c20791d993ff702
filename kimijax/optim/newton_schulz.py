"""Muon's update direction (Moonlight, arXiv 2502.16982, section 2)."""

import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def orthogonalize(
    x: Float[Array, "... rows cols"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "... rows cols"]:
    """Five Newton-Schulz steps on each matrix, which bring its singular values near 1.

    A matrix that is split across devices is gathered first, so the mesh never changes the result.
    """
    placement = jax.typeof(x).sharding
    y = x / (jnp.sqrt(jnp.sum(x**2, (-2, -1), keepdims=True)) + 1e-7)
    y = y.astype(dtype)
    if split := any(placement.spec[-2:]):
        y = jax.sharding.reshard(y, placement.update(spec=jax.P(*placement.spec[:-2])))
    tall = x.shape[-2] > x.shape[-1]

    def step(_: Array, y: Array) -> Array:
        gram = y @ y.mT
        return 3.4445 * y + (-4.7750 * gram + 2.0315 * (gram @ gram)) @ y

    y = jax.lax.fori_loop(0, 5, step, y.mT if tall else y)
    y = (y.mT if tall else y).astype(x.dtype)
    return jax.sharding.reshard(y, placement) if split else y


def scale_by_muon(
    momentum: float = 0.95, rms: float = 0.2, dtype: DTypeLike | None = None
) -> optax.GradientTransformation:
    """Nesterov momentum, orthogonalised over each array's last two axes.

    Args:
        rms: the size of the update. 0.2 is about AdamW's, so both can share a rate and a decay.
        dtype: for Newton-Schulz. By default float32 on a CPU, and bfloat16 elsewhere.
    """

    def direction(x: Array) -> Array:
        automatic = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        return rms * math.sqrt(max(x.shape[-2:])) * orthogonalize(x, dtype or automatic)

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: jax.tree.map(direction, updates)),
    )
