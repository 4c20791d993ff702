"""AdamW, Muon and MuonClip from small optax transformations, and per-parameter learning rates."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.typing import DTypeLike
from jaxtyping import Array

from kimijax.optim.newton_schulz import scale_by_muon
from kimijax.optim.per_head import by_head
from kimijax.optim.qk_clip import qk_clip
from kimijax.optim.roles import Roles, map_roles, on_arrays
from kimijax.params import dotted


def _with_decay_and_lr(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    roles: Roles,
    weight_decay: float,
) -> optax.GradientTransformationExtraArgs:
    """Step along a direction, with decoupled weight decay. Norm scales decay too."""
    decays = functools.partial(map_roles, lambda role: role.kind != "other", roles)
    decay = optax.add_decayed_weights(weight_decay, decays)
    return on_arrays(optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate)))


def adamw(
    learning_rate: Any, roles: Roles, weight_decay: float, b1: float, b2: float, eps: float
) -> optax.GradientTransformationExtraArgs:
    return _with_decay_and_lr(optax.scale_by_adam(b1, b2, eps), learning_rate, roles, weight_decay)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    roles: Roles = None,
    *,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    dtype: DTypeLike | None = None,
    per_head: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Muon for each "matrix" and AdamW (`b1`, `b2`, `eps`) for the rest, at one rate and decay.

    With `per_head`, each head of a matrix whose role describes them is orthogonalised alone.
    """
    labels = functools.partial(map_roles, lambda r: "muon" if r.kind == "matrix" else "adam", roles)
    directions = {
        "muon": by_head(scale_by_muon(momentum, dtype=dtype), roles if per_head else None),
        "adam": optax.scale_by_adam(b1, b2, eps),
    }
    direction = optax.partition(directions, labels)
    return _with_decay_and_lr(direction, learning_rate, roles, weight_decay)


def muon_clip(
    learning_rate: optax.ScalarOrSchedule,
    roles: Roles = None,
    *,
    threshold: float = 100.0,
    **muon_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Kimi K2's optimizer: `muon`, then `qk_clip` on the weights whose role has a `Clip`.

    >>> import jax.numpy as jnp
    >>> from kimijax.optim import Clip, Role
    >>> params = {"embed": jnp.ones((50, 8)), "q": jnp.ones((8, 8)), "k": jnp.ones((8, 8))}
    >>> two_heads_of_4 = Role("matrix", clip=Clip(((4, 0.5),), source="attention"))
    >>> roles = {"embed": Role("embedding"), "q": two_heads_of_4, "k": two_heads_of_4}
    >>> optimizer = muon_clip(0.0, roles)
    >>> grads, max_logits = params, {"attention": jnp.array([400.0, 50.0])}
    >>> updates, _ = optimizer.update(grads, optimizer.init(params), params, max_logits=max_logits)
    >>> optax.apply_updates(params, updates)["q"][0].tolist()
    [0.5, 0.5, 0.5, 0.5, 1.0, 1.0, 1.0, 1.0]
    """
    return optax.chain(muon(learning_rate, roles, **muon_options), qk_clip(roles, threshold))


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
