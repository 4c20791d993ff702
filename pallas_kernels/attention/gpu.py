"""The Hopper back end is flash attention, after FlashAttention-3 (arXiv 2407.08608).

The backward pass is two kernels that each recompute the weights: one for the gradient of the
queries, one for those of keys and values. No block adds to another's result, so a run repeats bit
for bit. Logits are scaled to base 2, in which the hardware takes powers.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_sweep
from pallas_kernels.attention.gpu_sweep import MAX_BLOCK, Consumer, Mask, MaskFn, sweep
from pallas_kernels.common import gpu
from pallas_kernels.common.blocks import pad, with_vjp
from pallas_kernels.common.gpu import ALIGNMENT, ROWS, Parts
from pallas_kernels.common.types import Array, Float, Int, Interpret, Ref

_LOG2_E = math.log2(math.e)
_LOWEST = float(jnp.finfo(jnp.float32).min)
_MAX_HEAD_DIM = 256  # the most columns of one wgmma


class Tiles(NamedTuple):
    """Tile sizes are upper limits, which are lowered until a kernel fits in shared memory."""

    keys: int = 128  # streamed in one step of the forward pass: 64 or 128
    stages: int = 2  # steps in shared memory at once
    backward_stages: int = 2


CANDIDATES = (Tiles(), Tiles(stages=3, backward_stages=3), Tiles(keys=64, stages=4))


class _Settings(NamedTuple):
    scale: float  # positive
    length: int
    causal: bool
    tiles: Tiles
    interpret: Interpret


def unsupported(q: Array, k: Array, v: Array, segment_ids: Array | None) -> str | None:
    if _parts(q, v):
        return None
    return f"{q.dtype} heads of sizes {q.shape[3]} and {v.shape[3]} do not fit in shared memory"


def _parts(q: Array, v: Array) -> tuple[int, int] | None:
    """Return how many bfloat16 parts keys and values get, or None if the heads are too wide.

    float32 gets a third part where there is room: the error of a logit grows with its size, and
    its gradient is a difference that can cancel.
    """
    key_width, value_width = (x.shape[3] + -x.shape[3] % ROWS for x in (q, v))
    if max(key_width, value_width) > _MAX_HEAD_DIM:
        return None
    for parts in [(3, 3), (3, 2), (2, 2)] if q.dtype == jnp.float32 else [(1, 1)]:
        size = 2 * (parts[0] * key_width + parts[1] * value_width)
        if any(gpu_sweep.layouts(size, size, gpu_sweep.Layout(1, ROWS, 1))):
            return parts
    return None


def _stack(key_side: Array, value_side: Array) -> list[Array]:
    """Return the parts of q and d_out, or of k and v."""
    counts = _parts(key_side, value_side)
    assert counts, "see `unsupported`"
    return list(map(gpu.stack_parts, (key_side, value_side), counts))


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    causal: bool,
    tiles: Tiles,
    interpret: Interpret,
) -> tuple[Float[Array, "B T H V"], Float[Array, " H"]]:
    if scale <= 0:  # the kernels take a row's maximum before they scale it
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)
    _, length, _, width = v.shape
    padded = (pad(x, ALIGNMENT, 1, ROWS) for x in (q, k, v))
    settings = _Settings(scale, length, causal, tiles, interpret)
    out, row_maxes = _attend(*padded, segment_ids, settings)
    return out[:, :length, :, :width], row_maxes


@functools.partial(jax.jit, static_argnames="settings")  # layers share a trace and a lowering
def _forward(
    q: Array, k: Array, v: Array, ids: Array | None, settings: _Settings
) -> tuple[tuple[Array, Array], tuple[Any, ...]]:
    scale, length, causal, tiles, interpret = settings
    batch, _, heads, _ = q.shape
    rows = jax.ShapeDtypeStruct((batch, heads, length + -length % MAX_BLOCK), jnp.float32)
    roomy = q.dtype == jnp.bfloat16 and v.shape[3] <= 128  # in registers
    keys = _stack(k, v)
    out, row_maxes, lses = sweep(
        functools.partial(_outputs, scale=scale),
        [gpu.stack_parts(q, len(keys[0]))],
        keys,
        results=[jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype), rows, rows],
        mask=Mask(ids, length, causal),
        holds_keys=False,
        block=tiles.keys if roomy else ROWS,
        stages=tiles.stages,
        name="attention_forward",
        interpret=interpret,
    )
    max_logits = row_maxes[..., :length].max(axis=(0, 2)) / _LOG2_E
    return (out, max_logits), (q, k, v, ids, out, lses[..., :length])


@functools.partial(jax.jit, static_argnames="settings")
def _backward(
    settings: _Settings, saved: tuple[Any, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array, None]:
    scale, length, causal, tiles, interpret = settings
    q, k, v, ids, out, lses = saved
    d_out, _ = cotangents
    deltas = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)
    # Fused into the stack below, this sum would lose XLA's reduction emitter and run slowly.
    deltas = jax.lax.optimization_barrier(deltas)[:, :length].mT
    run = functools.partial(
        sweep,
        statistics=[pad(jnp.stack([lses, -deltas]), MAX_BLOCK)],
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


_attend = with_vjp(_forward, _backward, static=(4,))


def _outputs(own: Consumer, out: Ref, row_maxes: Ref, lses: Ref, *, scale: float) -> None:
    """Run the online softmax, whose sums are relative to each row's running maximum."""
    (q,), (keys, values) = own.held, own.rings
    shape = ROWS, out.shape[3]

    def visit(step: Array, apply_mask: MaskFn, running: tuple[Array, ...]) -> tuple[Array, ...]:
        acc, row_sum, row_max = running
        logits = gpu.product(q, gpu.transpose(gpu.unstack(*keys.wait(step))))
        keys.release(step)
        logits = apply_mask(logits)
        new_max = jnp.maximum(row_max, logits.max(axis=1) * (scale * _LOG2_E))
        weights = jnp.exp2(logits * (scale * _LOG2_E) - gpu.broadcast(new_max, logits.shape, 0))
        rescale = jnp.exp2(row_max - new_max)
        row_sum = row_sum * rescale + weights.sum(axis=1)
        acc *= gpu.broadcast(rescale, shape, 0)
        parts = gpu.split(weights, gpu.count_parts(out.dtype))
        acc = gpu.dot((parts, gpu.unstack(*values.wait(step))), onto=acc)
        values.release(step)
        return acc, row_sum, new_max

    # A finite first maximum spares a row that sees nothing of a block from inf - inf.
    rows = (gpu.full((ROWS,), x, gpu.PER_ROW) for x in (0, _LOWEST))
    acc, row_sum, row_max = own.fold(visit, (gpu.full(shape, 0), *rows))
    own.write(out, acc * gpu.broadcast(1 / row_sum, shape, 0))
    own.row_of(row_maxes)[...] = row_max
    own.row_of(lses)[...] = row_max + jnp.log2(row_sum)


def _query_gradient(own: Consumer, statistics: Ref, d_q: Ref, *, scale: float) -> None:
    """Compute d_q = scale * d_logits k, where d_logits = weights * (d_out v^T - delta)."""
    (q, d_out), (keys, values) = own.held, own.rings
    lse, minus_delta = (
        plgpu.load(x, layout=gpu.PER_ROW, optimized=False)
        for x in gpu.unstack(own.row_of(statistics))
    )

    def visit(step: Array, apply_mask: MaskFn, total: Array) -> Array:
        k = gpu.unstack(*keys.wait(step))
        logits = apply_mask(gpu.product(q, gpu.transpose(k)))
        weights = jnp.exp2(logits * (scale * _LOG2_E) - gpu.broadcast(lse, logits.shape, 0))
        d_weights = gpu.product(d_out, gpu.transpose(gpu.unstack(*values.wait(step))))
        values.release(step)
        d_logits = weights * (d_weights + gpu.broadcast(minus_delta, logits.shape, 0))
        total = _add_weighted(total, d_logits, k)
        keys.release(step)
        return total

    own.write(d_q, scale * own.fold(visit, gpu.full((ROWS, d_q.shape[3]), 0)))


def _key_gradients(own: Consumer, *results: Ref, scale: float, wanted: str) -> None:
    """Compute d_k = scale * d_logits^T q and d_v = weights^T d_out, or the one `wanted`."""
    (k, v), (ring,) = own.held, own.rings
    dtype = results[0].dtype

    def visit(step: Array, apply_mask: MaskFn, grads: dict[str, Array]) -> dict[str, Array]:
        grads = dict(grads)
        q, d_out, (lse, minus_delta) = map(gpu.unstack, ring.wait(step))
        logits = apply_mask(gpu.product(k, gpu.transpose(q)))

        def per_query(ref: Ref) -> Array:
            return gpu.broadcast(plgpu.load(ref, layout=gpu.PER_COLUMN), logits.shape, 1)

        # In bfloat16, weights take half the registers, and there are none to spare.
        weights = jnp.exp2(logits * (scale * _LOG2_E) - per_query(lse)).astype(dtype)
        if "v" in wanted:
            grads["v"] = _add_weighted(grads["v"], weights, d_out)
        if "k" in wanted:
            centred = gpu.dot((v, gpu.transpose(d_out)), onto=per_query(minus_delta))
            grads["k"] = _add_weighted(grads["k"], weights * centred.astype(dtype), q)
        plgpu.commit_smem()
        ring.release(step)
        return grads

    refs = dict(zip(wanted, results, strict=True))
    grads = own.fold(visit, {name: gpu.full((ROWS, x.shape[3]), 0) for name, x in refs.items()})
    for name, ref in refs.items():
        own.write(ref, scale * grads[name] if name == "k" else grads[name])


def _add_weighted(total: Array, weights: Array, tokens: Parts) -> Array:
    """Return total + weights tokens. Nothing cancels after this sum, so two parts will do."""
    tokens = tokens[:2]
    return gpu.dot((gpu.split(weights, len(tokens)), tokens), onto=total)
