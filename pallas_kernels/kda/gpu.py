"""The Hopper back end is chunkwise KDA in Mosaic GPU.

Forward, `gpu_chunks` does the intra-chunk work in parallel and `gpu_states` scans over the chunks.
Only the inputs are saved. Backward, both run again to give one state for each chunk, a reverse scan
gives the states' gradients, and `gpu_gradients` finishes all chunks in parallel.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common import gpu
from pallas_kernels.common.blocks import pad, with_vjp
from pallas_kernels.common.types import Array, Float, Int, Interpret
from pallas_kernels.kda import gpu_chunks, gpu_gradients, gpu_states
from pallas_kernels.kda.gpu_decay import Tokens
from pallas_kernels.kda.gpu_states import States
from pallas_kernels.kda.gpu_tiles import TILE, Plan

_MAX_KEY_DIM = 256  # wgmma's columns
_TINY = 2.0**-40  # stands in for a beta of 0, by which the backward pass would divide


class Tiles(NamedTuple):
    stages: int = 2  # of the scans' pipelines, where shared memory allows


CANDIDATES = (Tiles(), Tiles(stages=3), Tiles(stages=1))


def unsupported(q: Array, k: Array, v: Array, *_: Array | None) -> str | None:
    key_dim, parts = k.shape[-1], gpu.count_parts(v.dtype)
    if key_dim > _MAX_KEY_DIM or not gpu_states.fits(pl.cdiv(key_dim, TILE), parts):
        return f"keys of size {key_dim} in {v.dtype} do not fit in shared memory"
    return None


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H #K"],
    beta: Float[Array, "B T H"],
    state: Float[Array, "B H K V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    g_min: float | None,
    tiles: Tiles,
    interpret: Interpret,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    batch, length, heads, key_dim = k.shape
    value_dim = v.shape[-1]
    sizes = batch, pl.cdiv(length, TILE), heads, pl.cdiv(key_dim, TILE), pl.cdiv(value_dim, TILE)
    plan = Plan(*sizes, gpu.count_parts(v.dtype), scale, g_min, tiles.stages, interpret)

    # Padding neither decays nor writes, so it leaves the state as it is.
    def matrix(x: Float[Array, "B T H D"]) -> Float[Array, "BT HD"]:
        return pad(x, TILE, 1, TILE).reshape(batch * plan.chunks * TILE, -1)

    def by_head(x: Float[Array, "B T H"]) -> Float[Array, " HBT"]:
        return pad(x, TILE, 1).transpose(2, 0, 1).ravel()

    g = by_head(g[..., 0]) if g.shape[-1] == 1 else matrix(g)
    tokens = Tokens(matrix(q), matrix(k), g, by_head(beta), _starts(segment_ids, plan))
    state = pad(state, TILE, TILE).reshape(batch, heads, -1, plan.value_tiles, TILE)
    state = state.transpose(0, 4, 1, 3, 2)
    out, final = _kda(plan, tokens, matrix(v), state.reshape(batch * TILE, -1))
    out = out.reshape(batch, plan.chunks * TILE, heads, -1)
    final = final.reshape(state.shape).transpose(0, 2, 4, 3, 1)
    final = final.reshape(batch, heads, plan.key_tiles * TILE, -1)
    return out[:, :length, :, :value_dim], final[:, :, :key_dim, :value_dim]


def _starts(segment_ids: Int[Array, "B T"] | None, plan: Plan) -> Int[Array, " BT"]:
    if segment_ids is None:
        return jnp.full(plan.batch * plan.chunks * TILE, -1, jnp.int32)
    changes = jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
    starts = jnp.where(pad(changes, TILE).reshape(-1, TILE), jnp.arange(TILE, dtype=jnp.int32), -1)
    return jax.lax.cummax(starts, axis=1).ravel()


@partial(jax.jit, static_argnums=0)  # so that layers share one trace and one lowering
def _outputs(plan: Plan, tokens: Tokens, v: Array, state: States) -> tuple[Array, States]:
    chunks = gpu_chunks.prepare(tokens, plan, "kda_forward_chunks", inverse_parts=plan.parts)
    state, (out,) = gpu_states.outputs(chunks, list(gpu.stack_parts(v)), state, plan)
    return gpu.join(out).astype(v.dtype), state


@partial(jax.jit, static_argnums=0)
def _backward(
    plan: Plan, inputs: tuple[Tokens, Array, States], cotangents: tuple[Array, States]
) -> tuple[Tokens, Array, States]:
    # Without the barrier XLA would be free to recompute early, and to hold the results till now.
    (tokens, v, state), (d_out, d_final) = jax.lax.optimization_barrier((inputs, cotangents))
    tokens = tokens._replace(beta=jnp.where(abs(tokens.beta) < _TINY, _TINY, tokens.beta))
    d_parts = list(gpu.stack_parts(d_out))
    chunks = gpu_chunks.prepare(tokens, plan, "kda_backward_chunks", inverse_parts=2)
    states, errors = gpu_states.history(chunks, list(gpu.stack_parts(v)), state, plan)
    d_state, (d_states, d_values) = gpu_states.gradients(chunks, d_parts, d_final, plan)
    passes = gpu_gradients.Passes(d_parts, d_values, errors, states, d_states)
    *d_qk, d_g, d_beta = gpu_gradients.gradients(tokens, passes, chunks.decay, plan)
    if d_g.ndim == 1:
        d_g = d_g.reshape(plan.heads, plan.key_tiles, -1).sum(1).ravel()
    d_q, d_k, d_v = (gpu.join(x).astype(v.dtype) for x in (*d_qk, d_values))
    d_start: Any = None
    return Tokens(d_q, d_k, d_g, d_beta, d_start), d_v, d_state


_kda = with_vjp(lambda plan, *inputs: (_outputs(plan, *inputs), inputs), _backward, static=(0,))
