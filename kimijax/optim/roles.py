"""Finding each parameter's role in someone's tree."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from kimijax.errors import suggest
from kimijax.params import Role, by_path, dotted

Roles = Any
"""`Role`s in a tree shaped like the parameters, or in a dict by dotted path. It may be partial:
an array that is left out is a "matrix" if it has two axes or more, and a "gain" if not."""


def checked_roles(roles: Roles) -> dict[str, Role]:
    found = by_path(roles)
    for name, role in found.items():
        if not isinstance(role, Role):
            raise TypeError(f'roles: {name} is {role!r}. Give a Role, such as Role("embedding").')
    return found


def map_roles(function: Callable[[Role], Any], roles: Roles, params: optax.Params) -> Any:
    """Return a tree shaped like `params` that holds `function(role)`."""
    given = checked_roles(roles)
    names = by_path(params).keys()
    for name in given.keys() - names:
        raise ValueError(f"roles: there is no parameter {name!r}. {suggest(name, names)}")

    def visit(path: tuple[Any, ...], array: jax.Array) -> Any:
        return function(given.get(dotted(path), Role("matrix" if array.ndim >= 2 else "gain")))

    return jax.tree.map_with_path(visit, params)


def on_arrays(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Show `inner` the arrays in Flax's variables, so that their paths are those of the roles."""
    inner = optax.with_extra_args_support(inner)

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    def bare(tree: Any) -> Any:
        return jax.tree.map(
            lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable
        )

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, state = inner.update(bare(updates), state, bare(params), **extra_args)
        return jax.tree.unflatten(jax.tree.structure(updates), jax.tree.leaves(steps)), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(bare(params)), update)
