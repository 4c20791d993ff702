"""Scoring a saved model on any text: in lm-evaluation-harness's windows, and at long range."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from kimijax import sharding
from kimijax.data import Corpus, MediaBatch, Source, open_corpus, read_documents
from kimijax.data.config import ALL, PYTHON, TRAIN, VisionData, texts_of
from kimijax.data.media.corpus import MediaCorpus, whole_sources
from kimijax.data.shards import prepared_folder
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import evaluate, score_windows, with_media_score
from kimijax.evaluate.recall import FILLER, NeedlePrompts, Tokens, measure_recall
from kimijax.evaluate.windows import Window, pack_windows, rolling_windows
from kimijax.export.load import SavedRun, open_model
from kimijax.models import cache_size
from kimijax.runs.corpora import seen_in, with_media
from kimijax.runs.long_context import Band, ContextScores, PositionLoss
from kimijax.runtime import distributed

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 2048
_WINDOWS, _TRIALS = 64, 8
_CANDIDATES = 16  # windows read from the user's text for each that is scored


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's score. `loss` is in nats per token, and `perplexity` is per token too.

    A task has an `accuracy`. So have documents with media, whose loss is `vision_loss`.
    """

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int
    seq_len: int
    accuracy: float | None = None
    vision_loss: float | None = None


class ScoringSetup:
    """A saved model with the mesh and the batch shape to score it in. No weights are read yet.

    `run` is the saved run, if kimijax trained the model.
    """

    def __init__(
        self, path: str | Path, seq_len: int | None, trust_plugins: bool, mesh: Mesh | None
    ) -> None:
        self.mesh = mesh or sharding.single_device()
        distributed.check_all_used(self.mesh)
        self.saved = saved = open_model(path, trust_plugins=trust_plugins)
        if (tokenizer := saved.tokenizer()) is None:
            place = saved.folder.path / "tokenizer" if isinstance(saved, SavedRun) else path
            raise UserError(f"{path} has no tokenizer. Put the model's tokenizer.json in {place}.")
        self.tokenizer, self.seq_len = tokenizer, seq_len or saved.seq_len
        with jax.set_mesh(self.mesh):
            sharding.check_divisible("--seq-len", [self.seq_len], "time")
        self.batch_size = self.mesh.size * max(_BATCH_TOKENS // self.seq_len, 1)
        self.start = tokenizer.eos_id if saved.start_token is None else saved.start_token
        self.bytes_read = 0  # of the text that `documents` has yielded
        record = saved.folder.record() if isinstance(saved, SavedRun) else None
        self._record = record if record and record.steps else None
        self.run = saved if isinstance(saved, SavedRun) and self._record else None

    def held_out(self) -> Corpus:
        """Open the corpus of the stage that the checkpoint is from."""
        if not (run := self.run) or not (record := self._record):
            raise UserError(
                f"{self.saved.name} has no held-out text of its own. Give some with --data."
            )
        tokenizer = str(run.folder.path / "tokenizer")
        earlier = texts_of(stage.config.data for stage in run.stages[:-1])
        text = open_corpus(run.run.data.override({"tokenizer": tokenizer}), earlier)
        corpus = with_media(text, run.run, seen_in(run.checkpoint))
        if corpus.fingerprint != record.fingerprints()[len(run.stages) - 1].partition("-")[0]:
            raise UserError(
                f"The text has changed since {run.name} was trained on it, so what it holds out "
                "now may have been trained on. Restore the text, or give other text with --data."
            )
        return corpus

    def media(self, sources: Sequence[Source]) -> Iterator[MediaBatch]:
        if not (tower := self.saved.config.vision):
            raise UserError(f"{self.saved.name} has no vision tower. Give it text, with --data.")
        trained = self.run.run.data.vision if self.run else None
        settings = VisionData(
            sources=tuple(map(_whole, sources)), patches=trained and trained.patches
        )
        return whole_sources(settings, tower, self.tokenizer, self.seq_len, self.batch_size)

    def documents(self, sources: Sequence[Source]) -> Iterator[Int[np.ndarray, " length"]]:
        """Yield the tokens of each document, with the start token in front."""
        for source in filter(prepared_folder, sources):
            raise UserError(f"{source.path} holds prepared shards. Give eval the text itself.")
        for text in chain.from_iterable(map(read_documents, map(_whole, sources))):
            tokens = np.append(np.int32(self.start), self.tokenizer.encode_batch([text])[0])
            if tokens.max() >= (size := self.saved.config.vocabulary):
                raise UserError(
                    f"{self.saved.name}: its tokenizer gives the id {tokens.max()}, but the model "
                    f"has only {size} tokens. Use the model's own tokenizer."
                )
            self.bytes_read += len(text.encode())
            yield tokens


def _whole(source: Source) -> Source:
    """Select all of a local source's files for scoring, whatever split they are named for."""
    is_open = source.split == TRAIN and not source.is_on_hub and source.path != PYTHON
    return source.override({"split": ALL}) if is_open else source


def score_model(
    path: str | Path,
    sources: Sequence[Source] = (),
    *,
    media: Sequence[Source] = (),
    seq_len: int | None = None,
    trust_plugins: bool = False,
    mesh: Mesh | None = None,
) -> Evaluation:
    """Score every token of the sources and media. Without any, score a run as it did itself."""
    with distributed.sync_errors():
        setup = ScoringSetup(path, seq_len, trust_plugins, mesh)
        seq_len, tokenizer, task = setup.seq_len, setup.tokenizer, None
        token_bytes: np.ndarray = tokenizer.token_bytes
        media_batches = setup.media(media) if media else None
        if sources or media:
            windows = (rolling_windows(ids, seq_len) for ids in setup.documents(sources))
            batches = pack_windows(chain.from_iterable(windows), setup.batch_size, seq_len)
        else:
            corpus = setup.held_out()
            tokenizer, token_bytes, task = corpus.tokenizer, corpus.token_bytes, corpus.task
            assert setup.run
            train = setup.run.run.train
            size = min(setup.batch_size, setup.mesh.size * train.batch_size)
            tokens = train.eval_tokens
            batches = corpus.eval_batches(batch_size=size, seq_len=seq_len, max_tokens=tokens)
            if isinstance(corpus, MediaCorpus):
                media_batches = corpus.eval_media(batch_size=size, max_tokens=tokens)
        # Bad text should not have to wait for the weights.
        first = [] if media and not sources else list(islice(batches, 1))
    batches, model = chain(first, batches), setup.saved.model(setup.mesh)
    text = evaluate(model, batches, token_bytes, accuracy=bool(task)) if first else None
    if text and sources:
        text = text.over(setup.bytes_read)
    score = with_media_score(text, model, media_batches, tokenizer) if media_batches else text
    assert score
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(score.loss))
    shared = ("loss", "bits_per_byte", "tokens", "bytes", "accuracy", "vision_loss")
    values = {name: getattr(score, name) for name in shared}
    return Evaluation(**values, perplexity=perplexity, seq_len=seq_len)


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
    per_token = fixed = None
    with contextlib.suppress(UserError):  # A mixer may be unable to decode.
        per_token, fixed = cache_size(setup.saved.config)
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
    for before, last in pairwise(edges):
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
        found = list(islice(cut, _CANDIDATES * count))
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
    tokens: Iterator[int] = chain.from_iterable(pieces)
    return np.fromiter(islice(tokens, size), np.int32)
