"""The size of a model's decoding cache: its KV cache and its recurrent states."""

import functools
from typing import NamedTuple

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
    mixers = [spec.mixer for spec in config.layer_specs()]

    def at(length: int) -> int:
        total = 0
        for mixer in set(mixers):
            module = mixer.build(config.width, config.norm_eps, Init(config.init_std))
            cache = jax.eval_shape(functools.partial(module.init_cache, 1, length, dtype))
            total += mixers.count(mixer) * sum(
                leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)
            )
        return total

    length = 2**20  # past any window
    with jax.set_mesh(sharding.single_device()):
        once, twice = at(length), at(2 * length)
    return CacheSize((twice - once) // length, 2 * once - twice)
