"""Token mixers' settings and costs. `kimijax.layers.mixers` has their equations."""

import abc
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import NegativeFloat, PositiveInt, SerializeAsAny, model_validator

from kimijax.config.base import Component, added
from kimijax.config.rope import RoPEConfig, RotaryConfig

if TYPE_CHECKING:
    from kimijax.layers import Mixer
    from kimijax.params import Init


class MixerConfig(Component):
    """The base of every token mixer's config."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()
    """The settings that width scaling multiplies."""

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "Mixer": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, seq_len: int) -> float:
        """Return the FLOPs of the forward pass, where a multiply-add counts as 2."""

    def splittable_heads(self) -> int | None:
        """Return the number of heads that `mesh.tensor` has to divide, if there is one."""
        return None


def _attention_flops(heads: int, key_dim: int, value_dim: int, seq_len: int) -> float:
    """Count only the pairs of tokens that a causal mask leaves visible."""
    return 2 * heads * (key_dim + value_dim) * (seq_len + 1) / 2


class GQAConfig(MixerConfig):
    """Grouped-query attention. A key and value head serves `group_size` query heads.

    With `qk_norm`, each head's query and key pass through an RMSNorm before RoPE.
    """

    kind: str = "gqa"
    heads: PositiveInt = 16
    group_size: PositiveInt = 1
    head_dim: PositiveInt = 128
    rope: SerializeAsAny[RotaryConfig] | None = RoPEConfig()
    qk_norm: bool = added(False)

    grows_with_width: ClassVar = ("heads",)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.heads % self.group_size:
            raise ValueError(f"make heads ({self.heads}) a multiple of group_size.")
        if self.rope and self.head_dim % 2:
            raise ValueError("RoPE rotates pairs of dimensions. Make head_dim even.")
        return self

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group_size

    def splittable_heads(self) -> int:
        return self.kv_heads

    def build(self, width: int, norm_eps: float, init: "Init") -> "Mixer":
        from kimijax.layers.mixers.gqa import GQA

        return GQA(self, width, norm_eps, init)

    def _projections(self, width: int) -> int:
        return 2 * width * (self.heads + self.kv_heads) * self.head_dim

    def parameter_count(self, width: int) -> int:
        return self._projections(width) + 2 * self.head_dim * self.qk_norm

    def flops_per_token(self, width: int, seq_len: int) -> float:
        attention = _attention_flops(self.heads, self.head_dim, self.head_dim, seq_len)
        return 2 * self._projections(width) + attention


class KDAConfig(MixerConfig):
    """Kimi Delta Attention. `head_dim` is the size of keys and values, and the gates' rank.

    A variant is a subclass that chooses other parts, in any combination.
    """

    kind: str = "kda"
    heads: PositiveInt = 16
    head_dim: PositiveInt = 128
    conv_size: PositiveInt = 4

    decay: ClassVar[Literal["per_channel", "per_head"]] = "per_channel"
    output_gate: ClassVar[Literal["low_rank", "full_rank"] | None] = "low_rank"
    gate_activation: ClassVar[Literal["sigmoid", "silu"]] = "sigmoid"
    grows_with_width: ClassVar = ("heads",)

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def decay_dim(self) -> int:
        return self.inner if self.decay == "per_channel" else self.heads

    @property
    def log_decay_bound(self) -> float | None:
        return None

    def splittable_heads(self) -> int:
        return self.heads

    def build(self, width: int, norm_eps: float, init: "Init") -> "Mixer":
        from kimijax.layers.mixers.kda import KDA

        return KDA(self, width, norm_eps, init)

    def _projections(self, width: int) -> int:
        low_rank = self.head_dim * (width + self.inner)
        decay = low_rank if self.decay == "per_channel" else width * self.heads
        gate = {"low_rank": low_rank, "full_rank": width * self.inner, None: 0}[self.output_gate]
        return (4 * width + 3 * self.conv_size) * self.inner + width * self.heads + decay + gate

    def parameter_count(self, width: int) -> int:
        return self._projections(width) + self.heads + self.decay_dim + self.head_dim

    def flops_per_token(self, width: int, seq_len: int) -> float:
        state = 3 * self.inner * self.head_dim  # predict the value, write the error, read
        return 2 * (self._projections(width) + state)


class GDNConfig(KDAConfig):
    """Gated DeltaNet (arXiv 2412.06464), as Kimi Linear's baseline."""

    kind: str = "gdn"
    decay: ClassVar = "per_head"


class NoConvKDAConfig(KDAConfig):
    kind: str = "kda_no_conv"
    conv_size: ClassVar[int] = 0  # type: ignore[misc]  # It is no setting here.


class NoGateKDAConfig(KDAConfig):
    kind: str = "kda_no_gate"
    output_gate: ClassVar = None


class SiLUGateKDAConfig(KDAConfig):
    kind: str = "kda_silu_gate"
    gate_activation: ClassVar = "silu"


class FullGateKDAConfig(KDAConfig):
    """KDA with Kimi K3's full-rank output gate (arXiv 2607.24653, equation 6)."""

    kind: str = "kda_full_gate"
    output_gate: ClassVar = "full_rank"


class BoundedKDAConfig(KDAConfig):
    """KDA with Kimi K3's lower-bounded decay (equation 5)."""

    kind: str = "kda_bounded"
    g_min: NegativeFloat = -5.0

    @property
    def log_decay_bound(self) -> float:
        return self.g_min


class K3KDAConfig(BoundedKDAConfig):
    kind: str = "kda_k3"
    output_gate: ClassVar = "full_rank"


class MLAConfig(MixerConfig):
    """Multi-head latent attention. The names in brackets are those of the released configs.

    Attributes:
        q_rank, kv_rank: the sizes of the latents (`q_lora_rank`, `kv_lora_rank`).
        content_dim: the part of a key that belongs to its head (`qk_nope_head_dim`).
        shared_dim: the part that all heads share, and that RoPE rotates (`qk_rope_head_dim`).
            With `rope: null` (NoPE) it stays, unrotated.
        value_dim: the size of a value head (`v_head_dim`).
        interleaved: RoPE pairs neighbouring dimensions, not the two halves (`rope_interleave`).
        qk_norm: each head's query and key pass through an RMSNorm before RoPE. Decoding then has
            to cache whole keys and values, and not the latent.
    """

    kind: str = "mla"
    heads: PositiveInt = 16
    q_rank: PositiveInt | None = None
    kv_rank: PositiveInt = 512
    content_dim: PositiveInt = 128
    shared_dim: PositiveInt = 64
    value_dim: PositiveInt = 128
    rope: SerializeAsAny[RotaryConfig] | None = RoPEConfig()
    interleaved: bool = added(True)
    qk_norm: bool = added(False)

    output_gate: ClassVar[bool] = False
    grows_with_width: ClassVar = ("heads", "q_rank", "kv_rank")

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.rope and self.shared_dim % 2:
            raise ValueError("RoPE rotates pairs of dimensions. Make shared_dim even.")
        return self

    @property
    def key_dim(self) -> int:
        return self.content_dim + self.shared_dim

    @property
    def logit_scale(self) -> float:
        return self.key_dim**-0.5 * (self.rope.logit_gain() if self.rope else 1)

    def splittable_heads(self) -> int:
        return self.heads

    def build(self, width: int, norm_eps: float, init: "Init") -> "Mixer":
        from kimijax.layers.mixers.mla import MLA

        return MLA(self, width, init)

    def _projections(self, width: int) -> int:
        return (
            width * (self.q_rank or 0)
            + (self.q_rank or width) * self.heads * self.key_dim
            + width * (self.kv_rank + self.shared_dim)
            + self.kv_rank * self.heads * (self.content_dim + self.value_dim)
            + self.heads * self.value_dim * width * (1 + self.output_gate)
        )

    def parameter_count(self, width: int) -> int:
        gains = (self.q_rank or 0) + self.kv_rank + 2 * self.key_dim * self.qk_norm
        return self._projections(width) + gains

    def flops_per_token(self, width: int, seq_len: int) -> float:
        attention = _attention_flops(self.heads, self.key_dim, self.value_dim, seq_len)
        return 2 * self._projections(width) + attention


class GatedMLAConfig(MLAConfig):
    """Kimi K3's MLA, with a sigmoid output gate (arXiv 2607.24653, equation 7)."""

    kind: str = "gated_mla"
    output_gate: ClassVar = True
