"""Starting from weights that know fewer tokens, as when a tokenizer gains those of chat."""

import logging
from pathlib import Path

import jax
import jax.numpy as jnp

from kimijax import checkpoint
from kimijax.runs.folder import RunFolder
from kimijax.train.step import Weights

logger = logging.getLogger(__name__)

_VOCABULARY_AXES = {"embedding": 0, "head": 1}


def restore_grown(source: Path, item: str, outline: Weights) -> Weights:
    """A new token starts as the mean of the old ones, which hardly changes what is predicted."""
    known = RunFolder(source.parent.parent).raw_config()["model"]["vocab_size"]
    if (new := len(outline["embedding"]) - known) <= 0:
        return checkpoint.restore(source, item, outline)
    logger.info("Adding %d tokens to the %d of the starting weights", new, known)
    axes = {path: axis for path, axis in _VOCABULARY_AXES.items() if path in outline}
    stored: dict[str, jax.Array | jax.ShapeDtypeStruct] = dict(outline)
    for path, axis in axes.items():
        wanted = outline[path]
        shape = (*wanted.shape[:axis], known, *wanted.shape[axis + 1 :])
        stored[path] = jax.ShapeDtypeStruct(shape, wanted.dtype, sharding=wanted.sharding)
    weights = checkpoint.restore(source, item, stored)
    for path, axis in axes.items():
        means = jnp.repeat(weights[path].mean(axis, keepdims=True), new, axis)
        weights[path] = jnp.concatenate([weights[path], means], axis)
    return weights
