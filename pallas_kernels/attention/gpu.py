"""Flash attention on Hopper GPUs (FlashAttention-3, arXiv 2407.08608).

The backward pass is two kernels that each recompute the weights: one for the gradient of the
queries, one for those of keys and values. No block adds to another's result, so a run repeats bit
for bit. Logits are scaled to base 2, in which the hardware takes powers.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.attention.gpu_sweep import (
    MOST_TOKENS,
    Consumer,
    Hide,
    Layout,
    Mask,
    layouts,
    sweep,
)
from pallas_kernels.hopper import ALIGNMENT, ROWS, Parts, Ref

if TYPE_CHECKING:
    from jaxtyping import Float, Int

_LOG2_E = math.log2(math.e)
_LOWEST = float(jnp.finfo(jnp.float32).min)
_WIDEST = 256  # head: the most columns of one product


class Tiles(NamedTuple):
    """Upper limits, lowered until a kernel fits in shared memory."""

    keys: int = 128  # streamed in one step of the forward pass: 64 or 128
    stages: int = 2  # steps in shared memory at once
    backward_stages: int = 2


CANDIDATES = (Tiles(), Tiles(stages=3, backward_stages=3), Tiles(keys=64, stages=4))


class _Settings(NamedTuple):
    scale: float  # positive
    length: int
    causal: bool
    tiles: Tiles
    interpret: Any


def unsupported(q: Array, k: Array, v: Array, segment_ids: Array | None) -> str | None:
    if reason := hopper.unsupported_dtype(q.dtype):
        return reason
    if _parts(q, v):
        return None
    return f"{q.dtype} heads of {q.shape[3]} and {v.shape[3]} channels do not fit on a GPU's chip"


def _parts(q: Array, v: Array) -> tuple[int, int] | None:
    """How many parts the keys' and the values' side get, or None if the heads are too wide.

    float32 gets a third part where there is room: the error of a logit grows with its size, and
    its gradient is a difference that can cancel.
    """
    key_width, value_width = (x.shape[3] + -x.shape[3] % ROWS for x in (q, v))
    if max(key_width, value_width) > _WIDEST:
        return None
    for parts in [(3, 3), (3, 2), (2, 2)] if q.dtype == jnp.float32 else [(1, 1)]:
        size = 2 * (parts[0] * key_width + parts[1] * value_width)
        if any(layouts(size, size, Layout(1, ROWS, 1))):
            return parts
    return None


def _stack(key_side: Array, value_side: Array) -> list[Array]:
    """The parts of q and d_out, or of k and v."""
    counts = _parts(key_side, value_side)
    assert counts, "see `unsupported`"
    return list(map(hopper.stack_parts, (key_side, value_side), counts))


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
    if scale <= 0:  # the kernels take a row's maximum before they scale it
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)
    _, length, _, width = v.shape
    padded = (hopper.pad(x, ALIGNMENT, 1, ROWS) for x in (q, k, v))
    settings = _Settings(scale, length, causal, tiles, interpret)
    out, peaks = _attend(*padded, segment_ids, settings)
    return out[:, :length, :, :width], peaks


@functools.partial(jax.jit, static_argnames="settings")  # layers share a trace and a lowering
def _forward(
    q: Array, k: Array, v: Array, ids: Array | None, settings: _Settings
) -> tuple[tuple[Array, Array], tuple[Any, ...]]:
    scale, length, causal, tiles, interpret = settings
    batch, _, heads, _ = q.shape
    rows = jax.ShapeDtypeStruct((batch, heads, length + -length % MOST_TOKENS), jnp.float32)
    roomy = q.dtype == jnp.bfloat16 and v.shape[3] <= 128  # in registers
    keys = _stack(k, v)
    out, peaks, log_totals = sweep(
        functools.partial(_outputs, scale=scale),
        [hopper.stack_parts(q, len(keys[0]))],
        keys,
        results=[jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype), rows, rows],
        mask=Mask(ids, length, causal),
        holds_keys=False,
        block=tiles.keys if roomy else ROWS,
        stages=tiles.stages,
        name="attention_forward",
        interpret=interpret,
    )
    max_logits = peaks[..., :length].max(axis=(0, 2)) / _LOG2_E
    return (out, max_logits), (q, k, v, ids, out, log_totals[..., :length])


@functools.partial(jax.jit, static_argnames="settings")
def _backward(
    settings: _Settings, saved: tuple[Any, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array, None]:
    scale, length, causal, tiles, interpret = settings
    q, k, v, ids, out, log_totals = saved
    d_out, _ = cotangents
    d_means = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)[:, :length].mT
    run = functools.partial(
        sweep,
        statistics=[hopper.pad(jnp.stack([log_totals, -d_means]), MOST_TOKENS)],
        mask=Mask(ids, length, causal),
        block=ROWS,
        stages=tiles.backward_stages,
        interpret=interpret,
    )
    queries, keys = _stack(q, d_out), _stack(k, v)
    q_like, k_like, v_like = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v))
    (d_q,) = run(
        functools.partial(_query_gradient, scale=scale),
        queries,
        keys,
        results=[q_like],
        holds_keys=False,
        name="attention_backward_dq",
    )
    # Both gradients are summed in one sweep if they fit in registers.
    fits = k.shape[3] + v.shape[3] <= (320 if k.dtype == jnp.bfloat16 else 256)
    like = {"k": k_like, "v": v_like}
    grads: list[Array] = []
    for wanted in ["kv"] if fits else ["k", "v"]:
        grads += run(
            functools.partial(_key_gradients, scale=scale, wanted=wanted),
            keys,
            queries,
            results=[like[name] for name in wanted],
            holds_keys=True,
            name=f"attention_backward_d{wanted}",
        )
    d_k, d_v = grads
    return d_q, d_k, d_v, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(
    q: Array, k: Array, v: Array, ids: Array | None, settings: _Settings
) -> tuple[Array, Array]:
    return _forward(q, k, v, ids, settings)[0]


_attend.defvjp(_forward, _backward)


def _outputs(own: Consumer, out: Ref, peaks: Ref, log_totals: Ref, *, scale: float) -> None:
    """The online softmax: sums are kept relative to each row's largest logit so far."""
    (q,), (keys, values) = own.held, own.rings
    shape = ROWS, out.shape[3]

    def visit(step: Array, hide: Hide, running: tuple[Array, ...]) -> tuple[Array, ...]:
        mixed, total, peak = running
        logits = hopper.product(q, hopper.transpose(hopper.unstack(*keys.wait(step))))
        keys.release(step)
        logits = hide(logits)
        new_peak = jnp.maximum(peak, logits.max(axis=1) * (scale * _LOG2_E))
        weights = jnp.exp2(logits * (scale * _LOG2_E) - hopper.spread(new_peak, logits.shape, 0))
        fade = jnp.exp2(peak - new_peak)
        total = total * fade + weights.sum(axis=1)
        mixed *= hopper.spread(fade, shape, 0)
        parts = hopper.split(weights, hopper.count_parts(out.dtype))
        mixed = hopper.add_product(mixed, parts, hopper.unstack(*values.wait(step)))
        values.release(step)
        return mixed, total, new_peak

    # A finite first peak spares a row that sees nothing of a block from inf - inf.
    rows = (hopper.full((ROWS,), x, hopper.PER_ROW) for x in (0, _LOWEST))
    mixed, total, peak = own.fold(visit, (hopper.full(shape, 0), *rows))
    own.write(out, mixed * hopper.spread(1 / total, shape, 0))
    own.row_of(peaks)[...] = peak
    own.row_of(log_totals)[...] = peak + jnp.log2(total)


def _query_gradient(own: Consumer, statistics: Ref, d_q: Ref, *, scale: float) -> None:
    """d_q = scale * d_logits k, where d_logits = weights * (d_out v^T - d_mean)."""
    (q, d_out), (keys, values) = own.held, own.rings
    log_total, minus_d_mean = (
        plgpu.load(x, layout=hopper.PER_ROW, optimized=False)
        for x in hopper.unstack(own.row_of(statistics))
    )

    def visit(step: Array, hide: Hide, total: Array) -> Array:
        k = hopper.unstack(*keys.wait(step))
        logits = hide(hopper.product(q, hopper.transpose(k)))
        weights = jnp.exp2(logits * (scale * _LOG2_E) - hopper.spread(log_total, logits.shape, 0))
        d_weights = hopper.product(d_out, hopper.transpose(hopper.unstack(*values.wait(step))))
        values.release(step)
        d_logits = weights * (d_weights + hopper.spread(minus_d_mean, logits.shape, 0))
        total = _add_weighted(total, d_logits, k)
        keys.release(step)
        return total

    own.write(d_q, scale * own.fold(visit, hopper.full((ROWS, d_q.shape[3]), 0)))


def _key_gradients(own: Consumer, *results: Ref, scale: float, wanted: str) -> None:
    """d_k = scale * d_logits^T q and d_v = weights^T d_out, or the one that is `wanted`."""
    (k, v), (ring,) = own.held, own.rings
    dtype = results[0].dtype

    def visit(step: Array, hide: Hide, totals: dict[str, Array]) -> dict[str, Array]:
        totals = dict(totals)
        q, d_out, (log_total, minus_d_mean) = map(hopper.unstack, ring.wait(step))
        logits = hide(hopper.product(k, hopper.transpose(q)))

        def per_query(ref: Ref) -> Array:
            return hopper.spread(plgpu.load(ref, layout=hopper.PER_COLUMN), logits.shape, 1)

        # In bfloat16, weights take half the registers, and there are none to spare.
        weights = jnp.exp2(logits * (scale * _LOG2_E) - per_query(log_total)).astype(dtype)
        if "v" in wanted:
            totals["v"] = _add_weighted(totals["v"], weights, d_out)
        if "k" in wanted:
            centred = hopper.add_product(per_query(minus_d_mean), v, hopper.transpose(d_out))
            totals["k"] = _add_weighted(totals["k"], weights * centred.astype(dtype), q)
        plgpu.commit_smem()
        ring.release(step)
        return totals

    refs = dict(zip(wanted, results, strict=True))
    totals = own.fold(visit, {name: hopper.full((ROWS, x.shape[3]), 0) for name, x in refs.items()})
    for name, ref in refs.items():
        own.write(ref, scale * totals[name] if name == "k" else totals[name])


def _add_weighted(total: Array, weights: Array, tokens: Parts) -> Array:
    """total + weights tokens. Nothing cancels after a gradient is summed, so two parts will do."""
    tokens = tokens[:2]
    return hopper.add_product(total, hopper.split(weights, len(tokens)), tokens)
