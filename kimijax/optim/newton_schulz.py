"""Muon's update direction (Moonlight, arXiv 2502.16982, section 2)."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def orthogonalize(
    x: Float[Array, "... rows cols"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "... rows cols"]:
    """Five Newton-Schulz steps on each matrix, which bring its singular values near 1.

    A matrix that is split across devices is gathered first, so the mesh never changes the result.
    """
    placement = jax.typeof(x).sharding
    y = x / (jnp.sqrt(jnp.sum(x**2, (-2, -1), keepdims=True)) + 1e-7)
    y = y.astype(dtype)
    if split := any(placement.spec[-2:]):
        y = jax.sharding.reshard(y, placement.update(spec=jax.P(*placement.spec[:-2])))
    tall = x.shape[-2] > x.shape[-1]

    def step(_: Array, y: Array) -> Array:
        gram = y @ y.mT
        return 3.4445 * y + (-4.7750 * gram + 2.0315 * (gram @ gram)) @ y

    y = jax.lax.fori_loop(0, 5, step, y.mT if tall else y)
    y = (y.mT if tall else y).astype(x.dtype)
    return jax.sharding.reshard(y, placement) if split else y


def scale_by_muon(
    momentum: float = 0.95, rms: float = 0.2, dtype: DTypeLike | None = None
) -> optax.GradientTransformation:
    """Nesterov momentum, orthogonalised over each array's last two axes.

    Args:
        rms: the size of the update. 0.2 is about AdamW's, so both can share a rate and a decay.
        dtype: for Newton-Schulz. By default float32 on a CPU, and bfloat16 elsewhere.
    """

    def directions(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        automatic = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        arrays, structure = jax.tree.flatten(updates)
        results = _orthogonalize_all(arrays, dtype or automatic)
        scaled = [rms * math.sqrt(max(x.shape[-2:])) * x for x in results]
        return jax.tree.unflatten(structure, scaled)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(directions))


def _orthogonalize_all(arrays: list[Array], dtype: DTypeLike) -> list[Array]:
    """Small matrices of one shape go through together, which compiles and runs much faster."""
    batches = collections.defaultdict(list)
    results = {}
    for index, x in enumerate(arrays):
        if x.size > 2**18 or any(jax.typeof(x).sharding.spec):
            results[index] = orthogonalize(x, dtype)
        else:
            batches[x.shape[-2:], x.dtype].append(index)
    for (shape, _), members in batches.items():
        stacks = [arrays[index].reshape(-1, *shape) for index in members]
        cuts = np.cumsum([len(stack) for stack in stacks[:-1]], dtype=int)
        pieces = jnp.split(orthogonalize(jnp.concatenate(stacks), dtype), cuts)
        results |= {i: x.reshape(arrays[i].shape) for i, x in zip(members, pieces, strict=True)}
    return [results[index] for index in range(len(arrays))]
