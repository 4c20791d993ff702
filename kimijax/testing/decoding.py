"""Decoding must give what a whole pass gives."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Int

from kimijax import sharding
from kimijax.decode.kv_cache import StepBatch, advance, empty_cache
from kimijax.layers import Activations, Cache, Context, Mixer
from kimijax.testing.assertions import FOR_BFLOAT16, assert_close, check_meshes, error_context
from kimijax.testing.subject import VOCABULARY, Inputs, forward, jit_once, run

# The width of a call, and how many real tokens each of two rows brings to it.
_CALLS = (8, (8, 3)), (1, (1, 1)), (8, (0, 8)), (1, (1, 0)), (8, (1, 6))
_SLOTS = 3


class _Alone(nnx.Module):
    """Stands in for a whole decoder, with a table of inputs for its embedding."""

    def __init__(self, mixer: Mixer, table: Any) -> None:
        self.mixer: Any = mixer.for_decoding()
        self.table = nnx.data(table)

    def init_cache(self, rows: int, length: int) -> Cache:
        return self.mixer.init_cache(rows, length, self.table.dtype)

    def __call__(self, rows: None, context: Context, cache: Cache) -> tuple[Activations, Cache]:
        x = self.table.at[context.tokens].get(out_sharding=sharding.spec("batch time _"))
        return self.mixer(x, context.at(0, {}), cache)[:2]


_alone: Any = jax.jit(lambda mixer, table: _Alone(mixer, table))
_advance = jit_once(advance, static_argnums=3)
_empty = jax.jit(empty_cache, static_argnums=(1, 2))


def check_decoding(declared: Mixer, width: int, length: int, name: str = "The mixer") -> None:
    rng = np.random.default_rng(0)
    table = rng.standard_normal((VOCABULARY, width), np.float32)
    tokens, earlier = rng.integers(VOCABULARY, size=(2, 2, length), dtype=np.int32)

    def decode(mixer: Mixer) -> np.ndarray:
        alone = _alone(mixer, table)
        blank = _empty(alone, _SLOTS * sharding.shard_count("batch"), length)
        _, used = _decoded(alone, blank, earlier)  # what it leaves in a history must not matter
        return _decoded(alone, used._replace(states=blank.states), tokens)[0]

    def first_token(mixer: Mixer) -> Any:
        alone, zeros = _alone(mixer, table.astype(jnp.bfloat16)), np.zeros(1, np.int32)
        batch = StepBatch(zeros, zeros, zeros + 1, tokens[:1, :1])
        return advance(alone, empty_cache(alone, _SLOTS, length), batch, length)

    shapes = "It gets any number of tokens, and must return a cache like init_cache's."
    with error_context(f"{name} fails in decoding", shapes):
        found = run(decode, declared)
    assert_close(
        found,
        run(forward, declared, Inputs(table[tokens], tokens, 0 * tokens)).tokenwise["output"],
        f"{name} decodes differently from a whole pass",
        "Keep all that it needs of earlier tokens in the cache, keep padding (~context.real) out "
        "of that, and return the updated cache.",
    )
    with error_context(f"{name} fails to decode in bfloat16", FOR_BFLOAT16):
        run(functools.partial(jax.eval_shape, first_token), declared)
    axes = "fsdp", "tensor"
    check_meshes(f"{name}'s decoding", lambda mesh: run(decode, declared, mesh=mesh), found, axes)


def _decoded(alone: _Alone, pool: Any, tokens: Int[np.ndarray, "2 T"]) -> tuple[np.ndarray, Any]:
    length, fed, calls = tokens.shape[1], np.zeros(2, np.int32), itertools.cycle(_CALLS)
    rows: list[list[np.ndarray]] = [[], []]
    while (fed < length).any():
        time, offered = next(calls)
        counts = np.minimum(offered, length - fed).astype(np.int32)
        slots = np.where(counts > 0, [1, 0], _SLOTS).astype(np.int32)
        piece = np.take_along_axis(tokens, (fed[:, None] + np.arange(time)) % length, 1)
        y, pool = _advance(alone, pool, StepBatch(slots, fed, counts, piece), length)
        for row, outputs, count in zip(rows, np.asarray(y), counts, strict=True):
            row.extend(outputs[:count])
        fed = fed + counts
    return np.array(rows), pool
