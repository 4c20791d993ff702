"""The checks of an optimizer and of a schedule."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from kimijax import params, sharding
from kimijax.models import materialize
from kimijax.optim import OptimizerConfig, ScheduleConfig
from kimijax.params import Clip, Init, Role
from kimijax.testing.assertions import check_meshes, error_context, finite


def check_optimizer(config: OptimizerConfig, width: int = 32) -> None:
    """An optimizer must take weights of every role, stacked ones too, and go downhill at the
    given learning rate. Its state must keep its shapes, and a zero gradient must do no harm.
    """
    declared = _weights_of_every_role(width)
    roles = params.roles(declared)

    def build(lr: Any, dtype: Any) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(config.build(lr, roles, dtype))

    @functools.partial(jax.jit, static_argnums=3)
    def third_update(
        weights: dict[str, Array], slope: float, lr: float, dtype: Any = jnp.float32
    ) -> optax.Updates:
        """On a loss that falls as the weights grow, so that decay cannot pass for descent."""
        grads, quiet = optax.tree.scale(-slope, weights), {"layers": jnp.zeros((2, 2))}

        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, optax.Updates]:
            updates, state = build(lr, dtype).update(grads, state, weights, max_logits=quiet)
            return state, updates

        with jax.default_matmul_precision("highest"):
            updates = jax.lax.scan(step, build(0.0, dtype).init(weights), length=3)[1]
        return jax.tree.map(lambda history: history[-1], updates)

    def on(mesh: Mesh, slope: float = 1.0, lr: float = config.lr) -> Any:
        with jax.set_mesh(mesh):
            weights = params.arrays(materialize.initialize(declared, 0, mesh))
            return jax.device_get(third_update(weights, slope, lr))

    alone = sharding.single_device()
    with error_context(
        "The optimizer fails in a step, which traces `lr` and fixes the state's shape",
        "Choose with jnp.where, and return a state with the shapes and dtypes of `init`'s.",
    ):
        updates = on(alone)
    weights = jax.device_get(params.arrays(materialize.initialize(declared, 0, alone)))
    if jax.tree.map(np.shape, updates) != jax.tree.map(np.shape, weights):
        raise AssertionError(
            "The optimizer's updates are not shaped like the weights. A matrix is the last two "
            "axes of a weight, which may have more."
        )
    if not finite([updates, on(alone, slope=0.0)]):
        raise AssertionError("The optimizer has updates that are not finite. Add an epsilon.")
    if any(update.any() for update in on(alone, lr=0.0).values()):
        raise AssertionError("The optimizer moves at a rate of 0. Use the `lr` that `build` gets.")
    if sum(np.vdot(updates[name], weights[name]) for name in weights) <= 0:
        raise AssertionError("The optimizer does not go downhill. Updates are added to weights.")
    with error_context("The optimizer fails for a model in bfloat16", "Keep its state in float32."):
        jax.eval_shape(lambda: third_update(weights, 1.0, config.lr, jnp.bfloat16))
    fix = "Weights are split over devices. Give a product its out_sharding, or use on_shards."
    check_meshes("The optimizer", on, updates, fix=fix)


def check_schedule(config: ScheduleConfig) -> None:
    """A schedule must give a share from 0 to 1 at each step of any run, from its arguments alone.

    If it says that it `cools_down`, it must.
    """
    warmup = config.warmup_steps
    for steps in sorted({1, 2, warmup, warmup + 1, 10 * warmup + 1000} - {0}):
        chosen = sorted({*range(0, steps, steps // 1000 + 1), steps - 1})
        with error_context(
            f"The schedule fails in a run of {steps} steps",
            "A run may be no longer than its warm-up. Divide by max(..., 1).",
        ):
            shares = [config.remaining(step, steps) for step in chosen]
        for step, share in zip(chosen, shares, strict=True):
            if not isinstance(share, numbers.Real) or not -1e-9 <= float(share) <= 1 + 1e-9:
                raise AssertionError(
                    f"The schedule gives {share!r} at step {step} of {steps}. Return a Python "
                    "float from 0 to 1. The warm-up, the floor and `lr` are applied to it."
                )
        if [config.remaining(step, steps) for step in reversed(chosen)] != shares[::-1]:
            raise AssertionError(
                "The schedule depends on earlier calls, so a resumed run would differ. Compute "
                "it from `step` and `steps` alone."
            )
    if not any(config.factor(step, steps) > 0 for step in chosen):
        raise AssertionError("The schedule is always 0. Return the share that remains of the peak.")
    if config.cools_down and shares[-1] > 0.2:
        raise AssertionError(
            f"The schedule ends at {shares[-1]:.2g} of its peak, but `cools_down` is true, and a "
            "study trusts that. End near 0, or override that property."
        )


def _weights_of_every_role(width: int) -> Any:
    init = Init(width**-0.5)
    layer = {
        "query": init.matrix((width, 2 * width), "embed heads", Clip(((width, 0.5),))),
        "experts": init.matrix((2, 2 * width, width), "experts hidden embed"),
        "taps": init.normal((4, width), Role("filter")),
        "rates": init.normal((4,), Role("other")),
        "gain": params.gain(width),
    }
    return {
        "embedding": init.normal((3 * width, width), Role("embedding", "_ embed")),
        "layers": materialize.stack(layer, range(2)),
        "head": init.normal((width, 3 * width), Role("head", "embed _")),
    }
