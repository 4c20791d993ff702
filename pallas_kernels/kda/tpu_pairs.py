"""The TPU kernels find the decay between every two tokens of a chunk, and its gradient, here.

As in `xla.py`, each pair of tokens is separated by one halving of the chunk, where its decay splits
into two factors of at most 1. Here sub-chunks are joined from the finest up, by multiplying one's
rows with the other's total decay. The gradient goes back down. A token's decay gets only terms that
hold it, so nothing cancels and nothing crosses into another document.

Every array has the heads first. Each step returns its result and its VJP, for the backward kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common import tpu
from pallas_kernels.common.types import Array, Float, Int

Rows = Float[Array, "H CHUNK K"]
Square = Float[Array, "H CHUNK CHUNK"]
Positions = Int[Array, "1 CHUNK K"]  # how many tokens of its document come before each token
ToTokens = Callable[["Gradient"], tuple[Rows, Rows, Rows, Rows]]

CHUNK = tpu.LANES
VREG_ROWS = 8  # in float32

_RUN = 16  # tokens that a bounded decay need not halve
_RANGE = 80  # exp(-80) is still a normal float32
_CENTRE = 2.0**58  # about exp(_RANGE / 2), which leaves both factors room for what they multiply


class SubChunks(NamedTuple):
    """Sub-chunks are equal slices of a chunk, each computed as if it stood alone."""

    q: Rows  # decayed from the start of the sub-chunk
    k: Rows  # likewise
    w: Rows  # beta k, decayed to the end of the sub-chunk
    total: Rows  # the sub-chunk's log decay, in each of its rows
    qw: Square  # q_i . (D_ij w_j) for j < i in one sub-chunk
    kw: Square  # likewise


class Gradient(NamedTuple):
    """This is the gradient of `SubChunks`, and of the log decays in them."""

    q: Rows
    k: Rows
    w: Rows
    from_start: Rows  # of the log decay in each row of q and k
    to_end: Rows  # of the log decay in each row of w
    total: Rows  # of each row's own copy
    qw: Square
    kw: Square


def product(a: Array, b: Array, dtype: Any, over: tuple[int, int] = (1, 0)) -> Array:
    """Apply `tpu.dot` to each head, with the operands rounded to `dtype`."""
    return jax.vmap(partial(tpu.dot, over=over))(a.astype(dtype), b.astype(dtype))


def index(axis: int, rows: int = CHUNK, columns: int = CHUNK) -> Int[Array, "1 rows columns"]:
    """Return the index of each entry's row (-2) or column (-1)."""
    return jax.lax.broadcasted_iota(jnp.int32, (1, rows, columns), axis % 3)


def decay(
    q: Rows, k: Rows, w: Rows, g: Rows, positions: Positions, dtype: Any, g_min: float | None
) -> tuple[dict[int, SubChunks], ToTokens]:
    """Return the sub-chunks by size, and the VJP from the whole chunk to q, k, w and g."""
    if g_min is not None and g_min * _RUN >= -_RANGE:
        size, (subs, to_tokens) = _RUN, _runs(q, k, w, g, positions, dtype)
    else:
        size, (subs, to_tokens) = 1, _tokens(q, k, w, g, positions)
    by_size, splits = {size: subs}, []
    while size < CHUNK:
        by_size[2 * size], split = _join(by_size[size], size, dtype)
        splits.append(split)
        size *= 2

    def pull_back(d: Gradient) -> tuple[Rows, Rows, Rows, Rows]:
        for split in reversed(splits):
            d = split(d)
        return to_tokens(d)

    return by_size, pull_back


def _tokens(q: Rows, k: Rows, w: Rows, g: Rows, positions: Positions) -> tuple[SubChunks, ToTokens]:
    """Return sub-chunks of one token."""
    g = jnp.where(positions == 0, -jnp.inf, g)
    kept = jnp.exp(g)
    no_pairs = jnp.zeros((len(q), CHUNK, CHUNK), jnp.float32)

    def pull_back(d: Gradient) -> tuple[Rows, Rows, Rows, Rows]:
        return d.q * kept, d.k * kept, d.w, d.from_start + d.total

    return SubChunks(q * kept, k * kept, w, g, no_pairs, no_pairs), pull_back


def _runs(
    q: Rows, k: Rows, w: Rows, g: Rows, positions: Positions, dtype: Any
) -> tuple[SubChunks, ToTokens]:
    """Return sub-chunks of `_RUN` tokens, for a decay so bounded that exp(-G) stays in range."""
    place = index(-2, columns=g.shape[-1]) % _RUN
    behind = jnp.minimum(
        place, positions
    )  # the tokens before this one, in its run and its document
    unbroken = positions > place
    reaches_end = _last(behind) >= _RUN - 1 - place
    steps = [2**n for n in range(_RUN.bit_length() - 1)]

    sums = jnp.where(positions == 0, 0.0, g)
    for step in steps:
        sums += jnp.where(behind >= step, pltpu.roll(sums, step, 1), 0.0)
    kept = jnp.exp(sums)
    down, up = kept * _CENTRE, jnp.exp(-sums) / _CENTRE
    from_start = jnp.where(unbroken, kept, 0.0)
    to_end = jnp.where(reaches_end, up * _last(down), 0.0)
    total = _last(jnp.where(unbroken, sums, -jnp.inf))

    distance = index(-2) - index(-1)
    paired = (distance > 0) & (distance <= behind[..., :CHUNK])
    readers, writers = jnp.concatenate([q * down, k * down], 1), w * up
    qw, kw = (jnp.where(paired, x, 0.0) for x in halves(product(readers, writers, dtype, (1, 1))))

    def pull_back(d: Gradient) -> tuple[Rows, Rows, Rows, Rows]:
        d_pairs = jnp.concatenate([jnp.where(paired, x, 0.0) for x in (d.qw, d.kw)], 1)
        d_readers = product(d_pairs, writers, dtype)
        d_writers = product(d_pairs, readers, dtype, (0, 0))
        # A pair outside a token's span adds to one term what it takes from the other. It cancels
        # only if both terms see the operands as the MXU did.
        by_q, by_k = halves(d_readers * readers.astype(dtype))
        dg = d.from_start - d.to_end + by_q + by_k - d_writers * writers.astype(dtype)
        for step in steps:
            dg += pltpu.roll(jnp.where(behind >= step, dg, 0.0), CHUNK - step, 1)
        dg += jnp.where(reaches_end, _sum(d.to_end + d.total), 0.0)
        dq, dk = halves(d_readers)
        return (
            d.q * from_start + dq * down,
            d.k * from_start + dk * down,
            d.w * to_end + d_writers * up,
            jnp.where(positions == 0, 0.0, dg),
        )

    return SubChunks(q * from_start, k * from_start, w * to_end, total, qw, kw), pull_back


def _join(
    subs: SubChunks, size: int, dtype: Any
) -> tuple[SubChunks, Callable[[Gradient], Gradient]]:
    """Join each two sub-chunks of `size` tokens.

    Only the later one reads and only the earlier one writes. So the later one's queries move into
    the earlier one's rows, and one product serves queries and keys.
    """
    pick, to_earlier, to_later = (partial(f, size) for f in (_pick, _to_earlier, _to_later))

    def swap(x: Rows) -> Rows:
        return pick(to_earlier(x), to_later(x))

    def place(new: Square, old: Square) -> Square:
        """Write the pairs that this halving separates, with as few selects as the size allows."""
        if size < VREG_ROWS:
            return jnp.where(facing & (index(-2) & size != 0), new, old)
        return pick(old, jnp.where(facing, new, old))

    facing = index(-1) // size == index(-2) // (2 * size) * 2  # the earlier sub-chunk's columns
    readers = pick(to_earlier(subs.q), subs.k)
    pairs = product(readers, subs.w, dtype, (1, 1))
    other_total = swap(subs.total)
    other = jnp.exp(other_total)
    # A later sub-chunk decays by the one before it, and an earlier one by the one after it.
    before, after = pick(jnp.ones_like(other), other), pick(other, jnp.ones_like(other))
    joined = SubChunks(
        q=subs.q * before,
        k=subs.k * before,
        w=subs.w * after,
        total=subs.total + other_total,
        qw=place(to_later(pairs), subs.qw),
        kw=place(pairs, subs.kw),
    )

    def split(d: Gradient) -> Gradient:
        d_pairs = jnp.where(facing, pick(to_earlier(d.qw), d.kw), 0.0)
        d_readers = product(d_pairs, subs.w, dtype)
        d_writers = product(d_pairs, readers, dtype, (0, 0))
        read = d_readers * readers
        return d._replace(
            q=pick(d.q, d.q * other + to_later(d_readers)),
            k=pick(d.k, d.k * other + d_readers),
            w=pick(d.w * other + d_writers, d.w),
            from_start=pick(d.from_start, d.from_start + read + to_later(read)),
            to_end=pick(d.to_end + d_writers * subs.w, d.to_end),
            total=d.total + swap(d.total + pick(d.to_end, d.from_start)),
        )

    return joined, split


def halves(x: Float[Array, "H rows _"]) -> list[Float[Array, "H rows/2 _"]]:
    return jnp.split(x, 2, axis=1)


def _grouped(x: Array, rows: int) -> Array:
    return x.reshape(len(x), -1, rows, x.shape[-1])


def _pick(size: int, earlier: Rows, later: Rows) -> Rows:
    """Take `size` rows from each in turn. Whole vector registers are picked while compiling."""
    if size < VREG_ROWS:
        return jnp.where(index(-2, columns=later.shape[-1]) & size == 0, earlier, later)
    both = [_grouped(earlier, 2 * size)[:, :, :size], _grouped(later, 2 * size)[:, :, size:]]
    return jnp.concatenate(both, 2).reshape(later.shape)


def _to_later(size: int, x: Rows) -> Rows:
    """Move the rows of each earlier sub-chunk to those of the later one."""
    return pltpu.roll(_grouped(x, max(2 * size, VREG_ROWS)), size, 2).reshape(x.shape)


def _to_earlier(size: int, x: Rows) -> Rows:
    rows = max(2 * size, VREG_ROWS)
    return pltpu.roll(_grouped(x, rows), rows - size, 2).reshape(x.shape)


def _last(x: Array) -> Array:
    """Broadcast the last row of each run to all of its rows."""
    runs = _grouped(x, _RUN)
    return jnp.broadcast_to(runs[:, :, -1:], runs.shape).reshape(x.shape)


def _sum(x: Rows) -> Rows:
    """Broadcast the sum of each run to all of its rows."""
    runs = _grouped(x, _RUN)
    return jnp.broadcast_to(runs.sum(2, keepdims=True), runs.shape).reshape(x.shape)
