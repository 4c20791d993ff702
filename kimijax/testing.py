"""Contract checks for the author of a new layer, residual scheme or optimizer.

Each raises AssertionError, naming the broken promise. With two or more devices
(JAX_NUM_CPU_DEVICES=2 simulates them), each also splits the work along every mesh axis in turn,
which must change nothing.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int

from kimijax import materialize, params, sharding
from kimijax.errors import UserError
from kimijax.layers import (
    Activations,
    Context,
    FeedForward,
    FeedForwardConfig,
    Mixer,
    MixerConfig,
    Residual,
    ResidualConfig,
)
from kimijax.optim import OptimizerConfig
from kimijax.params import Blank, Clip, Init, Role

__all__ = ["check_feed_forward", "check_mixer", "check_optimizer", "check_residual"]

_NORM_EPS = 1e-5
_SUBLAYERS = 4
_MESH_AXES = ("fsdp", "tensor", "context", "expert")

Apply = Callable[[Any, Activations, Context], Activations]


def check_mixer(config: MixerConfig, width: int = 32, length: int = 37) -> None:
    """A token mixer must declare a role for each parameter, keep its input's shape, have finite
    gradients, be causal and keep packed documents apart.
    """
    mixer = config.build(width, _NORM_EPS, Init(width**-0.5))
    _check_layer("The mixer", mixer, _mix, width, length)


def check_feed_forward(config: FeedForwardConfig, width: int = 32, length: int = 37) -> None:
    """A channel mixer makes the promises of a token mixer."""
    layer = config.build(width, _NORM_EPS, Init(width**-0.5))
    _check_layer("The feed-forward", layer, _feed_forward, width, length)


def check_residual(config: ResidualConfig, width: int = 32, length: int = 37) -> None:
    """A residual scheme makes the promises of a token mixer, both unrolled and inside a scan."""
    name, residual = "The residual scheme", config.build(width, _NORM_EPS, _SUBLAYERS)
    with _blaming(f"{name} fails in a scan, which traces the index and fixes the carry's shape"):
        scanned = _check_layer(name, residual, _scanned, width, length)
    unrolled = _check_layer(name, residual, _unrolled, width, length)
    _agree(scanned, unrolled, f"{name} changes inside a scan")


def check_optimizer(config: OptimizerConfig, width: int = 32) -> None:
    """An optimizer must take weights of every role, stacked ones too, and go downhill at the rate
    that it is given. Its state must keep its shapes, and a zero gradient must do no harm.
    """
    declared = _weights_of_every_role(width)
    roles = params.roles(declared)

    def build(lr: Any) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(config.build(lr, roles, jnp.float32))

    @jax.jit
    def third_update(weights: dict[str, Array], slope: float, lr: float) -> optax.Updates:
        """On a loss that falls as the weights grow, so that decay cannot pass for descent."""
        grads, quiet = optax.tree.scale(-slope, weights), {"layers": jnp.zeros((2, 2))}

        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, optax.Updates]:
            updates, state = build(lr).update(grads, state, weights, max_logits=quiet)
            return state, updates

        with jax.default_matmul_precision("highest"):
            updates = jax.lax.scan(step, build(0.0).init(weights), length=3)[1]
        return jax.tree.map(lambda history: history[-1], updates)

    def on(mesh: Mesh, slope: float = 1.0, lr: float = config.lr) -> Any:
        with jax.set_mesh(mesh):
            weights = params.arrays(materialize.initialise(declared, 0, mesh))
            return jax.device_get(third_update(weights, slope, lr))

    alone = sharding.single_device()
    with _blaming("The optimizer fails in a step, which traces `lr` and fixes the state's shape"):
        updates = on(alone)
    weights = jax.device_get(params.arrays(materialize.initialise(declared, 0, alone)))
    if jax.tree.map(np.shape, updates) != jax.tree.map(np.shape, weights):
        raise AssertionError("The optimizer's updates are not shaped like the weights.")
    if not _finite([updates, on(alone, slope=0.0)]):
        raise AssertionError("The optimizer has updates that are not finite. Add an epsilon.")
    if any(update.any() for update in on(alone, lr=0.0).values()):
        raise AssertionError("The optimizer moves at a rate of 0. Use the `lr` that `build` gets.")
    if sum(np.vdot(updates[name], weights[name]) for name in weights) <= 0:
        raise AssertionError("The optimizer does not go downhill. Updates are added to weights.")
    _check_meshes("The optimizer", on, updates)


def _check_layer(name: str, declared: Any, apply: Apply, width: int, length: int) -> np.ndarray:
    """Gives the output that it found sound."""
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
            module = materialize.initialise(declared, 0, mesh)
            return jax.device_get(_output_and_gradients(apply, module, x, segment_ids))

    alone = sharding.single_device()
    y, _ = on(alone, x, whole)
    if y.shape != x.shape:
        raise AssertionError(f"{name} turns shape {x.shape} into {y.shape}.")
    if not _finite(unsplit := on(alone)):
        raise AssertionError(f"{name} has outputs or gradients that are not finite.")

    other_future = np.concatenate([x[:, :cut], other[:, cut:]], axis=1)
    _agree(on(alone, other_future, whole)[0][:, :cut], y[:, :cut], f"{name} sees later tokens")
    behind_another = np.concatenate([other[:, :cut], x[:, :-cut]], axis=1)
    second = on(alone, behind_another, packed)[0][:, cut:]
    _agree(second, y[:, :-cut], f"{name} lets one packed document affect the next")
    _check_meshes(name, on, unsplit)
    return y


def _check_meshes(name: str, on: Callable[[Mesh], Any], unsplit: Any) -> None:
    for axis in _MESH_AXES if jax.device_count() > 1 else ():
        mesh = sharding.MeshConfig(data=1, **{axis: 2}).build()
        try:
            with _blaming(f"{name} fails with mesh.{axis}=2"):
                split = on(mesh)
        except UserError as error:
            warnings.warn(f"{name} was not checked with mesh.{axis}=2: {error}", stacklevel=2)
        else:
            _agree(split, unsplit, f"{name} changes with mesh.{axis}=2", tolerance=1e-3)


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


def _weights_of_every_role(width: int) -> Any:
    init = Init(width**-0.5)
    layer = {
        "query": init.matrix((width, 2 * width), "embed heads", Clip(((width, 0.5),))),
        "experts": init.matrix((2, 2 * width, width), "experts hidden embed"),
        "taps": init.normal((4, width), Role("filter")),
        "rates": init.normal((4,), Role("other")),
        "gain": params.gain(width),
    }
    return {
        "embedding": init.normal((3 * width, width), Role("embedding", "_ embed")),
        "layers": materialize.stack(layer, range(2)),
        "head": init.normal((width, 3 * width), Role("head", "embed _")),
    }


def _without_zeros(declared: Any) -> Any:
    """A parameter that starts at zero would hide every fault behind it."""

    def filled(blank: Blank) -> Blank:
        def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            values = blank.draw(rng, shape)
            return values if values.any() else 0.1 * rng.standard_normal(shape)

        return dataclasses.replace(blank, draw=draw)

    blanks: dict[str, Any] = params.arrays(declared, nnx.Param)
    changes: dict[str, Any] = {k: filled(v) for k, v in blanks.items() if isinstance(v, Blank)}
    return params.with_arrays(declared, changes)


@contextlib.contextmanager
def _blaming(fault: str) -> Iterator[None]:
    """JAX's errors say what went wrong, but not which promise that breaks."""
    try:
        yield
    except (AssertionError, UserError):
        raise
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


def _finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def _agree(found: Any, expected: Any, fault: str, tolerance: float = 1e-4) -> None:
    """Array by array. One that should be zero is allowed the rounding noise of the others."""
    noise = 1e-3 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        error, size = np.abs(one - other).max(), np.abs(other).max()
        if not error <= tolerance * max(size, noise):
            raise AssertionError(f"{fault}: values of up to {size:.3g} differ by {error:.3g}.")
