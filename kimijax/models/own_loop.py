"""What the trainer's step does with a model's stats, for a loop of the user's own.

The stats of a model of the user's own may be nested in dicts and lists, as its layers are in it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from kimijax import params
from kimijax.errors import UserError
from kimijax.layers import stats
from kimijax.layers.base import Module
from kimijax.layers.stats import Stat, Stats
from kimijax.models.language_model import LanguageModel
from kimijax.patches import Patches


def total_loss(
    model: LanguageModel,
    tokens: Int[ArrayLike, "B T"],
    targets: Int[ArrayLike, "B T"],
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    weights: Float[ArrayLike, "B T"] | None = None,
    media: Patches | None = None,
) -> tuple[Float[Array, ""], Stats]:
    """Return what training minimises, and the stats. `stats["loss"]` is without the added terms.

    `targets` are the tokens that follow. A weight of 0 leaves one out.
    """
    weights = jnp.ones(jnp.shape(targets)) if weights is None else jnp.asarray(weights, jnp.float32)
    if not jnp.shape(tokens) == jnp.shape(targets) == weights.shape:
        raise UserError(
            f"tokens, targets and weights must have one shape, but have {jnp.shape(tokens)}, "
            f"{jnp.shape(targets)} and {weights.shape}."
        )
    output = model(tokens, segment_ids, media=media)
    summed, reported = model.training_loss(output, jnp.asarray(targets), weights)
    total_weight = jnp.maximum(weights.sum(), 1e-9)
    loss = summed / total_weight
    return loss + stats.added_loss(reported, total_weight), reported | {"loss": Stat(loss, "mean")}


def added_loss(reported: Any, token_count: ArrayLike) -> Float[Array, ""]:
    """Return what the layers add to a loss that is a mean over `token_count` tokens."""
    return stats.added_loss(_flat(reported), token_count)


def update(model: nnx.Module, optimizer: nnx.Optimizer, grads: Any, reported: Any) -> None:
    """Take the optimizer's step, with any QK-Clip, and update buffers such as routers' biases."""
    reported = _flat(reported)
    buffers = _updated_buffers(model, reported)
    is_clipped = any(role.clip for role in params.roles(model).values())
    if is_clipped and isinstance(optimizer.tx, optax.GradientTransformationExtraArgs):
        optimizer.update(model, grads, max_logits=stats.named(reported, "max_logit"))
    else:
        optimizer.update(model, grads)
    for variable, value in buffers:
        variable.set_value(value)


def _flat(reported: Any) -> Stats:
    leaves = jax.tree.leaves_with_path(reported, is_leaf=lambda x: isinstance(x, Stat))
    return {params.dotted(path): leaf for path, leaf in leaves if isinstance(leaf, Stat)}


def _updated_buffers(model: nnx.Module, reported: Stats) -> list[tuple[nnx.Variable, Array]]:
    found = []
    for keys, node in nnx.iter_graph(model):
        if isinstance(node, Module):
            path = ".".join(map(str, keys))
            try:
                values = node.updated_buffers(stats.of(reported, path))
            except KeyError as error:
                raise UserError(
                    f"The stats have no {path}.{error.args[0]}. Return each layer's stats under "
                    'the name that it has in the model, as in {"moe": stats} for self.moe.'
                ) from error
            found += [(params.variables(node)[name], value) for name, value in values.items()]
    return found
