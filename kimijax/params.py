"""Parameters that know their role: it decides their sharding, their optimizer and their decay."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kimijax import sharding

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Clip:
    """How QK-Clip rescales a projection whose last axis lists heads one after another.

    Attributes:
        slices: `(channels, exponent)` for each part of one head. A head whose logits must shrink
            by a factor f has each part multiplied by `f ** exponent`.
        source: this projection's key in `max_logits`. By default, the dotted path of its parent.
    """

    slices: tuple[tuple[int, float], ...]
    source: str | None = None

    def source_of(self, path: str) -> str:
        """Return the key in `max_logits` of the projection at this dotted path."""
        return path.rpartition(".")[0] if self.source is None else self.source


@dataclasses.dataclass(frozen=True)
class Growth:
    """Under muP, a weight's fan-in and fan-out as multiples of those at the base width."""

    fan_in: float = 1.0
    fan_out: float = 1.0


@dataclasses.dataclass(frozen=True)
class Role:
    """What a parameter is for.

    Attributes:
        kind: Muon takes each "matrix", over its last two axes; AdamW takes the rest. Weight decay
            spares only "other".
        layout: logical axes, as in `kimijax.sharding`. Further leading axes are stacks of layers.
        clip: set on query and key projections.
        per_head: set on query, key and value projections: the channels of each part of one head.
            Per-head Muon takes every such part as a matrix of its own.
        readout: set on a vector whose products with the activations are summed. Its last axis is
            then a fan-in to muP.
        growth: filled in by a model that uses muP.
        rounded: set on a large weight that its layer only ever casts to the dtype of computation.
            A training step then gives the layer a copy that is already cast.
    """

    kind: Literal["matrix", "embedding", "head", "gain", "filter", "other"]
    layout: str = ""
    clip: Clip | None = None
    per_head: tuple[int, ...] = ()
    readout: bool = False
    growth: Growth = Growth()
    rounded: bool = False


class Buffer(nnx.Variable):
    """Saved with the weights but out of the optimizer's reach, such as a router's bias."""


Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
"""Returns initial values of a shape. A stack of matrices is drawn one matrix at a time."""


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """A declared variable's shape, sharding and initializer. Declaring allocates nothing.

    Attributes:
        stack: for a variable with a leading axis of layers, the name that seeds each layer.
    """

    shape: tuple[int, ...]
    layout: str
    initializer: Initializer
    stack: tuple[str, ...] = ()


def zeros(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape)


def parameter(shape: tuple[int, ...], role: Role, draw: Initializer) -> nnx.Param:
    """Declare a float32 parameter."""
    role = dataclasses.replace(role, layout=role.layout or " ".join("_" * len(shape)))
    return nnx.Param(ParamSpec(shape, role.layout, draw), role=role)


def gain(*shape: int, readout: bool = False) -> nnx.Param:
    """Declare a norm's scale, which starts at one."""
    return parameter(shape, Role("gain", readout=readout), lambda rng, shape: np.ones(shape))


def buffer(*shape: int) -> Buffer:
    """Declare a float32 buffer that starts at zero."""
    return Buffer(ParamSpec(shape, " ".join("_" * len(shape)), zeros))


@dataclasses.dataclass(frozen=True)
class Init:
    """Declares parameters that start from the model's normal distribution."""

    std: float
    vocabulary: int = 256

    def normal(self, shape: tuple[int, ...], role: Role) -> nnx.Param:
        return parameter(shape, role, lambda rng, s: self.std * rng.standard_normal(s, np.float32))

    def embedding(self, width: int) -> nnx.Param:
        """Declare a table with a row for each token of the vocabulary."""
        return self.normal((self.vocabulary, width), Role("embedding", "_ embed"))

    def matrix(
        self,
        shape: tuple[int, ...],
        layout: str,
        clip: Clip | None = None,
        per_head: tuple[int, ...] = (),
    ) -> nnx.Param:
        """Declare an [in, out] matrix, or a stack of them."""
        return self.normal(shape, Role("matrix", layout, clip, per_head))


def for_shards(weight: nnx.Param, dtype: DTypeLike) -> tuple[Array, str]:
    """Return a weight as an input of `sharding.on_shards`, cast before it is all-gathered."""
    return weight[...].astype(dtype), sharding.in_use(weight.role.layout)


def linear(
    x: Float[Array, "B T in"], weight: nnx.Param, precision: jax.lax.PrecisionLike = None
) -> Float[Array, "B T out"]:
    """Compute `x @ weight` in `x`'s dtype.

    Each device returns a partial product on a leading axis. The sum over it is the all-reduce of
    tensor parallelism.
    """

    def multiply(x: Array, matrix: Array) -> Array:
        # With a single axis of rows, XLA's CPU gradient needs no transposed copy: a third faster.
        tokens = x.reshape(-1, x.shape[-1])
        if sharding.on_cpu() and len(tokens) >= 2 * len(matrix) >= 4 * matrix.shape[1]:
            # The weight's gradient then transposes the narrow outputs, and not the wide inputs.
            matrix = optimization_barrier(optimization_barrier(matrix).T).T
        y = jnp.matmul(tokens, matrix, precision=precision)
        return y.reshape(1, *x.shape[:2], -1)

    matrix, layout = for_shards(weight, x.dtype)
    rows, cols = layout.split()
    inputs = (x, f"batch time {rows}"), (matrix, layout)
    return sharding.on_shards(multiply, *inputs, out=f"{rows} batch time {cols}").sum(0)


def linears(x: Float[Array, "B T in"], *weights: nnx.Param) -> list[Float[Array, "B T out"]]:
    """Compute `linear(x, weight)` for each weight. On a GPU, the gradient of `x` is cheaper so."""
    return list(map(linear, _copies(x, len(weights)), weights))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _copies(x: Array, count: int) -> list[Array]:
    return [x] * count


# XLA folds a sum into the product on its left, and JAX would put the running sum there.
_copies.defvjp(
    lambda x, count: ([x] * count, None),
    lambda count, _, parts: (functools.reduce(lambda total, part: part + total, parts),),
)


def dotted(path: tuple[Any, ...]) -> str:
    """Format a pytree path as "a.0.b"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_path(tree: Any) -> dict[str, Any]:
    """Return a pytree's leaves by dotted path."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def variables(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Any]:
    """Return a module's variables by dotted path."""
    leaves = jax.tree.leaves_with_path(module, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return {dotted(path): leaf for path, leaf in leaves if isinstance(leaf, kind)}


def arrays(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, Array]:
    """Return a module's arrays by dotted path, as optimizers and checkpoints see them."""
    return {name: variable.get_value() for name, variable in variables(module, kind).items()}


def specs(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> dict[str, ParamSpec]:
    """Return the `ParamSpec`s of a module that has only been declared."""
    return cast(dict[str, ParamSpec], arrays(module, kind))


def roles(module: nnx.Module) -> dict[str, Role]:
    """Return the roles by dotted path. The parameters of Flax's own layers have none."""
    found = variables(module, nnx.Param).items()
    return {name: variable.role for name, variable in found if hasattr(variable, "role")}


def with_arrays(module: Tree, values: Mapping[str, Array]) -> Tree:
    """Copy a module, with these arrays in place of its own."""
    return jax.tree.map_with_path(lambda path, old: values.get(dotted(path[:-1]), old), module)


def replaced(module: Tree, **attributes: Any) -> Tree:
    """Copy a module, sharing its arrays, with these attributes in place of its own."""
    copy = jax.tree.map(lambda x: x, module)
    for name, value in attributes.items():
        setattr(copy, name, value)
    return copy
