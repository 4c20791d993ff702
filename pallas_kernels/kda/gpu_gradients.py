"""The gradients of q, k, g and beta, a block for each chunk, head and 64 key channels.

In the notation of `gpu_states.py`, with dS' the gradient of the state at the chunk's end:

    dQ = dO S^T      dK = -dV S^T      dW = E dS'^T      dAqk = dO E^T      dAkk = -dV E^T

These are then taken back through each factor of the decay. A factor's gradient goes to just the
tokens in its span, so no long sums have to cancel and none crosses into another document. For the
same reason beta's gradient is taken as dV . E / beta, and not from that of w.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Parts, Ref, transpose
from pallas_kernels.kda import gpu_decay as decay
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_decay import Tokens
from pallas_kernels.kda.gpu_tiles import TILE, Plan, Tile, dot, get, keep, put

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Passes(NamedTuple):
    """What the passes over the states have left in HBM."""

    d_out: Parts
    d_v: Parts
    errors: Parts
    states: Parts
    d_states: Parts


class Gradients(NamedTuple):
    q: Parts
    k: Parts
    g: Any  # for a decay per head, a term for each tile of channels
    beta: Any


class _Sums(NamedTuple):
    """The gradients so far, in registers."""

    q: Tile
    k: Tile
    g: Tile


class _Scratch(NamedTuple):
    q: Parts
    k: Parts
    g: Parts
    spans: Parts
    d_pairs: tuple[Parts, Parts]
    work: Passes  # five operands: first these, then each cut's
    barrier: Ref


def gradients(
    tokens: Tokens, passes: Passes, decays: Float[Array, " chunksHK"], plan: Plan
) -> Gradients:
    """No beta may be 0."""
    g_shape = (plan.key_tiles * len(tokens.g),) if tokens.g.ndim == 1 else tokens.g.shape
    d_g, d_beta = (jax.ShapeDtypeStruct(x, jnp.float32) for x in (g_shape, tokens.beta.shape))
    outputs = Gradients(plan.matrix(plan.key_tiles), plan.matrix(plan.key_tiles), d_g, d_beta)
    scratch = _Scratch(
        q=tiles.buffers(plan.parts),
        k=tiles.buffers(plan.parts),
        g=tiles.buffers(plan.parts + 1),
        spans=tiles.buffers(1),
        d_pairs=(tiles.buffers(plan.parts), tiles.buffers(plan.parts)),
        work=Passes(*(tiles.buffers(plan.parts) for _ in passes)),
        barrier=plgpu.Barrier(num_arrivals=len(passes) * plan.parts, num_barriers=1),
    )
    grid = (plan.batch * plan.chunks, plan.heads, plan.key_tiles)
    run = tiles.launch(partial(_kernel, plan), "kda_backward_inputs", grid, outputs, scratch, plan)
    return run(tokens, passes, decays)


def _kernel(
    plan: Plan, position: list[Array], inputs: Any, out: Gradients, scratch: _Scratch
) -> None:
    (chunk, head, index), (tokens, passes, decays) = position, inputs
    column = head * plan.key_tiles + index
    beta = tiles.read_per_row(decay.of_head(tokens.beta, chunk, head, plan))
    start = tiles.read_per_row(tokens.start.at[tiles.nth(chunk)])
    q, k = (tiles.read(tiles.window(x, chunk, column)) for x in (tokens.q, tokens.k))
    put(scratch.g, decay.read_log2_decay(tokens, chunk, head, column, start, plan))
    put(scratch.q, q)
    put(scratch.k, k)

    d_q, d_k, d_w, d_decay, d_log_beta = _sum_over_values(plan, position, passes, scratch)
    d_beta = decay.of_head(out.beta, chunk, head, plan)
    pl.when(index == 0)(lambda: tiles.write(d_beta, d_log_beta / beta))
    whole = decays.at[tiles.nth(chunk * (plan.heads * plan.key_tiles) + column)]
    d_whole, betas = d_decay * tiles.read_per_column(whole), tiles.per_row(beta)
    total = _through_ends(d_q, d_k, d_w, d_whole, betas, scratch)
    total = decay.over_cuts(partial(_through_cut, k.dtype, betas, scratch), total, start, plan)

    put(scratch.q, total.q)
    put(scratch.k, total.k)
    plgpu.commit_smem()
    tiles.send(scratch.q, out.q, chunk, column)
    tiles.send(scratch.k, out.k, chunk, column)
    if len(out.g.shape) == 1:
        tiles.write(decay.of_head(out.g, chunk, column, plan), total.g.sum(1))
    else:
        tiles.write(tiles.window(out.g, chunk, column), total.g)


def _sum_over_values(
    plan: Plan, position: list[Array], passes: Passes, scratch: _Scratch
) -> tuple[Tile, Tile, Tile, Float[Array, " 64"], Float[Array, " 64"]]:
    """dQ, dK, dW, dD and beta dbeta. It leaves dAqk and dAkk in `scratch.d_pairs`."""
    (chunk, head, index), x = position, scratch.work

    def add(tile: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        of_values = head * plan.value_tiles + tile
        columns = 3 * [of_values] + 2 * [of_values * plan.key_tiles + index]
        plgpu.commit_smem()
        for source, column, target in zip(passes, columns, x, strict=True):
            tiles.fetch(source, chunk, column, target, scratch.barrier)
        plgpu.barrier_wait(scratch.barrier)
        terms = (
            (x.d_out, x.states),
            (x.d_v, x.states),
            (x.errors, x.d_states),
            (x.d_out, transpose(x.errors)),
            (x.d_v, transpose(x.errors)),
        )
        products = (dot(term, onto=total) for term, total in zip(terms, sums[:-1], strict=True))
        return *products, sums[-1] + (get(x.states) * get(x.d_states)).sum(0)

    sums = (*(tiles.zeros() for _ in range(5)), hopper.full((TILE,), 0, hopper.PER_COLUMN))
    d_q, d_k, d_w, d_qk, d_kk, d_decay = tiles.loop(0, plan.value_tiles, add, sums)
    put(scratch.d_pairs[0], d_qk * plan.scale)
    put(scratch.d_pairs[1], -d_kk)
    return d_q * plan.scale, -d_k, d_w, d_decay, keep(tiles.diagonal(), d_kk).sum(1)


def _through_ends(
    d_q: Tile, d_k: Tile, d_w: Tile, d_whole: Float[Array, " 64"], beta: Tile, scratch: _Scratch
) -> _Sums:
    """The gradients by way of the states, and of Aqk's diagonal, which has no decay."""
    factor = jnp.exp2(_sum_spans(decay.from_start(), scratch))
    d_q, d_k = d_q * factor, d_k * factor
    d_sums = d_q * get(scratch.q) + d_k * get(scratch.k)
    d_g = _spread(d_sums, tiles.per_column(d_whole), scratch)

    d_w = d_w * jnp.exp2(_sum_spans(decay.to_end(), scratch)) * beta
    d_k += d_w
    d_g = _spread(d_w * get(scratch.k), d_g, scratch)

    d_own = tiles.per_row(keep(tiles.diagonal(), get(scratch.d_pairs[0])).sum(1)) * beta
    return _Sums(d_q + d_own * get(scratch.k), d_k + d_own * get(scratch.q), d_g)


def _through_cut(dtype: Any, beta: Tile, scratch: _Scratch, cut: decay.Cut, total: _Sums) -> _Sums:
    """Add the gradients by way of the pairs of one cut."""
    d_qk, d_kk, q, k, w = scratch.work
    pairs = cut.pairs()
    for source, target in zip(scratch.d_pairs, (d_qk, d_kk), strict=True):
        put(target, keep(pairs, get(source, dtype)))
    of_row, of_column = cut.factors(_sum_spans(cut.spans(), scratch), dtype)
    put(q, get(scratch.q, dtype) * of_row)
    plain_k = get(scratch.k, dtype)
    put(k, plain_k * of_row)
    put(w, (plain_k * beta).astype(dtype) * of_column)
    plgpu.commit_smem()

    # Within a leaf, rows and columns cancel in dg, but only if both use the rounded operands.
    product = dot((transpose(d_qk), q), (transpose(d_kk), k))
    d_sums, d_k = cut.column_sign * product * get(w), total.k + product * of_column * beta
    product = dot((d_kk, w))
    d_sums, d_k = d_sums + product * get(k), d_k + product * of_row
    product = dot((d_qk, w))
    d_sums, d_q = d_sums + product * get(q), total.q + product * of_row
    return _Sums(d_q, d_k, _spread(d_sums, total.g, scratch))


def _sum_spans(spans: tiles.Mask, scratch: _Scratch) -> Tile:
    ones = decay.ones_on(spans)
    put(scratch.spans, ones)
    return dot((ones, scratch.g))


def _spread(d_sums: Tile, d_g: Tile, scratch: _Scratch) -> Tile:
    """Add the gradient of the latest `_sum_spans` to that of g."""
    shared = scratch.work[0][0], scratch.work[1][0]
    put(shared, d_sums)
    plgpu.commit_smem()
    return dot((transpose(scratch.spans), shared), onto=d_g)
