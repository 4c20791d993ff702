"""Losses. Cross-entropy works in chunks, so that [tokens, vocabulary] logits never exist."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.layers.base import Module
from kimijax.layers.head import Output, chunks, map_logits, unchunked
from kimijax.layers.parts import part
from kimijax.layers.stats import Stat, Stats
from pallas_kernels import exp_matmul

_LARGEST_SUM = 2.0**60  # a loss of 42 nats. That leaves float32 room for the products with it.


class Loss(Module):
    """A loss is summed over tokens, by their `weights`. The step divides it by the batch's total.

    What it returns is logged as the loss. Further terms are stats with the reduction "loss".
    `table` is the embedding's.
    """

    @abc.abstractmethod
    def __call__(
        self,
        output: Output,
        targets: Int[Array, "B T"],
        weights: Float[Array, "B T"],
        table: Float[Array, "vocab width"],
    ) -> tuple[Float[Array, ""], Stats]: ...


class CrossEntropy(Loss):
    def __init__(self, z_loss: float) -> None:
        self.z_loss = z_loss

    def __call__(
        self, output: Output, targets: Array, weights: Array, table: Array
    ) -> tuple[Float[Array, ""], Stats]:
        if not self.z_loss:
            return summed_loss(output, targets, weights), {}
        losses, log_totals = map_logits(_loss_and_log_total, output, targets)
        z_loss = self.z_loss * jnp.sum(weights * log_totals**2)
        return jnp.sum(weights * losses), {"z_loss": Stat(z_loss, "loss")}


@part("loss")
def token_losses(
    output: Output, targets: Int[Array, "B T"], temperatures: Float[Array, "B T"] | None = None
) -> Float[Array, "B T"]:
    """Return the negative log probability of each target, in nats."""
    per_token = (targets,) if temperatures is None else (targets, temperatures)
    return map_logits(_loss_and_log_total, output, *per_token)[0]


@part("loss")
def summed_loss(
    output: Output, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
) -> Float[Array, ""]:
    """`sum(weights * token_losses(...))`. With a plain head, the logits are formed only once."""
    weights = jax.lax.stop_gradient(weights)
    if output.head_layer:
        return jnp.sum(weights * token_losses(output, targets))
    by_shard = sharding.on_shards(
        lambda *inputs: _summed(*inputs)[None, None],
        (output.hidden, "batch time _"),
        (output.head, "_ _"),
        (targets, "batch time"),
        (weights, "batch time"),
        out="batch time",
    )
    return by_shard.sum()


def _loss_and_log_total(
    logits: Float[Array, "N vocab"],
    targets: Int[Array, " N"],
    temperatures: Float[Array, " N"] | None = None,
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    if temperatures is not None:
        logits /= temperatures[:, None]
    log_totals = jax.nn.logsumexp(logits, axis=-1)
    return log_totals - jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0], log_totals


def _exponentials(
    head: Float[Array, "width vocab"], hidden: Float[Array, "N width"], targets: Int[Array, " N"]
) -> tuple[Float[Array, "N vocab"], Float[Array, " N"], Float[Array, " N"]]:
    """Return exp(logits - shift), its sum without the target, and the target's logit - shift.

    The shift is the target's logit, which is known before the others are. Only if a loss is
    too large for that is the work done again with the largest logit, as a softmax usually does it.
    """
    own = jnp.sum(hidden.astype(jnp.float32) * jnp.transpose(head)[targets], -1)

    def again(state: tuple[Array, Any]) -> tuple[Array, Any]:
        # Logits that did not depend on the loop's state would be hoisted out of it.
        tokens = jnp.where(state[0], hidden, 0)
        logits = jnp.matmul(tokens, head, preferred_element_type=jnp.float32)
        logits -= logits.max(-1, keepdims=True)
        is_target = targets[:, None] == jnp.arange(head.shape[1])
        others = jnp.where(is_target, 0, jnp.exp(logits))
        own = jnp.where(is_target, logits, 0).sum(-1)
        return jnp.bool(False), (others.astype(head.dtype), others.sum(-1), own)

    found = *exp_matmul(hidden, head, own, targets), jnp.zeros_like(own)
    # Unlike a branch, a loop of no steps leaves its arrays where they are.
    return jax.lax.while_loop(lambda s: s[0], again, (found[1].max() > _LARGEST_SUM, found))[1]


def _chunk_gradients(
    head: Float[Array, "width vocab"],
    hidden: Float[Array, "N width"],
    targets: Int[Array, " N"],
    weights: Float[Array, " N"],
) -> tuple[Float[Array, " N"], Float[Array, "N width"], Float[Array, "width vocab"]]:
    """Return the losses, and the gradients of their weighted sum.

    The logits' gradient is `scale * exponentials`, and the scale is applied to the narrow side.
    """
    exponentials, others, own = _exponentials(head, hidden, targets)
    at_targets = exponentials.at[jnp.arange(len(targets)), targets]
    exponentials = at_targets.set(-others.astype(head.dtype), unique_indices=True)
    total = others + jnp.exp(own)
    scale = (weights / total)[:, None]
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    d_hidden = (scale * product(exponentials, head.T)).astype(hidden.dtype)
    d_head = product((scale * hidden).astype(hidden.dtype).T, exponentials)
    return jnp.log(total) - own, d_hidden, d_head


def _summed_forward(
    hidden: Array, head: Array, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Array]]:
    def visit(d_head: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        losses, d_hidden, more = _chunk_gradients(head, *chunk)
        return d_head + more, (jnp.sum(chunk[2] * losses), d_hidden)

    inputs = tuple(map(chunks, (hidden, targets, weights)))
    d_head, (losses, d_hidden) = jax.lax.scan(visit, jnp.zeros(head.shape, jnp.float32), inputs)
    return losses.sum(), (unchunked(d_hidden, hidden.shape), d_head.astype(head.dtype))


def _summed_backward(grads: tuple[Array, Array], d_sum: Array) -> tuple[Array | None, ...]:
    return *((d_sum * grad).astype(grad.dtype) for grad in grads), None, None


@jax.custom_vjp
def _summed(hidden: Array, head: Array, targets: Array, weights: Array) -> Array:
    return _summed_forward(hidden, head, targets, weights)[0]


_summed.defvjp(_summed_forward, _summed_backward)
