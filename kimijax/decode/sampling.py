"""Choosing each row's next token, by that row's own settings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class SamplingParams(NamedTuple):
    """`draw` is uniform in [0, 1), from the request's own seed. A `top_k` of 0 keeps all."""

    temperature: Float[Array, " B"]
    top_k: Float[Array, " B"]
    top_p: Float[Array, " B"]
    draw: Float[Array, " B"]


def sample(
    logits: Float[Array, "B vocab"],
    choice: SamplingParams,
    allowed: Bool[Array, "B vocab"] | None = None,
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """The tokens, and their log-probabilities at the temperature, before any were ruled out.

    A temperature of 0 takes the likeliest token, and gives its log-probability at 1.
    """
    greedy = choice.temperature == 0
    # XLA's CPU library is slow at a reduction that it has fused with what is reduced.
    logits = jax.lax.optimization_barrier(logits)
    logits -= logits.max(-1, keepdims=True)
    scaled = logits / jnp.where(greedy, 1, choice.temperature)[:, None]
    chances = jax.lax.optimization_barrier(jnp.exp(scaled))
    best = _first(logits == 0)
    drawn = jax.lax.cond(greedy.all(), lambda: best, lambda: _drawn(chances, choice))
    tokens = jnp.where(greedy, best, drawn)
    if allowed is not None:  # afresh, since every allowed token's chance may have rounded to 0
        tokens, _ = sample(jnp.where(allowed, logits, -jnp.inf), choice)
    return tokens, jnp.take_along_axis(scaled, tokens[:, None], -1)[:, 0] - jnp.log(chances.sum(-1))


def _drawn(chances: Float[Array, "B vocab"], choice: SamplingParams) -> Int[Array, " B"]:
    """The chances are relative to the largest."""

    def narrowed(counts: Array, weights: Array, goal: Array) -> Array:
        def narrow() -> Array:
            return jnp.where(counts[:, None], _likeliest(chances, weights, goal), chances)

        return jax.lax.cond(counts.any(), narrow, lambda: chances)

    chances = narrowed(choice.top_k > 0, jnp.ones_like(chances), choice.top_k)
    chances = narrowed(choice.top_p < 1, chances, choice.top_p * chances.sum(-1))
    # A parallel sum may creep up across a token without a chance, which must never be taken.
    so_far = jnp.where(chances > 0, jnp.cumsum(chances, -1), -1)
    return _first(so_far >= choice.draw[:, None] * so_far.max(-1, keepdims=True))


def _first(flags: Bool[Array, "B vocab"]) -> Int[Array, " B"]:
    """Several times faster than `argmax` on a CPU."""
    last = flags.shape[1] - 1
    return jnp.where(flags, jnp.arange(last + 1), last).min(-1)


def _likeliest(
    chances: Float[Array, "B vocab"], weights: Float[Array, "B vocab"], goal: Float[Array, " B"]
) -> Float[Array, "B vocab"]:
    """Keep the fewest top chances whose weights reach the goal, and any that tie with them.

    Positive floats order as their bits do, so the cut is found bit by bit, with no sorting.
    """
    bits = jax.lax.bitcast_convert_type(chances, jnp.int32)

    def refine(done: Array, cut: Array) -> Array:
        higher = cut | (1 << 29 - done)  # a chance is below 2, which is bit 30
        reached = jnp.where(bits >= higher[:, None], weights, 0).sum(-1)
        return jnp.where((reached >= goal) & (reached > 0), higher, cut)

    cut = jax.lax.fori_loop(0, 30, refine, jnp.zeros(len(bits), jnp.int32))
    return jnp.where(bits >= cut[:, None], chances, 0)
