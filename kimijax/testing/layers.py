"""The checks of the parts of a layer."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int

from kimijax import layers, params, sharding
from kimijax.layers import Activations, Context, FeedForward, Mixer, Residual
from kimijax.models import materialize
from kimijax.params import Init, ParamSpec
from kimijax.testing.assertions import assert_close, check_meshes, error_context, finite
from kimijax.testing.decoding import check_decoding

_NORM_EPS = 1e-5
_SUBLAYERS = 4

Apply = Callable[[Any, Activations, Context], Activations]


def check_mixer(config: layers.MixerConfig, width: int = 32, length: int = 37) -> None:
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


def check_feed_forward(config: layers.FeedForwardConfig, width: int = 32, length: int = 37) -> None:
    """A feed-forward makes the promises of a token mixer."""
    layer = config.build(width, _NORM_EPS, Init(width**-0.5))
    _check_layer("The feed-forward", layer, _feed_forward, width, length)


def check_residual(config: layers.ResidualConfig, width: int = 32, length: int = 37) -> None:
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
