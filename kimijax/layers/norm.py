"""Normalisation over the last axis, with statistics in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


def rms_norm(x: Float[Array, "... D"], gain: nnx.Param, eps: float) -> Float[Array, "... D"]:
    exact = x.astype(jnp.float32)
    normal = exact * jax.lax.rsqrt(jnp.mean(exact**2, -1, keepdims=True) + eps)
    return (gain[...] * normal).astype(x.dtype)


def l2_norm(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Unit length. The epsilon is under the root, for a finite gradient at zero."""
    exact = x.astype(jnp.float32)
    return (exact * jax.lax.rsqrt(jnp.sum(exact**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)
