"""A module under test, and how it is run. Whatever its kind, it is presented as a mixer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from kimijax import params, sharding
from kimijax.layers import Context, Mixer, Stats, stats
from kimijax.models import materialize
from kimijax.params import Init, ParamSpec

NORM_EPS = 1e-5
VOCABULARY = Init(1.0).vocabulary


def sizes(width: int) -> tuple[int, float, Init]:
    """Return the arguments of a config's `build`. Weights keep the size of what they multiply."""
    return width, NORM_EPS, Init(width**-0.5)


def splittable(length: int) -> int:
    return length + length % 2 if jax.device_count() > 1 else length


def first_document(length: int) -> int:
    """Odd, to end inside any chunk, and short, so that the second document spans two devices."""
    return length // 3 | 1


def without_zeros(declared: Any) -> Any:
    """A parameter that starts at zero would hide every fault behind it."""

    def filled(spec: ParamSpec) -> ParamSpec:
        def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            values = spec.initializer(rng, shape)
            return values if values.any() else 0.1 * rng.standard_normal(shape)

        return dataclasses.replace(spec, initializer=draw)

    specs: dict[str, Any] = params.arrays(declared, nnx.Param)
    changes: dict[str, Any] = {k: filled(v) for k, v in specs.items() if isinstance(v, ParamSpec)}
    return params.with_arrays(declared, changes)


def jit_once(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a whole program that runs too briefly to be worth optimizing on a CPU."""

    @functools.cache
    def jitted() -> Any:  # Asking for the platform on import would start JAX.
        quick = {"xla_backend_optimization_level": 0} if sharding.on_cpu() else None
        return jax.jit(function, compiler_options=quick, **options)

    return lambda *inputs: jitted()(*inputs)


def run(function: Any, declared: Any, *inputs: Any, mesh: Mesh | None = None) -> Any:
    """Return `function(module, *inputs)` as NumPy arrays, at full precision."""
    mesh = mesh or sharding.single_device()
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        module = materialize.initialize(without_zeros(declared), 0, mesh)
        return jax.device_get(function(module, *inputs))


class Inputs(NamedTuple):
    x: Any
    tokens: Any
    segment_ids: Any

    @classmethod
    def random(cls, width: int, length: int, seed: int = 0, rows: int = 2) -> Self:
        """Each row is one document."""
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rows, length, width), np.float32)
        tokens = rng.integers(VOCABULARY, size=(rows, length), dtype=np.int32)
        return cls(x, tokens, 0 * tokens)

    def packed(self) -> Self:
        """Cut each row into two documents."""
        length = self.tokens.shape[1]
        is_second = np.arange(length) >= first_document(length)
        return self._replace(segment_ids=self.segment_ids + is_second)

    def redrawn(self, where: Any) -> Self:
        """Put other tokens wherever a mask of [B, T] is true."""
        other = self.random(self.x.shape[2], self.x.shape[1], seed=1)
        where = np.broadcast_to(where, self.tokens.shape)
        x = np.where(where[..., None], other.x, self.x)
        return self._replace(x=x, tokens=np.where(where, other.tokens, self.tokens))

    def placed(self) -> tuple[Array, Context]:
        return sharding.place(self.x, "batch time _"), Context.of(self.segment_ids, self.tokens)


class Results(NamedTuple):
    """`tokenwise` holds the output, and the shared values that have an entry for each token."""

    tokenwise: dict[str, Any]
    stats: Stats
    gradients: Any = None

    def at(self, *index: Any) -> dict[str, np.ndarray]:
        return {name: x[index] for name, x in self.tokenwise.items()}


@jax.jit
def forward(module: Mixer, inputs: Inputs) -> Results:
    x, context = inputs.placed()
    y, _, reported = module(x, context, None)
    shared = {f"shared.{path}": value for path, value in params.by_path(context.shared).items()}
    # A histogram is internal, and rounding moves values between its bins.
    logged = stats.for_logs(stats.combinable(reported, probes=True))
    return Results({"output": y} | shared, logged)


@jit_once
def with_gradients(module: Mixer, inputs: Inputs) -> Results:
    def objective(weights: dict[str, Array], x: Array) -> tuple[Array, Results]:
        found = forward(params.with_arrays(module, weights), inputs._replace(x=x))
        squares = sum(jnp.sum(y.astype(jnp.float32) ** 2) for y in found.tokenwise.values())
        return squares + stats.added_loss(stats.under("module", found.stats), 1), found

    weights = params.arrays(module, nnx.Param)
    gradients, found = jax.grad(objective, (0, 1), has_aux=True)(weights, inputs.x)
    return found._replace(gradients=dict(zip(("weights", "x"), gradients, strict=True)))
