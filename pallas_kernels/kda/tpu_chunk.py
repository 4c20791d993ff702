"""The TPU kernels compute one chunk of KDA for a few heads, and its gradient, as follows.

With w = beta k, a state S, and q, k and w decayed from the chunk's start or to its end:

    (I + KW) U = V - K S        U holds each token's error
    O = Q S + QW U              S' = D_chunk S + W^T U

The state is held transposed, so that a decay runs along its rows as it does along a key's.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.common.tpu import LANES
from pallas_kernels.common.types import Array, Float
from pallas_kernels.kda import tpu_pairs
from pallas_kernels.kda.tpu_pairs import (
    CHUNK,
    VREG_ROWS,
    Positions,
    Rows,
    Square,
    halves,
    index,
    product,
)

Values = Float[Array, "H CHUNK V"]
State = Float[Array, "H V K"]


class Chunk(NamedTuple):
    q: Rows
    k: Rows
    v: Values
    g: Rows
    beta: Rows  # the same in every channel; its gradient is the sum of the channels


def advance(
    chunk: Chunk, state: State, positions: Positions, dtype: Any, g_min: float | None, block: int
) -> tuple[Values, State, Callable[[Values, State], tuple[Chunk, State]]]:
    """Return the outputs, the next state and their VJP. Products take operands of `dtype`."""
    q, k, v, g, beta = chunk
    w = beta * k
    subs, undo_decay = tpu_pairs.decay(q, k, w, g, positions, dtype, g_min)
    decayed = subs[CHUNK]
    kept = jnp.exp(decayed.total[:, :1])
    diagonal = index(-2) == index(-1)
    qw = jnp.where(diagonal, jnp.sum(q * w, -1, keepdims=True), decayed.qw)
    readers = jnp.concatenate([decayed.q, decayed.k], 1)
    read, recalled = halves(product(readers, state, dtype, (1, 1)))
    inverse = _invert(subs, dtype, block)
    error = product(inverse, v - recalled, dtype)
    out = read + product(qw, error, dtype)
    following = kept * state + product(error, decayed.w, dtype, (0, 0))

    def pull_back(d_out: Values, d_following: State) -> tuple[Chunk, State]:
        d_error = product(qw, d_out, dtype, (0, 0)) + product(decayed.w, d_following, dtype, (1, 1))
        dv = product(inverse, d_error, dtype, (0, 0))
        if dtype != jnp.float32:
            # With repeated keys this solve takes differences of long sums, so refine it once.
            dv = dv.astype(dtype)
            residual = d_error - dv - product(decayed.kw, dv, dtype, (0, 0))
            dv += product(inverse, residual, dtype, (0, 0))
        d_read = jnp.concatenate([d_out, -dv], 1)
        d_qw, d_kw = halves(product(d_read, error, dtype, (1, 1)))
        dq, dk = halves(product(d_read, state, dtype))
        dw = product(error, d_following, dtype)
        from_start, to_end = dq * decayed.q + dk * decayed.k, dw * decayed.w
        dq, dk, dw, dg = undo_decay(
            tpu_pairs.Gradient(dq, dk, dw, from_start, to_end, jnp.zeros_like(g), d_qw, d_kw)
        )
        d_diagonal = jnp.sum(jnp.where(diagonal, d_qw, 0.0), -1, keepdims=True)
        dw += d_diagonal * q
        dg += kept * jnp.sum(state * d_following, 1, keepdims=True)
        d_state = kept * d_following + product(d_read, readers, dtype, (0, 0))
        # w . dw equals error . dv, in which less cancels, so that is used where beta can divide it.
        strength = beta[..., :LANES]
        d_beta = jnp.where(strength > 1e-6, _fold(error * dv) / strength, _fold(dw * k))
        return Chunk(dq + d_diagonal * w, dk + dw * beta, dv, dg, d_beta), d_state

    return out, following, pull_back


def _fold(x: Float[Array, "H CHUNK _"]) -> Float[Array, "H CHUNK LANES"]:
    """Reduce to one lane width of channels that have the same sum."""
    return reduce(jnp.add, jnp.split(x, x.shape[-1] // LANES, -1))


def _invert(subs: dict[int, tpu_pairs.SubChunks], dtype: Any, block: int) -> Square:
    """Return (I + KW)^-1, in a way that stays stable for repeated keys.

    The diagonal blocks lie side by side, so that they fill whole registers. Those of `block` rows
    are solved by substitution, and then doubled: [[A, 0], [-B KW A, B]] from inverses A and B.
    Each step reads the smallest sub-chunks that hold its pairs, so it need not wait for others.
    """
    inverse, size = _substitute(_side_by_side(subs[block].kw, block, below=0)), block
    while size < CHUNK:
        earlier = index(-1, size) & size == 0
        across = index(-2) // size - index(-1) // size
        between = _side_by_side(subs[2 * size].kw, size, below=1)
        half = product(between, _spread(inverse, across == 0), dtype)
        corner = product(jnp.where(earlier, 0.0, inverse), _spread(half, across == 1), dtype)
        rows = [jnp.where(earlier, inverse, 0.0), jnp.where(earlier, -corner, inverse)]
        inverse, size = jnp.concatenate(rows, 1), 2 * size
    return inverse


def _substitute(lower: Float[Array, "H block CHUNK"]) -> Float[Array, "H block CHUNK"]:
    """Run forward substitution in all blocks at once, dropping vector registers once solved."""
    heads, block, _ = lower.shape
    rest = jnp.where(index(-1, block) % block == index(-2, block), 1.0, jnp.zeros_like(lower))
    solved = []
    for first in range(0, block, VREG_ROWS):
        todo = lower[:, first:].reshape(-1, CHUNK)
        starts = index(-1, len(todo))[0] // block * block
        for row in range(min(VREG_ROWS, block - 1 - first)):
            column = jnp.take_along_axis(todo, starts + first + row, 1, mode="promise_in_bounds")
            rest -= column.reshape(heads, -1, CHUNK) * rest[:, row : row + 1]
        solved.append(rest[:, :VREG_ROWS])
        if first + VREG_ROWS < block:
            rest = rest[:, VREG_ROWS:]
    return jnp.concatenate(solved, 1)


def _side_by_side(square: Square, size: int, below: int) -> Float[Array, "H size CHUNK"]:
    """Pack the diagonal blocks, or every other block just `below` them, in their own columns."""
    column = index(-1, size) // size
    packed = jnp.zeros_like(square[:, :size])
    for n in range(0, CHUNK // size, below + 1):
        packed = jnp.where(column == n, square[:, (n + below) * size :][:, :size], packed)
    return packed


def _spread(packed: Float[Array, "H size CHUNK"], where: Array) -> Square:
    """Undo `_side_by_side`, putting the blocks `where` they belong."""
    return jnp.where(where, jnp.concatenate([packed] * (CHUNK // packed.shape[1]), 1), 0.0)
