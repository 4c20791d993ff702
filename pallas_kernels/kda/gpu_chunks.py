"""The intra-chunk kernel does the work that needs no state, for all chunks in parallel.

With w = beta k the key that writes, and D_ij the decay from token j to token i:

    Aqk_ij = q_i . (D_ij w_j) for j <= i        Akk_ij = k_i . (D_ij w_j) for j < i
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gpu
from pallas_kernels.common.gpu import PER_COLUMN, PER_ROW, Parts, dot, transpose
from pallas_kernels.common.types import Array, Float, Ref
from pallas_kernels.kda import gpu_decay as decay
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_decay import Tokens
from pallas_kernels.kda.gpu_tiles import TILE, Plan, Tile, masked, split, store_smem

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
        start = tiles.load_gmem(tokens.start.at[tiles.nth(chunk)], PER_ROW)
        q, k = (tiles.load_gmem(tiles.window(x, chunk, column)) for x in (tokens.q, tokens.k))
        g = decay.read_log2_decay(tokens, chunk, head, column, start, plan)
        store_smem(scratch.g, g)
        plgpu.commit_smem()
        whole: Ref = out.decay.at[tiles.nth(chunk * (plan.heads * plan.key_tiles) + column)]
        whole[...] = jnp.exp2(g.sum(0))
        pairs, own = carry[0], carry[1] + (q.astype(jnp.float32) * k).sum(1)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        factor = jnp.exp2(sums_over(decay.from_start(start)))
        store_smem(scratch.q, q * factor * plan.scale)
        store_smem(scratch.k, k * factor)
        factor = jnp.exp2(sums_over(decay.to_end()))
        store_smem(scratch.w, k * factor * tiles.per_row(tiles.load_gmem(beta, PER_ROW)))
        plgpu.commit_smem()
        for source, target in ((scratch.q, out.q), (scratch.k, out.k), (scratch.w, out.w)):
            tiles.copy_to_gmem(source, target, chunk, column)

        def add_level(level: decay.Level, pairs: Pairs) -> Pairs:
            of_row, of_column = (x.astype(k.dtype) for x in level.factors(sums_over(level.spans())))
            right = scratch.operand[: plan.parts]
            store_smem(right, k * of_column)
            plgpu.commit_smem()
            separated = tiles.between(*level.pairs())
            return [
                total + masked(separated, dot((split(x * of_row, plan.parts), transpose(right))))
                for total, x in zip(pairs, (q, k), strict=True)
            ]

        return decay.over_levels(add_level, pairs, start, plan), own

    nothing = [tiles.zeros(), tiles.zeros()], gpu.full((TILE,), 0, PER_ROW)
    (a_qk, a_kk), own = tiles.loop(0, plan.key_tiles, add_channels, nothing)
    betas = tiles.per_column(tiles.load_gmem(beta, PER_COLUMN))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    a_qk += masked(tiles.diagonal(), tiles.per_row(own))
    store_smem(scratch.q, a_qk * betas * plan.scale)
    inverse = scratch.operand[: len(out.inverse)]
    store_smem(inverse, _invert(a_kk * betas, scratch.g[:2], scratch.operand))
    plgpu.commit_smem()
    tiles.copy_to_gmem(scratch.q, out.a_qk, chunk, head)
    tiles.copy_to_gmem(inverse, out.inverse, chunk, head)


def _invert(lower: Tile, shared_lower: Parts, shared_inverse: Parts) -> Tile:
    """Return (I + lower)^-1, by doubling the solved diagonal blocks.

    Repeated keys make these sums cancel, so they take two parts even for bfloat16 inputs.
    """

    def separated_by(depth: Array | int) -> tiles.Mask:
        return tiles.between(*decay.halving(depth).pairs())

    def double(depth: Array, inverse: Tile) -> Tile:
        parts = split(inverse, 2)
        store_smem(shared_inverse, parts)
        plgpu.commit_smem()
        corner = masked(separated_by(depth), dot((parts, shared_lower)))
        return dot((split(-corner, 2), shared_inverse), onto=inverse)

    store_smem(shared_lower, lower)
    finest = masked(tiles.diagonal(), tiles.zeros() + 1) - masked(separated_by(0), lower)
    return tiles.loop(1, decay.HALVINGS, double, finest)
