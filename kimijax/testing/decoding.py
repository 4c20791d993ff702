"""Decoding must give what a whole pass gives."""

import itertools
from typing import Any, cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.decode.kv_cache import StepBatch, advance, empty_cache
from kimijax.layers import Activations, Cache, Context, Mixer
from kimijax.models import materialize
from kimijax.testing.assertions import assert_close, check_meshes, error_context

# The width of a call, and how many real tokens each of two rows brings to it.
_CALLS = (8, (8, 3)), (1, (1, 1)), (8, (0, 8)), (1, (1, 0)), (8, (1, 6))


class _Alone(nnx.Module):
    """Stands in for a whole decoder, with a table of inputs for its embedding."""

    def __init__(self, mixer: Mixer, table: Float[Array, "tokens width"]) -> None:
        self.mixer, self.table = mixer, nnx.data(table)

    def init_cache(self, rows: int, length: int) -> Cache:
        return self.mixer.init_cache(rows, length, self.table.dtype)

    def __call__(self, rows: None, context: Context, cache: Cache) -> tuple[Activations, Cache]:
        x = self.table.at[context.tokens].get(out_sharding=sharding.spec("batch time _"))
        return self.mixer(x, context.at(0, {}), cache)[:2]


_advance = jax.jit(advance, static_argnums=3)
_empty = jax.jit(empty_cache, static_argnums=(1, 2))


@jax.jit
def _whole_pass(alone: _Alone, tokens: Int[Array, "B T"]) -> Activations:
    return alone(None, Context.of(0 * tokens, tokens), None)[0]


def check_decoding(declared: Mixer, width: int, length: int) -> None:
    table = np.random.default_rng(0).standard_normal((4 * length, width), np.float32)
    tokens, earlier = np.arange(4 * length, dtype=np.int32).reshape(2, 2, length)

    def built(mesh: Mesh) -> Any:
        return _Alone(materialize.initialize(declared, 0, mesh), cast(Array, table))

    def on(mesh: Mesh) -> np.ndarray:
        with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
            alone = built(mesh)
            blank = _empty(alone, 3 * sharding.shard_count("batch"), length)
            _, used = _decoded(alone, blank, earlier)  # what it leaves in a history must not matter
            return _decoded(alone, used._replace(states=blank.states), tokens)[0]

    with error_context("The mixer fails in decoding"):
        found = on(mesh := sharding.single_device())
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        expected = np.asarray(_whole_pass(built(mesh), tokens))
    assert_close(found, expected, "The mixer decodes differently from a whole pass")
    check_meshes("The mixer's decoding", on, found, ("fsdp", "tensor"))


def _decoded(alone: _Alone, pool: Any, tokens: Int[np.ndarray, "2 T"]) -> tuple[np.ndarray, Any]:
    length, fed, calls = tokens.shape[1], np.zeros(2, np.int32), itertools.cycle(_CALLS)
    rows: list[list[np.ndarray]] = [[], []]
    while (fed < length).any():
        time, offered = next(calls)
        counts = np.minimum(offered, length - fed).astype(np.int32)
        slots = np.where(counts > 0, [1, 0], 3).astype(np.int32)
        piece = np.take_along_axis(tokens, (fed[:, None] + np.arange(time)) % length, 1)
        y, pool = _advance(alone, pool, StepBatch(slots, fed, counts, piece), length)
        for row, outputs, count in zip(rows, np.asarray(y), counts, strict=True):
            row.extend(outputs[:count])
        fed = fed + counts
    return np.array(rows), pool
