"""Kimi K3's Stable LatentMoE (arXiv 2607.24653, section 2.3), whole and one change at a time."""

from typing import ClassVar

from jaxtyping import Array, Float, Int
from pydantic import PositiveInt

from kimijax.layers.base import Activations
from kimijax.layers.ffn.experts import Experts
from kimijax.layers.ffn.glu import WithSiTU
from kimijax.layers.ffn.moe import MixtureConfig, MoEConfig
from kimijax.layers.ffn.quantile_balancing import QuantileMoEConfig
from kimijax.layers.norm import rms_norm
from kimijax.params import Init, gain, linear


class WithLatent(MixtureConfig):
    """Routed experts work in `latent` channels. The router and the shared ones see the width."""

    latent: PositiveInt

    grows_with_width: ClassVar = ("hidden", "latent")
    _width_setting: ClassVar = "moe.latent"

    def expert_width(self, width: int) -> int:
        return self.latent

    def build_experts(self, width: int, norm_eps: float, init: Init) -> "LatentExperts":
        return LatentExperts(self, width, norm_eps, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return super().flops_per_token(width, seq_len) + 2 * 2 * width * self.latent


class LatentExperts(Experts):
    """Equation 11: project down, mix the experts, normalise, project up."""

    def __init__(self, config: WithLatent, width: int, norm_eps: float, init: Init) -> None:
        c = config
        super().__init__(c.experts, c.latent, c.hidden, init, c.glu(), c.format())
        self.norm_eps = norm_eps
        self.latent_down = init.matrix((width, c.latent), "embed _")
        self.latent_norm = gain(c.latent)
        self.latent_up = init.matrix((c.latent, width), "_ embed")

    def __call__(
        self, x: Activations, choices: Int[Array, "B T k"], weights: Float[Array, "B T k"]
    ) -> Activations:
        y = super().__call__(linear(x, self.latent_down), choices, weights)
        return linear(rms_norm(y, self.latent_norm, self.norm_eps), self.latent_up)


class LatentMoEConfig(WithLatent, MoEConfig):
    kind: str = "latent_moe"


class SiTUMoEConfig(WithSiTU, MoEConfig):
    kind: str = "situ_moe"


class StableLatentMoEConfig(WithSiTU, WithLatent, QuantileMoEConfig):
    kind: str = "stable_latent_moe"
