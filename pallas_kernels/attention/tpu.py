"""Flash attention on a TPU (FlashAttention-2, arXiv 2307.08691): layout and gradient rule.

The kernels take arrays as [batch, head, channel, token]. With tokens along the lanes, no head
size is padded, and a query's statistics are sums down a column, which cost least. XLA folds that
transposition into the operations that make and use the arrays.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention import tpu_backward, tpu_forward
from pallas_kernels.attention.tpu_blocks import Plan
from pallas_kernels.mosaic import LANES, SUBLANES, round_up

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Tiles(NamedTuple):
    """Upper limits, in tokens: each shrinks to fit the sequence and the on-chip memory."""

    block: int = 1024  # the side of a square of logits, which is fetched or skipped as a whole
    strip: int = 512  # queries whose logits are computed together
    span: int = 16384  # keys whose gradients stay on chip together


CANDIDATES = (Tiles(), Tiles(block=512), Tiles(strip=256))

_WIDEST_HEAD = 512
_LONGEST_LIST = 2**17  # of blocks of logits: half the scalar memory


def unsupported(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > _WIDEST_HEAD:
        return f"heads wider than {_WIDEST_HEAD} do not fit in on-chip memory"
    if _smallest_block(q.shape[1], segment_ids) > Tiles().block:
        return f"the blocks of {q.shape[0]} x {q.shape[1]} tokens are too many to list on chip"
    return mosaic.unsupported_dtype(q.dtype)


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    causal: bool,
    tiles: Tiles,
    interpret: Any,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    if scale <= 0:  # the kernels take maxima before they scale
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    length = q.shape[1]
    # Float32 takes six passes through the matrix unit, which hide the cost of small blocks.
    block = tiles.block // 4 if q.dtype == jnp.float32 else tiles.block
    block = _even_out(length, max(block, _smallest_block(length, segment_ids)), LANES)
    longest_span = _longest_span(block, q.shape[-1] + v.shape[-1], q.dtype)
    span = _even_out(length, min(tiles.span, longest_span), block)
    plan = Plan(length, block, tiles.strip, span, scale, causal, interpret)
    padding = (0, 0), (0, -length % block), (0, 0), (0, 0)
    q, k, v = (jnp.pad(x, padding).transpose(0, 2, 3, 1) for x in (q, k, v))
    out, peaks = _attend(q, k, v, segment_ids, plan)
    max_logits = scale * jax.lax.stop_gradient(peaks)[..., :length].max(axis=(0, 2, 3))
    return out.transpose(0, 3, 1, 2)[:, :length], max_logits


def _smallest_block(length: int, segment_ids: Int[Array, "B T"] | None) -> int:
    lists = 1 if segment_ids is None else segment_ids.shape[0]
    return round_up(pl.cdiv(length, max(math.isqrt(_LONGEST_LIST // lists), 1)), LANES)


def _longest_span(block: int, channels: int, dtype: Any) -> int:
    """Each key takes a float32 sum and two buffers, in the room that the blocks leave."""
    channels = round_up(channels, SUBLANES)
    room = mosaic.VMEM_FOR_BUFFERS - 8 * dtype.itemsize * channels * block
    return room // ((4 + 2 * dtype.itemsize) * channels)


def _even_out(length: int, limit: int, multiple: int) -> int:
    """The size of the fewest equal pieces that cover `length`, so that little is padding."""
    pieces = pl.cdiv(length, max(limit - limit % multiple, multiple))
    return round_up(pl.cdiv(length, pieces), multiple)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Array, k: Array, v: Array, ids: Array | None, plan: Plan) -> tuple[Array, Array]:
    return _forward(q, k, v, ids, plan)[0]


def _forward(
    q: Array, k: Array, v: Array, ids: Array | None, plan: Plan
) -> tuple[tuple[Array, Array], tuple[Any, ...]]:
    out, peaks, totals = tpu_forward.forward(q, k, v, ids, plan)
    return (out, peaks), (q, k, v, ids, out, peaks, totals)


def _backward(
    plan: Plan, saved: tuple[Any, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array, None]:
    d_q, d_k, d_v = tpu_backward.backward(*saved, cotangents[0], plan)
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)
