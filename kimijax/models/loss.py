"""Cross-entropy in chunks of tokens, so that [tokens, vocabulary] logits never exist."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.models.language_model import Output


def token_losses(output: Output, targets: Int[Array, "B T"]) -> Float[Array, "B T"]:
    """Return the negative log probability of each target, in nats."""

    def local(hidden: Array, head: Array, targets: Array) -> Array:
        chunk_losses = jax.checkpoint(lambda chunk: _cross_entropy(head, *chunk)[0])
        losses = jax.lax.map(chunk_losses, (_chunks(hidden), _chunks(targets)))
        return _unchunked(losses, targets.shape)

    inputs = (output.hidden, "batch time _"), (output.head, "_ _"), (targets, "batch time")
    return sharding.on_shards(local, *inputs, out="batch time")


def summed_loss(
    output: Output, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
) -> Float[Array, ""]:
    """`sum(weights * token_losses(...))`, with a gradient that needs no second pass of logits."""
    by_shard = sharding.on_shards(
        lambda *inputs: _summed(*inputs)[None, None],
        (output.hidden, "batch time _"),
        (output.head, "_ _"),
        (targets, "batch time"),
        (jax.lax.stop_gradient(weights), "batch time"),
        out="batch time",
    )
    return by_shard.sum()


def _chunks(x: Array) -> Array:
    """Reshape [B, T, ...] to [chunks, tokens, ...], padded with zeros."""
    x = x.reshape(-1, *x.shape[2:])
    # Each chunk reads and writes the head's whole gradient, which an accelerator does slowly.
    size = min(512 if sharding.on_cpu() else 2048, len(x))
    x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(-1, size, *x.shape[1:])


def _unchunked(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(-1, *shape[2:])[: shape[0] * shape[1]].reshape(shape)


def _cross_entropy(
    head: Float[Array, "width vocab"], hidden: Float[Array, "N width"], targets: Int[Array, " N"]
) -> tuple[Float[Array, " N"], Float[Array, "N vocab"]]:
    """Return the losses, and their gradients with respect to the logits."""
    logits = jnp.matmul(hidden, head, preferred_element_type=jnp.float32)
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    losses = normaliser - jnp.take_along_axis(logits, targets[:, None], axis=-1)
    return losses[:, 0], jnp.exp(logits - normaliser) - jax.nn.one_hot(targets, head.shape[1])


def _summed_forward(
    hidden: Array, head: Array, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Array]]:
    def visit(d_head: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        hidden, targets, weights = chunk
        losses, d_logits = _cross_entropy(head, hidden, targets)
        d_logits = (weights[:, None] * d_logits).astype(head.dtype)
        d_head += jnp.matmul(hidden.T, d_logits, preferred_element_type=jnp.float32)
        return d_head, (jnp.sum(weights * losses), d_logits @ head.T)

    chunks = tuple(map(_chunks, (hidden, targets, weights)))
    d_head, (losses, d_hidden) = jax.lax.scan(visit, jnp.zeros(head.shape, jnp.float32), chunks)
    return losses.sum(), (_unchunked(d_hidden, hidden.shape), d_head.astype(head.dtype))


def _summed_backward(grads: tuple[Array, Array], d_sum: Array) -> tuple[Array | None, ...]:
    return *((d_sum * grad).astype(grad.dtype) for grad in grads), None, None


@jax.custom_vjp
def _summed(hidden: Array, head: Array, targets: Array, weights: Array) -> Array:
    return _summed_forward(hidden, head, targets, weights)[0]


_summed.defvjp(_summed_forward, _summed_backward)
