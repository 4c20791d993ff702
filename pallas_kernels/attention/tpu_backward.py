"""The backward attention kernel: all three gradients from one recomputation of the logits.

With weights P, and dS = P * (dP - sum(dO * O)) where dP = dO V^T:
dV = P^T dO, dK = scale * dS^T Q and dQ = scale * dS K.
dK and dV stay on chip for a whole span of keys, summed over the query heads that share them.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import mosaic
from pallas_kernels.attention.tpu_blocks import COMPILER_PARAMS, Plan, Walk, for_each_strip
from pallas_kernels.mosaic import Ref

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class _Gradients(NamedTuple):
    q: Ref
    k: Ref
    v: Ref


@functools.partial(jax.jit, static_argnames="plan")
def backward(
    q: Float[Array, "B H D T"],
    k: Float[Array, "B G D T"],
    v: Float[Array, "B G V T"],
    ids: Int[Array, "B length"] | None,
    out: Float[Array, "B H V T"],
    peaks: Float[Array, "B H 1 T"],
    totals: Float[Array, "B H 1 T"],
    d_out: Float[Array, "B H V T"],
    plan: Plan,
) -> tuple[Float[Array, "B H D T"], Float[Array, "B G D T"], Float[Array, "B G V T"]]:
    walk = Walk(q, k, ids, plan, plan.span)
    id_specs, id_operands = walk.of_ids()
    per_query = out, peaks, totals, d_out
    shapes = _Gradients((walk.spans, *q.shape), k.shape, v.shape)
    on_chip = _Gradients((q.shape[2], plan.block), (k.shape[2], plan.span), (v.shape[2], plan.span))
    specs = _Gradients(
        walk.spec((None,) * 3 + on_chip.q, lambda b, g, h, span, row, _: (span, b, h, 0, row)),
        walk.spec((None,) * 2 + on_chip.k, lambda b, g, h, span, *_: (b, g, 0, span)),
        walk.spec((None,) * 2 + on_chip.v, lambda b, g, h, span, *_: (b, g, 0, span)),
    )
    (grads,) = pl.pallas_call(
        functools.partial(_kernel, walk),
        [_Gradients(*(jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes))],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=walk.grid,
            in_specs=[
                *(walk.of_queries(q), walk.of_keys(k), walk.of_keys(v), id_specs),
                tuple(walk.of_queries(x) for x in per_query),
            ],
            out_specs=[specs],
            scratch_shapes=[
                _Gradients(*(pltpu.VMEM(shape, jnp.float32) for shape in on_chip)),
                pltpu.VMEM((v.shape[2], plan.block), v.dtype),
                pltpu.VMEM((1, plan.block), jnp.float32),
            ],
        ),
        compiler_params=COMPILER_PARAMS,
        interpret=plan.interpret,
        name="attention_backward",
    )(walk.table, q, k, v, id_operands, per_query)
    return grads.q.sum(axis=0), grads.k, grads.v


def _kernel(
    walk: Walk,
    table: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    ids: tuple[Ref, ...],
    per_query: tuple[Ref, ...],
    grads: _Gradients,
    sums: _Gradients,
    d_mixed: Ref,
    d_mean: Ref,
) -> None:
    plan, step = walk.plan, walk.step(table)
    out, peaks, totals, d_out = per_query
    steps_done = pl.program_id(3) * pl.num_programs(4) + pl.program_id(4)
    first_key = pl.multiple_of(step.keys * plan.block - pl.program_id(2) * plan.span, plan.block)

    def clear(keys: pl.Slice) -> None:
        for total in sums.k, sums.v:
            total[:, keys] = jnp.zeros((total.shape[0], keys.size), total.dtype)

    pl.when(steps_done == 0)(lambda: mosaic.for_each_slice(plan.span, plan.block, clear))

    @pl.when(step.first)
    def _() -> None:
        # Dividing here, once, spares normalising each block of weights.
        d_mixed[...] = (d_out[...] * (1 / totals[...])).astype(d_mixed.dtype)
        d_mean[...] = jnp.sum(d_mixed[...].astype(jnp.float32) * out[...], axis=0, keepdims=True)
        sums.q[...] = jnp.zeros_like(sums.q)

    def accumulate(strip: slice, logits: Float[Array, "keys strip"]) -> None:
        weights = plan.exp(logits - peaks[:, strip])
        seen = len(weights)
        d_weights = mosaic.dot(v[:, :seen], d_mixed[:, strip], over=(0, 0))
        d_logits = (weights * (d_weights - d_mean[:, strip])).astype(q.dtype)
        keys = pl.ds(first_key, seen)
        sums.v[:, keys] += mosaic.dot(d_mixed[:, strip], weights.astype(v.dtype), over=(1, 1))
        sums.k[:, keys] += mosaic.dot(q[:, strip], d_logits, over=(1, 1))
        sums.q[:, strip] += mosaic.dot(k[:, :seen], d_logits)

    for_each_strip(plan, step, q, k, ids, accumulate)

    @pl.when(step.last)
    def _() -> None:
        grads.q[...] = (plan.scale * sums.q[...]).astype(q.dtype)

    def write(keys: pl.Slice) -> None:
        grads.k[:, keys] = (plan.scale * sums.k[:, keys]).astype(k.dtype)
        grads.v[:, keys] = sums.v[:, keys].astype(v.dtype)

    finished = steps_done == walk.share * pl.num_programs(4) - 1
    pl.when(finished)(lambda: mosaic.for_each_slice(plan.span, plan.block, write))
