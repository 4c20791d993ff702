"""KDA one token at a time: the definition."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H #K"],
    beta: Float[Array, "B T H"],
    state: Float[Array, "B H K V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    g_min: float | None = None,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        state = jnp.exp(g)[..., None] * state
        error = v - jnp.sum(k[..., None] * state, axis=-2)
        state += beta[..., None, None] * k[..., None] * error[..., None, :]
        return state, jnp.sum(q[..., None] * state, axis=-2)

    g = forget_at_boundaries(g, segment_ids)
    tokens = tuple(x.swapaxes(0, 1).astype(state.dtype) for x in (q, k, v, g, beta))
    state, out = jax.lax.scan(step, state, tokens)
    return (scale * out.swapaxes(0, 1)).astype(v.dtype), state


def forget_at_boundaries(
    g: Float[Array, "B T H K"], segment_ids: Int[Array, "B T"] | None
) -> Float[Array, "B T H K"]:
    """Clearing the state is a decay of minus infinity."""
    if segment_ids is None:
        return g
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
    return jnp.where((segment_ids == previous)[..., None, None], g, -jnp.inf)
