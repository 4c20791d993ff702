"""Held-out loss, bits per byte and accuracy."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from kimijax import sharding
from kimijax.data import AnyBatch, MediaBatch, Tokenizer
from kimijax.evaluate.windows import Window, WindowScore, pack_windows
from kimijax.layers import stats
from kimijax.layers.stats import Stats
from kimijax.models import LanguageModel
from kimijax.models.language_model import Output
from kimijax.models.loss import token_losses
from kimijax.patches import Patches
from kimijax.runtime import distributed


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is in nats per target. Bits per byte leave out special tokens, which have no bytes.

    `accuracy`, if it was asked for, is the share of targets that were the model's first choice.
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
        """For a text of so many bytes, all of whose tokens were scored."""
        bits = self.loss * self.tokens / math.log(2)
        return dataclasses.replace(
            self, bytes=size, bits_per_byte=bits / size if size else math.nan
        )


def _first_choices(output: Output) -> Int[Array, "B T"]:
    def local(hidden: Array, head: Array) -> Array:
        def choose(token: Array) -> Array:
            return jnp.matmul(token, head, preferred_element_type=jnp.float32).argmax(-1)

        tokens = hidden.reshape(-1, hidden.shape[-1])
        return jax.lax.map(choose, tokens, batch_size=512).reshape(hidden.shape[:2])

    inputs = (output.hidden, "batch time _"), (output.head, "_ _")
    return sharding.on_shards(local, *inputs, out="batch time")


@functools.partial(jax.jit, static_argnames="choose")
def _predict(
    model: LanguageModel,
    tokens: Array,
    targets: Array,
    segment_ids: Array,
    media: Patches | None = None,
    *,
    choose: bool,
) -> tuple[Float[Array, "B T"], Int[Array, "B T"] | None, Stats]:
    with model.mesh_context():
        output = model(tokens, segment_ids, media=media)
        choices = _first_choices(output) if choose else None
        reported = stats.combinable(stats.for_logs(output.stats), probes=True)
        return token_losses(output, targets), choices, reported


def _documents(batch: AnyBatch, marked: Bool[np.ndarray, "B T"]) -> int:
    """How many have a marked token."""
    return len({*zip(np.nonzero(marked)[0], batch.segment_ids[marked], strict=True)})


def predict(
    model: LanguageModel, batch: AnyBatch, *, choose: bool
) -> tuple[Float[np.ndarray, "B T"], Int[np.ndarray, "B T"] | None, Stats]:
    """Each target's loss and, on request, the model's first choice in its place."""
    inputs = batch.tokens, batch.targets, batch.segment_ids, getattr(batch, "media", None)
    found = _predict(model, *inputs, choose=choose)
    return jax.device_get(distributed.replicate(found))


def evaluate(
    model: LanguageModel,
    batches: Iterable[AnyBatch],
    token_bytes: Real[np.ndarray, " vocab"],
    *,
    accuracy: bool = False,
) -> Score:
    """Score the targets that have weight, in bounded memory. Each process gives whole batches."""
    nats = text_nats = tokens = size = right = asked = 0.0
    reported: Stats = {}
    for count, batch in enumerate(batches):
        losses, choices, latest = predict(model, batch, choose=accuracy)
        weights, sizes = batch.weights.astype(np.float64), token_bytes[batch.targets]
        nats += np.sum(weights * losses)
        text_nats += np.sum(weights * losses * (sizes > 0))
        tokens += weights.sum()
        size += np.sum(weights * sizes)
        if accuracy and hasattr(batch, "media"):
            asked += (scored := _documents(batch, weights > 0))
            right += scored - _documents(batch, (weights > 0) & (choices != batch.targets))
        elif accuracy:
            asked += weights.sum()
            right += np.sum(weights * (choices == batch.targets))
        reported = stats.absorb(reported, latest, count)
    bits_per_byte = text_nats / (math.log(2) * size) if size else math.nan
    loss = nats / tokens if tokens else math.nan
    share = float(right / asked) if asked else None
    return Score(float(loss), float(bits_per_byte), round(tokens), round(size), reported, share)


def with_media_score(
    text: Score | None, model: LanguageModel, batches: Iterable[MediaBatch], tokenizer: Tokenizer
) -> Score:
    """The loss stays that of the held-out text, if there is any."""
    media = evaluate(model, batches, tokenizer.token_bytes, accuracy=True)
    return dataclasses.replace(text or media, accuracy=media.accuracy, vision_loss=media.loss)


class Scorer(NamedTuple):
    """A model on its mesh, and the shape of the batches that it is scored in."""

    model: LanguageModel
    tokenizer: Tokenizer
    rows: int
    seq_len: int
    start_token: int | None = None

    @property
    def start_id(self) -> int:
        """The token that comes before a document."""
        return self.tokenizer.eos_id if self.start_token is None else self.start_token

    def score(self, windows: Iterable[Window]) -> Score:
        batches = pack_windows(windows, self.rows, self.seq_len)
        return evaluate(self.model, batches, self.tokenizer.token_bytes)


def score_windows(
    model: LanguageModel, rows: int, seq_len: int, windows: Iterable[Window], *, choose: bool = True
) -> Iterator[WindowScore]:
    """Score window by window. All lengths are packed into rows of one, and so compile once."""
    for batch in pack_windows(windows, rows, seq_len):
        losses, choices, _ = predict(model, batch, choose=choose)
        right = batch.targets == choices
        for row, ids in enumerate(batch.segment_ids):
            for segment in range(1, ids.max() + 1):
                scored = (ids == segment) & (batch.weights[row] > 0)
                yield WindowScore(losses[row, scored], right[row, scored])
