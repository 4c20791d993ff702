"""Residual connections' settings and costs. `kimijax.layers.residual` has their equations."""

import abc
import math
from typing import TYPE_CHECKING, ClassVar

from pydantic import PositiveInt

from kimijax.config.base import Component

if TYPE_CHECKING:
    from kimijax.layers import Residual


class ResidualConfig(Component):
    """The base of every residual connection's config."""

    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, sublayers: int) -> "Residual": ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, sublayers: int) -> float:
        """Return the FLOPs that it adds to the whole model's forward pass."""


class PlainResidualConfig(ResidualConfig):
    kind: str = "plain"

    def build(self, width: int, norm_eps: float, sublayers: int) -> "Residual":
        from kimijax.layers.residual import PlainResidual

        return PlainResidual()

    def parameter_count(self, width: int, sublayers: int) -> int:
        return 0

    def flops_per_token(self, width: int, sublayers: int) -> float:
        return 0


class BlockAttnResConfig(ResidualConfig):
    """Block AttnRes. `block_size` counts sublayers, so a decoder layer is 2."""

    kind: str = "block_attnres"
    block_size: PositiveInt = 2

    def build(self, width: int, norm_eps: float, sublayers: int) -> "Residual":
        from kimijax.layers.residual import AttnRes

        return AttnRes(width, norm_eps, sublayers, self.block_size)

    def parameter_count(self, width: int, sublayers: int) -> int:
        return 2 * (sublayers + 1) * width

    def flops_per_token(self, width: int, sublayers: int) -> float:
        sources = sum(1 + math.ceil(index / self.block_size) for index in range(sublayers + 1))
        return 2 * 2 * width * sources


class FullAttnResConfig(BlockAttnResConfig):
    """Full AttnRes, in which every sublayer's output is a source of its own."""

    kind: str = "full_attnres"
    block_size: ClassVar[int] = 1  # type: ignore[misc]  # It is no setting here.
