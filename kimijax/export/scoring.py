"""Scoring a saved model on any text, in the windows that lm-evaluation-harness uses."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from kimijax import sharding
from kimijax.data import Corpus, MediaBatch, Source, open_corpus, read_documents
from kimijax.data.config import ALL, PYTHON, TRAIN, VisionData, texts_of
from kimijax.data.media.corpus import MediaCorpus, whole_sources
from kimijax.data.sources.readers import is_prepared
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import evaluate, with_media_score
from kimijax.evaluate.windows import pack_windows, rolling_windows
from kimijax.export.load import SavedRun, open_model
from kimijax.runs.corpora import seen_in, with_media
from kimijax.runtime import distributed

_BATCH_TOKENS = 2048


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
    """A saved model with the mesh and the batch shape to score it in. No weights are read yet."""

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

    @property
    def run(self) -> SavedRun | None:
        """The saved run, if kimijax trained the model."""
        if isinstance(self.saved, SavedRun) and (record := self.saved.folder.record()):
            return self.saved if record.steps else None
        return None

    def held_out(self) -> Corpus:
        """Open the corpus of the stage that the checkpoint is from."""
        if not (run := self.run) or not (record := run.folder.record()):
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
        for source in sources:
            if is_prepared(Path(source.path).expanduser()):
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
