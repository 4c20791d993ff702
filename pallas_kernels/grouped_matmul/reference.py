"""The reference multiplies every row by every matrix, and keeps the pairs that belong together."""

import jax.numpy as jnp

from pallas_kernels.common.types import Array, Float, Int


def grouped_matmul(
    x: Float[Array, "M K"], w: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
) -> Float[Array, "M N"]:
    ends = jnp.cumsum(group_sizes)[:, None]
    rows = jnp.arange(x.shape[0])
    member = (ends - group_sizes[:, None] <= rows) & (rows < ends)
    return jnp.einsum("emk,ekn->mn", jnp.where(member[..., None], x, 0), w)
