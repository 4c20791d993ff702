"""Attention with the whole matrix of logits in memory: the definition."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T H D"],
    v: Float[Array, "B T H V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
    causal: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    exact = jnp.promote_types(q.dtype, jnp.float32)
    logits = scale * jnp.einsum("bthd,bshd->bhts", q.astype(exact), k.astype(exact))
    visible = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    if causal:
        visible = jnp.tril(visible)
    logits = jnp.where(visible, logits, -jnp.inf)
    out = jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(logits), v.astype(exact))
    return out.astype(v.dtype), logits.max(axis=(0, 2, 3))
