"""One layer of any kind as a Flax module, for a model of the user's own."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Int

from kimijax import layers, params, sharding
from kimijax.config.base import Component
from kimijax.config.ffn import MixtureConfig
from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError
from kimijax.layers import stats
from kimijax.layers.base import Context, apply
from kimijax.layers.stats import Stats
from kimijax.models import materialize
from kimijax.params import Init, Role

Shared = dict[str, Any]
Results = tuple[Array, Stats, Shared]

_EXCHANGING_AXES = ("context", "expert")  # Layers trade tokens along axes of these names.

_UNKNOWN = 2**31 - 1  # a vocabulary whose size marks the weights that depend on it


def create_layer(
    config: Component,
    width: int,
    *,
    rngs: nnx.Rngs,
    vocab_size: int | None = None,
    sublayers: int | None = None,
    norm_eps: float = 1e-5,
    init_std: float = 0.02,
) -> Any:
    """Return a `LoneLayer` with fresh weights, or for a residual connection a `Residual`.

    A layer with a table of tokens needs `vocab_size`, and a residual connection needs `sublayers`.
    """
    init = Init(init_std, vocab_size or _UNKNOWN)
    sizes = width, norm_eps, init
    module: nnx.Module
    if isinstance(config, MixtureConfig):
        config.check_groups(width)
    match config:
        case layers.MixerConfig() | layers.FeedForwardConfig():
            module = _Sublayer(config.build(*sizes), width)
        case layers.NormConfig():
            module = _Norm(config.build(*sizes), width, norm_eps)
        case layers.EmbeddingConfig():
            module = _Embedding(config.build(*sizes), config.table_width(width), init)
        case layers.HeadConfig():
            module = _Head(config.build(*sizes), width, init)
        case layers.ResidualConfig() if sublayers:
            module = config.build(width, norm_eps, sublayers)
        case layers.ResidualConfig():
            raise UserError(
                f"{config.kind} needs to know how many `sublayers` it joins. Pass that."
            )
        case _:
            raise UserError(
                "create_layer takes the config of a mixer, a feed-forward, a norm, an embedding, a "
                f"head or a residual connection, such as layers.KDAConfig(), and not {config!r}."
            )
    if not vocab_size and any(_UNKNOWN in spec.shape for spec in params.specs(module).values()):
        raise UserError(f"{config.kind} has weights for each token. Pass `vocab_size`.")
    return _initialized(module, rngs.params())


def _initialized(module: nnx.Module, key: Array) -> nnx.Module:
    """The key is traced if a model is created under `nnx.jit`, `nnx.vmap` or `nnx.eval_shape`."""
    specs = params.specs(jax.tree.map_with_path(materialize.declared, module))

    def draw(words: ArrayLike) -> dict[str, np.ndarray]:
        seed = int.from_bytes(np.asarray(words).tobytes(), "little")
        return {
            name: materialize.draw_shard(spec, name, seed, (slice(None),) * len(spec.shape))
            for name, spec in specs.items()
        }

    shapes = {name: jax.ShapeDtypeStruct(x.shape, np.float32) for name, x in specs.items()}
    later = functools.partial(jax.pure_callback, draw, shapes, vmap_method="sequential")
    words, mesh = jax.random.key_data(key), jax.sharding.get_abstract_mesh()
    if not isinstance(words, jax.core.Tracer):
        values = jax.tree.map(jnp.asarray, draw(words))
    elif mesh.empty or mesh.manual_axes:
        values = later(words)
    else:  # Every device draws, since JAX cannot return one device's callback from a mesh.
        values = jax.shard_map(later, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(words)
    for name, spec in specs.items() if _is_ours(mesh) else ():
        sharding.check_divisible(f"an axis of {name}", spec.shape, spec.layout)
        values[name] = sharding.place(values[name], sharding.stored(spec.shape, spec.layout))
    return params.with_arrays(module, values)


class LoneLayer(nnx.Module):
    """What a kind built, as `layer`, beside any weight that a `LanguageModel` would hold for it."""

    def __init__(self, layer: Any, width: int | None) -> None:
        """`width` is that of the input, or None if the input is token ids."""
        self.layer, self.width = layer, width

    @abc.abstractmethod
    def compute(self, x: Array, context: Context) -> tuple[Array, Stats]: ...

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        *,
        tokens: Int[ArrayLike, "B T"] | None = None,
        depth: int | Int[Array, ""] = 0,
        shared: Shared | None = None,
    ) -> tuple[Array, Stats]:
        """Return the output and the stats. The other arguments fill the layer's `Context`.

        What the layer passes on to later ones is put into the dict `shared`.
        """
        x = jnp.asarray(x)
        self._check(x, segment_ids, tokens)
        rows = x, segment_ids, tokens if self.width else x, shared or {}
        with jax.sharding.use_abstract_mesh(_mesh_of(self, rows)):
            y, reported, passed_on = _run(self, depth, rows)
        if shared is not None:
            shared.update(passed_on)
        return y, stats.under("layer", reported)

    def _check(self, x: Array, *ids: Any) -> None:
        kind, last = (jnp.floating, (self.width,)) if self.width else (jnp.integer, ())
        if x.ndim < 2 or x.shape[2:] != last or not jnp.issubdtype(x.dtype, kind):
            wanted = f"floats [batch, time, {self.width}]" if last else "token ids [batch, time]"
            raise UserError(f"This layer takes {wanted}, but got {x.dtype}{list(x.shape)}.")
        if any(each is not None and np.shape(each) != x.shape[:2] for each in ids):
            raise UserError(f"segment_ids and tokens must have the shape {list(x.shape[:2])}.")
        if jax.typeof(x).manual_axis_type.varying:
            raise UserError("To call this layer in jax.shard_map, pass that check_vma=False.")


class _Sublayer(LoneLayer):
    def compute(self, x: Array, context: Context) -> tuple[Array, Stats]:
        y, _, reported = apply(self.layer, x, context)
        return y.astype(x.dtype), reported


class _Norm(LoneLayer):
    def __init__(self, layer: layers.Norm | None, width: int, eps: float) -> None:
        super().__init__(layer, width)
        self.gain, self.eps = params.gain(width), eps

    def compute(self, x: Array, context: Context) -> tuple[Array, Stats]:
        if self.layer is None:
            return layers.rms_norm(x, self.gain, self.eps), {}
        y, reported = self.layer(x, self.gain[...], context)
        return y.astype(x.dtype), reported


class _Embedding(LoneLayer):
    def __init__(self, layer: layers.Embedding | None, table_width: int, init: Init) -> None:
        super().__init__(layer, None)
        self.table = init.embedding(table_width)

    def compute(self, x: Array, context: Context) -> tuple[Array, Stats]:
        rows = layers.lookup(self.table[...], x)
        y, _, reported = (
            (rows, None, {}) if self.layer is None else apply(self.layer, rows, context)
        )
        return y, reported


class _Head(LoneLayer):
    def __init__(self, layer: layers.Head | None, width: int, init: Init) -> None:
        super().__init__(layer, width)
        self.matrix = init.normal((width, init.vocabulary), Role("head", "embed _"))

    def compute(self, x: Array, context: Context) -> tuple[Array, Stats]:
        return layers.Output(x, self.matrix[...].astype(x.dtype), {}, self.layer).logits, {}


def _is_ours(mesh: jax.sharding.AbstractMesh) -> bool:
    return mesh.explicit_axes == tuple(MeshConfig.model_fields)


def _mesh_of(*trees: Any) -> jax.sharding.AbstractMesh:
    """Return the current mesh, or else that of the arrays, which may be empty too."""
    arrays = (x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


@jax.jit
def _run(layer: LoneLayer, depth: Array, rows: tuple[Any, ...]) -> Results:
    mesh = jax.sharding.get_abstract_mesh()
    if _is_ours(mesh):
        return _on_rows(layer, depth, rows)
    for name in _EXCHANGING_AXES:
        if mesh.shape.get(name, 1) > 1 and name not in mesh.auto_axes:
            raise UserError(
                f"The mesh has an axis {name!r}, which has a meaning of its own to kimijax's "
                "layers. Rename it, or build the mesh with kimijax.models.MeshConfig."
            )
    return (_by_batch if mesh.explicit_axes else _on_rows)(layer, depth, rows)


def _on_rows(layer: LoneLayer, depth: Array, rows: tuple[Any, ...]) -> Results:
    x, segment_ids, tokens, shared = rows
    segment_ids = jnp.zeros(x.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    context = Context.of(segment_ids, tokens).at(depth, shared)
    y, reported = layer.compute(sharding.place(x, "batch time" + " _" * (x.ndim - 2)), context)
    return y, reported, context.shared


def _by_batch(layer: LoneLayer, depth: Array, rows: tuple[Any, ...]) -> Results:
    """On a user's own mesh, each device takes whole weights and its own sequences.

    Kernels then run as they do on one device.
    """
    placement = jax.typeof(rows[0]).sharding.spec
    whole, split = jax.P(), jax.P(placement[0])

    @functools.partial(
        jax.shard_map,
        in_specs=(whole, whole, split),
        out_specs=split,
        axis_names=set(jax.sharding.get_abstract_mesh().explicit_axes),
        check_vma=False,
    )
    def local(*inputs: Any) -> tuple[Array, Stats, Stats, Shared]:
        y, reported, shared = _on_rows(*inputs)
        totals = jax.tree.map(
            lambda x: jnp.asarray(x)[None], stats.combinable(reported, probes=True)
        )
        return y, totals, {key: s for key, s in reported.items() if key not in totals}, shared

    inputs = *jax.sharding.reshard((layer, depth), whole), jax.sharding.reshard(rows, split)
    y, totals, by_token, shared = local(*inputs)
    y = jax.sharding.reshard(y, placement) if y.shape == rows[0].shape else y
    return y, stats.combine(totals) | by_token, shared
