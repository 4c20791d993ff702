"""The PyTorch class of one part of a model: its weights, and its methods."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from kimijax import params
from kimijax.config.base import Component, Raw
from kimijax.export.hf.weight_map import Tensor
from kimijax.export.translate.methods import Method, Tracing, named_tree
from kimijax.export.translate.values import Value, sizes
from kimijax.layers.base import Context, Norm, apply
from kimijax.models import ModelConfig
from kimijax.params import Init, Role

_FLOAT, _INTEGER = np.dtype("float32"), np.dtype("int32")


class Sizes:
    """The symbolic sizes of a trace, in which the length is a `multiple` of some number."""

    def __init__(self, multiple: int = 1) -> None:
        unit, self.multiple = "time" if multiple == 1 else "chunks", multiple
        constraints = [f"capacity >= {multiple}*{unit}"]
        names = f"batch, {multiple}*{unit}, capacity"
        self.batch, self.time, self.capacity = jax.export.symbolic_shape(
            names, constraints=constraints
        )
        self.symbols = {
            "batch": "context.positions.shape[0]",
            unit: "context.positions.shape[1]" + f" // {multiple}" * (multiple > 1),
            "capacity": "context.capacity",
            "shared": "context.shared",
            "device": "context.positions.device",
        }

    def activations(self, name: str, width: int) -> Value:
        return Value(name, (self.batch, self.time, width), _FLOAT)

    def context(self, shared: Any) -> Context:
        names = "segment_ids", "positions", "token_ids"
        arrays = (Value(f"context.{name}", (self.batch, self.time), _INTEGER) for name in names)
        depth = Value.of_number("context.depth", _INTEGER)
        return Context(*arrays, depth, named_tree(shared, "shared"))  # type: ignore[arg-type, call-arg]


class Part:
    """A module, whose methods are translated on demand.

    `tensors` gives each of its weights by its path in the module, under its name in the class. A
    norm's gain has the empty path.
    """

    def __init__(
        self,
        config: Component,
        settings: Raw,
        module: Any,
        tensors: Mapping[str, Tensor],
        model: ModelConfig,
        constants: list[str],
    ) -> None:
        self.config, self.settings, self.module, self._tensors = config, settings, module, tensors
        self._model, self._tracing = model, Tracing(module, constants)
        self._gain = {"": params.gain(model.width)} if isinstance(module, Norm) else {}
        self._variables = params.variables(module) | self._gain
        self._weights = {path: self._read(path) for path in self._variables}

    def _is_linear(self, path: str) -> bool:
        tensor = self._tensors[path]
        return tensor.transposed and tensor.shape == tensor.plain_shape

    def _read(self, path: str) -> Value:
        """Undo the layout that the weight has in PyTorch."""
        tensor, shape = self._tensors[path], self._variables[path].get_value().shape
        text = f"self.{tensor.name}"
        if self._is_linear(path):
            return Value(f"matrix({text.removesuffix('.weight')})", shape, _FLOAT, is_layer=True)
        text = f"{text.removesuffix('.weight')}()" if "." in tensor.name else text
        if tensor.shape != (plain := shape[:: -1 if tensor.transposed else 1]):
            text += f".view({sizes(plain)})"
        return Value(text + ".T" * tensor.transposed, shape, _FLOAT)

    @functools.cached_property
    def declarations(self) -> list[str]:
        """The lines of the constructor."""
        lines = []
        for path, variable in self._variables.items():
            name, shape = self._tensors[path].name, self._tensors[path].shape
            if self._is_linear(path):
                made = f"{'Narrow' * self.config.is_built_in}Linear{shape[::-1]}"
            else:
                kind = "parameter" if isinstance(variable, nnx.Param) else "buffer"
                made = f"{'Weight' if '.' in name else kind}({', '.join(map(str, shape))})"
            lines.append(f"self.{name.partition('.')[0]} = {made}")
        return lines

    @functools.cached_property
    def initial(self) -> dict[str, tuple[float, ...]]:
        """The mean and deviation of the initial values, unless they are as the model's others."""
        found, usual = {}, Init(self._model.init_std)
        for path, variable in self._variables.items():
            own: Any = variable.get_value()
            plain: Any = usual.normal(own.shape, Role("other")).get_value()
            values, normal = (
                x.initializer(np.random.default_rng(0), own.shape[-2:]) for x in (own, plain)
            )
            if not np.array_equal(values, normal):
                found[self._tensors[path].name] = tuple(
                    float(f"{f(values):.3g}") for f in (np.mean, np.std)
                )
        return found

    def _method(
        self, signature: str, function: Callable[..., Any], *inputs: Any, **options: Any
    ) -> Method:
        def with_weights(weights: dict[str, Any], *inputs: Any) -> Any:
            module = params.with_arrays(self.module, weights)
            if self._gain:
                return function(lambda x, context: module(x, weights[""], context), *inputs)
            return function(module, *inputs)

        return self._tracing.method(signature, with_weights, [self._weights, *inputs], **options)

    def _apply(self, layer: Any, x: Any, context: Context, cache: Any) -> tuple[Any, Any]:
        y, cache = (
            (layer(x, context)[0], None) if self._gain else apply(layer, x, context, cache)[:2]
        )
        return y.astype(x.dtype), cache

    def forward(self, size: Sizes, width: int, shared: Any) -> Method:
        def function(layer: Any, x: Any, context: Context) -> Any:
            return self._apply(layer, x, context, None)[:1], context.shared

        x, context = size.activations("x", width), size.context(shared)
        options = {"symbols": size.symbols, "shared": context.shared}
        return self._method("forward(self, x, context)", function, x, context, **options)

    def init_cache(self, size: Sizes) -> Method:
        """It leaves the cache."""

        def function(layer: Any) -> Any:
            cache = layer.init_cache(size.batch, size.capacity, _FLOAT)
            return [cache], cache

        return self._method("init_cache(self, batch, capacity, device)", function, symbols={})

    def decode(self, size: Sizes, width: int, shared: Any, cache: Any) -> Method:
        def function(layer: Any, x: Any, context: Context, cache: Any) -> Any:
            return self._apply(layer, x, context, cache), context.shared

        x, context = size.activations("x", width), size.context(shared)
        inputs = x, context, named_tree(cache, "cache")
        options = {"symbols": size.symbols, "shared": context.shared}
        return self._method("decode(self, x, context, cache)", function, *inputs, **options)

    def of_head(self) -> dict[str, Callable[[], Method]]:
        size, (width, vocabulary) = Sizes(), (self._model.width, self._model.vocabulary)
        symbols = {"batch": "x.shape[0]", "time": "x.shape[1]", "device": "x.device"}
        inputs = (
            size.activations("x", width),
            Value("weights", (width, vocabulary), _FLOAT, is_layer=True),
        )

        def function(head: Any, *inputs: Any) -> Any:
            return [head(*inputs)], None

        signature = "forward(self, x, weights)"
        return {"forward": lambda: self._method(signature, function, *inputs, symbols=symbols)}

    def of_residual(self) -> dict[str, Callable[[], Method]]:
        size, index = Sizes(), Value.of_number("index", _INTEGER)
        x, y = (size.activations(name, self._model.width) for name in "xy")
        method = functools.partial(self._method, symbols=size.symbols)

        @functools.cache
        def start() -> Method:
            return method("start(self, x, context)", lambda r, x: ([c := r.start(x)], c), x)

        def carry() -> Any:
            return named_tree(start().shapes, "carry")

        return {
            "start": start,
            "read": lambda: method(
                "read(self, carry, index, context)",
                lambda residual, *inputs: (residual.read(*inputs)[:1], None),
                *(carry(), index),
            ),
            "write": lambda: method(
                "write(self, carry, y, index, context)",
                lambda residual, *inputs: ([residual.write(*inputs)], None),
                *(carry(), y, index),
            ),
        }
