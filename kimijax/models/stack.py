"""The layers of a decoder, folded so that a repeating period is traced only once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from kimijax import sharding
from kimijax.config.model import LayerSpec, ModelConfig
from kimijax.layers import stats
from kimijax.layers.base import Activations, Cache, Context, Norm, Residual, apply
from kimijax.layers.parts import part
from kimijax.layers.stats import Stats
from kimijax.models import materialize
from kimijax.params import Init, gain
from pallas_kernels.hardware import chips

Index = int | Int[Array, ""]


class Span(NamedTuple):
    """`repeats` copies of `period` layers, starting at layer `first`."""

    first: int
    period: int
    repeats: int


def fold(layers: Sequence[Any]) -> list[Span]:
    """Split layers into a head, a repeated period and a tail, tracing as few as possible.

    Checkpoints store weights span by span, so this choice is part of their format.
    """
    count = len(layers)
    kinds = [layers.index(layer) for layer in layers]
    best, saved = Span(0, count, 1), 0
    for period in range(1, count // 2 + 1):
        for first in range(count - 2 * period + 1):
            end = first + period
            while end < count and kinds[end] == kinds[end - period]:
                end += 1
            repeats = (end - first) // period
            if (repeats - 1) * period > saved:
                best, saved = Span(first, period, repeats), (repeats - 1) * period
    end = best.first + best.period * best.repeats
    return [
        span for span in (Span(0, best.first, 1), best, Span(end, count - end, 1)) if span.period
    ]


class Place(NamedTuple):
    """Where one layer's weights and stats are: under `path`, at `repeat` on the leading axis."""

    path: str
    repeat: int


def places(config: ModelConfig) -> list[Place]:
    """The place of each layer, in order."""
    return [
        Place(f"spans.{number}.layers.{offset}", repeat)
        for number, span in enumerate(fold(config.layer_specs()))
        for repeat in range(span.repeats)
        for offset in range(span.period)
    ]


class Stream(NamedTuple):
    """What passes from layer to layer: the residual connection's carry, and `Context.shared`."""

    carry: Any
    shared: dict[str, Any]


def init_of(config: ModelConfig) -> Init:
    return Init(config.init_std, config.vocabulary)


def pre_norm(
    residual: Residual,
    carry: Any,
    index: Index,
    norm: tuple[Norm | None, nnx.Param, float],
    context: Context,
) -> tuple[Any, Activations, Stats, Stats]:
    """Return the carry, a sublayer's input, and the stats of the connection and of the norm."""
    layer, gain, eps = norm
    if layer is None:
        return *residual.pre_norm(carry, index, gain, eps), {}
    x, of_residual = residual.read(carry, index)
    y, of_norm = layer(x, gain[...], context)
    return carry, y.astype(x.dtype), of_residual, of_norm


class Layer(nnx.Module):
    """A token mixer, then a feed-forward, each behind a norm."""

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        sizes = config.width, config.norm_eps, init_of(config)
        self.norm_eps = config.norm_eps
        self.mixer_norm, self.mixer_norm_layer = gain(config.width), config.norm.build(*sizes)
        self.mixer = spec.mixer.build(*sizes)
        self.ffn_norm, self.ffn_norm_layer = gain(config.width), config.norm.build(*sizes)
        self.ffn = spec.ffn.build(*sizes)

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> list[Cache]:
        return [sublayer.init_cache(rows, length, dtype) for sublayer in (self.mixer, self.ffn)]

    def __call__(
        self,
        residual: Residual,
        stream: Stream,
        context: Context,
        index: Index,
        caches: Sequence[Cache] = (None, None),
    ) -> tuple[Stream, list[Cache], Stats]:
        carry, context, updated = stream.carry, context.at(index, stream.shared), []
        reported: Stats = {}
        for place, (name, cache) in enumerate(zip(("mixer", "ffn"), caches, strict=True)):
            sublayer, number = getattr(self, name), 2 * index + place
            norm = getattr(self, f"{name}_norm_layer"), getattr(self, f"{name}_norm"), self.norm_eps
            with part("residual"):
                carry, x, of_input, of_norm = pre_norm(residual, carry, number, norm, context)
                with part(type(sublayer).__name__):
                    y, cache, own = apply(sublayer, x, context, cache)
                carry = residual.write(carry, y.astype(x.dtype), number)
            updated.append(cache)
            reported |= stats.under(name, own) | stats.under(f"{name}_residual", of_input)
            reported |= stats.under(f"{name}_norm_layer", of_norm)
        return Stream(carry, context.shared), updated, reported


class _SharedChangedError(Exception):
    """A period added to `Context.shared`, or changed a shape there, which a scan cannot carry."""


class StackedSpan(nnx.Module):
    """One period of layers, whose weights and stats have a leading axis of repeats."""

    def __init__(self, config: ModelConfig, span: Span) -> None:
        self.span, self.remat, self.scan = span, config.remat, config.scan
        specs = config.layer_specs()

        def stacked(first: int) -> Layer:
            indices = [first + repeat * span.period for repeat in range(span.repeats)]
            return materialize.stack(Layer(config, specs[first]), indices)

        self.layers = nnx.List([stacked(span.first + offset) for offset in range(span.period)])

    @property
    def is_scanned(self) -> bool:
        return self.span.repeats > 1 and bool(self.scan)

    def __call__(
        self, residual: Residual, stream: Stream, context: Context
    ) -> tuple[Stream, Stats]:
        """A scan begins at the first period that leaves the shared arrays' shapes as they are."""
        period, reports = functools.partial(self._period, residual, context), []
        leaves, structure = jax.tree.flatten(list(self.layers))
        unstacked = functools.cache(lambda: list(map(_unstack, leaves)))
        for number in range(repeats := self.span.repeats):
            if self.is_scanned and number + 1 < repeats:
                rest = jax.tree.unflatten(structure, [x[number:] if number else x for x in leaves])
                with contextlib.suppress(_SharedChangedError):
                    stream, found = self._scanned(period, stream, rest, number)
                    reports.append((repeats - number, found))
                    break
            layers = jax.tree.unflatten(structure, [x[number] for x in unstacked()])
            stream, found = period(stream, layers, number)
            reports.append((1, jax.tree.map(lambda x: jnp.asarray(x)[None], found)))
        return stream, stats.by_layer(reports)

    def _period(
        self,
        residual: Residual,
        context: Context,
        stream: Stream,
        layers: Sequence[Layer],
        number: Index,
    ) -> tuple[Stream, Stats]:
        reported: Stats = {}
        for offset, layer in enumerate(layers):
            index = self.span.first + number * self.span.period + offset
            run = functools.partial(layer, residual, context=context, index=index)
            stream, _, found = (run if self.remat == "none" else jax.checkpoint(run))(stream)
            reported |= stats.under(f"layers.{offset}", found)
        return stream, reported

    def _scanned(
        self, period: Callable[..., Any], stream: Stream, layers: list[Layer], first: int
    ) -> tuple[Stream, Stats]:
        def body(before: Stream, repeat: tuple[list[Layer], Index]) -> tuple[Stream, Stats]:
            after, reported = period(before, *repeat)
            if jax.tree.map(jax.typeof, after.shared) != jax.tree.map(jax.typeof, before.shared):
                raise _SharedChangedError
            return after, reported

        step = jax.checkpoint(body, prevent_cse=False) if self.remat == "period" else body
        return jax.lax.scan(step, stream, (layers, jnp.arange(first, self.span.repeats)))


def _unstack(stack: Array) -> Sequence[Array]:
    is_rounded = stack.dtype == jnp.bfloat16 and chips.traced_for()[0] == "gpu"
    return _in_place(stack) if is_rounded else jnp.unstack(stack)


@jax.custom_vjp
def _in_place(stack: Array) -> Sequence[Array]:
    """Unstack, such that the layers' gradients are written into one array, not concatenated."""
    return jnp.unstack(stack)


def _write_slices(_: None, slices: Sequence[Array]) -> tuple[Array]:
    def local(*slices: Array) -> Array:  # XLA does not partition `empty`.
        like = jax.typeof(slices[0])
        own = like.sharding.update(spec=jax.P(None, *like.sharding.spec))
        stack = jax.lax.empty((len(slices), *like.shape), like.dtype, out_sharding=own)
        for index, x in enumerate(slices):
            stack = jax.lax.dynamic_update_index_in_dim(stack, x, index, 0)
        return stack

    placement = jax.typeof(slices[0]).sharding.spec
    inputs = ((x, placement) for x in slices)
    return (sharding.on_shards(local, *inputs, out=jax.P(None, *placement)),)


_in_place.defvjp(lambda stack: (jnp.unstack(stack), None), _write_slices)
