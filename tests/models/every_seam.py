"""One small plugin for each seam. Together they use all that a context offers."""

import jax
import jax.numpy as jnp

from kimijax import layers
from kimijax.config.base import merge, validate
from kimijax.models import ModelConfig
from kimijax.params import Role, gain, linear


class Free:
    def flops_per_token(self, width, *sizes):
        return 0


class SmearConfig(Free, layers.EmbeddingConfig):
    kind: str = "seam_smear"
    caches_padding: bool = False

    def table_width(self, width):
        return 6

    def build(self, width, norm_eps, init):
        return Smear(self, width, init)


class Smear(layers.Embedding):
    def __init__(self, config, width, init):
        self.config = config
        self.up = init.matrix((6, width), "_ embed")

    def __call__(self, x, context, cache=None):
        if cache is None:
            before = layers.shift(x, -1, context)
        else:
            joined, cache = layers.carry_over(cache, x, context)
            before, cache = joined[:, :-1], x[:, -1:] if self.config.caches_padding else cache
        context.shared["first"] = y = linear(x + 0.5 * before, self.up)
        return y, cache, {"size": layers.Stat(jnp.mean(y**2), "mean")}

    def init_cache(self, rows, length, dtype):
        return jnp.zeros((rows, 1, 6), dtype)


class DepthNormConfig(layers.NormConfig):
    kind: str = "seam_norm"

    def build(self, width, norm_eps, init):
        return DepthNorm(init)


class DepthNorm(layers.Norm):
    def __init__(self, init):
        self.bias = init.normal((), Role("other"))

    def __call__(self, x, gain, context):
        y = gain * jnp.tanh(x) / jnp.sqrt(context.depth + 1) + self.bias[...]
        return y, {"depth": layers.Stat(context.depth, "max")}


class SharingConfig(Free, layers.MixerConfig):
    kind: str = "seam_sharing"
    forgets_cache: bool = False

    def build(self, width, norm_eps, init):
        return Sharing(self, width, init)


class Sharing(layers.Mixer):
    def __init__(self, config, width, init):
        self.config, self.table = config, init.embedding(8)
        self.q, self.v = (init.matrix((width, 8), "embed heads") for _ in range(2))
        self.out = init.matrix((8, width), "heads embed")

    def __call__(self, x, context, cache=None):
        q, v = (layers.split_heads(linear(x, w), 2) for w in (self.q, self.v))
        k = layers.split_heads(layers.lookup(self.table[...], context.tokens), 2)
        gap = {}
        if "values" in context.shared:
            v += context.shared["values"]
            gap = {"gap": layers.Stat(jnp.mean(v**2), "mean")}
        context.shared["values"] = v
        y, updated, stats = layers.attention(q, k, v, context, cache)
        y = linear(layers.merge_heads(y), self.out)
        return y, cache if self.config.forgets_cache else updated, stats | gap

    def init_cache(self, rows, length, dtype):
        return layers.kv_cache(rows, length, 2, 4, 4, dtype)


class LookBackConfig(Free, layers.FeedForwardConfig):
    kind: str = "seam_look_back"
    has_cache: bool = True

    def build(self, width, norm_eps, init):
        return (LookBack if self.has_cache else Uncached)(width, init)


class Uncached(layers.FeedForward):
    def __init__(self, width, init):
        self.width, self.mlp = width, layers.MLP(width, 8, init)

    def __call__(self, x, context):
        return self.mlp(x + layers.shift(x, -1, context) + context.shared["first"], context)


class LookBack(Uncached):
    def __call__(self, x, context, cache=None):
        if cache is None:
            return super().__call__(x, context)[0], None, {}
        joined, cache = layers.carry_over(cache, x, context)
        return self.mlp(x + joined[:, :-1] + context.shared["first"], context)[0], cache, {}

    def init_cache(self, rows, length, dtype):
        return jnp.zeros((rows, 1, self.width), dtype)


class CosineConfig(Free, layers.HeadConfig):
    kind: str = "seam_cosine"

    def build(self, width, norm_eps, init):
        return Cosine()


class Cosine(layers.Head):
    def __init__(self):
        self.scale = gain(1)

    def __call__(self, x, matrix):
        x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        return 3 * self.scale[...] * (x @ matrix) / jnp.linalg.norm(matrix, axis=0)


class AheadConfig(Free, layers.LossConfig):
    kind: str = "seam_ahead"

    def build(self, width, norm_eps, init):
        return Ahead(width, init)


class Ahead(layers.Loss):
    def __init__(self, width, init):
        self.project = init.matrix((width, width), "embed _")

    def __call__(self, output, targets, weights, table):
        later = (layers.shift(x, 1, output.context) for x in (targets, weights))
        further = output.at(jax.nn.silu(linear(output.hidden, self.project)))
        term = layers.Stat(layers.summed_loss(further, *later), "loss")
        return layers.summed_loss(output, targets, weights), {"ahead": term}


EVERYTHING = {
    "vocab_size": 260,
    "width": 16,
    "layers": 4,
    "pattern": ["seam_sharing"],
    "mlp": {"kind": "seam_look_back"},
    "embedding": "seam_smear",
    "norm": "seam_norm",
    "head": "seam_cosine",
    "loss": "seam_ahead",
    "init_std": 0.4,
}


def config(**changes):
    return validate(ModelConfig, merge(EVERYTHING, changes))
