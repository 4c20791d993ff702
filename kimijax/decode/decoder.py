"""A model with its layers unstacked for decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from kimijax import params
from kimijax.layers.base import Cache, Context
from kimijax.models.language_model import LanguageModel, Output
from kimijax.models.stack import Layer


class Decoder(nnx.Module):
    """A decoder gives each layer arrays of its own, cast to the dtype that they are used in.

    A scan over stacked layers would compile sooner, but copy weights and cache for every token.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.layers = nnx.List(
            _cast(_layer(stacked, repeat), model.dtype)
            for span in model.spans
            for repeat in range(span.span.repeats)
            for stacked in span.layers
        )
        self.ends = _cast(params.replaced(model, spans=nnx.List()), model.dtype)

    def init_cache(self, batch_size: int, length: int) -> list[Cache]:
        return [
            layer.mixer.init_cache(batch_size, length, self.ends.dtype) for layer in self.layers
        ]

    def __call__(
        self, tokens: Int[Array, "B T"], context: Context, caches: list[Cache]
    ) -> tuple[Output, list[Cache]]:
        carry, updated = self.ends.embed(tokens), []
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            carry, cache, _ = layer(self.ends.residual, carry, context, index, cache)
            updated.append(cache)
        return self.ends.unembed(carry, {}), updated


def _layer(stacked: Layer, repeat: int) -> Layer:
    layer = jax.tree.map(lambda x: x[repeat], stacked)
    layer.mixer, layer.ffn = layer.mixer.for_decoding(), layer.ffn.for_decoding()
    return layer


def _cast(module: Any, dtype: jnp.dtype) -> Any:
    """Cast the large weights to `dtype`. The others, such as a router's, are used in float32."""

    def is_large(role: params.Role) -> bool:
        wide = not {"heads", "hidden"}.isdisjoint(role.layout.split())
        return role.kind in ("embedding", "head") or (role.kind == "matrix" and wide)

    large = {name for name, role in params.roles(module).items() if is_large(role)}
    floats = {n: x for n, x in params.arrays(module).items() if x.dtype == jnp.float32}
    return params.with_arrays(module, {n: floats[n].astype(dtype) for n in large & floats.keys()})
