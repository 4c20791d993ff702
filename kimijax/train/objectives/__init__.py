"""What a stage trains for: pre-training, SFT, vision and RL, all behind `Objective`."""

import collections
from collections.abc import Sequence

from kimijax.data import Corpus
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.media.corpus import MediaCorpus
from kimijax.data.splits.examples import NOTHING
from kimijax.runs.corpora import seen_after, without_tasks
from kimijax.runs.stages import Stage
from kimijax.train.objectives.base import Objective
from kimijax.train.objectives.next_token import NextTokenObjective, VisionObjective
from kimijax.train.objectives.rl import RlObjective


def objectives_of(stages: Sequence[Stage], corpora: Sequence[Corpus]) -> list[Objective]:
    """Return each stage's objective. Stages on the same data continue where the last stopped."""
    taken: collections.Counter[tuple[str, int]] = collections.Counter()
    objectives: list[Objective] = []
    seen = NOTHING
    for stage, corpus in zip(stages, corpora, strict=True):
        seq_len, count = stage.config.train.seq_len, stage.data_rows
        seen = seen_after(corpus, seen)
        corpus.check_length(seq_len)
        if count and isinstance(text := without_tasks(corpus), ChatCorpus):
            text.check_training_length(seq_len)
        supervised: NextTokenObjective
        if isinstance(corpus, MediaCorpus):
            rows, media = (corpus.text.fingerprint, seq_len), (corpus.media_fingerprint, seq_len)
            supervised = VisionObjective(stage, corpus, taken[rows], seen, taken[media])
            taken[media] += (with_media := corpus.settings.media_among(count, count))
            taken[rows] += count - with_media
        else:
            rows = without_tasks(corpus).fingerprint, seq_len
            supervised = NextTokenObjective(stage, corpus, taken[rows], seen)
            taken[rows] += count
        rl = stage.config.rl
        objectives.append(RlObjective(supervised, rl) if rl else supervised)
    return objectives
