"""Scoring texts of any length, in the windows that lm-evaluation-harness uses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from kimijax.data import Batch


class Window(NamedTuple):
    """Inputs are `tokens[:-1]` and targets `tokens[1:]`, of which the last `scored` count."""

    tokens: Int[np.ndarray, " length+1"]
    scored: int


class WindowScore(NamedTuple):
    """For each scored token of a window, its loss and whether it was the model's first choice."""

    losses: Float[np.ndarray, " scored"]
    right: Bool[np.ndarray, " scored"]


def rolling_windows(
    tokens: Int[np.ndarray, " length"], seq_len: int, context: int = 1
) -> Iterator[Window]:
    """Score each token after the context once. A short last window reaches back for more."""
    targets = len(tokens) - 1
    for done in range(context - 1, targets, seq_len):
        end = min(done + seq_len, targets)
        yield Window(tokens[max(end - seq_len, 0) : end + 1], end - done)


def pack_windows(windows: Iterable[Window], rows: int, seq_len: int) -> Iterator[Batch]:
    """Short windows share a row, as separate segments that cannot see each other."""

    def blank() -> Batch:
        ids = (np.zeros((rows, seq_len), np.int32) for _ in range(4))
        return Batch._make([*ids, np.zeros((rows, seq_len), np.float32)])

    batch, row, end = blank(), 0, 0
    for tokens, scored in windows:
        length = len(tokens) - 1
        if end + length > seq_len:
            row, end = row + 1, 0
        if row == rows:
            yield batch
            batch, row = blank(), 0
        start, end = end, end + length
        batch.tokens[row, start:end], batch.targets[row, start:end] = tokens[:-1], tokens[1:]
        batch.segment_ids[row, start:end] = batch.segment_ids[row].max() + 1
        batch.positions[row, start:end] = np.arange(length)
        batch.weights[row, end - scored : end] = 1
    yield batch
