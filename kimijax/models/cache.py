"""The size of a model's decoding cache: its KV cache and its recurrent states."""

import functools
import itertools
from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from kimijax import sharding
from kimijax.config.model import ModelConfig
from kimijax.params import Init


class CacheSize(NamedTuple):
    """The bytes that one sequence takes."""

    per_token: int
    fixed: int

    def at(self, length: int) -> int:
        return self.fixed + length * self.per_token


def cache_size(config: ModelConfig, dtype: DTypeLike | None = None) -> CacheSize:
    """Measure it, by default in the config's dtype, where "auto" counts as bfloat16."""
    dtype = dtype or ("bfloat16" if config.dtype == "auto" else config.dtype)
    init = Init(config.init_std, config.vocab_size or 1)  # A cache does not depend on it.
    parts: Counter[Any] = Counter([config.embedding, *itertools.chain(*config.layer_specs())])
    built = ((n, part.build(config.width, config.norm_eps, init)) for part, n in parts.items())
    layers = [(count, layer) for count, layer in built if layer]

    def at(length: int) -> int:
        total = 0
        for count, layer in layers:
            cache = jax.eval_shape(functools.partial(layer.init_cache, 1, length, dtype))
            total += count * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
        return total

    length = 2**20  # past any window
    with jax.set_mesh(sharding.single_device()):
        once, twice = at(length), at(2 * length)
    return CacheSize((twice - once) // length, 2 * once - twice)
