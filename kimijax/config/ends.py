"""The settings and costs of a model's two ends: its embedding, and its head and loss.

The model always holds the embedding's table and the head's matrix, and hands them to what a kind
builds. So a kind keeps their initial values, their tying and their place in a checkpoint.
"""

import abc
from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from kimijax.config.base import Component

if TYPE_CHECKING:
    from kimijax.layers import Embedding, Head, Loss
    from kimijax.params import Init


class EmbeddingConfig(Component):
    """The base of every embedding's config."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "Embedding | None": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, seq_len: int) -> float:
        """Return the FLOPs of the forward pass. Looking up a row counts as none."""

    def table_width(self, width: int) -> int:
        """Return the size of a row of the table, which a factorized embedding makes smaller."""
        return width


class LookupConfig(EmbeddingConfig):
    """A token's row of the table is its embedding."""

    kind: str = "lookup"

    def build(self, width: int, norm_eps: float, init: "Init") -> None:
        return None

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 0


class HeadConfig(Component):
    """The base of every output head's config."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "Head | None": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, vocabulary: int) -> float:
        """Return the FLOPs of the forward pass, with the product by the head's matrix."""


class LinearHeadConfig(HeadConfig):
    """With a `soft_cap` c, the logits are c tanh(logits / c), as in Gemma 2 (arXiv 2408.00118)."""

    kind: str = "linear"
    soft_cap: PositiveFloat | None = None

    def build(self, width: int, norm_eps: float, init: "Init") -> "Head | None":
        from kimijax.layers.head import SoftCappedHead

        return SoftCappedHead(self.soft_cap) if self.soft_cap else None

    def flops_per_token(self, width: int, vocabulary: int) -> float:
        return 2 * width * vocabulary


class LossConfig(Component):
    """The base of every training loss's config. Held-out text is scored by cross-entropy alone."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "Loss": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, vocabulary: int, seq_len: int) -> float:
        """Return the FLOPs that it adds to a forward pass that already uses the head once."""


class CrossEntropyConfig(LossConfig):
    """`z_loss` weighs the squared log of the softmax's total, as in PaLM (arXiv 2204.02311)."""

    kind: str = "cross_entropy"
    z_loss: NonNegativeFloat = 0.0

    def build(self, width: int, norm_eps: float, init: "Init") -> "Loss":
        from kimijax.layers.loss import CrossEntropy

        return CrossEntropy(self.z_loss)

    def flops_per_token(self, width: int, vocabulary: int, seq_len: int) -> float:
        return 0
