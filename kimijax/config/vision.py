"""A vision tower's settings, and its cost."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from kimijax.patches import MERGE, PatchConfig


class VisionConfig(PatchConfig):
    """The defaults are the sizes of Kimi K2.5 and Kimi-VL.

    Attributes:
        table_size: the side of the learned table of positions.
        time_embedding: without it, the order of a clip's frames is lost.
    """

    width: PositiveInt = 1152
    layers: PositiveInt = 27
    heads: PositiveInt = 16
    hidden: PositiveInt = 4304
    table_size: PositiveInt = 64
    theta: float = Field(10_000.0, gt=1)
    time_embedding: bool = True

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (4 * self.heads):
            raise ValueError(
                f"RoPE turns pairs of a head's channels by row and by column. Make width "
                f"({self.width}) a multiple of 4 x heads ({4 * self.heads})."
            )
        return self

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def flops_per_patch(self, item_patches: int, text_width: int) -> float:
        """Of the forward pass of tower and projector, for a patch of an image with so many."""
        weights = 4 * self.width**2 + 2 * self.width * self.hidden
        block = 2 * weights + 4 * self.width * item_patches
        projector = 2 * self.width * (MERGE**2 * self.width + text_width)
        return 2 * self.patch_values * self.width + self.layers * block + projector
