"""The gradient rule that every back end of the grouped matmul shares."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.common.types import Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def differentiable(
    forward: Callable[..., Array], backward: Callable[..., Any], x: Array, w: Array, groups: Array
) -> Array:
    """Return `forward(x, w, groups)`, whose gradients are `backward(x, w, groups, d_y)`."""
    return forward(x, w, groups)


differentiable.defvjp(
    lambda forward, backward, *inputs: (differentiable(forward, backward, *inputs), inputs),
    lambda forward, backward, inputs, d_y: (*backward(*inputs, d_y), None),
)


def from_kernels(
    product: Callable[..., Array], weight_gradient: Callable[..., Array], **options: Any
) -> Callable[[Array, Array, Array], Array]:
    """Return the op of a Pallas back end, whose `product` also gives d_x when `transposed`."""

    def backward(x: Array, w: Array, groups: Array, d_y: Array) -> tuple[Array, Array]:
        d_x = product(d_y, w, groups, transposed=True, **options)
        return d_x, weight_gradient(x, d_y, groups, **options)

    forward = functools.partial(product, transposed=False, **options)
    return functools.partial(differentiable, forward, backward)
