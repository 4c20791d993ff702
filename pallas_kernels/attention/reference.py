"""The reference defines attention, with the whole matrix of logits in memory."""

import jax
import jax.numpy as jnp

from pallas_kernels.common.types import Array, Float, Int


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    causal: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    if segment_ids is None:
        segment_ids = jnp.zeros(q.shape[:2], jnp.int32)
    acc_dtype = jnp.promote_types(q.dtype, jnp.float32)
    logits = scale * jnp.einsum("bthd,bshd->bhts", q.astype(acc_dtype), k.astype(acc_dtype))
    visible = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    if causal:
        visible = jnp.tril(visible)
    logits = jnp.where(visible, logits, -jnp.inf)
    out = jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(logits), v.astype(acc_dtype))
    return out.astype(v.dtype), logits.max(axis=(0, 2, 3), initial=-jnp.inf)
