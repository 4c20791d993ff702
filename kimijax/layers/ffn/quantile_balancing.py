"""Quantile Balancing (Kimi K3, arXiv 2607.24653, equation 14 and appendix D).

A token's cut is the best biased score among the experts that it does not take. An expert wins the
token if its bias exceeds `cut - score`, so the `top_k / experts` quantile of that over the batch is
the bias that gives it an even share. Histograms stand in for the tokens, because they add up over
devices and microbatches.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import Field, PositiveInt, model_validator

from kimijax import sharding
from kimijax.layers.base import Activations, Context
from kimijax.layers.ffn.moe import Mixture, MixtureConfig
from kimijax.layers.stats import Stat, Stats
from kimijax.params import Init


class QuantileMoEConfig(MixtureConfig):
    """`bias_step` is the share of the way to the quantiles that a step goes. 0 freezes the bias."""

    kind: str = "quantile_moe"
    bins: PositiveInt = 1000
    bias_step: float = Field(1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _check_cut(self) -> Self:
        if self.top_k >= self.experts:
            raise ValueError(f"quantile balancing needs top_k below experts ({self.experts}).")
        if self.groups > 1:
            raise ValueError("quantile balancing chooses among all experts. Set groups to 1.")
        return self

    def build(self, width: int, norm_eps: float, init: Init) -> "QuantileMoE":
        return QuantileMoE(self, width, norm_eps, init)


class QuantileMoE(Mixture):
    config: QuantileMoEConfig

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        y, stats = super().__call__(x, context)
        inputs = (stats["expert_scores"].value, "batch time _"), (self.bias[...], "_")
        by_shard = sharding.on_shards(self._histogram, *inputs, out="batch time _ _")
        return y, stats | {"bias_histogram": Stat(by_shard.sum((0, 1)), "sum", internal=True)}

    def _histogram(
        self, biased: Float[Array, "B T E"], bias: Float[Array, " E"]
    ) -> Int[Array, "1 1 E bins"]:
        """For each expert, of the bias that each token would need to take it."""
        c = self.config
        cut = jax.lax.top_k(biased, c.top_k + 1)[0][..., -1:]
        start, width = self._bins(bias)
        places = ((cut - biased + bias - start) / width).astype(jnp.int32).clip(0, c.bins - 1)
        counts = jnp.zeros((c.experts, c.bins), jnp.int32).at[jnp.arange(c.experts), places].add(1)
        return counts[None, None]

    def _bins(self, bias: Float[Array, "... E"]) -> tuple[Array, Array]:
        """Where they start, and how wide each is. Scores lie in (0, 1), so they hold all tokens."""
        start, end = bias.min(-1, keepdims=True) - 1, bias.max(-1, keepdims=True) + 1
        return start, (end - start) / self.config.bins

    def updated_buffers(self, stats: Stats) -> dict[str, Array]:
        c, bias = self.config, self.bias[...]
        start, width = self._bins(bias)
        even = start + width * _quantile(stats["bias_histogram"].value, c.top_k / c.experts)
        return {"bias": bias + c.bias_step * (even - even.mean(-1, keepdims=True) - bias)}


def _quantile(counts: Int[Array, "... bins"], share: float) -> Float[Array, "..."]:
    """How many bins hold this share of the total, the last one in part."""
    through = jnp.cumsum(counts, -1)
    wanted = share * through[..., -1:]
    part = jnp.maximum(wanted - (through - counts), 0) / jnp.maximum(counts, 1)
    return jnp.where(through < wanted, 1, part).sum(-1)
