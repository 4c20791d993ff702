"""The work inside each chunk that needs no state, for all chunks at once.

With w = beta k the key that writes, and D_ij the decay from token j to token i:

    Aqk_ij = q_i . (D_ij w_j) for j <= i        Akk_ij = k_i . (D_ij w_j) for j < i
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import Parts, split, transpose
from pallas_kernels.kda import gpu_decay as decay
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_decay import Tokens
from pallas_kernels.kda.gpu_tiles import TILE, Plan, Tile, dot, keep, put

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Chunks(NamedTuple):
    q: Parts  # scaled, and decayed from the chunk's start
    k: Parts  # decayed from the chunk's start
    w: Parts  # decayed to the chunk's end
    a_qk: Parts
    inverse: Parts  # of I + Akk
    decay: Float[Array, " chunksHK"]  # over the whole chunk


class _Scratch(NamedTuple):
    g: Parts
    operand: Parts
    outgoing: tuple[Parts, Parts, Parts]


def prepare(tokens: Tokens, plan: Plan, name: str) -> Chunks:
    grid = (plan.batch * plan.chunks, plan.heads)
    keys, pairs = plan.matrix(plan.key_tiles), plan.matrix(1)
    decays = jax.ShapeDtypeStruct((grid[0] * plan.heads * plan.key_tiles * TILE,), jnp.float32)
    scratch = _Scratch(
        g=tiles.buffers(plan.parts + 1),
        operand=tiles.buffers(2),
        outgoing=(tiles.buffers(plan.parts), tiles.buffers(plan.parts), tiles.buffers(plan.parts)),
    )
    outputs = Chunks(keys, keys, keys, pairs, pairs, decays)
    return tiles.launch(partial(_kernel, plan), name, grid, outputs, scratch, plan)(tokens)


def _kernel(
    plan: Plan, position: list[Array], inputs: tuple[Tokens], out: Chunks, scratch: _Scratch
) -> None:
    (chunk, head), (tokens,) = position, inputs
    beta = tiles.per_row(tiles.read_per_row(decay.of_head(tokens.beta, chunk, head, plan)))
    start = tiles.read_per_row(tokens.start.at[tiles.nth(chunk)])

    def add_channels(index: Array, pairs: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        column = head * plan.key_tiles + index
        q, k = (tiles.read(tiles.window(x, chunk, column)) for x in (tokens.q, tokens.k))
        g = decay.read_log2_decay(tokens, chunk, head, column, start, plan)
        put(scratch.g, g)
        plgpu.commit_smem()
        whole = out.decay.at[tiles.nth(chunk * (plan.heads * plan.key_tiles) + column)]
        tiles.write(whole, jnp.exp2(g.sum(0)))
        w = (k * beta).astype(k.dtype)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        factor = jnp.exp2(dot((decay.ones_on(decay.from_start()), scratch.g)))
        put(scratch.outgoing[0], q * factor * plan.scale)
        put(scratch.outgoing[1], k * factor)
        factor = jnp.exp2(dot((decay.ones_on(decay.to_end()), scratch.g)))
        put(scratch.outgoing[2], w * factor)
        plgpu.commit_smem()
        for source, target in zip(scratch.outgoing, (out.q, out.k, out.w), strict=True):
            tiles.send(source, target, chunk, column)

        def add_cut(cut: decay.Cut, pairs: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
            of_row, of_column = cut.factors(dot((decay.ones_on(cut.spans()), scratch.g)), k.dtype)
            right = scratch.operand[: plan.parts]
            put(right, w * of_column)
            plgpu.commit_smem()
            lefts = [split(x * of_row, plan.parts) for x in (q, k)]
            a_qk, a_kk = (
                total + keep(cut.pairs(), dot((left, transpose(right))))
                for total, left in zip(pairs, lefts, strict=True)
            )
            return a_qk, a_kk

        a_qk = pairs[0] + keep(tiles.diagonal(), tiles.per_row((q.astype(jnp.float32) * w).sum(1)))
        return decay.over_cuts(add_cut, (a_qk, pairs[1]), start, plan)

    a_qk, a_kk = tiles.loop(0, plan.key_tiles, add_channels, (tiles.zeros(), tiles.zeros()))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    put(scratch.outgoing[0], a_qk * plan.scale)
    put(scratch.outgoing[1], _invert(a_kk, scratch.g[:2], scratch.operand))
    plgpu.commit_smem()
    tiles.send(scratch.outgoing[0], out.a_qk, chunk, head)
    tiles.send(scratch.outgoing[1], out.inverse, chunk, head)


def _invert(lower: Tile, shared_lower: Parts, shared_inverse: Parts) -> Tile:
    """(I + lower)^-1 by doubling the solved diagonal blocks.

    Repeated keys make these sums cancel, so they take two parts even for bfloat16 inputs.
    """

    def double(level: Array, inverse: Tile) -> Tile:
        parts = split(inverse, 2)
        put(shared_inverse, parts)
        plgpu.commit_smem()
        corner = keep(decay.halving(level).pairs(), dot((parts, shared_lower)))
        return dot((split(-corner, 2), shared_inverse), onto=inverse)

    put(shared_lower, lower)
    finest = keep(tiles.diagonal(), tiles.zeros() + 1) - keep(decay.halving(0).pairs(), lower)
    return tiles.loop(1, decay.HALVINGS, double, finest)
