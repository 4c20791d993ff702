"""The decay between two tokens of a chunk, as a factor for each token that cannot overflow.

As in `xla.py`, the chunk is halved again and again, and each pair is split at the one cut that
parts it. Where g has a lower bound, the finest halvings give way to one step over whole leaves.
Sums of g over spans of tokens are products with a matrix of ones: Mosaic GPU has no cumsum.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import Ref
from pallas_kernels.kda import gpu_tiles as tiles
from pallas_kernels.kda.gpu_tiles import TILE, Carry, Plan, Tile

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

HALVINGS = TILE.bit_length() - 1
_LOG2_E = math.log2(math.e)
_FORGET = -1e4  # exp gives exactly 0 here, and unlike minus infinity it survives a product with 0
_LEAF_RANGE = 80.0  # factors within exp(+-40) leave float32 ample room for what they multiply

Ranges = tuple[jax.Array, jax.Array]  # for each token, a first token and the one after the last


class Tokens(NamedTuple):
    """The inputs that the pairs depend on, in HBM."""

    q: Float[Array, "BT HK"]
    k: Float[Array, "BT HK"]
    g: Float[Array, "BT HK"] | Float[Array, " HBT"]  # for each channel or for each head
    beta: Float[Array, " HBT"]
    start: Int[Array, " BT"]  # where in its chunk a token's document starts; -1 if earlier


class Halving(NamedTuple):
    """The pairs that lie in neighbouring runs of `size` tokens, split where those meet."""

    size: Int[Array, ""]

    def pairs(self) -> Ranges:
        row = tiles.rows()
        first = row & -self.size
        return first - (row & self.size), first

    def spans(self) -> Ranges:
        """The tokens whose decay acts between each token and its cut."""
        row = tiles.rows()
        cut = (row & (-2 * self.size)) + self.size
        return jnp.minimum(cut, row + 1), jnp.maximum(cut, row + 1)

    def factors(self, sums: Tile) -> tuple[Tile, Tile]:
        factor = jnp.exp2(sums)
        return factor, factor


class Leaves(NamedTuple):
    """The pairs within a run of tokens so short that exp(G_i) exp(-G_j) is safe."""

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


Cut = Halving | Leaves


def leaf_size(g_min: float | None) -> int:
    """1 where the bound is too weak to save a step."""
    sizes = () if g_min is None else (64, 32, 16, 8, 4)
    return next((size for size in sizes if (size - 1) * -(g_min or 0) <= _LEAF_RANGE), 1)


def halving(level: Int[Array, ""] | int) -> Halving:
    return Halving(jnp.int32(1) << level)


def over_cuts(
    visit: Callable[[Cut, Carry], Carry], carry: Carry, start: Int[Array, " 64"], plan: Plan
) -> Carry:
    """Fold `visit` over cuts that hold each pair j < i once."""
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
    """One chunk of an array that has a number for each head and token."""
    return ref.at[tiles.nth(head * (plan.batch * plan.chunks) + chunk)]


def read_log2_decay(
    tokens: Tokens, chunk: Array, head: Array, column: Array, start: Int[Array, " 64"], plan: Plan
) -> Tile:
    """A tile of g in base 2. A document's first token forgets everything."""
    if len(tokens.g.shape) == 1:
        g = tiles.per_row(tiles.read_per_row(of_head(tokens.g, chunk, head, plan)))
    else:
        g = tiles.read(tiles.window(tokens.g, chunk, column))
    forget = jnp.full_like(g, _FORGET)
    starts = tiles.per_row(start) == tiles.per_row(tiles.rows())
    return jax.lax.select(starts, forget, jnp.maximum(g, forget)) * _LOG2_E
