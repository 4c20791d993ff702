"""Temperature, top-k and top-p (nucleus) sampling, with separate settings for each sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class SamplingParams(NamedTuple):
    temperature: Float[Array, " B"]
    top_k: Float[Array, " B"]  # 0 keeps all tokens
    top_p: Float[Array, " B"]
    uniform: Float[Array, " B"]  # a random number in [0, 1), from the request's own seed


def sample(
    logits: Float[Array, "B vocab"],
    params: SamplingParams,
    allowed: Bool[Array, "B vocab"] | None = None,
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """Return tokens, and their log-probabilities at the temperature before any were ruled out.

    A temperature of 0 takes the likeliest token, and gives its log-probability at 1.
    """
    greedy = params.temperature == 0
    # XLA's CPU library is slow at a reduction that it has fused with what is reduced.
    logits = jax.lax.optimization_barrier(logits)
    logits -= logits.max(-1, keepdims=True)
    scaled = logits / jnp.where(greedy, 1, params.temperature)[:, None]
    probs = jax.lax.optimization_barrier(jnp.exp(scaled))
    best = _first(logits == 0)
    drawn = jax.lax.cond(greedy.all(), lambda: best, lambda: _draw(probs, params))
    tokens = jnp.where(greedy, best, drawn)
    if allowed is not None:  # Start again, since all allowed probabilities may have rounded to 0.
        tokens, _ = sample(jnp.where(allowed, logits, -jnp.inf), params)
    return tokens, jnp.take_along_axis(scaled, tokens[:, None], -1)[:, 0] - jnp.log(probs.sum(-1))


def _draw(probs: Float[Array, "B vocab"], params: SamplingParams) -> Int[Array, " B"]:
    """Sample by the inverse CDF. The probabilities are scaled so that the largest is 1."""

    def truncated(applies: Array, weights: Array, goal: Array) -> Array:
        def truncate() -> Array:
            return jnp.where(applies[:, None], _likeliest(probs, weights, goal), probs)

        return jax.lax.cond(applies.any(), truncate, lambda: probs)

    probs = truncated(params.top_k > 0, jnp.ones_like(probs), params.top_k)
    probs = truncated(params.top_p < 1, probs, params.top_p * probs.sum(-1))
    # A parallel sum may creep up across a token of probability 0, which must never be taken.
    cumulative = jnp.where(probs > 0, jnp.cumsum(probs, -1), -1)
    return _first(cumulative >= params.uniform[:, None] * cumulative.max(-1, keepdims=True))


def _first(flags: Bool[Array, "B vocab"]) -> Int[Array, " B"]:
    """Return the first true index, several times faster than `argmax` does on a CPU."""
    last = flags.shape[1] - 1
    return jnp.where(flags, jnp.arange(last + 1), last).min(-1)


def _likeliest(
    probs: Float[Array, "B vocab"], weights: Float[Array, "B vocab"], goal: Float[Array, " B"]
) -> Float[Array, "B vocab"]:
    """Keep the fewest top tokens whose weights reach the goal, and any that tie with them.

    Positive floats order as their bits do, so the threshold is found bit by bit, with no sorting.
    """
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def refine(done: Array, threshold: Array) -> Array:
        higher = threshold | (1 << 29 - done)  # a probability is below 2, which is bit 30
        reached = jnp.where(bits >= higher[:, None], weights, 0).sum(-1)
        return jnp.where((reached >= goal) & (reached > 0), higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros(len(bits), jnp.int32))
    return jnp.where(bits >= threshold[:, None], probs, 0)
