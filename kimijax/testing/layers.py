"""The contracts of mixers, feed-forwards and residual connections, and of decoding."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from kimijax import params, sharding
from kimijax.decode.kv_cache import StepBatch, advance, empty_cache
from kimijax.layers import (
    Activations,
    Cache,
    Context,
    FeedForward,
    FeedForwardConfig,
    Mixer,
    MixerConfig,
    Residual,
    ResidualConfig,
)
from kimijax.models import materialize
from kimijax.params import Init, ParamSpec
from kimijax.testing.common import assert_close, check_meshes, error_context, finite

_NORM_EPS = 1e-5
_SUBLAYERS = 4

Apply = Callable[[Any, Activations, Context], Activations]


def check_mixer(config: MixerConfig, width: int = 32, length: int = 37) -> None:
    """A token mixer must declare a role for each parameter, keep its input's shape, have finite
    gradients, be causal and keep packed documents apart. If it has an `init_cache`, decoding must
    give what a whole pass gives.
    """
    mixer = config.build(width, _NORM_EPS, Init(width**-0.5))
    _check_layer("The mixer", mixer, _mix, width, length)
    if type(mixer).init_cache is Mixer.init_cache:
        warnings.warn("The mixer has no init_cache, so it can train but not decode.", stacklevel=2)
    else:
        check_decoding(_without_zeros(mixer), width, length)


def check_feed_forward(config: FeedForwardConfig, width: int = 32, length: int = 37) -> None:
    """A feed-forward makes the promises of a token mixer."""
    layer = config.build(width, _NORM_EPS, Init(width**-0.5))
    _check_layer("The feed-forward", layer, _feed_forward, width, length)


def check_residual(config: ResidualConfig, width: int = 32, length: int = 37) -> None:
    """A residual connection makes the promises of a token mixer, unrolled and inside a scan."""
    name, residual = "The residual connection", config.build(width, _NORM_EPS, _SUBLAYERS)
    with error_context(
        f"{name} fails in a scan, which traces the index and fixes the carry's shape"
    ):
        scanned = _check_layer(name, residual, _scanned, width, length)
    unrolled = _check_layer(name, residual, _unrolled, width, length)
    assert_close(scanned, unrolled, f"{name} changes inside a scan")


def _check_layer(name: str, declared: Any, apply: Apply, width: int, length: int) -> np.ndarray:
    """Check a layer, and return its output."""
    declared = _without_zeros(declared)
    if jax.device_count() > 1:
        length += length % 2
    x, other = np.random.default_rng(0).standard_normal((2, 2, length, width), np.float32)
    # Odd, to fall inside any chunk; early, so that the second document spans two devices.
    cut = length // 3 | 1
    whole = np.zeros((2, length), np.int32)
    packed = whole + (np.arange(length) >= cut)

    def on(mesh: Mesh, x: np.ndarray = x, segment_ids: np.ndarray = packed) -> Any:
        with jax.set_mesh(mesh):
            module = materialize.initialize(declared, 0, mesh)
            return jax.device_get(_output_and_gradients(apply, module, x, segment_ids))

    alone = sharding.single_device()
    y, _ = on(alone, x, whole)
    if y.shape != x.shape:
        raise AssertionError(f"{name} turns shape {x.shape} into {y.shape}.")
    if not finite(unsplit := on(alone)):
        raise AssertionError(f"{name} has outputs or gradients that are not finite.")

    other_future = np.concatenate([x[:, :cut], other[:, cut:]], axis=1)
    assert_close(
        on(alone, other_future, whole)[0][:, :cut], y[:, :cut], f"{name} sees later tokens"
    )
    behind_another = np.concatenate([other[:, :cut], x[:, :-cut]], axis=1)
    second = on(alone, behind_another, packed)[0][:, cut:]
    assert_close(second, y[:, :-cut], f"{name} lets one packed document affect the next")
    check_meshes(name, on, unsplit)
    return y


@functools.partial(jax.jit, static_argnums=0)
def _output_and_gradients(
    apply: Apply, module: Any, x: Activations, segment_ids: Int[Array, "B T"]
) -> tuple[Activations, Any]:
    def loss(weights: dict[str, Array], x: Activations) -> tuple[Array, Activations]:
        placed = sharding.place(x, "batch time _")
        y = apply(params.with_arrays(module, weights), placed, Context.of(segment_ids))
        return jnp.sum(y**2), y

    with jax.default_matmul_precision("highest"):
        gradients, y = jax.grad(loss, (0, 1), has_aux=True)(params.arrays(module, nnx.Param), x)
    return y, gradients


def _mix(mixer: Mixer, x: Activations, context: Context) -> Activations:
    return mixer(x, context, None)[0]


def _feed_forward(layer: FeedForward, x: Activations, context: Context) -> Activations:
    return layer(x, context)[0]


def _sublayer(residual: Residual, carry: Any, index: Any) -> tuple[Any, None]:
    return residual.write(carry, jnp.sin(residual.read(carry, index)[0] + index), index), None


def _unrolled(residual: Residual, x: Activations, context: Context) -> Activations:
    carry = residual.start(x)
    for index in range(_SUBLAYERS):
        carry, _ = _sublayer(residual, carry, index)
    return residual.read(carry, _SUBLAYERS)[0]


def _scanned(residual: Residual, x: Activations, context: Context) -> Activations:
    step = functools.partial(_sublayer, residual)
    carry, _ = jax.lax.scan(step, residual.start(x), jnp.arange(_SUBLAYERS))
    return residual.read(carry, _SUBLAYERS)[0]


def _without_zeros(declared: Any) -> Any:
    """A parameter that starts at zero would hide every fault behind it."""

    def filled(spec: ParamSpec) -> ParamSpec:
        def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            values = spec.initializer(rng, shape)
            return values if values.any() else 0.1 * rng.standard_normal(shape)

        return dataclasses.replace(spec, initializer=draw)

    specs: dict[str, Any] = params.arrays(declared, nnx.Param)
    changes: dict[str, Any] = {k: filled(v) for k, v in specs.items() if isinstance(v, ParamSpec)}
    return params.with_arrays(declared, changes)


# The width of a call, and how many real tokens each of two rows brings to it.
_CALLS = (8, (8, 3)), (1, (1, 1)), (8, (0, 8)), (1, (1, 0)), (8, (1, 6))


class _Alone(nnx.Module):
    """Stands in for a whole decoder, with a table of inputs for its embedding."""

    def __init__(self, mixer: Mixer, table: Float[Array, "tokens width"]) -> None:
        self.mixer, self.table = mixer, nnx.data(table)

    def init_cache(self, rows: int, length: int) -> Cache:
        return self.mixer.init_cache(rows, length, self.table.dtype)

    def __call__(
        self, tokens: Int[Array, "B T"], context: Context, cache: Cache
    ) -> tuple[Activations, Cache]:
        x = self.table.at[tokens].get(out_sharding=sharding.spec("batch time _"))
        return self.mixer(x, context, cache)[:2]


_advance = jax.jit(advance, static_argnums=3)
_empty = jax.jit(empty_cache, static_argnums=(1, 2))


@jax.jit
def _whole_pass(alone: _Alone, tokens: Int[Array, "B T"]) -> Activations:
    return alone(tokens, Context.of(0 * tokens), None)[0]


def check_decoding(declared: Mixer, width: int, length: int) -> None:
    table = np.random.default_rng(0).standard_normal((4 * length, width), np.float32)
    tokens, earlier = np.arange(4 * length, dtype=np.int32).reshape(2, 2, length)

    def built(mesh: Mesh) -> Any:
        return _Alone(materialize.initialize(declared, 0, mesh), cast(Array, table))

    def on(mesh: Mesh) -> np.ndarray:
        with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
            alone = built(mesh)
            blank = _empty(alone, 3 * sharding.shard_count("batch"), length)
            _, used = _decoded(alone, blank, earlier)  # what it leaves in a history must not matter
            return _decoded(alone, used._replace(states=blank.states), tokens)[0]

    with error_context("The mixer fails in decoding"):
        found = on(mesh := sharding.single_device())
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        expected = np.asarray(_whole_pass(built(mesh), tokens))
    assert_close(found, expected, "The mixer decodes differently from a whole pass")
    check_meshes("The mixer's decoding", on, found, ("fsdp", "tensor"))


def _decoded(alone: _Alone, pool: Any, tokens: Int[np.ndarray, "2 T"]) -> tuple[np.ndarray, Any]:
    length, fed, calls = tokens.shape[1], np.zeros(2, np.int32), itertools.cycle(_CALLS)
    rows: list[list[np.ndarray]] = [[], []]
    while (fed < length).any():
        time, offered = next(calls)
        counts = np.minimum(offered, length - fed).astype(np.int32)
        slots = np.where(counts > 0, [1, 0], 3).astype(np.int32)
        piece = np.take_along_axis(tokens, (fed[:, None] + np.arange(time)) % length, 1)
        y, pool = _advance(alone, pool, StepBatch(slots, fed, counts, piece), length)
        for row, outputs, count in zip(rows, np.asarray(y), counts, strict=True):
            row.extend(outputs[:count])
        fed = fed + counts
    return np.array(rows), pool
