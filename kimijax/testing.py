"""Contract checks for the author of a new layer, residual scheme or optimizer.

Each raises AssertionError, naming the broken promise. With two or more devices
(JAX_NUM_CPU_DEVICES=2 simulates them), each also splits the work along every mesh axis in turn,
which must change nothing.
"""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from kimijax import layers, params, sharding
from kimijax.config.mesh import MeshConfig
from kimijax.decode.kv_cache import StepBatch, advance, empty_cache
from kimijax.errors import UserError
from kimijax.layers import Activations, Cache, Context, FeedForward, Mixer, Residual
from kimijax.models import materialize
from kimijax.optim import OptimizerConfig
from kimijax.params import Clip, Init, ParamSpec, Role

__all__ = ["check_feed_forward", "check_mixer", "check_optimizer", "check_residual"]

MESH_AXES = ("fsdp", "tensor", "expert", "context")


def check_meshes(
    name: str, on: Callable[[Mesh], Any], unsplit: Any, axes: Sequence[str] = MESH_AXES
) -> None:
    for axis in axes if jax.device_count() > 1 else ():
        mesh = MeshConfig(data=1, **{axis: 2}).build()
        try:
            with error_context(f"{name} fails with mesh.{axis}=2"):
                split = on(mesh)
        except UserError as error:
            warnings.warn(f"{name} was not checked with mesh.{axis}=2: {error}", stacklevel=2)
        else:
            assert_close(split, unsplit, f"{name} changes with mesh.{axis}=2", tolerance=1e-3)


@contextlib.contextmanager
def error_context(fault: str) -> Iterator[None]:
    """JAX's errors say what went wrong, but not which promise that breaks."""
    try:
        yield
    except (AssertionError, UserError):
        raise
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


def finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def assert_close(found: Any, expected: Any, fault: str, tolerance: float = 1e-4) -> None:
    """Compare each array. One that should be zero is allowed the others' rounding noise."""
    noise = 1e-3 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        error, size = np.abs(one - other).max(), np.abs(other).max()
        if not error <= tolerance * max(size, noise):
            raise AssertionError(f"{fault}: values of up to {size:.3g} differ by {error:.3g}.")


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


# The width of a call, and how many real tokens each of two rows brings to it.
_CALLS = (8, (8, 3)), (1, (1, 1)), (8, (0, 8)), (1, (1, 0)), (8, (1, 6))


class _Alone(nnx.Module):
    """Stands in for a whole decoder, with a table of inputs for its embedding."""

    def __init__(self, mixer: Mixer, table: Float[Array, "tokens width"]) -> None:
        self.mixer, self.table = mixer, nnx.data(table)

    def init_cache(self, rows: int, length: int) -> Cache:
        return self.mixer.init_cache(rows, length, self.table.dtype)

    def __call__(self, rows: None, context: Context, cache: Cache) -> tuple[Activations, Cache]:
        x = self.table.at[context.tokens].get(out_sharding=sharding.spec("batch time _"))
        return self.mixer(x, context.at(0, {}), cache)[:2]


_advance = jax.jit(advance, static_argnums=3)
_empty = jax.jit(empty_cache, static_argnums=(1, 2))


@jax.jit
def _whole_pass(alone: _Alone, tokens: Int[Array, "B T"]) -> Activations:
    return alone(None, Context.of(0 * tokens, tokens), None)[0]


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


def check_optimizer(config: OptimizerConfig, width: int = 32) -> None:
    """An optimizer must take weights of every role, stacked ones too, and go downhill at the
    given learning rate. Its state must keep its shapes, and a zero gradient must do no harm.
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
            weights = params.arrays(materialize.initialize(declared, 0, mesh))
            return jax.device_get(third_update(weights, slope, lr))

    alone = sharding.single_device()
    with error_context(
        "The optimizer fails in a step, which traces `lr` and fixes the state's shape"
    ):
        updates = on(alone)
    weights = jax.device_get(params.arrays(materialize.initialize(declared, 0, alone)))
    if jax.tree.map(np.shape, updates) != jax.tree.map(np.shape, weights):
        raise AssertionError("The optimizer's updates are not shaped like the weights.")
    if not finite([updates, on(alone, slope=0.0)]):
        raise AssertionError("The optimizer has updates that are not finite. Add an epsilon.")
    if any(update.any() for update in on(alone, lr=0.0).values()):
        raise AssertionError("The optimizer moves at a rate of 0. Use the `lr` that `build` gets.")
    if sum(np.vdot(updates[name], weights[name]) for name in weights) <= 0:
        raise AssertionError("The optimizer does not go downhill. Updates are added to weights.")
    check_meshes("The optimizer", on, updates)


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
