"""The decoding cache: a KV cache with an entry for each token, or a window of the last few."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.layers.base import Context


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """A KV cache, which grows with the sequence. The prefix cache shares its blocks.

    Attributes:
        slots: where each sequence of the batch has its entries, among those on its device. A batch
            can thus be any choice of sequences, and nothing is copied to form it.
    """

    entries: Float[Array, "slots G length C"]
    slots: Int[Array, " B"] | None = None

    @classmethod
    def empty(cls, rows: int, length: int, heads: int, channels: int, dtype: DTypeLike) -> Self:
        placement = sharding.spec(_layout(heads))
        return cls(jnp.zeros((rows, heads, length, channels), dtype, out_sharding=placement))

    @property
    def layout(self) -> str:
        return _layout(self.entries.shape[1])

    def extended(self, x: Float[Array, "B T G C"], context: Context) -> Self:
        """Return it with these tokens' entries at their positions."""

        def write(entries: Array, slots: Array, x: Array, positions: Array) -> Array:
            place = entries.at[slots[:, None], :, positions]
            return place.set(x.astype(entries.dtype), mode="drop", wrap_negative_indices=False)

        batch, heads, *_ = self.layout.split()
        inputs = (x, f"{batch} _ {heads} _"), (real_positions(context), "batch _")
        entries = sharding.on_shards(write, *self.for_shards(), *inputs, out=self.layout)
        return dataclasses.replace(self, entries=entries)

    def read(self, context: Context) -> Float[Array, "B G length C"]:
        """Return every position of each sequence, with zeros after its latest token."""

        def whole(entries: Array, slots: Array, positions: Array) -> Array:
            return read_block(entries, slots, positions, 0, entries.shape[2])

        positions = real_positions(context), "batch _"
        return sharding.on_shards(whole, *self.for_shards(), positions, out=self.layout)

    def for_shards(self) -> tuple[tuple[Array, str], tuple[Array, str]]:
        assert self.slots is not None, "the engine gives each row its slot"
        return (self.entries, self.layout), (self.slots, "batch")


def _layout(heads: int) -> str:
    return "batch heads _ _" if heads > 1 else "batch _ _ _"


def real_positions(context: Context) -> Int[Array, "B T"]:
    """Return the positions, with -1 for padding."""
    return jnp.where(context.real, context.positions, -1)


def read_block(
    entries: Float[Array, "slots G length C"],
    slots: Int[Array, " B"],
    positions: Int[Array, "B T"],
    start: int | Int[Array, ""],
    size: int,
) -> Float[Array, "B G size C"]:
    """Zero what lies past a sequence's end, since a mask would not stop a stale NaN there."""
    _, heads, _, channels = entries.shape

    def of_row(slot: Array) -> Array:
        return jax.lax.dynamic_slice(entries, (slot, 0, start, 0), (1, heads, size, channels))[0]

    written = start + jnp.arange(size) <= positions.max(1, keepdims=True)
    return jnp.where(written[:, None, :, None], jax.vmap(of_row)(slots), 0)


def carry_over(
    tail: Float[Array, "B N ..."], x: Float[Array, "B T ..."], context: Context
) -> tuple[Float[Array, "B N+T ..."], Float[Array, "B N ..."]]:
    """Prepend the N cached tokens to `x`. Also return the last N that are not padding."""
    placement, size = jax.typeof(x).sharding.spec, tail.shape[1]
    joined = jnp.concatenate([sharding.place(tail.astype(x.dtype), placement), x], axis=1)

    def latest(joined: Array, counts: Array) -> Array:
        return jax.vmap(lambda row, n: jax.lax.dynamic_slice_in_dim(row, n, size))(joined, counts)

    inputs = (joined, placement), (context.real.sum(1), "batch")
    return joined, sharding.on_shards(latest, *inputs, out=placement).astype(tail.dtype)
