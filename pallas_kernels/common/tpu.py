"""These constants and helpers are shared by the TPU kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common.types import Array, Float

LANES = 128
SUBLANES = 16  # rows of bfloat16 in one vector register; float32 has half as many

# The smallest VMEM since v5e is 64 MiB. What a kernel's buffers leave of the limit
# holds the values that the compiler spills.
VMEM_LIMIT = 60 * 2**20
VMEM_FOR_BUFFERS = 48 * 2**20


def mxu_size() -> int:
    """Return the side of the current mesh's MXU. It only steers tiling, so a guess will do."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return 128 if device and device.device_kind.startswith("TPU v5") else 256


def cores() -> int:
    """Return how many TensorCores share the parallel axes of a grid. A v5p chip has two."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device and device.num_cores) or 1


def compiler_params(*semantics: Any) -> pltpu.CompilerParams:
    """Each axis of the grid is "parallel", which two cores may share, or "arbitrary"."""
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_LIMIT)


def dot(
    a: Float[Array, "_ _"], b: Float[Array, "_ _"], over: tuple[int, int] = (1, 0)
) -> Float[Array, "M N"]:
    """Return a float32 product that contracts the axes `over`: (1, 1) is a b^T, (0, 0) is a^T b.

    Left to itself, the MXU would round float32 operands to bfloat16.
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
