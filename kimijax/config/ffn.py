"""Feed-forwards' settings and costs. `kimijax.layers.ffn` has their equations."""

import abc
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from kimijax.config.base import Component, added

if TYPE_CHECKING:
    from kimijax.layers import FeedForward
    from kimijax.params import Init

FormatName = Literal["int4", "mxfp4"]
GROUP = 32
"""How many quantized weights share a scale."""


class FeedForwardConfig(Component):
    """The base of every feed-forward's config."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()
    """The settings that width scaling multiplies."""

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "FeedForward": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, seq_len: int) -> float:
        """Return the FLOPs of the forward pass, where a multiply-add counts as 2."""

    def dispatched_dim(self, width: int) -> int:
        """Return how many numbers a token sends to routed experts, for the choice of a mesh."""
        return 0


class GLUConfig(FeedForwardConfig):
    """A feed-forward made of gated linear units that are `hidden` wide."""

    hidden: PositiveInt

    grows_with_width: ClassVar[tuple[str, ...]] = ("hidden",)

    @property
    def situ_caps(self) -> tuple[float, float] | None:
        """SiTU-GLU's caps on the gate and the up projection, or None for SwiGLU."""
        return None


class MLPConfig(GLUConfig):
    kind: str = "mlp"

    def build(self, width: int, norm_eps: float, init: "Init") -> "FeedForward":
        from kimijax.layers.ffn.mlp import GLU, MLP

        return MLP(width, self.hidden, init, GLU(self.situ_caps))

    def parameter_count(self, width: int) -> int:
        return 3 * width * self.hidden

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * self.parameter_count(width)


class SiTUMLPConfig(MLPConfig):
    kind: str = "situ_mlp"
    gate_cap: PositiveFloat = 4.0
    up_cap: PositiveFloat = 25.0

    @property
    def situ_caps(self) -> tuple[float, float]:
        return self.gate_cap, self.up_cap


class MixtureConfig(GLUConfig):
    """A mixture of experts. Each token takes `top_k` routed `experts` and all `shared` ones.

    A kind chooses three parts: its activation, its load balancing, and any latent for its experts.

    Attributes:
        groups, top_groups: experts form equal groups, and a token chooses within its best few.
        scale: multiplies the routed experts' weights, which otherwise sum to 1.
        normalize: false takes the scores as the weights, whatever their sum. That is the default
            for a `top_k` of 1, whose router would otherwise get no gradient.
        balance_loss: the weight of the sequence-wise auxiliary loss.
        quantize: round the routed experts' weights to this format wherever they are used.
    """

    experts: PositiveInt
    top_k: PositiveInt
    shared: NonNegativeInt = 1
    groups: PositiveInt = 1
    top_groups: PositiveInt = 1
    scale: PositiveFloat = 1.0
    normalize: bool | None = added(None)
    balance_loss: NonNegativeFloat = 0.0
    quantize: FormatName | None = added(None)

    balancing: ClassVar[Literal["sign", "quantile"]]

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        per_group, rest = divmod(self.experts, self.groups)
        if rest or (self.groups > 1 and per_group < 2):
            raise ValueError(f"groups must split {self.experts} experts evenly, 2 or more in each.")
        if self.top_groups > self.groups:
            raise ValueError(f"lower top_groups to at most groups ({self.groups}).")
        if self.top_k > (offered := per_group * self.top_groups):
            raise ValueError(f"lower top_k to at most {offered}, the experts a token can choose.")
        return self

    @property
    def normalizes(self) -> bool:
        return self.top_k > 1 if self.normalize is None else self.normalize

    @property
    def latent_dim(self) -> int | None:
        """The width that routed experts read and write, if it is not the model's."""
        return None

    def check_groups(self, width: int) -> None:
        """Quantized experts need whole groups along the inputs of all three matrices."""
        inputs = {"moe.hidden": self.hidden}
        inputs["moe.latent" if self.latent_dim else "width"] = self.latent_dim or width
        for name, size in inputs.items() if self.quantize else ():
            if size % GROUP:
                raise ValueError(
                    f"moe.quantize rounds weights in groups of {GROUP}, but {name} is {size}. "
                    f"Train with a multiple of {GROUP}, such as {size + -size % GROUP}."
                )

    def build(self, width: int, norm_eps: float, init: "Init") -> "FeedForward":
        from kimijax.layers.ffn.moe import MoE

        return MoE(self, width, norm_eps, init)

    def dispatched_dim(self, width: int) -> int:
        return self.top_k * (self.latent_dim or width)

    def _active_projections(self, width: int) -> int:
        experts = 3 * self.hidden * (self.dispatched_dim(width) + self.shared * width)
        return width * (self.experts + 2 * (self.latent_dim or 0)) + experts

    def inactive_count(self, width: int) -> int:
        """Count the parameters of the experts that a token skips."""
        return (self.experts - self.top_k) * 3 * (self.latent_dim or width) * self.hidden

    def parameter_count(self, width: int) -> int:
        return self._active_projections(width) + self.inactive_count(width) + (self.latent_dim or 0)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * self._active_projections(width)


class MoEConfig(MixtureConfig):
    """Kimi K2's mixture. Each step moves the selection bias by `bias_rate` towards even loads."""

    kind: str = "moe"
    bias_rate: NonNegativeFloat = 1e-3

    balancing: ClassVar = "sign"


class SiTUMoEConfig(MoEConfig):
    kind: str = "situ_moe"
    gate_cap: PositiveFloat = 4.0
    up_cap: PositiveFloat = 25.0

    @property
    def situ_caps(self) -> tuple[float, float]:
        return self.gate_cap, self.up_cap


class LatentMoEConfig(MoEConfig):
    kind: str = "latent_moe"
    latent: PositiveInt

    grows_with_width: ClassVar = ("hidden", "latent")

    @property
    def latent_dim(self) -> int:
        return self.latent


class QuantileMoEConfig(MixtureConfig):
    """`bias_step` is the share of the way to the quantiles that a step goes. 0 freezes the bias."""

    kind: str = "quantile_moe"
    bins: PositiveInt = 1000
    bias_step: float = Field(1.0, ge=0, le=1)

    balancing: ClassVar = "quantile"

    @model_validator(mode="after")
    def _check_cut(self) -> Self:
        if self.top_k >= self.experts:
            raise ValueError(f"quantile balancing needs top_k below experts ({self.experts}).")
        if self.groups > 1:
            raise ValueError("quantile balancing chooses among all experts. Set groups to 1.")
        return self


class StableLatentMoEConfig(QuantileMoEConfig):
    """Kimi K3's Stable LatentMoE (arXiv 2607.24653, section 2.3), with all three changes."""

    kind: str = "stable_latent_moe"
    latent: PositiveInt
    gate_cap: PositiveFloat = 4.0
    up_cap: PositiveFloat = 25.0

    grows_with_width: ClassVar = ("hidden", "latent")

    @property
    def latent_dim(self) -> int:
        return self.latent

    @property
    def situ_caps(self) -> tuple[float, float]:
        return self.gate_cap, self.up_cap
