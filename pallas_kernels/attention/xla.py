"""Blockwise attention with an online softmax (FlashAttention, arXiv 2205.14135).

One block of logits exists at a time, and the backward pass recomputes it, so memory is linear
in length. Blocks above a causal diagonal are skipped, and without one, those between segments.
Arrays here are laid out [block, batch, head, token, channel].
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import blocks, chips
from pallas_kernels.attention.schedule import visibility

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_Triple = tuple[jax.Array, jax.Array, jax.Array]


class _Ids(NamedTuple):
    segment: Array
    real: Array  # not padding
    reach: Int[Array, "2 blocks"] | None  # unless causal: the range of blocks that each one meets


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    causal: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    if segment_ids is None:
        segment_ids = jnp.zeros(q.shape[:2], jnp.int32)
    length = q.shape[1]
    size = min(length, 128 if chips.traced_for()[0] == "cpu" else 512)
    reach = None if causal else _reach(segment_ids, size)
    if not causal:  # Padding must see nothing out of its block's reach.
        segment_ids = jnp.pad(segment_ids, ((0, 0), (0, -length % size)), mode="edge")
    real = jnp.ones((1, length, 1), bool)
    ids = _Ids(blocks.split(segment_ids[..., None], size), blocks.split(real, size), reach)
    q, k, v = (blocks.split(x, size) for x in (q, k, v))
    out, row_max = _attend(q, k, v, ids, scale, causal)
    return blocks.join(out, length), blocks.join(row_max, length).max(axis=(0, 1))


def _reach(segment_ids: Int[Array, "B T"], size: int) -> Int[Array, "2 blocks"]:
    """Seeing is mutual, so this serves both blocks of queries and blocks of keys."""
    meets = visibility(segment_ids, size, size, causal=False)[0].any(0)
    return jnp.stack([meets.argmax(1), len(meets) - meets[:, ::-1].argmax(1)])


def _logits(
    q: Array, k: Array, ids: _Ids, row: Array, column: Array, scale: float, causal: bool
) -> Float[Array, "B H size size"]:
    """One block of scaled logits, with hidden pairs far below any real logit."""
    logits = scale * blocks.matmul(q, k.mT)
    visible = ids.segment[row][..., :, None] == ids.segment[column][..., None, :]
    visible &= ids.real[column][..., None, :]
    if causal:
        visible &= (column < row) | jnp.tri(q.shape[-2], dtype=bool)
    return jnp.where(visible, logits, jnp.finfo(logits.dtype).min / 2)


def _forward(
    q: Array, k: Array, v: Array, ids: _Ids, scale: float, causal: bool
) -> tuple[tuple[Array, Array], tuple[Any, ...]]:
    exact = jnp.promote_types(q.dtype, jnp.float32)

    def attend(row: Array) -> _Triple:
        def absorb(column: Array, running: _Triple) -> _Triple:
            out, total, peak = running
            logits = _logits(q[row], k[column], ids, row, column, scale, causal)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
            out = fade * out + blocks.matmul(weights.astype(v.dtype), v[column])
            return out, fade * total + weights.sum(-1, keepdims=True), new_peak

        out = jnp.zeros_like(v[0], exact)
        start = out, out[..., :1], out[..., :1] - jnp.inf
        first, stop = (0, row + 1) if ids.reach is None else ids.reach[:, row]
        out, total, peak = jax.lax.fori_loop(first, stop, absorb, start)
        return (out / total).astype(v.dtype), total, peak

    out, total, peak = jax.lax.map(attend, jnp.arange(len(q)))
    return (out, peak[..., 0]), (q, k, v, ids, out, total, peak)


def _backward(
    scale: float, causal: bool, saved: tuple[Any, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array, None]:
    q, k, v, ids, out, total, peak = saved
    exact = total.dtype
    # Dividing here, once, spares normalising each block of weights.
    d_out = (cotangents[0] / total).astype(v.dtype)
    d_mean = jnp.sum(d_out.astype(exact) * out, -1, keepdims=True)

    def visit_column(d_q: Array, column: Array) -> tuple[Array, Any]:
        def visit_row(row: Array, grads: _Triple) -> _Triple:
            d_q, d_k, d_v = grads
            logits = _logits(q[row], k[column], ids, row, column, scale, causal)
            weights = jnp.exp(logits - peak[row])
            d_weights = blocks.matmul(d_out[row], v[column].mT)
            d_logits = (scale * weights * (d_weights - d_mean[row])).astype(q.dtype)
            d_row = d_q[row] + blocks.matmul(d_logits, k[column])
            return (
                jax.lax.dynamic_update_index_in_dim(d_q, d_row, row, 0),
                d_k + blocks.matmul(d_logits.mT, q[row]),
                d_v + blocks.matmul(weights.astype(v.dtype).mT, d_out[row]),
            )

        start = d_q, jnp.zeros_like(k[0], exact), jnp.zeros_like(v[0], exact)
        first, stop = (column, len(q)) if ids.reach is None else ids.reach[:, column]
        d_q, d_k, d_v = jax.lax.fori_loop(first, stop, visit_row, start)
        return d_q, (d_k.astype(k.dtype), d_v.astype(v.dtype))

    d_q, (d_k, d_v) = jax.lax.scan(visit_column, jnp.zeros_like(q, exact), jnp.arange(len(k)))
    return d_q.astype(q.dtype), d_k, d_v, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Array, k: Array, v: Array, ids: _Ids, scale: float, causal: bool
) -> tuple[Array, Array]:
    return _forward(q, k, v, ids, scale, causal)[0]


_attend.defvjp(_forward, _backward)
