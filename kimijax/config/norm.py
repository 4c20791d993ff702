"""The settings of the norm in front of each sublayer and of the head."""

import abc
from typing import TYPE_CHECKING, ClassVar

from kimijax.config.base import Component

if TYPE_CHECKING:
    from kimijax.layers import Norm
    from kimijax.params import Init


class NormConfig(Component):
    """The base of every norm's config. The model holds each norm's gain, whatever its kind."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: "Init") -> "Norm | None": ...

    def flops_per_token(self, width: int, seq_len: int) -> float:
        """Return the FLOPs of one norm's matrix products. Elementwise work is never counted."""
        return 0


class RMSNormConfig(NormConfig):
    """RMSNorm builds no module, since the residual connection fuses it with its own work."""

    kind: str = "rms"

    def build(self, width: int, norm_eps: float, init: "Init") -> None:
        return None
