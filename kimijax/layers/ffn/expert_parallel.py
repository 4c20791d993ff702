"""Expert parallelism: rows travel to the device that holds their expert, and back.

A device cannot know at compile time how many rows it will get, and room for the worst case would
be enormous. So it lists the rows that it is owed, expert by expert, and takes that list one
bufferful at a time. Even routing needs one round; any routing is served, and no row is dropped.
Everything here runs inside a `shard_map`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding

_AXIS = "expert"
_HEADROOM = 1.5  # a buffer's size, over an even share of the rows

Rows = Any
"""A pytree of [rows, channels] arrays, sorted by expert."""
Compute = Callable[[Rows, Any, Int[Array, " experts"]], Float[Array, "rows width"]]
"""Takes rows, the weights of this device's experts, and how many rows each of them has."""


class Runs(NamedTuple):
    """Runs of rows to move. Entry [a, b, i] is the i-th run that device a sends to device b."""

    source: Int[Array, "devices devices runs"]
    target: Int[Array, "devices devices runs"]
    size: Int[Array, "devices devices runs"]

    def reversed(self) -> "Runs":
        return Runs(*(x.swapaxes(0, 1) for x in (self.target, self.source, self.size)))


def ragged_move(rows: Array, into: Array, runs: Runs) -> Array:
    """Write the runs that this device receives over `into`. Only real rows cross the network."""
    me = jax.lax.axis_index(_AXIS)
    source, target, size = (x[me].ravel() for x in runs)
    arriving = runs.size[:, me].ravel()
    return jax.lax.ragged_all_to_all(rows, into, source, size, target, arriving, axis_name=_AXIS)


def padded_move(rows: Array, into: Array, runs: Runs) -> Array:
    """`ragged_move` for a CPU, which lacks that collective: every message has the largest size."""
    me, slot = jax.lax.axis_index(_AXIS), jnp.arange(min(len(rows), len(into)))

    def places(starts: Array, sizes: Array) -> Array:
        """The row for each slot of one message. Spare slots get one that does not exist."""
        shift = jnp.repeat(starts - _starts(sizes), sizes, total_repeat_length=len(slot))
        return jnp.where(slot < sizes.sum(), slot + shift, max(len(rows), len(into)))

    taken = jax.vmap(places)(runs.source[me], runs.size[me])
    messages = jax.lax.all_to_all(rows.at[taken].get(mode="fill", fill_value=0), _AXIS, 0, 0)
    filled = jax.vmap(places)(runs.target[:, me], runs.size[:, me])
    return into.at[filled].set(messages, mode="drop")


def _starts(sizes: Int[Array, "... N"]) -> Int[Array, "... N"]:
    return jnp.cumsum(sizes, -1) - sizes


def runs_of_round(counts: Int[Array, "devices experts"], number: Array, room: int) -> Runs:
    """What moves in one round, if device a has `counts[a, e]` rows for expert e."""
    devices = len(counts)
    sizes, source = (x.reshape(devices, devices, -1) for x in (counts, _starts(counts)))
    owed = sizes.transpose(1, 2, 0)  # [receiver, its expert, sender]
    place = _starts(owed.reshape(devices, -1)).reshape(owed.shape).transpose(2, 0, 1)
    place -= number * room
    first, last = jnp.clip(place, 0, room), jnp.clip(place + sizes, 0, room)
    moves = last > first
    return Runs(moves * (source + first - place), moves * first, last - first)


def _in_rounds(
    work: Callable[[Rows, Array], tuple[Rows, Any]], rows: Rows, sizes: Array
) -> tuple[Rows, Any]:
    """`work(arrived, sizes)` gives rows to send back, and a tree to sum over the rounds."""
    move = padded_move if sharding.on_cpu() else ragged_move
    devices, count = jax.lax.axis_size(_AXIS), len(jax.tree.leaves(rows)[0])
    room = min(devices * count, -(-int(_HEADROOM * count) // 8) * 8)
    counts = jax.lax.all_gather(sizes, _AXIS)
    busiest = counts.reshape(devices, devices, -1).sum((0, 2)).max()
    # The whole mesh takes the same number of rounds, so its collectives stay in step.
    rounds = jax.lax.pmax(-(-busiest // room), jax.sharding.get_abstract_mesh().manual_axes)
    work = jax.jit(work)  # traced once, for its shapes and for the loop

    def blank(length: int, like: Rows) -> Rows:
        return jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), like)

    def one_round(number: Array, so_far: tuple[Rows, Any]) -> tuple[Rows, Any]:
        runs = runs_of_round(counts, number, room)
        arrived = jax.tree.map(functools.partial(move, runs=runs), rows, blank(room, rows))
        results, part = work(arrived, runs.size[:, jax.lax.axis_index(_AXIS)].sum(0))
        returned = jax.tree.map(functools.partial(move, runs=runs.reversed()), results, so_far[0])
        return returned, jax.tree.map(jnp.add, so_far[1], part)

    results, total = jax.eval_shape(work, blank(room, rows), sizes[: len(sizes) // devices])
    start = blank(count, results), jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), total)
    return jax.lax.fori_loop(0, rounds, one_round, start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def expert_parallel(
    compute: Compute, rows: Rows, weights: Any, sizes: Int[Array, " experts"]
) -> Float[Array, "rows width"]:
    """`compute`, as if this device held every expert. `sizes` counts its rows for all of them."""
    return _in_rounds(lambda rows, sizes: (compute(rows, weights, sizes), ()), rows, sizes)[0]


def _forward(compute: Compute, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return expert_parallel(compute, *inputs), inputs


def _backward(compute: Compute, inputs: tuple[Any, ...], d_out: Array) -> tuple[Rows, Any, None]:
    """The rows travel again, since an unknown number of rounds leaves nowhere to keep them."""
    rows, weights, sizes = inputs

    def gradients(arrived: tuple[Rows, Array], sizes: Array) -> tuple[Rows, Any]:
        _, pull_back = jax.vjp(lambda x, w: compute(x, w, sizes), arrived[0], weights)
        return pull_back(arrived[1])

    return *_in_rounds(gradients, (rows, d_out), sizes), None


expert_parallel.defvjp(_forward, _backward)
