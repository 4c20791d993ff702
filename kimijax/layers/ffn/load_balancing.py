"""Auxiliary-loss-free load balancing: two rules for updating the router's selection bias."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.config.ffn import MoEConfig, QuantileMoEConfig
from kimijax.layers.stats import Stat, Stats

Bias = Float[Array, "... E"]


@dataclasses.dataclass(frozen=True)
class SignBalancing:
    """Moonlight's update (arXiv 2502.16982, appendix C), centred so that it cannot drift:

    bias += bias_rate (e - mean(e)),  with e = sign(mean(load) - load)
    """

    config: MoEConfig

    def stats(self, biased: Float[Array, "B T E"], bias: Bias) -> Stats:
        return {}

    def updated(self, bias: Bias, stats: Stats) -> Bias:
        load = stats["expert_load"].value
        mean, rest = jnp.divmod(load.sum(-1, keepdims=True), self.config.experts)
        # The loads are compared as integers, since a rounded count can flip the sign.
        sign = jnp.where(load == mean, jnp.sign(rest), jnp.sign(mean - load)).astype(jnp.float32)
        return bias + self.config.bias_rate * (sign - sign.mean(-1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class QuantileBalancing:
    """Kimi K3's update (arXiv 2607.24653, equation 14 and appendix D).

    A token's cutoff is the best biased score among the experts that it does not take. An expert
    wins the token if its bias exceeds `cutoff - score`, so the `top_k / experts` quantile of that
    over the batch is the bias that gives it an even share. The quantile is read from a histogram,
    because histograms add up over devices and microbatches.
    """

    config: QuantileMoEConfig

    def stats(self, biased: Float[Array, "B T E"], bias: Bias) -> Stats:
        inputs = (biased, "batch time _"), (bias, "_")
        by_shard = sharding.on_shards(self._histogram, *inputs, out="batch time _ _")
        return {"bias_histogram": Stat(by_shard.sum((0, 1)), "sum", internal=True)}

    def updated(self, bias: Bias, stats: Stats) -> Bias:
        c, (start, width) = self.config, self._bins(bias)
        even = start + width * _quantile(stats["bias_histogram"].value, c.top_k / c.experts)
        return bias + c.bias_step * (even - even.mean(-1, keepdims=True) - bias)

    def _histogram(self, biased: Float[Array, "B T E"], bias: Bias) -> Int[Array, "1 1 E bins"]:
        """Count, for each expert, the biases at which tokens would take it."""
        c, (start, width) = self.config, self._bins(bias)
        cutoff = jax.lax.top_k(biased, c.top_k + 1)[0][..., -1:]
        bins = ((cutoff - biased + bias - start) / width).astype(jnp.int32).clip(0, c.bins - 1)
        counts = jnp.zeros((c.experts, c.bins), jnp.int32).at[jnp.arange(c.experts), bins].add(1)
        return counts[None, None]

    def _bins(self, bias: Bias) -> tuple[Array, Array]:
        """Return the first edge and the bins' width. Scores lie in (0, 1), so all tokens fit."""
        start, end = bias.min(-1, keepdims=True) - 1, bias.max(-1, keepdims=True) + 1
        return start, (end - start) / self.config.bins


def _quantile(counts: Int[Array, "... bins"], share: float) -> Float[Array, "..."]:
    """Return how many bins hold this share of the total, the last one in part."""
    through = jnp.cumsum(counts, -1)
    wanted = share * through[..., -1:]
    part = jnp.maximum(wanted - (through - counts), 0) / jnp.maximum(counts, 1)
    return jnp.where(through < wanted, 1, part).sum(-1)


BALANCING = {"sign": SignBalancing, "quantile": QuantileBalancing}
