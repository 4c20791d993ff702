"""The decay between two tokens of a chunk is split into two factors that cannot overflow.

As in `xla.py`, the chunk is halved repeatedly, and each pair is split at the one pivot between its
tokens. Where g has a lower bound, the finest halvings give way to one step over whole leaves. Sums
of g over spans of tokens are products with a matrix of ones: Mosaic GPU has no cumsum.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.gpu import PER_ROW
from pallas_kernels.common.types import Array, Float, Int, Ref
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_tiles import TILE, Carry, Plan, Tile
from pallas_kernels.kda.xla import FORGET

HALVINGS = TILE.bit_length() - 1
_LOG2_E = math.log2(math.e)
_LEAF_RANGE = 80.0  # factors within exp(+-40) leave float32 ample room for what they multiply

Ranges = tuple[jax.Array, jax.Array]  # for each token, a first token and the one after the last


class Tokens(NamedTuple):
    """The intra-chunk products depend on these inputs, which lie in HBM."""

    q: Float[Array, "BT HK"]
    k: Float[Array, "BT HK"]
    g: Float[Array, "BT HK"] | Float[Array, " HBT"]  # for each channel or for each head
    beta: Float[Array, " HBT"]
    start: Int[Array, " BT"]  # where in its chunk a token's document starts; -1 if earlier


class Halving(NamedTuple):
    """A halving holds the pairs in neighbouring sub-chunks of `size`, split where those meet."""

    size: Int[Array, ""]

    def pairs(self) -> Ranges:
        row = tiles.rows()
        first = row & -self.size
        return first - (row & self.size), first

    def spans(self) -> Ranges:
        """Return the tokens whose decay acts between each token and its pivot."""
        row = tiles.rows()
        pivot = (row & (-2 * self.size)) + self.size
        return jnp.minimum(pivot, row + 1), jnp.maximum(pivot, row + 1)

    def factors(self, sums: Tile) -> tuple[Tile, Tile]:
        factor = jnp.exp2(sums)
        return factor, factor


class Leaves(NamedTuple):
    """Leaves hold the pairs within sub-chunks so short that exp(G_i) exp(-G_j) is safe."""

    size: int
    first: Int[Array, " 64"]  # of each token's leaf, or of its document if that is later
    centre: float  # half the largest -G

    def pairs(self) -> Ranges:
        return self.first, tiles.rows()

    def spans(self) -> Ranges:
        return self.first + 1, tiles.rows() + 1

    def factors(self, sums: Tile) -> tuple[Tile, Tile]:
        exponent = sums + self.centre * _LOG2_E
        return jnp.exp2(exponent), jnp.exp2(-exponent)


Level = Halving | Leaves


def leaf_size(g_min: float | None) -> int:
    """Return the size of a leaf, which is 1 where the bound is too weak to save a step."""
    sizes = () if g_min is None else (64, 32, 16, 8, 4)
    return next((size for size in sizes if (size - 1) * -(g_min or 0) <= _LEAF_RANGE), 1)


def halving(level: Int[Array, ""] | int) -> Halving:
    return Halving(jnp.int32(1) << level)


def over_levels(
    visit: Callable[[Level, Carry], Carry], carry: Carry, start: Int[Array, " 64"], plan: Plan
) -> Carry:
    """Fold `visit` over levels that together hold each pair j < i once."""
    size = leaf_size(plan.g_min)
    if plan.g_min is not None and size > 1:
        first = jnp.maximum(tiles.rows() & -size, start)
        carry = visit(Leaves(size, first, (size - 1) * -plan.g_min / 2), carry)
    return tiles.loop(
        size.bit_length() - 1, HALVINGS, lambda level, x: visit(halving(level), x), carry
    )


def from_start(start: Int[Array, " 64"]) -> Ranges:
    return jnp.maximum(start, 0), tiles.rows() + 1


def to_end() -> Ranges:
    row = tiles.rows()
    return row + 1, row * 0 + TILE


def of_head(ref: Ref, chunk: Array, head: Array, plan: Plan) -> Ref:
    """Return one chunk of an array that has a number for each head and token."""
    return ref.at[tiles.nth(head * (plan.batch * plan.chunks) + chunk)]


def read_log2_decay(
    tokens: Tokens, chunk: Array, head: Array, column: Array, start: Int[Array, " 64"], plan: Plan
) -> Tile:
    """Load a tile of g in base 2. A document's first token forgets everything."""
    if len(tokens.g.shape) == 1:
        g = tiles.per_row(tiles.load_gmem(of_head(tokens.g, chunk, head, plan), PER_ROW))
    else:
        g = tiles.load_gmem(tiles.window(tokens.g, chunk, column))
    forget = jnp.full_like(g, FORGET)
    starts = tiles.per_row(start) == tiles.per_row(tiles.rows())
    return jax.lax.select(starts, forget, jnp.maximum(g, forget)) * _LOG2_E
