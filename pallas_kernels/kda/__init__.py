"""Kimi Delta Attention is the gated delta rule with a decay for each key channel."""

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.common.types import Array, Float, Int, Interpret
from pallas_kernels.kda.nan_isolation import isolate_nans


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"] | Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    scale: float | None = None,
    initial_state: Float[Array, "B H K V"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    backend: dispatch.Backend = "auto",
    interpret: Interpret = False,
    *,
    g_min: float | None = None,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """Compute equation 1 of Kimi Linear (arXiv 2510.26692) for each head:

        S_t = (I - beta_t k_t k_t^T) diag(exp g_t) S_{t-1} + beta_t k_t v_t^T
        o_t = scale * S_t^T q_t

    Args:
        g: the log decay, at most 0, of each channel or each head. Minus infinity forgets all.
        scale: K ** -0.5 by default.
        initial_state: zero by default. It belongs to each sequence's first segment.
        segment_ids: the state is cleared wherever the id changes, even of a NaN.
        interpret: runs a Pallas back end on a CPU. Other back ends ignore it.
        g_min: any lower g counts as this, which lets a kernel take a faster path.

    Returns:
        The outputs in `v`'s dtype, and the final state in at least float32.
    """
    dispatch.check_shapes(
        "kda",
        q=(q, "B T H K"),
        k=(k, "B T H K"),
        v=(v, "B T H V"),
        g=(g, "B T H" if g.ndim == 3 else "B T H K"),
        beta=(beta, "B T H"),
        initial_state=(initial_state, "B H K V"),
        segment_ids=(segment_ids, "B T"),
    )
    if g_min is not None and not (g_min := float(g_min)) <= 0:
        raise ValueError(f"kda: g_min bounds a log decay, so it is at most 0, not {g_min}.")
    if g_min is not None:
        g = jnp.where(g < g_min, g_min, g)  # `maximum` would halve the gradient at the bound
    batch, _, heads, key_dim = k.shape
    dtype = jnp.result_type(q, k, v, float)
    acc_dtype = jnp.promote_types(dtype, jnp.float32)
    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, key_dim, v.shape[-1]), acc_dtype)
    arrays = (
        *(jnp.asarray(x, dtype) for x in (q, k, v)),
        *(
            jnp.asarray(x, acc_dtype)
            for x in (g[..., None] if g.ndim == 3 else g, beta, initial_state)
        ),
        None if segment_ids is None else jnp.asarray(segment_ids, jnp.int32),
    )
    if scale is None:
        scale = key_dim**-0.5
    elif isinstance(scale, jax.Array):  # it may be traced, and kernels take a constant
        arrays, scale = ((scale * arrays[0]).astype(dtype), *arrays[1:]), 1.0
    out, state = dispatch.run("kda", backend, interpret, *arrays, scale=scale, g_min=g_min)
    if segment_ids is not None and out.size:
        out, state = isolate_nans(scale, (out, state), arrays)
    return out.astype(jnp.result_type(v, float)), state
