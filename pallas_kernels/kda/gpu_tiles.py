"""What the Hopper KDA kernels are made of: square tiles, moved and multiplied by one warpgroup.

In HBM every large array is a matrix with a row for each token and the heads side by side, which is
how the inputs already lie. An operand is a list of bfloat16 parts, as `hopper.py` explains.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import MATRIX, PER_COLUMN, PER_ROW, Parts, Ref

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, Shaped

TILE = hopper.ROWS  # the tokens in a chunk, and the channels handled at a time

Carry = TypeVar("Carry")
Tile = jax.Array  # float32 [64, 64], in registers
Mask = jax.Array  # bool [64, 64]


class Plan(NamedTuple):
    """All that is fixed when the kernels are traced."""

    batch: int
    chunks: int  # in one sequence
    heads: int
    key_tiles: int
    value_tiles: int
    parts: int
    scale: float
    g_min: float | None
    stages: int
    interpret: Any

    def matrix(self, tiles: int, parts: int | None = None) -> Parts:
        """The type in HBM of a matrix with so many tiles for each chunk and head."""
        shape = (self.batch * self.chunks * TILE, self.heads * tiles * TILE)
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * (parts or self.parts)


def launch(
    body: Callable[..., None],
    name: str,
    grid: tuple[int, ...],
    outputs: Any,
    scratch: Any,
    plan: Plan,
) -> Callable[..., Any]:
    """A kernel that runs body(position, inputs, outputs, scratch), the last three being trees."""

    def run(*inputs: Any) -> Any:
        leaves, tree = jax.tree.flatten((inputs, outputs))
        count = len(jax.tree.leaves(inputs))

        def block(*refs: Any) -> None:
            # CUDA allows only its first grid axis to be long, so all of ours share that one.
            index = jax.lax.axis_index("block")
            position: list[Array] = []
            for size in reversed(grid):
                index, coordinate = hopper.divide(index, size)
                position.insert(0, coordinate)
            body(position, *jax.tree.unflatten(tree, refs[:-1]), refs[-1])
            plgpu.wait_smem_to_gmem(0)

        results = plgpu.kernel(
            block,
            out_type=leaves[count:],
            scratch_types=[scratch],
            grid=(math.prod(grid),),
            grid_names=("block",),
            kernel_name=name,
            interpret=plan.interpret,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )(*leaves[:count])
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return jax.named_call(run, name=name)


def loop(first: int, stop: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    return jax.lax.fori_loop(jnp.int32(first), jnp.int32(stop), body, carry)


def buffers(parts: int, width: int = TILE) -> Parts:
    return [hopper.tile(TILE, width) for _ in range(parts)]


def nth(index: Int[Array, ""], size: int = TILE) -> pl.Slice:
    return pl.ds(index * size, size)


def window(ref: Ref, row: Int[Array, ""], column: Int[Array, ""], width: int = TILE) -> Ref:
    return ref.at[nth(row), nth(column, width)]


def fetch(source: Parts, row: Array, column: Array, target: Parts, barrier: Ref) -> None:
    """Start copying from HBM. Each part arrives once on the barrier."""
    for hbm, shared in zip(source, target, strict=True):
        plgpu.copy_gmem_to_smem(window(hbm, row, column, shared.shape[1]), shared, barrier)


def send(source: Parts, target: Parts, row: Array, column: Array) -> None:
    """Start copying to HBM what has been committed to shared memory."""
    for shared, hbm in zip(source, target, strict=True):
        plgpu.copy_smem_to_gmem(shared, window(hbm, row, column, shared.shape[1]))


def split(x: Float[Array, "M N"], count: int) -> Parts:
    """`hopper.split` with integer rounding: a cast to bfloat16 and back is as slow as an exp."""
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    high = jax.lax.bitcast_convert_type((bits + 0x8000) & -0x10000, jnp.float32)
    return [high.astype(jnp.bfloat16), *split(x - high, count - 1)]


def put(target: Parts, x: Float[Array, "M N"] | Parts) -> None:
    """Write to shared memory. Products and copies see it only after `commit_smem`."""
    parts = x if isinstance(x, Sequence) else split(x, len(target))
    for ref, part in zip(target, parts, strict=True):
        ref[...] = part


def get(source: Parts, dtype: Any = jnp.float32) -> Float[Array, "M N"]:
    """Read from shared memory."""
    first, *rest = (plgpu.load(ref, layout=MATRIX).astype(dtype) for ref in source)
    return sum(rest, first)


def read(ref: Ref) -> Float[Array, "M N"]:
    """Read from HBM straight into registers."""
    return plgpu.load(ref, layout=MATRIX, optimized=False)


def read_per_row(ref: Ref) -> Shaped[Array, " M"]:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def read_per_column(ref: Ref) -> Shaped[Array, " N"]:
    return plgpu.load(ref, layout=PER_COLUMN, optimized=False)


def write(ref: Ref, x: Array) -> None:
    """Write from registers straight to HBM."""
    ref[...] = x


def dot(
    *terms: tuple[Parts, Parts], onto: Float[Array, "M N"] | None = None
) -> Float[Array, "M N"]:
    """The sum of a @ b over the terms, finished: the operands may be overwritten afterwards."""

    def accumulate(total: Ref) -> None:
        for a, b in terms:
            hopper.multiply(total, a, b)

    if onto is None:
        onto = zeros(terms[0][1][0].shape[1])
    return pl.run_state(accumulate)(plgpu.ACC.init(onto))


def zeros(width: int = TILE) -> Float[Array, "64 N"]:
    return hopper.full((TILE, width), 0)


def per_row(x: Shaped[Array, " 64"]) -> Shaped[Array, "64 64"]:
    return hopper.spread(x, (TILE, TILE), 0)


def per_column(x: Shaped[Array, " N"]) -> Shaped[Array, "64 N"]:
    return hopper.spread(x, (TILE, len(x)), 1)


def rows() -> Int[Array, " 64"]:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)


def columns() -> Int[Array, "64 64"]:
    return hopper.iota((TILE, TILE), 1)


def between(first: Int[Array, " 64"], stop: Int[Array, " 64"]) -> Mask:
    """In each row, the columns from `first` and before `stop`."""
    column = columns()
    return (column >= per_row(first)) & (column < per_row(stop))


def ones_between(first: Int[Array, " 64"], stop: Int[Array, " 64"]) -> Float[Array, "64 64"]:
    """`between` as bfloat16, where these halves are exact and an instruction does two columns."""
    middle, reach = (
        per_row((x.astype(jnp.float32) * 0.5).astype(jnp.bfloat16))
        for x in (first + stop - 1, stop - first + 1)
    )
    distance = abs(columns().astype(jnp.float32).astype(jnp.bfloat16) - middle)
    return jnp.minimum(jnp.maximum(reach - distance, 0), 1)


def diagonal() -> Mask:
    return columns() == per_row(rows())


def keep(mask: Mask, x: Tile) -> Tile:
    return jax.lax.select(mask, x, jnp.zeros_like(x))
