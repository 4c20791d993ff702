"""The TPU back end is flash attention, after FlashAttention-2 (arXiv 2307.08691).

The kernels take arrays as [batch, head, head dimension, sequence]. With the sequence axis along the
lanes, no head size is padded, and a query's statistics are sums down a column, which cost least.
XLA fuses that transpose into the operations that make and use the arrays.

One backward kernel finds all three gradients. With weights P and dS = P * (dO V^T - sum(dO * O)):
dV = P^T dO, dK = scale * dS^T Q and dQ = scale * dS K. dK and dV stay in VMEM for a whole span of
keys, summed over the query heads that share them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.tpu_blocks import COMPILER_PARAMS, Plan, Schedule, for_each_strip
from pallas_kernels.common import tpu
from pallas_kernels.common.blocks import round_up, with_vjp
from pallas_kernels.common.tpu import LANES, SUBLANES
from pallas_kernels.common.types import Array, Float, Int, Interpret, Ref


class Tiles(NamedTuple):
    """Tile sizes are upper limits in tokens. Each shrinks to fit the sequence and VMEM."""

    block: int = 1024  # the side of a square of logits, which is fetched or skipped as a whole
    strip: int = 512  # queries whose logits are computed together
    span: int = 16384  # keys whose gradients stay in VMEM together


CANDIDATES = (Tiles(), Tiles(block=512), Tiles(strip=256))

_MAX_HEAD_DIM = 512
_MAX_TABLE = 2**17  # of blocks of logits: half of SMEM


def unsupported(q: Array, k: Array, v: Array, segment_ids: Array | None) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_DIM:
        return f"heads wider than {_MAX_HEAD_DIM} do not fit in VMEM"
    if _smallest_block(q.shape[1], segment_ids) > Tiles().block:
        return f"the blocks of {q.shape[0]} x {q.shape[1]} tokens are too many to list in SMEM"
    return None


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
    if scale <= 0:  # the kernels take maxima before they scale
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    length = q.shape[1]
    # Float32 takes six passes through the MXU, which hide the cost of small blocks.
    block = tiles.block // 4 if q.dtype == jnp.float32 else tiles.block
    block = _even_out(length, max(block, _smallest_block(length, segment_ids)), LANES)
    longest_span = _longest_span(block, q.shape[-1] + v.shape[-1], q.dtype)
    span = _even_out(length, min(tiles.span, longest_span), block)
    plan = Plan(length, block, tiles.strip, span, scale, causal, interpret)
    padding = (0, 0), (0, -length % block), (0, 0), (0, 0)
    q, k, v = (jnp.pad(x, padding).transpose(0, 2, 3, 1) for x in (q, k, v))
    out, row_maxes = _attend(q, k, v, segment_ids, plan)
    max_logits = scale * jax.lax.stop_gradient(row_maxes)[..., :length].max(axis=(0, 2, 3))
    return out.transpose(0, 3, 1, 2)[:, :length], max_logits


def _smallest_block(length: int, segment_ids: Int[Array, "B T"] | None) -> int:
    lists = 1 if segment_ids is None else segment_ids.shape[0]
    return round_up(pl.cdiv(length, max(math.isqrt(_MAX_TABLE // lists), 1)), LANES)


def _longest_span(block: int, dims: int, dtype: Any) -> int:
    """Each key takes a float32 sum and two buffers, in the room that the blocks leave."""
    dims = round_up(dims, SUBLANES)
    room = tpu.VMEM_FOR_BUFFERS - 8 * dtype.itemsize * dims * block
    return room // ((4 + 2 * dtype.itemsize) * dims)


def _even_out(length: int, limit: int, multiple: int) -> int:
    """Return the size of the fewest equal blocks that cover `length`, to keep padding small."""
    blocks = pl.cdiv(length, max(limit - limit % multiple, multiple))
    return round_up(pl.cdiv(length, blocks), multiple)


@functools.partial(jax.jit, static_argnames="plan")
def _forward(
    q: Float[Array, "B H D T"],
    k: Float[Array, "B G D T"],
    v: Float[Array, "B G V T"],
    ids: Int[Array, "B length"] | None,
    plan: Plan,
) -> tuple[tuple[Float[Array, "B H V T"], Float[Array, "B H 1 T"]], tuple[Any, ...]]:
    """Return the outputs and each query's largest unscaled logit, and then the residuals."""
    batch, heads, _, length = q.shape
    schedule = Schedule(q, k, ids, plan, span=length)
    id_specs, id_operands = schedule.of_ids()
    statistic = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
    result = jax.ShapeDtypeStruct((batch, heads, v.shape[2], length), v.dtype)
    out, row_maxes, row_sums = pl.pallas_call(
        functools.partial(_forward_kernel, schedule),
        (result, statistic, statistic),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=schedule.grid,
            in_specs=[schedule.of_queries(q), schedule.of_keys(k), schedule.of_keys(v), id_specs],
            out_specs=tuple(schedule.of_queries(x) for x in (result, statistic, statistic)),
            scratch_shapes=[pltpu.VMEM((v.shape[2], plan.block), jnp.float32)],
        ),
        compiler_params=COMPILER_PARAMS,
        interpret=plan.interpret,
        name="attention_forward",
    )(schedule.table, q, k, v, id_operands)
    return (out, row_maxes), (q, k, v, ids, out, row_maxes, row_sums)


def _forward_kernel(
    schedule: Schedule,
    table: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    ids: tuple[Ref, ...],
    out: Ref,
    row_maxes: Ref,
    row_sums: Ref,
    acc: Ref,
) -> None:
    plan, step = schedule.plan, schedule.step(table)

    @pl.when(step.first)
    def _() -> None:
        # Finite, so that a query whose keys are all hidden so far gets weights of 0, not NaN.
        row_maxes[...] = jnp.full_like(row_maxes, jnp.finfo(jnp.float32).min)
        row_sums[...] = jnp.zeros_like(row_sums)
        acc[...] = jnp.zeros_like(acc)

    def update(strip: slice, logits: Float[Array, "keys strip"]) -> None:
        old_max = row_maxes[:, strip]
        row_max = jnp.maximum(old_max, logits.max(axis=0, keepdims=True))
        weights, rescale = plan.exp(logits - row_max), plan.exp(old_max - row_max)
        row_maxes[:, strip] = row_max
        row_sums[:, strip] = rescale * row_sums[:, strip] + weights.sum(axis=0, keepdims=True)
        added = tpu.dot(v[:, : len(logits)], weights.astype(v.dtype))
        acc[:, strip] = rescale * acc[:, strip] + added

    for_each_strip(plan, step, q, k, ids, update)

    @pl.when(step.last)
    def _() -> None:
        out[...] = (acc[...] * (1 / row_sums[...])).astype(out.dtype)


class _Gradients(NamedTuple):
    q: Ref
    k: Ref
    v: Ref


@functools.partial(jax.jit, static_argnames="plan")
def _backward(
    plan: Plan, saved: tuple[Any, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array, None]:
    (q, k, v, ids, out, row_maxes, row_sums), (d_out, _) = saved, cotangents
    schedule = Schedule(q, k, ids, plan, plan.span)
    id_specs, id_operands = schedule.of_ids()
    per_query = out, row_maxes, row_sums, d_out
    shapes = _Gradients((schedule.spans, *q.shape), k.shape, v.shape)
    in_vmem = _Gradients((q.shape[2], plan.block), (k.shape[2], plan.span), (v.shape[2], plan.span))
    specs = _Gradients(
        schedule.spec((None,) * 3 + in_vmem.q, lambda b, g, h, span, row, _: (span, b, h, 0, row)),
        schedule.spec((None,) * 2 + in_vmem.k, lambda b, g, h, span, *_: (b, g, 0, span)),
        schedule.spec((None,) * 2 + in_vmem.v, lambda b, g, h, span, *_: (b, g, 0, span)),
    )
    (grads,) = pl.pallas_call(
        functools.partial(_backward_kernel, schedule),
        [_Gradients(*(jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes))],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=schedule.grid,
            in_specs=[
                *(schedule.of_queries(q), schedule.of_keys(k), schedule.of_keys(v), id_specs),
                tuple(schedule.of_queries(x) for x in per_query),
            ],
            out_specs=[specs],
            scratch_shapes=[
                _Gradients(*(pltpu.VMEM(shape, jnp.float32) for shape in in_vmem)),
                pltpu.VMEM((v.shape[2], plan.block), v.dtype),
                pltpu.VMEM((1, plan.block), jnp.float32),
            ],
        ),
        compiler_params=COMPILER_PARAMS,
        interpret=plan.interpret,
        name="attention_backward",
    )(schedule.table, q, k, v, id_operands, per_query)
    return grads.q.sum(axis=0), grads.k, grads.v, None


def _backward_kernel(
    schedule: Schedule,
    table: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    ids: tuple[Ref, ...],
    per_query: tuple[Ref, ...],
    grads: _Gradients,
    sums: _Gradients,
    d_acc: Ref,
    delta: Ref,
) -> None:
    plan, step = schedule.plan, schedule.step(table)
    out, row_maxes, row_sums, d_out = per_query
    steps_done = pl.program_id(3) * pl.num_programs(4) + pl.program_id(4)
    first_key = pl.multiple_of(step.keys * plan.block - pl.program_id(2) * plan.span, plan.block)

    def clear(keys: pl.Slice) -> None:
        for total in sums.k, sums.v:
            total[:, keys] = jnp.zeros((total.shape[0], keys.size), total.dtype)

    pl.when(steps_done == 0)(lambda: tpu.for_each_slice(plan.span, plan.block, clear))

    @pl.when(step.first)
    def _() -> None:
        # Dividing here, once, spares normalising each block of weights.
        d_acc[...] = (d_out[...] * (1 / row_sums[...])).astype(d_acc.dtype)
        delta[...] = jnp.sum(d_acc[...].astype(jnp.float32) * out[...], axis=0, keepdims=True)
        sums.q[...] = jnp.zeros_like(sums.q)

    def accumulate(strip: slice, logits: Float[Array, "keys strip"]) -> None:
        weights = plan.exp(logits - row_maxes[:, strip])
        seen = len(weights)
        d_weights = tpu.dot(v[:, :seen], d_acc[:, strip], over=(0, 0))
        d_logits = (weights * (d_weights - delta[:, strip])).astype(q.dtype)
        keys = pl.ds(first_key, seen)
        sums.v[:, keys] += tpu.dot(d_acc[:, strip], weights.astype(v.dtype), over=(1, 1))
        sums.k[:, keys] += tpu.dot(q[:, strip], d_logits, over=(1, 1))
        sums.q[:, strip] += tpu.dot(k[:, :seen], d_logits)

    for_each_strip(plan, step, q, k, ids, accumulate)

    @pl.when(step.last)
    def _() -> None:
        grads.q[...] = (plan.scale * sums.q[...]).astype(q.dtype)

    def write(keys: pl.Slice) -> None:
        grads.k[:, keys] = (plan.scale * sums.k[:, keys]).astype(k.dtype)
        grads.v[:, keys] = sums.v[:, keys].astype(v.dtype)

    finished = steps_done == schedule.share * pl.num_programs(4) - 1
    pl.when(finished)(lambda: tpu.for_each_slice(plan.span, plan.block, write))


_attend = with_vjp(_forward, _backward, static=(4,))
