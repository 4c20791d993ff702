"""Routed experts: sort tokens by expert, multiply group by group, sort back. None is dropped."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.layers.base import Activations
from kimijax.layers.exchange import at_experts
from kimijax.layers.glu import GLU, swiglu
from kimijax.params import Init, for_shards
from pallas_kernels import grouped_matmul


class Experts(nnx.Module):
    """On a mesh the experts stay where they are, and the tokens come to them."""

    def __init__(self, count: int, width: int, hidden: int, init: Init, glu: GLU = swiglu) -> None:
        self.glu = glu
        self.gate = init.matrix((count, width, hidden), "experts embed hidden")
        self.up = init.matrix((count, width, hidden), "experts embed hidden")
        self.down = init.matrix((count, hidden, width), "experts hidden embed")

    def __call__(
        self, x: Activations, choices: Int[Array, "B T k"], weights: Float[Array, "B T k"]
    ) -> Activations:
        partial_sums = sharding.on_shards(
            functools.partial(_mixture, self.glu),
            *((z, "batch time _") for z in (x, choices, weights.astype(x.dtype))),
            *(for_shards(matrix, x.dtype) for matrix in (self.gate, self.up, self.down)),
            out="hidden batch time _",
        )
        return partial_sums.sum(0)


def _mixture(
    glu: GLU,
    x: Activations,
    choices: Int[Array, "B T k"],
    weights: Float[Array, "B T k"],
    gate: Float[Array, "E width hidden"],
    up: Float[Array, "E width hidden"],
    down: Float[Array, "E hidden width"],
) -> Float[Array, "1 B T width"]:
    order = jnp.argsort(choices.ravel())
    slots = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    shards = sharding.ways("experts")
    sizes = jnp.bincount(choices.ravel(), length=shards * len(gate))
    top_k = choices.shape[-1]
    route = order // top_k, slots.reshape(-1, top_k)
    rows = _spread(x.reshape(-1, x.shape[-1]), *route), weights.ravel()[order, None]
    compute = functools.partial(_feed_forward, glu)
    run = functools.partial(at_experts, compute) if shards > 1 else compute
    results = run(rows, (jnp.concatenate([gate, up], -1), down), sizes)
    return _collect(results, *route).reshape(1, *x.shape)


def _feed_forward(
    glu: GLU,
    rows: tuple[Float[Array, "M width"], Float[Array, "M 1"]],
    matrices: tuple[Float[Array, "E width 2*hidden"], Float[Array, "E hidden width"]],
    sizes: Int[Array, " E"],
) -> Float[Array, "M width"]:
    (x, weights), (gate_and_up, down) = rows, matrices
    gates, ups = jnp.split(grouped_matmul(x, gate_and_up, sizes), 2, -1)
    return grouped_matmul(weights * glu(gates, ups), down, sizes)


# Spreading and collecting are each other's transposes. Saying so keeps both passes to gathers,
# where automatic differentiation would scatter.


@jax.custom_vjp
def _spread(
    x: Float[Array, "N width"], owners: Int[Array, " N*k"], slots: Int[Array, "N k"]
) -> Float[Array, "N*k width"]:
    """Copy each token to its slots."""
    return x[owners]


@jax.custom_vjp
def _collect(
    rows: Float[Array, "N*k width"], owners: Int[Array, " N*k"], slots: Int[Array, "N k"]
) -> Float[Array, "N width"]:
    """Sum each token's slots."""
    return functools.reduce(jnp.add, (rows[column] for column in jnp.unstack(slots, axis=1)))


_spread.defvjp(
    lambda x, *route: (_spread(x, *route), route),
    lambda route, d_rows: (_collect(d_rows, *route), None, None),
)
_collect.defvjp(
    lambda rows, *route: (_collect(rows, *route), route),
    lambda route, d_x: (_spread(d_x, *route), None, None),
)
