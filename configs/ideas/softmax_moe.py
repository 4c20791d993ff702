"""A softmax-routed mixture of experts (Mixtral, arXiv 2401.04088, section 2.1):

    p = softmax(W_router x),  y = sum over the top k experts e of p_e / sum(p_top) * Expert_e(x)

The Switch Transformer's loss (arXiv 2101.03961, equations 4 to 6) balances the load, and as there,
a lone expert is weighted by p itself. That loss is taken over each sequence here, and not over the
batch, so that microbatches do not change it. In a dense model, set `model.moe: softmax_moe`.
"""

from typing import Self

import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat, PositiveInt, model_validator

from kimijax import layers
from kimijax.params import Init, linear


class SoftmaxMoEConfig(layers.FeedForwardConfig):
    kind: str = "softmax_moe"
    experts: PositiveInt = 8
    top_k: PositiveInt = 2
    hidden: PositiveInt = 96
    balance_loss: NonNegativeFloat = 0.01

    grows_with_width = ("hidden",)

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"lower top_k to at most experts ({self.experts}).")
        return self

    def build(self, width: int, norm_eps: float, init: Init) -> layers.FeedForward:
        return SoftmaxMoE(self, width, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * width * (self.experts + self.top_k * 3 * self.hidden)

    def dispatched_dim(self, width: int) -> int:
        return self.top_k * width


class SoftmaxMoE(layers.FeedForward):
    def __init__(self, config: SoftmaxMoEConfig, width: int, init: Init) -> None:
        self.config, self.width = config, width
        self.router = init.matrix((width, config.experts), "embed _")
        self.experts = layers.Experts(config.experts, width, config.hidden, init)

    def __call__(
        self, x: layers.Activations, context: layers.Context
    ) -> tuple[layers.Activations, layers.Stats]:
        c = self.config
        probabilities = jax.nn.softmax(linear(x.astype(jnp.float32), self.router, "highest"))
        weights, choices = layers.top_k(probabilities, c.top_k)
        if c.top_k > 1:
            weights /= weights.sum(-1, keepdims=True)
        load = jnp.sum(choices[..., None] == jnp.arange(c.experts), axis=(1, 2))
        shares = load / load.sum(-1, keepdims=True)
        imbalance = c.experts * jnp.sum(shares * probabilities.mean(1), -1).mean()  # 1 if even
        return self.experts(x, choices, weights), {
            "expert_load": layers.Stat(load.sum(0), "sum"),
            "aux_loss": layers.Stat(c.balance_loss * imbalance, "mean"),
        }

    def idle_parameters(self) -> int:
        c = self.config
        return (c.experts - c.top_k) * 3 * self.width * c.hidden
