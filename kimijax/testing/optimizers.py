"""The check of an optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from kimijax import params, sharding
from kimijax.models import materialize
from kimijax.optim import OptimizerConfig
from kimijax.params import Clip, Init, Role
from kimijax.testing.assertions import check_meshes, error_context, finite


def check_optimizer(config: OptimizerConfig, width: int = 32) -> None:
    """An optimizer must take weights of every role, stacked ones too, and go downhill at the
    given learning rate. Its state must keep its shapes, and a zero gradient must do no harm.
    """
    declared = _weights_of_every_role(width)
    roles = params.roles(declared)

    def build(lr: Any) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(config.build(lr, roles, jnp.float32))

    @jax.jit
    def third_update(weights: dict[str, Array], slope: float, lr: float) -> optax.Updates:
        """On a loss that falls as the weights grow, so that decay cannot pass for descent."""
        grads, quiet = optax.tree.scale(-slope, weights), {"layers": jnp.zeros((2, 2))}

        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, optax.Updates]:
            updates, state = build(lr).update(grads, state, weights, max_logits=quiet)
            return state, updates

        with jax.default_matmul_precision("highest"):
            updates = jax.lax.scan(step, build(0.0).init(weights), length=3)[1]
        return jax.tree.map(lambda history: history[-1], updates)

    def on(mesh: Mesh, slope: float = 1.0, lr: float = config.lr) -> Any:
        with jax.set_mesh(mesh):
            weights = params.arrays(materialize.initialize(declared, 0, mesh))
            return jax.device_get(third_update(weights, slope, lr))

    alone = sharding.single_device()
    with error_context(
        "The optimizer fails in a step, which traces `lr` and fixes the state's shape"
    ):
        updates = on(alone)
    weights = jax.device_get(params.arrays(materialize.initialize(declared, 0, alone)))
    if jax.tree.map(np.shape, updates) != jax.tree.map(np.shape, weights):
        raise AssertionError("The optimizer's updates are not shaped like the weights.")
    if not finite([updates, on(alone, slope=0.0)]):
        raise AssertionError("The optimizer has updates that are not finite. Add an epsilon.")
    if any(update.any() for update in on(alone, lr=0.0).values()):
        raise AssertionError("The optimizer moves at a rate of 0. Use the `lr` that `build` gets.")
    if sum(np.vdot(updates[name], weights[name]) for name in weights) <= 0:
        raise AssertionError("The optimizer does not go downhill. Updates are added to weights.")
    check_meshes("The optimizer", on, updates)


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
