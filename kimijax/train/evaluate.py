"""Scoring a model on held-out rows."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimijax import hosts, sharding, stats
from kimijax.data import Batch
from kimijax.models import LanguageModel
from kimijax.models.language_model import Output
from kimijax.models.loss import token_losses
from kimijax.stats import Stats


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is in nats per target. Bits per byte leave out special tokens, which have no bytes.

    `accuracy`, if it was asked for, is the share of targets that were the model's first choice.
    """

    loss: float
    bits_per_byte: float
    tokens: int
    bytes: int
    stats: Stats
    accuracy: float | None = None


def _first_choices(output: Output) -> Int[Array, "B T"]:
    def local(hidden: Array, head: Array) -> Array:
        def choose(row: Array) -> Array:
            return jnp.matmul(row, head, preferred_element_type=jnp.float32).argmax(-1)

        return jax.lax.map(choose, hidden)

    inputs = (output.hidden, "batch time _"), (output.head, "_ _")
    return sharding.on_shards(local, *inputs, out="batch time")


@functools.partial(jax.jit, static_argnames="choose")
def _predict(
    model: LanguageModel, tokens: Array, targets: Array, segment_ids: Array, *, choose: bool
) -> tuple[Float[Array, "B T"], Int[Array, "B T"] | None, Stats]:
    with model.mesh_context():
        output = model(tokens, segment_ids)
        choices = _first_choices(output) if choose else None
        reported = stats.combinable(stats.for_logs(output.stats), probes=True)
        return token_losses(output, targets), choices, reported


def evaluate(
    model: LanguageModel,
    batches: Iterable[Batch],
    token_bytes: Int[np.ndarray, " vocab"],
    *,
    accuracy: bool = False,
) -> Score:
    """Score the targets that have weight, in bounded memory. Each process gives whole batches."""
    nats = text_nats = tokens = size = right = 0.0
    reported: Stats = {}
    for count, batch in enumerate(batches):
        found = _predict(model, batch.tokens, batch.targets, batch.segment_ids, choose=accuracy)
        losses, choices, latest = jax.device_get(hosts.whole(found))
        weights, sizes = batch.weights.astype(np.float64), token_bytes[batch.targets]
        nats += np.sum(weights * losses)
        text_nats += np.sum(weights * losses * (sizes > 0))
        tokens += weights.sum()
        size += np.sum(weights * sizes)
        if accuracy:
            right += np.sum(weights * (choices == batch.targets))
        reported = stats.absorb(reported, latest, count)
    bits_per_byte = text_nats / (math.log(2) * size) if size else math.nan
    loss = nats / tokens if tokens else math.nan
    share = float(right / tokens) if accuracy and tokens else None
    return Score(float(loss), float(bits_per_byte), round(tokens), round(size), reported, share)
