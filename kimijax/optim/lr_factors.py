"""Per-parameter learning rates, under any optimizer."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jaxtyping import Array

from kimijax.params import dotted


def with_lr_factors(
    inner: optax.GradientTransformation, factors: Mapping[str, float]
) -> optax.GradientTransformationExtraArgs:
    """Multiply the learning rates of weights, named by dotted path, by their factors.

    `inner` sees each weight divided by its factor, and its update is multiplied by it. That scales
    the step along the gradient, but not weight decay or QK-Clip, which take shares of the weight.
    """
    inner = optax.with_extra_args_support(inner)

    def scaled(tree: Any, power: int) -> Any:
        def scale(path: tuple[Any, ...], x: Array) -> Array:
            factor = factors.get(dotted(path), 1)
            return x if factor == 1 else factor**power * x

        return jax.tree.map_with_path(scale, tree)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = inner.update(updates, state, scaled(params, -1), **extra_args)
        return scaled(updates, 1), state

    return optax.GradientTransformationExtraArgs(
        lambda params: inner.init(scaled(params, -1)), update
    )
