"""What a stage teaches: its batches, its loss and its evaluation. The loop knows no more of it."""

import collections
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from kimijax import checkpoint
from kimijax.config.base import Raw
from kimijax.data import AnyBatch, Corpus, open_corpus
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.config import TextConfig, texts_of
from kimijax.data.media.corpus import Draw, MediaCorpus
from kimijax.data.splits.decontaminate import TrainedEarlierError
from kimijax.data.splits.examples import NOTHING, Seen
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import Score, evaluate
from kimijax.layers.stats import Stats
from kimijax.models import LanguageModel
from kimijax.rl.corpus import RlCorpus
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder
from kimijax.runs.inherited import with_start_token
from kimijax.runs.stages import Stage, stages_of
from kimijax.train.sharded_batch import own_rows, to_devices
from kimijax.train.step import Loss, next_token_loss
from kimijax.train.vision import mixed_batches, with_media, with_media_score


@dataclasses.dataclass
class Objective:
    """To predict a corpus. Use it with the stage's mesh current.

    `first_row` counts the rows that earlier stages took from the same sequence of them.
    `seen` has the prompts and pictures of this stage, of earlier ones, and of any `init`.
    """

    stage: Stage
    corpus: Corpus
    first_row: int = 0
    loss: Loss = next_token_loss
    seen: Seen = NOTHING
    on_policy: ClassVar[bool] = False
    """Whether a batch comes from the weights that the step before it left."""

    def enter(self, model: Callable[[], LanguageModel], saved: Raw | None) -> None:
        """`model` gives the latest weights. `saved` is `state`, if the stage is being resumed."""

    def leave(self) -> None:
        """Free the devices for the next stage."""

    def state(self) -> Raw | None:
        """What its next batches depend on besides the step, as JSON for a checkpoint."""
        return {"seen": self.seen.to_raw()} if len(self.seen.trained) else None

    def max_loss(self) -> float:
        """Above this, a run has diverged: three times a uniform guess's."""
        return 3 * math.log(self.stage.config.model.vocabulary)

    def figures(self, reported: Stats) -> Raw:
        """More for the latest step's row of metrics."""
        return {}

    def batches(self, step: int, microbatches: int) -> Iterator[Any]:
        """Those that follow `step` finished steps of the run, on the devices."""
        config = self.stage.config
        batches = self.corpus.train_batches(
            seed=config.seed,
            batch_size=config.train.batch_size,
            seq_len=config.train.seq_len,
            start_step=step - self.stage.start,
            rows=[self.first_row + row for row in own_rows(config.train.batch_size, microbatches)],
        )
        return (to_devices(batch, microbatches) for batch in batches)

    def score(self, model: LanguageModel, microbatches: int) -> Score:
        settings, corpus = self.stage.config.train, self.corpus
        batches = corpus.eval_batches(
            batch_size=settings.batch_size // microbatches,
            seq_len=settings.seq_len,
            max_tokens=settings.eval_tokens,
        )
        return evaluate(model, batches, corpus.token_bytes, accuracy=bool(corpus.task))


@dataclasses.dataclass
class MediaObjective(Objective):
    """To predict text, some of it about media. `first_row` counts rows of text alone."""

    corpus: MediaCorpus
    first_media: int = 0

    def batches(self, step: int, microbatches: int) -> Iterator[AnyBatch]:
        if not self.corpus.settings.share:
            return super().batches(step, microbatches)
        stage, size = self.stage, self.stage.config.train.batch_size
        draw = Draw(stage.config.seed, stage.steps * size, self.first_row, self.first_media)
        return mixed_batches(self.corpus, draw, (step - stage.start) * size, size, microbatches)

    def score(self, model: LanguageModel, microbatches: int) -> Score:
        settings = self.stage.config.train
        text = super().score(model, microbatches) if self.corpus.held_out_tokens else None
        rows = settings.batch_size // microbatches
        batches = self.corpus.eval_media(batch_size=rows, max_tokens=settings.eval_tokens)
        return with_media_score(text, model, batches, self.corpus.tokenizer)


def objectives_of(stages: Sequence[Stage], corpora: Sequence[Corpus]) -> list[Objective]:
    taken: collections.Counter[tuple[str, int]] = collections.Counter()
    objectives: list[Objective] = []
    seen = NOTHING
    for stage, corpus in zip(stages, corpora, strict=True):
        seq_len, count = stage.config.train.seq_len, stage.data_rows
        corpus.check_length(seq_len)
        if count and isinstance(text := _without_tasks(corpus), ChatCorpus):
            text.check_training_length(seq_len)
        if isinstance(corpus, MediaCorpus):
            rows, media = (corpus.text.fingerprint, seq_len), (corpus.media_fingerprint, seq_len)
            objectives.append(MediaObjective(stage, corpus, taken[rows], first_media=taken[media]))
            taken[media] += (pictured := corpus.settings.rows_among(count, count))
            taken[rows] += count - pictured
        else:
            rows = _without_tasks(corpus).fingerprint, seq_len
            objectives.append(Objective(stage, corpus, taken[rows]))
            taken[rows] += count
        objectives[-1].seen = seen = _seen_after(corpus, seen)
    return objectives


def open_corpora(config: RunConfig, open_one: Callable[..., Corpus] = open_corpus) -> list[Corpus]:
    """Each stage's corpus, all in the tokens of the first.

    If a stage would have nothing to be scored on, those before it hold out what it does.
    """
    stages = stages_of(with_start_token(config))
    wanted = [stage.config.data_for_init() for stage in stages]
    opened = [open_one(wanted[0])]
    tokenizer = opened[0].tokenizer
    for place, (stage, data) in enumerate(zip(stages[1:], wanted[1:], strict=True)):
        if data == wanted[place]:
            opened.append(opened[-1])
            continue
        with tempfile.TemporaryDirectory(suffix="-first-stage-tokenizer") as folder:
            tokenizer.save(folder)
            try:
                earlier = tuple(texts_of(wanted[: place + 1]))
                opened.append(open_one(data.override({"tokenizer": folder}), earlier))
            except UserError as error:
                others = config.data.also_held_out
                own = TextConfig(sources=data.sources, held_out=data.held_out)
                if not isinstance(error, TrainedEarlierError) or own in others:
                    raise UserError(f"stages.{stage.name}: {error}") from None
                more = {"data.also_held_out": [each.to_raw() for each in (*others, own)]}
                return open_corpora(config.override(more), open_one)
        if opened[-1].tokenizer.fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"stages.{stage.name}: its data has other tokens than the first stage's. Keep to "
                "text in all stages, or to tasks with the same symbols."
            )
    corpora, seen = [], _seen_by_init(config)
    # No stage trains on what an earlier one holds out, or is scored on what one trains on.
    for settings, text in zip((stage.config for stage in stages), opened, strict=True):
        corpus = with_media(text, settings, seen)
        if rl := settings.rl:
            corpus = RlCorpus(corpus, rl, settings.data.held_out, _seen_after(corpus, seen))
        corpora.append(corpus)
        seen = _seen_after(corpus, seen)
    return corpora


def seen_in(step: Path) -> Seen:
    """The prompts and pictures that a checkpoint's run has trained on, and has held out."""
    progress = checkpoint.restore_progress(step) if (step / "progress").exists() else {}
    return Seen.from_raw((progress.get("objective") or {}).get("seen", {}))


def _seen_by_init(config: RunConfig) -> Seen:
    stages = (stage.config for stage in stages_of(config))
    if not any(each.rl or each.data.vision or each.data.format == "chat" for each in stages):
        return NOTHING
    if not config.init or not (source := RunFolder(config.init)).checkpoint_steps():
        return NOTHING
    return seen_in(source.latest_checkpoint())


def _seen_after(corpus: Corpus, before: Seen) -> Seen:
    return corpus.seen if isinstance(corpus, ChatCorpus | MediaCorpus | RlCorpus) else before


def _without_tasks(corpus: Corpus) -> Corpus:
    return corpus.text if isinstance(corpus, RlCorpus) else corpus


def fingerprint(corpora: Sequence[Corpus]) -> str:
    """Of a run's data. `RunRecord.fingerprints` takes it apart again."""
    return "+".join(corpus.fingerprint for corpus in corpora)


def epochs(corpora: Sequence[Corpus], tokens: Sequence[int]) -> float:
    """The passes over the most repeated source, given each stage's corpus and tokens."""
    drawn: collections.Counter[str] = collections.Counter()
    corpora = list(map(_without_tasks, corpora))
    for corpus, count in zip(corpora, tokens, strict=True):
        drawn[corpus.fingerprint] += count
    return max(corpus.epochs(drawn[corpus.fingerprint]) for corpus in corpora)
