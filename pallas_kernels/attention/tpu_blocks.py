"""Both TPU attention kernels share this schedule of blocks of logits, and this masking.

The grid is [batch, key head, span of keys, query head of that key head, step]. A step takes one
block from a list that leaves out hidden blocks, so those are neither fetched nor computed.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.schedule import visibility
from pallas_kernels.common import tpu
from pallas_kernels.common.tpu import LANES
from pallas_kernels.common.types import Array, Float, Int, Interpret, Ref

_HIDDEN, _PARTLY_VISIBLE, _VISIBLE = range(3)


class Plan(NamedTuple):
    """A plan holds the static settings. `length` counts the tokens that are not padding."""

    length: int
    block: int
    strip: int
    span: int
    scale: float
    causal: bool
    interpret: Interpret

    def exp(self, logits: Array) -> Array:
        """Return exp(scale * logits). The hardware computes exp2, so the scale costs nothing."""
        return jnp.exp2(self.scale * math.log2(math.e) * logits)


class Step(NamedTuple):
    """A step is one block of logits, which may be the first or last that its queries meet."""

    queries: Array
    keys: Array
    kind: Array
    first: Array
    last: Array


class Schedule:
    """A schedule lists the blocks for each sequence and span, in the order of their queries."""

    def __init__(self, q: Array, k: Array, ids: Array | None, plan: Plan, span: int) -> None:
        self.plan, self.packed = plan, ids is not None
        self.share = q.shape[1] // k.shape[1]
        self.spans = pl.cdiv(q.shape[-1], span)
        self.blocks = q.shape[-1] // plan.block
        self.across = span // plan.block
        self.most = self.blocks * self.across
        if ids is None:
            self.ids = None
            ids = jnp.zeros((1, plan.length), jnp.int32)
        else:  # padding joins the last document, so that each of its queries sees some key
            self.ids = jnp.pad(ids, ((0, 0), (0, q.shape[-1] - plan.length)), mode="edge")[:, None]
        self.table, steps = self._list_blocks(ids)
        self.grid = len(q), k.shape[1], self.spans, self.share, steps

    def _list_blocks(self, ids: Int[Array, "B T"]) -> tuple[Int[Array, " entries"], Array]:
        """Entries hold 4 * place + kind. Short lists end by repeating their last place, hidden."""
        some, every = visibility(ids, self.plan.block, self.plan.block, self.plan.causal)
        kinds = some.astype(jnp.int32) + every
        kinds = jnp.pad(kinds, ((0, 0), (0, 0), (0, -self.blocks % self.across)))
        kinds = kinds.reshape(len(ids), self.blocks, self.spans, self.across).swapaxes(1, 2)
        # Queries that see nothing in a span still need a step, to write their zeros.
        listed = (kinds > 0) | (~kinds.any(-1, keepdims=True) & (jnp.arange(self.across) == 0))
        kinds, listed = kinds.reshape(-1, self.most), listed.reshape(-1, self.most)
        places = jnp.arange(self.most, dtype=jnp.int32)
        entries = jnp.sort(jnp.where(listed, 4 * places + kinds, 4 * self.most))
        idle = jnp.max(listed * 4 * places, axis=-1, keepdims=True) + _HIDDEN
        counts = listed.sum(-1, keepdims=True, dtype=jnp.int32)
        return jnp.where(places < counts, entries, idle).ravel(), counts.max()

    def _look_up(self, table: Ref, batch: Any, span: Any, step: Any) -> tuple[Array, Array, Array]:
        entry = table[((batch if self.packed else 0) * self.spans + span) * self.most + step]
        place, across = entry >> 2, jnp.int32(self.across)
        return jax.lax.div(place, across), span * across + jax.lax.rem(place, across), entry & 3

    def step(self, table: Ref) -> Step:
        """Return the step that the calling kernel is at."""
        look_up = functools.partial(self._look_up, table, pl.program_id(0), pl.program_id(2))
        now, end = pl.program_id(4), pl.num_programs(4) - 1
        queries, keys, kind = look_up(now)
        first = (now == 0) | (look_up(jnp.maximum(now - 1, 0))[0] != queries)
        last = (now == end) | (look_up(jnp.minimum(now + 1, end))[0] != queries)
        return Step(queries, keys, kind, first, last)

    def spec(self, shape: tuple[Any, ...], index: Callable[..., Any]) -> pl.BlockSpec:
        """Return a block placed by `index(batch, key head, query head, span, queries, keys)`."""

        def index_map(batch: Any, group: Any, span: Any, member: Any, step: Any, table: Ref) -> Any:
            queries, keys, _ = self._look_up(table, batch, span, step)
            return index(batch, group, group * self.share + member, span, queries, keys)

        return pl.BlockSpec(shape, index_map)

    def of_queries(self, x: Any) -> pl.BlockSpec:
        shape = None, None, x.shape[2], self.plan.block
        return self.spec(shape, lambda b, g, h, span, queries, keys: (b, h, 0, queries))

    def of_keys(self, x: Any) -> pl.BlockSpec:
        shape = None, None, x.shape[2], self.plan.block
        return self.spec(shape, lambda b, g, h, span, queries, keys: (b, g, 0, keys))

    def of_ids(self) -> tuple[tuple[pl.BlockSpec, ...], tuple[Array, ...]]:
        """Return specs and operands for the segment ids of queries and keys, if there are any."""
        if self.ids is None:
            return (), ()
        shape = None, 1, self.plan.block
        specs = (
            self.spec(shape, lambda b, g, h, span, queries, keys: (b, 0, queries)),
            self.spec(shape, lambda b, g, h, span, queries, keys: (b, 0, keys)),
        )
        return specs, (self.ids, self.ids)


COMPILER_PARAMS = tpu.compiler_params(*["parallel"] * 3, *["arbitrary"] * 2)


def for_each_strip(
    plan: Plan,
    step: Step,
    q: Ref,
    k: Ref,
    ids: tuple[Ref, ...],
    body: Callable[[slice, Float[Array, "keys strip"]], None],
) -> None:
    """Call `body` with each strip of queries in this step's block, and the strip's logits.

    Logits are unscaled, with keys down the rows and -inf where hidden. On the diagonal a strip
    has only the keys up to its own. Each kind of block gets its own code, so most need no mask.
    """
    ragged = plan.length % plan.block and not plan.causal

    def run(diagonal: bool, masked: bool) -> None:
        keys = k[...].T
        if masked and ids:
            key_ids = jnp.broadcast_to(ids[1][...], (LANES, plan.block)).T

        def logits(strip: slice) -> Array:
            seen = strip.stop if diagonal else plan.block
            values = tpu.dot(keys[:seen], q[:, strip])
            if masked and ids:
                same = jnp.tile(key_ids[:seen], (1, values.shape[1] // LANES)) == ids[0][:, strip]
                values = jnp.where(same, values, -jnp.inf)
            key, query = (jax.lax.broadcasted_iota(jnp.int32, values.shape, i) for i in (0, 1))
            if masked and ragged:
                values = jnp.where(key < plan.length - step.keys * plan.block, values, -jnp.inf)
            if diagonal:
                values = jnp.where(key <= query + strip.start, values, -jnp.inf)
            return values

        starts = range(0, plan.block, plan.strip)
        strips = [slice(start, min(start + plan.strip, plan.block)) for start in starts]
        # One strip ahead, or the compiler leaves the MXU idle during the softmax.
        ready = logits(strips[0])
        for strip, following in itertools.pairwise(strips):
            current, ready = ready, logits(following)
            body(strip, current)
        body(strips[-1], ready)

    partly = step.kind == _PARTLY_VISIBLE
    if plan.causal:
        pl.when(partly & (step.queries == step.keys))(lambda: run(diagonal=True, masked=True))
        partly &= step.queries != step.keys
        if plan.length <= plan.block:
            return
    if ids or ragged:
        pl.when(partly)(lambda: run(diagonal=False, masked=True))
    pl.when(step.kind == _VISIBLE)(lambda: run(diagonal=False, masked=False))
