"""The work inside each chunk that needs no state, for all chunks at once.

With w = beta k the key that writes, and D_ij the decay from token j to token i:

    Aqk_ij = q_i . (D_ij w_j) for j <= i        Akk_ij = k_i . (D_ij w_j) for j < i
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Parts, transpose
from pallas_kernels.kda import gpu_decay as decay
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_decay import Tokens
from pallas_kernels.kda.gpu_tiles import TILE, Plan, Tile, dot, keep, put, split

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Pairs = list[Tile]  # Aqk and Akk below the diagonal, without beta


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
    q: Parts
    k: Parts
    w: Parts


def prepare(tokens: Tokens, plan: Plan, name: str, inverse_parts: int) -> Chunks:
    grid = (plan.batch * plan.chunks, plan.heads)
    keys = plan.matrix(plan.key_tiles)
    decays: Any = jax.ShapeDtypeStruct((grid[0] * plan.heads * plan.key_tiles * TILE,), jnp.float32)
    scratch = _Scratch(
        g=tiles.buffers(plan.parts + 1),
        operand=tiles.buffers(2),
        q=tiles.buffers(plan.parts),
        k=tiles.buffers(plan.parts),
        w=tiles.buffers(plan.parts),
    )
    outputs = Chunks(keys, keys, keys, plan.matrix(1), plan.matrix(1, inverse_parts), decays)
    return tiles.launch(partial(_kernel, plan), name, grid, outputs, scratch, plan)(tokens)


def _kernel(
    plan: Plan, position: list[Array], inputs: tuple[Tokens], out: Chunks, scratch: _Scratch
) -> None:
    (chunk, head), (tokens,) = position, inputs
    beta = decay.of_head(tokens.beta, chunk, head, plan)

    def sums_over(spans: decay.Ranges) -> Tile:
        return dot(([tiles.ones_between(*spans)], scratch.g))

    def add_channels(index: Array, carry: tuple[Pairs, Array]) -> tuple[Pairs, Array]:
        column = head * plan.key_tiles + index
        start = tiles.read_per_row(tokens.start.at[tiles.nth(chunk)])
        q, k = (tiles.read(tiles.window(x, chunk, column)) for x in (tokens.q, tokens.k))
        g = decay.read_log2_decay(tokens, chunk, head, column, start, plan)
        put(scratch.g, g)
        plgpu.commit_smem()
        whole = out.decay.at[tiles.nth(chunk * (plan.heads * plan.key_tiles) + column)]
        tiles.write(whole, jnp.exp2(g.sum(0)))
        pairs, own = carry[0], carry[1] + (q.astype(jnp.float32) * k).sum(1)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        factor = jnp.exp2(sums_over(decay.from_start(start)))
        put(scratch.q, q * factor * plan.scale)
        put(scratch.k, k * factor)
        factor = jnp.exp2(sums_over(decay.to_end()))
        put(scratch.w, k * factor * tiles.per_row(tiles.read_per_row(beta)))
        plgpu.commit_smem()
        for source, target in ((scratch.q, out.q), (scratch.k, out.k), (scratch.w, out.w)):
            tiles.send(source, target, chunk, column)

        def add_cut(cut: decay.Cut, pairs: Pairs) -> Pairs:
            of_row, of_column = (x.astype(k.dtype) for x in cut.factors(sums_over(cut.spans())))
            right = scratch.operand[: plan.parts]
            put(right, k * of_column)
            plgpu.commit_smem()
            parted = tiles.between(*cut.pairs())
            return [
                total + keep(parted, dot((split(x * of_row, plan.parts), transpose(right))))
                for total, x in zip(pairs, (q, k), strict=True)
            ]

        return decay.over_cuts(add_cut, pairs, start, plan), own

    nothing = [tiles.zeros(), tiles.zeros()], hopper.full((TILE,), 0, hopper.PER_ROW)
    (a_qk, a_kk), own = tiles.loop(0, plan.key_tiles, add_channels, nothing)
    betas = tiles.per_column(tiles.read_per_column(beta))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    put(scratch.q, (a_qk + keep(tiles.diagonal(), tiles.per_row(own))) * betas * plan.scale)
    inverse = scratch.operand[: len(out.inverse)]
    put(inverse, _invert(a_kk * betas, scratch.g[:2], scratch.operand))
    plgpu.commit_smem()
    tiles.send(scratch.q, out.a_qk, chunk, head)
    tiles.send(inverse, out.inverse, chunk, head)


def _invert(lower: Tile, shared_lower: Parts, shared_inverse: Parts) -> Tile:
    """(I + lower)^-1 by doubling the solved diagonal blocks.

    Repeated keys make these sums cancel, so they take two parts even for bfloat16 inputs.
    """

    def parted_by(level: Array | int) -> tiles.Mask:
        return tiles.between(*decay.halving(level).pairs())

    def double(level: Array, inverse: Tile) -> Tile:
        parts = split(inverse, 2)
        put(shared_inverse, parts)
        plgpu.commit_smem()
        corner = keep(parted_by(level), dot((parts, shared_lower)))
        return dot((split(-corner, 2), shared_inverse), onto=inverse)

    put(shared_lower, lower)
    finest = keep(tiles.diagonal(), tiles.zeros() + 1) - keep(parted_by(0), lower)
    return tiles.loop(1, decay.HALVINGS, double, finest)
