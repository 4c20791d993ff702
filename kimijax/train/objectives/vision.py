"""Next-token prediction on text that is mixed with images and video."""

import dataclasses
import itertools
from collections.abc import Iterator

from kimijax import sharding
from kimijax.data import AnyBatch
from kimijax.data.media.corpus import MediaCorpus, StageRange
from kimijax.evaluate.perplexity import Score, with_media_score
from kimijax.models import LanguageModel
from kimijax.train.objectives.next_token import NextTokenObjective
from kimijax.train.sharded_batch import own_rows, to_devices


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
