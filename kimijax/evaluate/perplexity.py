"""Held-out loss, bits per byte and accuracy."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from kimijax import sharding
from kimijax.config.ends import CrossEntropyConfig
from kimijax.data import AnyBatch, MediaBatch, Tokenizer
from kimijax.evaluate.windows import Window, WindowScore, pack_windows
from kimijax.layers import stats
from kimijax.layers.head import map_logits
from kimijax.layers.loss import token_losses
from kimijax.layers.stats import Stats
from kimijax.models import LanguageModel
from kimijax.patches import Patches
from kimijax.runtime import distributed


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is in nats per target. Bits per byte leave out special tokens, which have no bytes.

    `accuracy`, if it was counted for, is the share of targets that were the greedy prediction.
    Where there are media, it is the share of documents in which all were, and `vision_loss` is
    the loss on those documents. In RL it is the share of held-out tasks that were solved, and
    `others` and `transcripts` are of their episodes.
    """

    loss: float
    bits_per_byte: float
    tokens: int
    bytes: int
    stats: Stats
    accuracy: float | None = None
    vision_loss: float | None = None
    others: dict[str, float] = dataclasses.field(default_factory=dict)
    transcripts: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def over(self, size: int) -> Self:
        """Recompute the bits per byte for a text of `size` bytes, all of which was scored."""
        bits = self.loss * self.tokens / math.log(2)
        bits_per_byte = bits / size if size else math.nan
        return dataclasses.replace(self, bytes=size, bits_per_byte=bits_per_byte)


def _predict(
    model: LanguageModel,
    inputs: tuple[Array, Array, Array, Patches | None],
    loss_weights: Array | None,
    *,
    greedy: bool,
) -> tuple[Float[Array, "B T"], Int[Array, "B T"] | None, Stats]:
    tokens, targets, segment_ids, media = inputs
    with model.mesh_context():
        output = model(tokens, segment_ids, media=media)
        predicted = map_logits(lambda logits: logits.argmax(-1), output) if greedy else None
        reported = output.stats
        if loss_weights is not None:
            _, reported = model.training_loss(output, targets, loss_weights)
        reported = stats.combinable(stats.for_logs(reported), probes=True)
        return token_losses(output, targets), predicted, reported


def _documents(batch: AnyBatch, marked: Bool[np.ndarray, "B T"]) -> int:
    """Count the documents that have a marked token."""
    return len({*zip(np.nonzero(marked)[0], batch.segment_ids[marked], strict=True)})


def _predict_batch(
    model: LanguageModel, batch: AnyBatch, *, greedy: bool, loss_stats: bool = False
) -> tuple[Float[np.ndarray, "B T"], Int[np.ndarray, "B T"] | None, Stats]:
    """Return each target's loss and, with `greedy`, the most likely token in its place."""
    inputs = batch.tokens, batch.targets, batch.segment_ids, getattr(batch, "media", None)
    with model.mesh_context():
        predict = sharding.jit(_predict, static_argnames="greedy")
    results = predict(model, inputs, batch.weights if loss_stats else None, greedy=greedy)
    return jax.device_get(distributed.replicate(results))


def evaluate(
    model: LanguageModel,
    batches: Iterable[AnyBatch],
    token_bytes: Real[np.ndarray, " vocab"],
    *,
    accuracy: bool = False,
    loss_stats: bool = False,
) -> Score:
    """Score the targets that have weight, in bounded memory. Each process gives whole batches.

    The score is always cross-entropy. `loss_stats` also runs the model's own loss, for its stats.
    """
    nats = text_nats = tokens = size = correct = counted = 0.0
    reported: Stats = {}
    for count, batch in enumerate(batches):
        losses, predicted, latest = _predict_batch(
            model, batch, greedy=accuracy, loss_stats=loss_stats
        )
        weights, sizes = batch.weights.astype(np.float64), token_bytes[batch.targets]
        nats += np.sum(weights * losses)
        text_nats += np.sum(weights * losses * (sizes > 0))
        tokens += weights.sum()
        size += np.sum(weights * sizes)
        if accuracy and hasattr(batch, "media"):
            counted += (scored := _documents(batch, weights > 0))
            correct += scored - _documents(batch, (weights > 0) & (predicted != batch.targets))
        elif accuracy:
            counted += weights.sum()
            correct += np.sum(weights * (predicted == batch.targets))
        reported = stats.absorb(reported, latest, count)
    reported |= stats.loss_terms(reported, tokens or math.nan)
    bits_per_byte = text_nats / (math.log(2) * size) if size else math.nan
    loss = nats / tokens if tokens else math.nan
    share = float(correct / counted) if counted else None
    return Score(float(loss), float(bits_per_byte), round(tokens), round(size), reported, share)


def has_own_loss(model: LanguageModel) -> bool:
    """Plain cross-entropy has no stats, so an evaluation need not trace it."""
    return model.config.loss != CrossEntropyConfig()


def with_media_score(
    text: Score | None, model: LanguageModel, batches: Iterable[MediaBatch], tokenizer: Tokenizer
) -> Score:
    """Add the accuracy and loss on media. The main loss stays that of the text, if any."""
    loss_stats = not text and has_own_loss(model)
    media = evaluate(model, batches, tokenizer.token_bytes, accuracy=True, loss_stats=loss_stats)
    return dataclasses.replace(text or media, accuracy=media.accuracy, vision_loss=media.loss)


class Scorer(NamedTuple):
    """A model on its mesh, and the shape of the batches that it is scored in."""

    model: LanguageModel
    tokenizer: Tokenizer
    batch_size: int
    seq_len: int
    start_token: int | None = None

    @property
    def start_id(self) -> int:
        """Return the token that comes before a document."""
        return self.tokenizer.eos_id if self.start_token is None else self.start_token

    def score(self, windows: Iterable[Window]) -> Score:
        batches = pack_windows(windows, self.batch_size, self.seq_len)
        return evaluate(self.model, batches, self.tokenizer.token_bytes)


def score_windows(
    model: LanguageModel,
    batch_size: int,
    seq_len: int,
    windows: Iterable[Window],
    *,
    greedy: bool = True,
) -> Iterator[WindowScore]:
    """Yield each window's score. All are packed to one length, so this compiles once."""
    for batch in pack_windows(windows, batch_size, seq_len):
        losses, predicted, _ = _predict_batch(model, batch, greedy=greedy)
        correct = batch.targets == predicted
        for index, ids in enumerate(batch.segment_ids):
            for segment in range(1, ids.max() + 1):
                scored = (ids == segment) & (batch.weights[index] > 0)
                yield WindowScore(losses[index, scored], correct[index, scored])
