"""Scoring a saved model on any text, in the windows that lm-evaluation-harness uses."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from kimijax import hosts, sharding
from kimijax.data import Batch, Corpus, Source, Tokenizer, open_corpus, read_documents
from kimijax.data.formats import is_prepared
from kimijax.errors import UserError
from kimijax.export.locate import open_model
from kimijax.export.saved import SavedModel, SavedRun
from kimijax.train.evaluate import evaluate

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 2048


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`loss` is in nats per token, and `perplexity` is per token too. A task has an `accuracy`."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int
    seq_len: int
    accuracy: float | None = None


class Window(NamedTuple):
    """Inputs are `tokens[:-1]` and targets `tokens[1:]`, of which the last `scored` count."""

    tokens: Int[np.ndarray, " length+1"]
    scored: int


def score_model(
    path: str | Path,
    sources: Sequence[Source] = (),
    *,
    seq_len: int | None = None,
    trust_plugins: bool = False,
    mesh: Mesh | None = None,
) -> Evaluation:
    """Score every token of the sources. Without any, score a run's held-out text as it did."""
    mesh = mesh or sharding.single_device()
    hosts.check_all_used(mesh)
    with hosts.together():
        saved = open_model(path, trust_plugins=trust_plugins)
        tokenizer = saved.tokenizer()
        if tokenizer is None:
            place = saved.folder.path / "tokenizer" if isinstance(saved, SavedRun) else path
            raise UserError(f"{path} has no tokenizer. Put the model's tokenizer.json in {place}.")
        seq_len = seq_len or saved.seq_len
        with jax.set_mesh(mesh):
            sharding.check_divisible("--seq-len", [seq_len], "time")
        if sources:
            batches = _rolling_batches(sources, saved, tokenizer, seq_len, mesh.size)
            on_task = False
        else:
            corpus, batches = _held_out(saved, seq_len, mesh.size)
            tokenizer, on_task = corpus.tokenizer, corpus.task is not None
        first = next(batches)  # bad text should not have to wait for the weights
    batches = itertools.chain([first], batches)
    score = evaluate(saved.model(mesh), batches, tokenizer.token_bytes, accuracy=on_task)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(score.loss))
    return Evaluation(
        score.loss,
        perplexity,
        score.bits_per_byte,
        score.tokens,
        score.bytes,
        seq_len,
        score.accuracy,
    )


def _held_out(saved: SavedModel, seq_len: int, devices: int) -> tuple[Corpus, Iterator[Batch]]:
    if not isinstance(saved, SavedRun) or not (record := saved.folder.record()) or not record.steps:
        raise UserError(f"{saved.name} has no held-out text of its own. Give some with --data.")
    corpus = open_corpus(
        saved.run.data.override({"tokenizer": str(saved.folder.path / "tokenizer")})
    )
    if corpus.fingerprint != record.data_fingerprint:
        logger.warning("warning: the text has changed since %s was trained on it.", saved.name)
    train = saved.run.train
    rows = devices * min(train.batch_size, max(_BATCH_TOKENS // seq_len, 1))
    batches = corpus.eval_batches(batch_size=rows, seq_len=seq_len, max_tokens=train.eval_tokens)
    return corpus, batches


def _rolling_batches(
    sources: Sequence[Source], saved: SavedModel, tokenizer: Tokenizer, seq_len: int, devices: int
) -> Iterator[Batch]:
    for source in sources:
        if is_prepared(Path(source.path).expanduser()):
            raise UserError(f"{source.path} holds prepared shards. Give eval the text itself.")
    bos = saved.origin.token_ids.get("bos_token_id") if saved.origin else None
    start = bos if isinstance(bos, int) else tokenizer.eos_id

    def windows() -> Iterator[Window]:
        for text in itertools.chain.from_iterable(map(read_documents, sources)):
            tokens = np.concatenate([[start], tokenizer.encode_batch([text])[0]], dtype=np.int32)
            if tokens.max() >= saved.config.vocabulary:
                raise UserError(
                    f"{saved.name}: its tokenizer gives the id {tokens.max()}, but the model has "
                    f"only {saved.config.vocabulary} tokens. Use the model's own tokenizer."
                )
            yield from rolling_windows(tokens, seq_len)

    return packed(windows(), devices * max(_BATCH_TOKENS // seq_len, 1), seq_len)


def rolling_windows(tokens: Int[np.ndarray, " length"], seq_len: int) -> Iterator[Window]:
    """Score each token but the first once. A short last window reaches back for more context."""
    targets = len(tokens) - 1
    for done in range(0, targets, seq_len):
        end = min(done + seq_len, targets)
        yield Window(tokens[max(end - seq_len, 0) : end + 1], end - done)


def packed(windows: Iterable[Window], rows: int, seq_len: int) -> Iterator[Batch]:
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
