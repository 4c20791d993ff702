"""Per-head Muon (Kimi K3, arXiv 2607.24653, section 2.5)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from kimijax.optim.roles import Roles, checked_roles
from kimijax.params import dotted


def by_head(inner: optax.GradientTransformation, roles: Roles) -> optax.GradientTransformation:
    """Show `inner` each array whose role has `per_head` as stacks of matrices, one for a head."""
    heads = {name: role.per_head for name, role in checked_roles(roles).items() if role.per_head}

    def split(path: tuple[Any, ...], x: Array) -> Any:
        if (parts := heads.get(dotted(path))) is None:
            return x
        if x.shape[-1] % sum(parts):
            raise ValueError(
                f"roles: {dotted(path)} has {x.shape[-1]} columns, which heads of {sum(parts)} "
                "do not fill. Correct Role.per_head."
            )
        return _split(x, parts)

    def join(path: tuple[Any, ...], like: Array, blocks: Any) -> Array:
        return _join(blocks, like) if dotted(path) in heads else blocks

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        blocks, weights = (jax.tree.map_with_path(split, tree) for tree in (updates, params))
        blocks, state = inner.update(blocks, state, weights)
        return jax.tree.map_with_path(join, updates, blocks), state

    return optax.GradientTransformation(
        lambda params: inner.init(jax.tree.map_with_path(split, params)), update
    )


def _split(
    x: Float[Array, "... rows H*D"], parts: tuple[int, ...]
) -> list[Float[Array, "... H rows part"]]:
    """Heads stay on the devices that hold them."""
    placement = jax.typeof(x).sharding
    by_head = placement.update(spec=jax.P(*placement.spec, None)) if any(placement.spec) else None
    heads = jnp.reshape(x, (*x.shape[:-1], -1, sum(parts)), out_sharding=by_head)
    return jnp.split(heads.swapaxes(-2, -3), np.cumsum(parts[:-1], dtype=int), axis=-1)


def _join(blocks: list[Float[Array, "... H rows part"]], like: Array) -> Array:
    placement = jax.typeof(like).sharding
    heads = jnp.concatenate(blocks, axis=-1).swapaxes(-2, -3)
    return heads.reshape(like.shape, out_sharding=placement if any(placement.spec) else None)
