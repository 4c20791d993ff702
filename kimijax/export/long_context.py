"""Scoring a saved model at long range: its loss by position, and its recall."""

import functools
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from kimijax.data import Corpus, Source
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import score_windows
from kimijax.evaluate.recall import FILLER, NeedlePrompts, Tokens, measure_recall
from kimijax.evaluate.windows import Window
from kimijax.export.scoring import ScoringSetup
from kimijax.models import ModelConfig, cache_size
from kimijax.runs.long_context import Band, ContextScores, PositionLoss
from kimijax.runtime import distributed

logger = logging.getLogger(__name__)

_WINDOWS, _TRIALS = 64, 8
_CANDIDATES = 16  # windows read from the user's text for each that is scored


def score_context(
    path: str | Path,
    sources: Sequence[Source] = (),
    *,
    seq_len: int | None = None,
    by_position: bool = True,
    recall: bool = True,
    samples: int | None = None,
    trust_plugins: bool = False,
    mesh: Mesh | None = None,
) -> ContextScores:
    """Measure up to `seq_len` tokens, on the sources or else on a run's held-out text.

    `samples` is the number of windows, and of prompts at each length and depth.
    """
    with distributed.sync_errors():  # bad text should not have to wait for the weights
        setup = ScoringSetup(path, seq_len, trust_plugins, mesh)
        if setup.run and setup.run.run.data.task:
            raise UserError(f"{path} was trained on a task, and reads no text. Use plain eval.")
        if setup.run and setup.run.run.data.only_media and not sources:
            raise UserError(f"{path} was trained on media alone. Give some text with --data.")
        corpus = setup.held_out() if not sources and (by_position or setup.run) else None
        if by_position:
            windows = _windows(setup, sources, corpus, samples or _WINDOWS)
        if recall:
            trials = samples or _TRIALS
            haystack = _haystack(setup, sources, corpus, trials * setup.seq_len)
            prompts = NeedlePrompts(setup.tokenizer, setup.start, haystack)
            lengths = prompts.lengths(setup.seq_len, trials)
    model = setup.saved.model(setup.mesh)
    score = functools.partial(score_windows, model, setup.batch_size, setup.seq_len)
    per_token, fixed = _cache_bytes(setup.saved.config)
    scores = ContextScores(
        trained_length=setup.run.seq_len if setup.run else None,
        cache_bytes_per_token=per_token,
        cache_bytes_fixed=fixed,
    )
    if by_position:
        scored = score((Window(tokens, setup.seq_len) for tokens in windows), greedy=False)
        scores.by_position = in_bands(np.array([each.losses for each in scored], float))
    if recall:
        scores.recall = measure_recall(score, prompts, lengths, trials)
    return scores


def in_bands(losses: Float[np.ndarray, "windows length"]) -> PositionLoss:
    """Average the losses in bands of positions, two for each doubling."""
    count, length = losses.shape
    steps = (times * 2**power for power in range(length.bit_length()) for times in (1, 3))
    edges = sorted({0, length, *(edge for edge in steps if edge < length)})
    bands = []
    for before, last in itertools.pairwise(edges):
        means = losses[:, before:last].mean(axis=1)
        finite = np.isfinite(means).all()
        error = means.std(ddof=1) / math.sqrt(count) if finite and count > 1 else None
        bands.append(
            Band(first=before + 1, last=last, loss=means.mean() if finite else None, error=error)
        )
    return PositionLoss(windows=count, bands=bands)


def _windows(
    setup: ScoringSetup, sources: Sequence[Source], corpus: Corpus | None, count: int
) -> list[Tokens]:
    """Choose evenly spaced windows inside single documents, as attention stops at their ends."""
    length = setup.seq_len
    if corpus:
        found = _held_out_windows(corpus, length, count)
    else:
        cut = (
            tokens[start : start + length + 1]
            for tokens in setup.documents(sources)
            for start in range(0, len(tokens) - length, length)
        )
        found = list(itertools.islice(cut, _CANDIDATES * count))
    if not found:
        raise UserError(
            f"--by-position: no window of {length} tokens lies inside one document. "
            "Lower --seq-len, or give longer documents with --data."
        )
    if len(found) < count:
        logger.warning("warning: only %d windows lie inside one document.", len(found))
        return found
    return [found[(2 * index + 1) * len(found) // (2 * count)] for index in range(count)]


def _held_out_windows(corpus: Corpus, length: int, count: int) -> list[Tokens]:
    """Sample held-out windows ever more densely, until enough lie inside one document."""
    tokens = count * length
    while True:
        batches = corpus.eval_batches(batch_size=1, seq_len=length, max_tokens=tokens)
        found = [
            np.append(batch.tokens[0], batch.targets[0, -1])
            for batch in batches
            if batch.weights.all() and batch.segment_ids.max() == 1
        ]
        if len(found) >= count or tokens > 4 * corpus.held_out_tokens:
            return found
        tokens *= 4


def _haystack(
    setup: ScoringSetup, sources: Sequence[Source], corpus: Corpus | None, size: int
) -> Tokens:
    """Return up to `size` tokens of text, as one document."""
    pieces: Iterable[Tokens] = setup.tokenizer.encode_batch([FILLER])
    if corpus:
        batches = corpus.eval_batches(batch_size=1, seq_len=setup.seq_len, max_tokens=size)
        pieces = (batch.targets[batch.targets != corpus.tokenizer.eos_id] for batch in batches)
    elif sources:
        pieces = (tokens[1:] for tokens in setup.documents(sources))
    tokens: Iterator[int] = itertools.chain.from_iterable(pieces)
    return np.fromiter(itertools.islice(tokens, size), np.int32)


def _cache_bytes(config: ModelConfig) -> tuple[int, int] | tuple[None, None]:
    try:
        return cache_size(config)
    except UserError:  # a mixer that cannot decode
        return None, None
