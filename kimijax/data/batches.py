"""The arrays that a model trains on, and how windows of a token stream become them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from kimijax.patches import Patches


class Batch(NamedTuple):
    """A batch of sequences of packed documents. Each begins with eos, and predicts the next eos."""

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    """The documents of a sequence are numbered from 1."""
    positions: Int[np.ndarray, "batch time"]
    """Positions restart from 0 in each document."""
    weights: Float[np.ndarray, "batch time"]
    """A weight is 1 where the target is scored, and 0 on padding."""


class MediaBatch(NamedTuple):
    """A `Batch` with the images and clips whose placeholders are among its tokens."""

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    positions: Int[np.ndarray, "batch time"]
    weights: Float[np.ndarray, "batch time"]
    media: Patches


AnyBatch = Batch | MediaBatch


def pack(
    windows: Int[np.ndarray, "batch time+1"],
    eos_id: int,
    lengths: Int[np.ndarray, " batch"] | None = None,
) -> Batch:
    """Find the documents in windows of tokens. A window's targets past its length are padding."""
    tokens, targets = windows[:, :-1].copy(), windows[:, 1:].copy()
    time = np.arange(tokens.shape[1], dtype=np.int32)
    starts = (tokens == eos_id) | (time == 0)
    segment_ids = np.cumsum(starts, axis=1, dtype=np.int32)
    positions = time - np.maximum.accumulate(starts * time, axis=1)
    weights = np.ones(tokens.shape, np.float32)
    if lengths is not None:
        weights *= time < lengths[:, None]
    return Batch(tokens, targets, segment_ids, positions, weights)
