"""NorMuon (arXiv 2510.05491, algorithm 1): Muon, with a second moment for each neuron.

    O = NewtonSchulz(momentum),  v = beta v + (1 - beta) (the mean of O^2 over a neuron's inputs)
    update = O / (sqrt(v) + eps), scaled to a root mean square of 0.2

The momentum is Nesterov's, as in the authors' code and the built-in `muon`. All but the matrices go
to AdamW. Switch it on with `optimizer.kind: normuon`, or `normuon_clip` to add QK-Clip.
"""

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from pydantic import Field

from kimijax import optim


class NorMuonConfig(optim.MuonConfig):
    kind: str = "normuon"
    beta: float = Field(0.95, ge=0, lt=1)

    def build(
        self, lr: jax.Array, roles: dict[str, optim.Role], dtype: DTypeLike
    ) -> optax.GradientTransformation:
        muon = optim.scale_by_muon(self.momentum, dtype=dtype)
        directions = {
            "normuon": optax.chain(muon, scale_by_neuron(self.beta, self.eps)),
            "adam": optax.scale_by_adam(self.b1, self.b2, self.eps),
        }
        labels = {path: "normuon" if r.kind == "matrix" else "adam" for path, r in roles.items()}
        decays = {path: role.kind != "other" for path, role in roles.items()}
        return optax.chain(
            optax.partition(directions, labels),
            optax.add_decayed_weights(self.weight_decay, decays),
            optax.scale_by_learning_rate(lr),
        )


class NorMuonClipConfig(optim.MuonClipConfig, NorMuonConfig):
    kind: str = "normuon_clip"


def scale_by_neuron(beta: float, eps: float) -> optax.GradientTransformation:
    """Matrices are stored as [..., inputs, outputs], so a neuron is a column."""

    def mean_squares(x: jax.Array) -> jax.Array:
        return jnp.mean(x**2, axis=-2, keepdims=True)

    def normalized(x: jax.Array, moment: jax.Array) -> jax.Array:
        x /= jnp.sqrt(moment) + eps
        return 0.2 * x / (jnp.sqrt(jnp.mean(x**2, axis=(-2, -1), keepdims=True)) + eps)

    def init(params: optax.Params) -> optax.OptState:
        return optax.tree.zeros_like(jax.tree.map(mean_squares, params))

    def update(
        updates: optax.Updates, moments: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        moments = optax.incremental_update(jax.tree.map(mean_squares, updates), moments, 1 - beta)
        return jax.tree.map(normalized, updates, moments), moments

    return optax.GradientTransformation(init, update)
