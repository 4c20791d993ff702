"""The rolling windows of lm-evaluation-harness, in which a text of any length is scored."""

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
    losses: Float[np.ndarray, " scored"]
    correct: Bool[np.ndarray, " scored"]  # whether each token was the greedy prediction


def rolling_windows(
    tokens: Int[np.ndarray, " length"], seq_len: int, context: int = 1
) -> Iterator[Window]:
    """Score each token after the context once. A short last window reaches back for more."""
    targets = len(tokens) - 1
    for done in range(context - 1, targets, seq_len):
        end = min(done + seq_len, targets)
        yield Window(tokens[max(end - seq_len, 0) : end + 1], end - done)


def pack_windows(windows: Iterable[Window], batch_size: int, seq_len: int) -> Iterator[Batch]:
    """Pack short windows into one sequence, as segments that cannot attend to each other."""

    def empty() -> Batch:
        ids = (np.zeros((batch_size, seq_len), np.int32) for _ in range(4))
        return Batch._make([*ids, np.zeros((batch_size, seq_len), np.float32)])

    batch, index, end = empty(), 0, 0
    for tokens, scored in windows:
        length = len(tokens) - 1
        if end + length > seq_len:
            index, end = index + 1, 0
        if index == batch_size:
            yield batch
            batch, index = empty(), 0
        start, end = end, end + length
        batch.tokens[index, start:end], batch.targets[index, start:end] = tokens[:-1], tokens[1:]
        batch.segment_ids[index, start:end] = batch.segment_ids[index].max() + 1
        batch.positions[index, start:end] = np.arange(length)
        batch.weights[index, end - scored : end] = 1
    yield batch
