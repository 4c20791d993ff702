"""A check that a model with plugins decodes what it was trained to compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimijax import params, sharding
from kimijax.decode.kv_cache import Decoder, KVCache, StepBatch, advance, empty_cache
from kimijax.errors import UserError
from kimijax.models import LanguageModel

# How many tokens each step brings. Padding fills the rest of its width.
_COUNTS, _WIDTH = np.int32([3, 1, 4, 0, 2, 1, 4, 4, 3, 1, 4, 2, 3]), 4
_CAPACITY = 128
_TOLERANCE = 1e-3


def check_decodes(model: LanguageModel) -> None:
    """Refuse a plugin that ignores its cache, or that reads other tokens without having one."""
    if fault := decoding_fault(model):
        raise UserError(fault)


def decoding_fault(model: LanguageModel) -> str | None:
    """Say how decoding differs from a whole pass, if it does."""
    if not (plugins := model.config.plugin_layers()):
        return None
    exact = params.replaced(model, config=model.config.model_copy(update={"dtype": "float32"}))
    mesh = model.final_norm.get_value().sharding.mesh
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        shape = sharding.shard_count("batch"), _COUNTS.sum()
        tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=shape, dtype="i4")
        error = float(_typical_error(exact, tokens))
    if not error > _TOLERANCE:  # Logits that are not finite have an error of their own.
        return None
    return (
        f"Decoded piece by piece, the model differs from a whole pass by {error:.1%}. One of its "
        f"plugins ({', '.join(dict.fromkeys(part.kind for part in plugins))}) ignores its cache, "
        "lets padding into it, or reads other tokens and has no init_cache. "
        "The checks in kimijax.testing show which."
    )


@jax.jit
def _typical_error(model: LanguageModel, tokens: Int[Array, "B T"]) -> Float[Array, ""]:
    """The quantile passes over a token whose router happened to be at a tie."""
    decoder, rows = Decoder(model), jnp.zeros(len(tokens), jnp.int32)
    starts, is_real = np.cumsum(_COUNTS) - _COUNTS, np.arange(_WIDTH) < _COUNTS[:, None]
    pieces = jnp.zeros((*is_real.shape, len(tokens)), jnp.int32).at[is_real].set(tokens.T)

    def step(cache: KVCache, inputs: Any) -> tuple[KVCache, Array]:
        start, count, piece = inputs
        batch = StepBatch(rows, rows + start, rows + count, piece.T)
        output, cache = advance(decoder, cache, batch, _CAPACITY)
        return cache, sharding.place(output.hidden, "_ _ _").swapaxes(0, 1)

    empty = empty_cache(decoder, len(tokens), _CAPACITY)
    decoded = jax.lax.scan(step, empty, (starts, _COUNTS, pieces))[1]
    decoded = decoded.at[is_real].get(out_sharding=sharding.out_sharding("_ _ _"))
    whole = sharding.place(model(tokens).hidden, "_ _ _").swapaxes(0, 1)
    errors = jnp.linalg.norm(decoded - whole, axis=-1) / jnp.linalg.norm(whole, axis=-1)
    return jnp.quantile(errors, 0.85)
