"""The vision tower's settings and costs, and how media are cut into patches for it."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from kimijax.config.base import Config

MERGE = 2
"""A token stands for a square of patches with this side."""

LONGEST_SIDE = 512
"""In patches."""


class PatchConfig(Config):
    """How media are cut up. The defaults are Kimi K2.5's.

    Attributes:
        image_patches: an image with more patches is shrunk to about so many.
        frame_patches: the same for a frame of a video.
        frames: a video is cut into clips of so many frames. Each takes the tokens of one frame.
        fps: the frames that are taken from a second of video.
    """

    patch_size: PositiveInt = 14
    image_patches: PositiveInt = 16384
    frame_patches: PositiveInt = 4096
    frames: PositiveInt = 4
    fps: PositiveFloat = 2.0

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2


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

    def parameter_count(self, text_width: int) -> int:
        """Count the tower's and the projector's. Every projection has a bias, as has every norm."""
        w, merged = self.width, MERGE**2 * self.width
        block = 4 * (w + 1) * w + (w + 1) * self.hidden + (self.hidden + 1) * w + 4 * w
        tower = (self.patch_values + 1 + self.table_size**2 + 2) * w + self.layers * block
        return tower + 2 * w + (merged + 1) * (merged + text_width)

    def flops_per_patch(self, item_patches: int, text_width: int) -> float:
        """Return the forward FLOPs of tower and projector, in an image of `item_patches`."""
        weights = 4 * self.width**2 + 2 * self.width * self.hidden
        block = 2 * weights + 4 * self.width * item_patches
        projector = 2 * self.width * (MERGE**2 * self.width + text_width)
        return 2 * self.patch_values * self.width + self.layers * block + projector
