"""KDA one token at a time: the definition."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    state: Float[Array, "B H K V"],
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        state = jnp.exp(g)[..., None] * state
        error = v - jnp.sum(k[..., None] * state, axis=-2)
        state += beta[..., None, None] * k[..., None] * error[..., None, :]
        return state, jnp.sum(q[..., None] * state, axis=-2)

    tokens = tuple(x.swapaxes(0, 1).astype(state.dtype) for x in (q, k, v, g, beta))
    state, out = jax.lax.scan(step, state, tokens)
    return out.swapaxes(0, 1), state
