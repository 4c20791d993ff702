"""Kimi's mixture of experts: DeepSeek-V3's (arXiv 2412.19437), with Moonlight's bias update."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from kimijax.config.base import added
from kimijax.layers.base import Activations, Context, FeedForward, FeedForwardConfig
from kimijax.layers.ffn.experts import Experts
from kimijax.layers.ffn.glu import GLU, swiglu
from kimijax.layers.ffn.mlp import MLP
from kimijax.layers.ffn.quantization import FORMATS, GROUP, Format, FormatName
from kimijax.layers.stats import Stat, Stats
from kimijax.params import Init, buffer, linear, replaced

_NO_SCORE = 1e-20  # added to a total of scores, as in the released models


class MixtureConfig(FeedForwardConfig):
    """Each token takes `top_k` of the `experts` and all `shared` ones, each `hidden` wide.

    Attributes:
        groups, top_groups: experts form equal groups, and a token chooses within its best few.
        scale: multiplies the routed experts' weights, which otherwise sum to 1.
        normalize: false takes the scores as the weights, whatever their sum. That is the default
            for a `top_k` of 1, whose router would otherwise get no gradient.
        balance_loss: the weight of the sequence-wise balance loss.
        quantize: round the routed experts' weights to this format wherever they are used.
    """

    experts: PositiveInt
    top_k: PositiveInt
    hidden: PositiveInt
    shared: NonNegativeInt = 1
    groups: PositiveInt = 1
    top_groups: PositiveInt = 1
    scale: PositiveFloat = 1.0
    normalize: bool | None = added(None)
    balance_loss: NonNegativeFloat = 0.0
    quantize: FormatName | None = added(None)

    grows_with_width: ClassVar[tuple[str, ...]] = ("hidden",)
    _width_setting: ClassVar[str] = "width"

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

    def check_groups(self, width: int) -> None:
        """Quantised experts need whole groups along the inputs of all three matrices."""
        inputs = {"moe.hidden": self.hidden, self._width_setting: self.expert_width(width)}
        for name, size in inputs.items() if self.quantize else ():
            if size % GROUP:
                raise ValueError(
                    f"moe.quantize rounds weights in groups of {GROUP}, but {name} is {size}. "
                    f"Train with a multiple of {GROUP}, such as {size + -size % GROUP}."
                )

    def format(self) -> Format | None:
        return FORMATS[self.quantize] if self.quantize else None

    def glu(self) -> GLU:
        return swiglu

    def expert_width(self, width: int) -> int:
        """How many channels a routed expert reads and writes."""
        return width

    def build_experts(self, width: int, norm_eps: float, init: Init) -> Experts:
        return Experts(self.experts, width, self.hidden, init, self.glu(), self.format())

    def routed_channels(self, width: int) -> int:
        return self.top_k * self.expert_width(width)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        channels = self.routed_channels(width) + self.shared * width
        return 2 * (width * self.experts + 3 * self.hidden * channels)


class Mixture(FeedForward):
    """Routing and experts. A subclass adds the rule that moves the selection bias."""

    def __init__(self, config: MixtureConfig, width: int, norm_eps: float, init: Init) -> None:
        self.config, self.expert_width = config, config.expert_width(width)
        self.router = init.matrix((width, config.experts), "embed _")
        self.bias = buffer(config.experts)
        self.experts = config.build_experts(width, norm_eps, init)
        if config.shared:
            self.shared = MLP(width, config.shared * config.hidden, init, config.glu())

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        c = self.config
        logits = linear(x.astype(jnp.float32), self.router, jax.lax.Precision.HIGHEST)
        scores = jax.nn.sigmoid(logits)
        # The bias steers the choice only: the weights come from the unbiased scores.
        biased = jax.lax.stop_gradient(scores + self.bias[...])
        choices = self._choose(biased)
        chosen = choices[..., None] == jnp.arange(c.experts)
        weights = jnp.sum(jnp.where(chosen, scores[:, :, None], 0), axis=-1)
        if c.top_k > 1 or c.normalizes:
            y = self.experts(x, choices, c.scale * (_shares(weights) if c.normalizes else weights))
        else:  # The norm of a latent would cancel a lone score, so the score comes after it.
            y = self.experts(x, choices, jnp.full_like(weights, c.scale)) * weights.astype(x.dtype)
        if c.shared:
            y += self.shared(x, context)[0]
        stats = {
            "expert_load": Stat(chosen.sum((0, 1, 2), dtype=jnp.int32), "sum"),
            "expert_choices": Stat(choices, "none"),
            "expert_scores": Stat(biased, "none"),
        }
        if c.balance_loss:
            stats["aux_loss"] = Stat(c.balance_loss * _imbalance(scores, c.top_k), "mean")
        return y, stats

    def _choose(self, scores: Float[Array, "B T E"]) -> Int[Array, "B T top_k"]:
        c = self.config
        if c.groups > 1:
            grouped = scores.reshape(*scores.shape[:2], c.groups, -1)
            kept = _among_top(jax.lax.top_k(grouped, 2)[0].sum(-1), c.top_groups)
            scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, c.top_k)[1]

    def for_decoding(self) -> Self:
        return replaced(self, experts=self.experts.for_decoding())

    def idle_parameters(self) -> int:
        skipped = self.config.experts - self.config.top_k
        return skipped * 3 * self.expert_width * self.config.hidden


class MoEConfig(MixtureConfig):
    """`bias_rate` is how far each step moves the selection bias towards even loads."""

    kind: str = "moe"
    bias_rate: NonNegativeFloat = 1e-3

    def build(self, width: int, norm_eps: float, init: Init) -> "MoE":
        return MoE(self, width, norm_eps, init)


class MoE(Mixture):
    config: MoEConfig

    def updated_buffers(self, stats: Stats) -> dict[str, Array]:
        """Moonlight (arXiv 2502.16982), appendix C: a sign update, centred so it cannot drift."""
        load = stats["expert_load"].value
        mean, rest = jnp.divmod(load.sum(-1, keepdims=True), self.config.experts)
        # In integers, since a rounded count can flip the sign.
        sign = jnp.where(load == mean, jnp.sign(rest), jnp.sign(mean - load)).astype(jnp.float32)
        step = self.config.bias_rate * (sign - sign.mean(-1, keepdims=True))
        return {"bias": self.bias[...] + step}


@jax.custom_jvp
def _shares(scores: Float[Array, "... N"]) -> Float[Array, "... N"]:
    return scores / (scores.sum(-1, keepdims=True) + _NO_SCORE)


@_shares.defjvp
def _shares_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The quotient rule squares the total, which underflows once all logits are below -44."""
    (scores,), (change,) = primals, tangents
    if scores.shape[-1] == 1:  # The rule would leave rounding errors, which Muon scales up.
        return _shares(scores), jnp.zeros_like(change)
    shares, total = _shares(scores), scores.sum(-1, keepdims=True) + _NO_SCORE
    return shares, (change - shares * change.sum(-1, keepdims=True)) / total


def _among_top(scores: Float[Array, "... N"], count: int) -> Bool[Array, "... N"]:
    best = jax.lax.top_k(jax.lax.stop_gradient(scores), count)[1]
    return jnp.any(best[..., None] == jnp.arange(scores.shape[-1]), axis=-2)


def _imbalance(scores: Float[Array, "B T E"], top_k: int) -> Float[Array, ""]:
    """DeepSeek-V3, equations 17 to 20, averaged over rows. Even routing gives 1."""
    share_of_choices = _among_top(scores, top_k).mean(1) * scores.shape[-1] / top_k
    return jnp.sum(share_of_choices * _shares(scores).mean(1), -1).mean()
