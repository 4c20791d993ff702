"""The forward attention kernel: an online softmax over the blocks of keys that queries see."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import mosaic
from pallas_kernels.attention.tpu_blocks import COMPILER_PARAMS, Plan, Walk, for_each_strip
from pallas_kernels.mosaic import Ref

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


@functools.partial(jax.jit, static_argnames="plan")
def forward(
    q: Float[Array, "B H D T"],
    k: Float[Array, "B G D T"],
    v: Float[Array, "B G V T"],
    ids: Int[Array, "B length"] | None,
    plan: Plan,
) -> tuple[Float[Array, "B H V T"], Float[Array, "B H 1 T"], Float[Array, "B H 1 T"]]:
    """The outputs, each query's largest unscaled logit, and its sum of weights relative to that."""
    batch, heads, _, length = q.shape
    walk = Walk(q, k, ids, plan, span=length)
    id_specs, id_operands = walk.of_ids()
    statistic = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
    out = jax.ShapeDtypeStruct((batch, heads, v.shape[2], length), v.dtype)
    return pl.pallas_call(
        functools.partial(_kernel, walk),
        (out, statistic, statistic),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=walk.grid,
            in_specs=[walk.of_queries(q), walk.of_keys(k), walk.of_keys(v), id_specs],
            out_specs=tuple(walk.of_queries(x) for x in (out, statistic, statistic)),
            scratch_shapes=[pltpu.VMEM((v.shape[2], plan.block), jnp.float32)],
        ),
        compiler_params=COMPILER_PARAMS,
        interpret=plan.interpret,
        name="attention_forward",
    )(walk.table, q, k, v, id_operands)


def _kernel(
    walk: Walk,
    table: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    ids: tuple[Ref, ...],
    out: Ref,
    peaks: Ref,
    totals: Ref,
    mixed: Ref,
) -> None:
    plan, step = walk.plan, walk.step(table)

    @pl.when(step.first)
    def _() -> None:
        # Finite, so that a query whose keys are all hidden so far gets weights of 0, not NaN.
        peaks[...] = jnp.full_like(peaks, jnp.finfo(jnp.float32).min)
        totals[...] = jnp.zeros_like(totals)
        mixed[...] = jnp.zeros_like(mixed)

    def absorb(strip: slice, logits: Float[Array, "keys strip"]) -> None:
        old_peak = peaks[:, strip]
        peak = jnp.maximum(old_peak, logits.max(axis=0, keepdims=True))
        weights, fade = plan.exp(logits - peak), plan.exp(old_peak - peak)
        peaks[:, strip] = peak
        totals[:, strip] = fade * totals[:, strip] + weights.sum(axis=0, keepdims=True)
        added = mosaic.dot(v[:, : len(logits)], weights.astype(v.dtype))
        mixed[:, strip] = fade * mixed[:, strip] + added

    for_each_strip(plan, step, q, k, ids, absorb)

    @pl.when(step.last)
    def _() -> None:
        out[...] = (mixed[...] * (1 / totals[...])).astype(out.dtype)
