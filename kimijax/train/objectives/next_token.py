"""The objective of pre-training and of supervised fine-tuning (SFT): next-token prediction."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from kimijax import sharding
from kimijax.config.base import Raw
from kimijax.data import AnyBatch, Batch, Corpus
from kimijax.data.media.corpus import MediaCorpus, StageRange
from kimijax.data.splits.examples import Seen
from kimijax.evaluate.perplexity import Score, evaluate, has_own_loss, with_media_score
from kimijax.layers.stats import Stats
from kimijax.models import LanguageModel
from kimijax.runs.stages import Stage
from kimijax.train.objectives.base import Objective
from kimijax.train.sharded_batch import own_rows, to_devices


def next_token_loss(model: LanguageModel, batch: Batch) -> tuple[Float[Array, ""], Stats]:
    output = model(batch.tokens, batch.segment_ids, media=getattr(batch, "media", None))
    return model.training_loss(output, jnp.asarray(batch.targets), jnp.asarray(batch.weights))


@dataclasses.dataclass
class NextTokenObjective(Objective):
    """Cross-entropy on a corpus. In SFT, the corpus gives weight only to the assistant's tokens.

    Attributes:
        first_row: how many sequences earlier stages took from the same data.
        seen: the prompts and images of this stage, of earlier ones, and of any `init`.
    """

    stage: Stage
    corpus: Corpus
    first_row: int
    seen: Seen

    def batches(self, step: int, microbatches: int) -> Iterator[Any]:
        config = self.stage.config
        batches = self.corpus.train_batches(
            seed=config.seed,
            batch_size=config.train.batch_size,
            seq_len=config.train.seq_len,
            start_step=step - self.stage.start,
            rows=[self.first_row + row for row in own_rows(config.train.batch_size, microbatches)],
        )
        return (to_devices(batch, microbatches) for batch in batches)

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Float[Array, ""], Stats]:
        return next_token_loss(model, batch)

    def max_loss(self) -> float:
        """The limit is three times the loss of a uniform guess."""
        return 3 * math.log(self.stage.config.model.vocabulary)

    def evaluate(self, model: LanguageModel, microbatches: int) -> Score:
        settings, corpus = self.stage.config.train, self.corpus
        batches = corpus.eval_batches(
            batch_size=settings.batch_size // microbatches,
            seq_len=settings.seq_len,
            max_tokens=settings.eval_tokens,
        )
        wanted = {"accuracy": bool(corpus.task), "loss_stats": has_own_loss(model)}
        return evaluate(model, batches, corpus.token_bytes, **wanted)

    def compile_evaluation(self, model: LanguageModel, microbatches: int) -> None:
        """Evaluate on as few tokens as possible. The batches keep their shape."""
        config = self.stage.config.override({"train.eval_tokens": 1})
        brief = dataclasses.replace(self, stage=dataclasses.replace(self.stage, config=config))
        brief.evaluate(model, microbatches)

    def state(self) -> Raw | None:
        return {"seen": self.seen.to_raw()} if len(self.seen.trained) else None


@dataclasses.dataclass
class VisionObjective(NextTokenObjective):
    """`first_row` counts earlier stages' sequences of text, and `first_media` those with media."""

    corpus: MediaCorpus
    first_media: int

    def batches(self, step: int, microbatches: int) -> Iterator[AnyBatch]:
        if not self.corpus.settings.share:
            return super().batches(step, microbatches)
        stage, size = self.stage, self.stage.config.train.batch_size
        draw = StageRange(stage.config.seed, stage.steps * size, self.first_row, self.first_media)
        # The sequences that one device holds of a microbatch share their room for patches.
        read = self.corpus.mixed_reader(draw, size // microbatches // sharding.shard_count("batch"))
        rows = own_rows(size, microbatches)
        starts = itertools.count((step - stage.start) * size, size)
        return (to_devices(read([start + row for row in rows]), microbatches) for start in starts)

    def evaluate(self, model: LanguageModel, microbatches: int) -> Score:
        settings = self.stage.config.train
        text = super().evaluate(model, microbatches) if self.corpus.held_out_tokens else None
        size = settings.batch_size // microbatches
        batches = self.corpus.eval_media(batch_size=size, max_tokens=settings.eval_tokens)
        return with_media_score(text, model, batches, self.corpus.tokenizer)
