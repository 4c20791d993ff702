"""Softmax attention that also reports each head's largest logit, which QK-Clip needs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch
from pallas_kernels.attention import reference, xla

_BACKENDS = {"reference": reference.attention, "xla": xla.attention}


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    scale: float | None = None,
    causal: bool = True,
    segment_ids: Int[Array, "B T"] | None = None,
    backend: dispatch.Backend = "auto",
    interpret: bool = False,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    """softmax(scale * q k^T) v. Each of the G key heads serves H / G adjacent query heads.

    Args:
        scale: D ** -0.5 by default.
        segment_ids: a query sees only the keys that have its id.
        interpret: runs a Pallas back end on a CPU. Other back ends ignore it.

    Returns:
        The outputs, and each head's largest scaled logit over the visible pairs of the whole
        batch. That maximum is signed, at least float32, and carries no gradient.
    """
    dispatch.check_shapes(
        "attention",
        q=(q, "B T H D"),
        k=(k, "B T G D"),
        v=(v, "B T G V"),
        segment_ids=(segment_ids, "B T"),
    )
    run = dispatch.choose("attention", backend, _BACKENDS)
    share, rest = divmod(q.shape[2], k.shape[2])
    if rest:
        raise ValueError(f"attention: {k.shape[2]} key heads must divide {q.shape[2]} query heads.")
    if share > 1:
        k, v = (jnp.repeat(x, share, axis=2) for x in (k, v))
    if segment_ids is None:
        segment_ids = jnp.zeros(q.shape[:2], jnp.int32)
    if scale is None:
        scale = q.shape[-1] ** -0.5
    out, max_logits = run(q, k, v, segment_ids, scale, causal)
    return out, jax.lax.stop_gradient(max_logits)
