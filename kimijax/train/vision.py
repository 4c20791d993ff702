"""What a stage with images and video adds to the trainer: its batches, scores and cost."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from kimijax import params, sharding
from kimijax.data import Corpus, MediaBatch, Tokenizer
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.media.corpus import Draw, MediaCorpus
from kimijax.data.splits.examples import NOTHING, Seen
from kimijax.evaluate.perplexity import Score, evaluate
from kimijax.models import LanguageModel, materialize
from kimijax.patches import Patches, pack
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder
from kimijax.train.sharded_batch import own_rows, to_devices


def with_media(text: Corpus, config: RunConfig, before: Seen = NOTHING) -> Corpus:
    """A stage's corpus, given that of its text and what the stages before it have seen."""
    if isinstance(text, ChatCorpus):
        return text.seen_by(config.model.vision, before)
    if config.data.vision is None or config.model.vision is None:
        return text
    return MediaCorpus(text, config.data, config.model.vision, config.train.seq_len, before)


def mixed_batches(
    corpus: MediaCorpus, draw: Draw, first: int, batch_size: int, microbatches: int
) -> Iterator[MediaBatch]:
    """From the row `first` of the draw on. A device's rows of a microbatch share its patches."""
    read = corpus.mixed_reader(draw, batch_size // microbatches // sharding.ways("batch"))
    rows = own_rows(batch_size, microbatches)
    batches = (read([start + row for row in rows]) for start in count(first, batch_size))
    return (to_devices(batch, microbatches) for batch in batches)


def with_media_score(
    text: Score | None, model: LanguageModel, batches: Iterable[MediaBatch], tokenizer: Tokenizer
) -> Score:
    """The loss stays that of the held-out text, if there is any."""
    media = evaluate(model, batches, tokenizer.token_bytes, accuracy=True)
    return dataclasses.replace(text or media, accuracy=media.accuracy, vision_loss=media.loss)


def patches_outline(config: RunConfig, mesh: Mesh) -> Patches | None:
    """The shapes of a step's patches, for a config whose microbatches are settled."""
    data, tower, train = config.data.vision, config.model.vision, config.train
    if not (data and tower and data.share):
        return None
    microbatches, devices = train.microbatches or 1, sharding.ways("batch")
    rows = devices * math.ceil(train.batch_size // microbatches // devices * data.peak)
    placement = NamedSharding(mesh, sharding.spec("_ batch"))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (microbatches, rows, *x.shape[1:]), x.dtype, sharding=placement
        ),
        pack([[]], tower, data.row_patches(train.seq_len)),
    )


def new_tower(config: RunConfig, checkpoint: Path, mesh: Mesh) -> dict[str, jax.Array]:
    """Fresh weights for the tower and the projector, if the checkpoint is of a text model."""
    if not config.model.vision:
        return {}
    if RunFolder(checkpoint.parent.parent).raw_config()["model"].get("vision"):
        return {}
    model = LanguageModel(config.model)
    parts = nnx.Dict(vision=model.vision, projector=model.projector)
    return params.arrays(materialize.initialize(parts, config.seed, mesh))
