"""What the TPU kernels share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Ref: TypeAlias = Any  # a kernel's view of a buffer

LANES = 128
SUBLANES = 16  # rows of bfloat16 in one register; float32 has half as many

# The smallest on-chip memory since v5e is 64 MiB. What a kernel's buffers leave of the limit
# holds the values that the compiler spills.
VMEM_LIMIT = 60 * 2**20
VMEM_FOR_BUFFERS = 48 * 2**20


def matrix_unit_side() -> int:
    """Of the chip in the current mesh. It steers tiling only, so without a mesh a guess will do."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return 128 if device and device.device_kind.startswith("TPU v5") else 256


def cores() -> int:
    """How many cores share the parallel axes of a grid: two on v5p."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device and device.num_cores) or 1


def compiler_params(*semantics: Any) -> pltpu.CompilerParams:
    """Each axis of the grid is "parallel", which two cores may share, or "arbitrary"."""
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_LIMIT)


def dot(
    a: Float[Array, "_ _"], b: Float[Array, "_ _"], over: tuple[int, int] = (1, 0)
) -> Float[Array, "M N"]:
    """A float32 product that sums `over` one axis of each: (1, 1) is a b^T, (0, 0) is a^T b.

    Left to itself, the matrix unit would round float32 operands to bfloat16.
    """
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    axes = ((over[0],), (over[1],)), ((), ())
    return jax.lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)


def for_each_slice(size: int, step: int, body: Callable[[pl.Slice], None]) -> None:
    """Cover `size` with slices of `step`, in a loop that the compiler does not unroll."""
    count, rest = divmod(size, step)
    if count == 1:
        body(pl.ds(0, step))
    elif count:
        pl.loop(0, count)(lambda i: body(pl.ds(pl.multiple_of(i * step, step), step)))
    if rest:
        body(pl.ds(size - rest, rest))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def unsupported_dtype(dtype: Any) -> str | None:
    if dtype in (jnp.bfloat16, jnp.float32):
        return None
    return f"the TPU kernel takes bfloat16 or float32, not {jnp.dtype(dtype).name}"
