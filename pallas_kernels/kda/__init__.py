"""Kimi Delta Attention: the gated delta rule with a decay for each key channel."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch
from pallas_kernels.kda import reference, xla

_BACKENDS = {"reference": reference.kda, "xla": xla.kda}


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    scale: float | None = None,
    initial_state: Float[Array, "B H K V"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    backend: dispatch.Backend = "auto",
    interpret: bool = False,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """Equation 1 of Kimi Linear (arXiv 2510.26692), for each head:

        S_t = (I - beta_t k_t k_t^T) diag(exp g_t) S_{t-1} + beta_t k_t v_t^T
        o_t = scale * S_t^T q_t

    Args:
        g: the log decay, at most 0. Minus infinity forgets everything.
        scale: K ** -0.5 by default.
        initial_state: zero by default. It belongs to each row's first segment.
        segment_ids: the state is cleared wherever the id changes.
        interpret: runs a Pallas back end on a CPU. Other back ends ignore it.

    Returns:
        The outputs in `v`'s dtype, and the final state in at least float32.
    """
    dispatch.check_shapes(
        "kda",
        q=(q, "B T H K"),
        k=(k, "B T H K"),
        v=(v, "B T H V"),
        g=(g, "B T H K"),
        beta=(beta, "B T H"),
        initial_state=(initial_state, "B H K V"),
        segment_ids=(segment_ids, "B T"),
    )
    run = dispatch.choose("kda", backend, _BACKENDS)
    batch, _, heads, key_dim = k.shape
    dtype = jnp.promote_types(v.dtype, jnp.float32)
    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, key_dim, v.shape[-1]), dtype)
    if scale is None:
        scale = key_dim**-0.5
    g = g.astype(dtype)
    if segment_ids is not None:
        previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
        g = jnp.where((segment_ids == previous)[..., None, None], g, -jnp.inf)
    out, state = run(q, k, v, g, beta.astype(dtype), initial_state.astype(dtype))
    return (scale * out).astype(v.dtype), state
