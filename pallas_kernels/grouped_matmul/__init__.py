"""Each run of rows times its own matrix: the expert computation of a mixture of experts."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch
from pallas_kernels.grouped_matmul import reference, xla

_BACKENDS: dict[str, Any] = {"reference": reference.grouped_matmul, "xla": xla.grouped_matmul}


def grouped_matmul(
    x: Float[Array, "M K"],
    w: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    backend: dispatch.Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "M N"]:
    """Multiply the first `group_sizes[0]` rows by `w[0]`, the next run by `w[1]`, and so on.

    Rows past the last group give 0 and get no gradient, whatever they hold.
    `interpret` runs a Pallas back end on a CPU; other back ends ignore it.
    """
    group_sizes = jnp.asarray(group_sizes)
    dispatch.check_shapes(
        "grouped_matmul", x=(x, "M K"), w=(w, "E K N"), group_sizes=(group_sizes, "E")
    )
    run = dispatch.choose("grouped_matmul", backend, _BACKENDS)
    dtype = jnp.result_type(x, w)
    if not len(x):
        return jnp.zeros((0, w.shape[-1]), dtype)
    return run(jnp.asarray(x, dtype), jnp.asarray(w, dtype), group_sizes.astype(jnp.int32))
