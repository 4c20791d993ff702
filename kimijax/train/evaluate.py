"""Scoring a model on held-out text."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from kimijax import hosts, stats
from kimijax.data import Batch
from kimijax.models import LanguageModel
from kimijax.models.loss import token_losses
from kimijax.stats import Stats


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is in nats per target. Bits per byte leave out special tokens, which have no bytes."""

    loss: float
    bits_per_byte: float
    tokens: int
    bytes: int
    stats: Stats


@jax.jit
def _losses(
    model: LanguageModel, tokens: Array, targets: Array, segment_ids: Array
) -> tuple[Float[Array, "B T"], Stats]:
    with model.mesh_context():
        output = model(tokens, segment_ids)
        return token_losses(output, targets), stats.combinable(output.stats, probes=True)


def evaluate(
    model: LanguageModel, batches: Iterable[Batch], token_bytes: Int[np.ndarray, " vocab"]
) -> Score:
    """Score the targets that have weight, in bounded memory. Each process gives whole batches."""
    nats = text_nats = tokens = size = 0.0
    reported: Stats = {}
    for count, batch in enumerate(batches):
        losses, latest = jax.device_get(
            hosts.whole(_losses(model, batch.tokens, batch.targets, batch.segment_ids))
        )
        weights, sizes = batch.weights.astype(np.float64), token_bytes[batch.targets]
        nats += np.sum(weights * losses)
        text_nats += np.sum(weights * losses * (sizes > 0))
        tokens += weights.sum()
        size += np.sum(weights * sizes)
        reported = stats.absorb(reported, latest, count)
    bits_per_byte = text_nats / (math.log(2) * size) if size else math.nan
    loss = nats / tokens if tokens else math.nan
    return Score(float(loss), float(bits_per_byte), round(tokens), round(size), reported)
