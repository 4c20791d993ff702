"""Keeping a NaN inside its document.

A chunk's matrix products hide other documents behind zeros, and zero times NaN is NaN. Screening
the inputs would cost every call another pass over them. But whatever has spread also reaches the
final state, which is small. If that is not finite, the recurrence does the work again.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from pallas_kernels.kda import reference

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    Results = tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def quarantined(scale: float, results: Results, arrays: tuple[Any, ...]) -> Results:
    """A back end's results, given the arrays that it was called with. Gradients stay its own."""
    (out, final), (*tokens, initial, segment_ids) = results, arrays
    begins = reference.boundaries(segment_ids)

    def redo(time: Array, carry: Results) -> Results:
        out, state = carry
        q, k, v, g, beta = (x[:, time].astype(state.dtype) for x in tokens)
        g = jnp.where(begins[:, time, None, None], -jnp.inf, g)
        state, read = reference.step(state, (q, k, v, g, beta))
        read = (scale * read).astype(out.dtype)
        return jax.lax.dynamic_update_index_in_dim(out, read, time, 1), state

    # Unlike a branch, a loop of no steps leaves the outputs where they are.
    is_sound = jnp.isfinite(final).all()
    steps = jnp.where(is_sound, 0, out.shape[1])
    return jax.lax.fori_loop(0, steps, redo, (out, jnp.where(is_sound, final, initial)))


@quarantined.defjvp
def _tangents(scale: float, primals: Any, tangents: Any) -> tuple[Results, Results]:
    return quarantined(scale, *primals), tangents[0]
