"""One training step: gradient accumulation, clipping, and the update of weights and buffers."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from kimijax import params, sharding
from kimijax.data import Batch
from kimijax.layers import stats
from kimijax.layers.parts import part
from kimijax.layers.stats import Stats
from kimijax.models import LanguageModel
from kimijax.optim.optimizers import with_lr_factors
from kimijax.runs.config import RunConfig
from kimijax.train.objectives.next_token import next_token_loss

Weights = dict[str, Array]
Loss = Callable[[LanguageModel, Any], tuple[Float[Array, ""], Stats]]
"""A loss summed over a microbatch. The step divides it by the whole batch's `weights`."""


class TrainState(NamedTuple):
    """`rounded` holds copies of some weights in the dtype of computation, and is not saved.

    The update writes them along with the weights, which spares each step a pass to cast them.
    """

    weights: Weights
    optimizer: optax.OptState
    rounded: Weights


class StepMetrics(NamedTuple):
    """`loss` leaves out auxiliary losses. Both it and the gradients are from before the update."""

    loss: Float[Array, ""]
    grad_squares: dict[str, Float[Array, " leading"]]
    stats: Stats


class TrainStep:
    """The jitted step of one stage. Use it with the mesh of `model` set."""

    def __init__(
        self,
        config: RunConfig,
        model: LanguageModel,
        loss: Loss = next_token_loss,
        frozen: Collection[str] = (),
    ) -> None:
        """`model` gives the structure, and may be abstract. `frozen` lists dotted paths."""
        self._config, self._model, self._loss, self._frozen = config, model, loss, frozen
        self._roles = self._unfrozen(params.roles(model))
        self.clipped = {r.clip.source_of(path) for path, r in self._roles.items() if r.clip}
        """The paths of the modules whose heads QK-Clip can rescale."""
        with model.mesh_context():
            self.jitted = sharding.jit(self._step, donate_argnums=0)

    def abstract_state(self) -> TrainState:
        """Return the shapes and shardings of the state."""
        weights = params.arrays(self._model)
        optimizer = jax.eval_shape(self._optimizer(0.0).init, self._trainable(weights))
        mesh = jax.tree.leaves(weights)[0].sharding.mesh

        def on_devices(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            placement = NamedSharding(mesh, x.sharding.spec if x.sharding else jax.P())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement)

        rounded = jax.eval_shape(self._rounded, weights)
        return TrainState(weights, *jax.tree.map(on_devices, (optimizer, rounded)))

    def initial_state(self, weights: Weights) -> TrainState:
        placements = jax.tree.map(lambda x: x.sharding, self.abstract_state().optimizer)
        init = jax.jit(self._optimizer(0.0).init, out_shardings=placements)
        return self.state_of(weights, init(self._trainable(weights)))

    def state_of(self, weights: Weights, optimizer: optax.OptState) -> TrainState:
        return TrainState(weights, optimizer, self._rounded(weights))

    def _rounded(self, weights: Weights) -> Weights:
        names = (name for name, role in self._roles.items() if role.rounded)
        dtype = self._model.dtype
        return {name: weights[name].astype(dtype) for name in names if weights[name].dtype != dtype}

    def _optimizer(self, lr: Any) -> optax.GradientTransformationExtraArgs:
        config, weights = self._config.optimizer, params.arrays(self._model)
        factors = {
            name: config.lr_factor(role, weights[name].shape) for name, role in self._roles.items()
        }
        return with_lr_factors(config.build(lr, self._roles, self._model.dtype), factors)

    def _unfrozen(self, by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in by_path.items() if path not in self._frozen}

    def _trainable(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self._roles}

    def _step(
        self, state: TrainState, batch: Batch, lr: Float[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        model = params.with_arrays(self._model, state.weights)
        trainable = self._trainable(state.weights)
        loss, grads, reported = self._accumulate(model, trainable | state.rounded, batch)
        with part("optimizer"):
            grads = optax.tree.cast_like(grads, trainable)
            squares = {name: jnp.sum(g**2, range(1, g.ndim)) for name, g in grads.items()}
            squares = jax.lax.optimization_barrier(squares)  # or the norm reads all gradients again
            if limit := self._config.train.grad_clip:
                norm = jnp.sqrt(sum(x.sum() for x in squares.values()))
                grads = optax.tree.scale(limit / jnp.maximum(norm, limit), grads)
            max_logits = stats.named(reported, "max_logit") if self.clipped else {}
            updates, optimizer = self._optimizer(lr).update(
                grads, state.optimizer, trainable, max_logits=max_logits
            )
            weights = state.weights | optax.apply_updates(trainable, updates)
            weights |= self._unfrozen(model.updated_buffers(reported))
            state = self.state_of(weights, optimizer)
        return state, StepMetrics(loss, squares, stats.for_logs(reported))

    def _accumulate(
        self, model: LanguageModel, trainable: Weights, batch: Batch
    ) -> tuple[Array, Weights, Stats]:
        """Accumulate the gradients of the microbatches, and their stats.

        Each replica sums its own microbatches first, so gradients cross the data axis only once.
        """
        count = len(batch.tokens)
        replicas = jax.sharding.get_abstract_mesh().shape.get("data", 1) if count > 1 else 1
        shared = model, trainable, jnp.maximum(batch.weights.sum(), 1e-9)
        local = functools.partial(self._sum_microbatches, count * replicas)
        if replicas == 1:
            return local(shared, batch)
        losses, grads, reported = sharding.on_replicas(local, shared, batch)
        return losses.sum(), jax.tree.map(lambda x: x.sum(0), grads), stats.combine(reported)

    def _sum_microbatches(
        self, parts: int, shared: tuple[LanguageModel, Weights, Array], batch: Batch
    ) -> tuple[Array, Weights, Stats]:
        """The whole batch has so many equal `parts`, over which auxiliary losses are averaged."""
        model, trainable, total_weight = shared

        def objective(trainable: Weights, microbatch: Batch) -> tuple[Array, tuple[Array, Stats]]:
            summed, reported = self._loss(params.with_arrays(model, trainable), microbatch)
            loss, terms = summed / total_weight, stats.loss_terms(reported, total_weight)
            total = loss + stats.added_loss(reported, total_weight, parts)
            return total, (loss, stats.combinable(reported | terms, probes=False))

        gradient = jax.grad(objective, has_aux=True)
        if parts == 1:
            grads, (loss, reported) = gradient(trainable, jax.tree.map(lambda x: x[0], batch))
            return loss, grads, reported

        def add(grads: Weights, microbatch: Batch) -> tuple[Weights, Any]:
            more, outcome = gradient(trainable, microbatch)
            # Otherwise XLA tries to sum whole, unscattered gradients, and its TPU compiler fails.
            more = jax.tree.map(jax.lax.optimization_barrier, more)
            return optax.tree.add(grads, more), outcome

        grads, (losses, reported) = jax.lax.scan(
            add, optax.tree.zeros_like(trainable, jnp.float32), batch
        )
        return losses.sum(), grads, stats.combine(reported)
