"""What to train on: sources of text with their tokenizer and held-out share, or else a task."""

import math
import os
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import pydantic

from kimijax.config import Config
from kimijax.data.tasks import TaskConfig
from kimijax.patches import MERGE

PYTHON = "python"
"""The path of the built-in corpus. A folder of that name is `./python`."""

BYTES = "bytes"

CHAT = "+chat"
"""After a tokenizer's name, this adds Kimi's control tokens and chat template."""


class Source(Config):
    """Text in a file, a folder, a glob, `hf://datasets/OWNER/NAME` or a prepared folder."""

    path: str = pydantic.Field(min_length=1)
    weight: pydantic.PositiveFloat | None = None
    """Relative share of the training rows. With no weights, sources count by their size."""
    text_field: str = "text"
    """The key or column that holds a document, in JSON Lines and Parquet."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: Any) -> Any:
        return {"path": os.fspath(raw)} if isinstance(raw, str | os.PathLike) else raw


def _listed(raw: Any) -> Any:
    return [raw] if isinstance(raw, str | os.PathLike | Mapping | Source) else raw


class MediaLimits(Config):
    """A file is bad if a picture in it has more pixels, or if it gives more frames or pages."""

    max_pixels: pydantic.PositiveInt = 2**27
    max_frames: pydantic.PositiveInt = 2048


class VisionData(MediaLimits):
    """Rows with images or video among those of text.

    Attributes:
        share: of all the rows of a run or stage. When they come does not change how many do.
        start: the part of the run or stage that passes before the first of them.
        rising: from there, their share of a batch rises steadily from zero. Else it is constant.
        patches: the room for patches in one of them. By default, four for each token.
    """

    sources: Annotated[
        tuple[Source, ...], pydantic.BeforeValidator(_listed), pydantic.Field(min_length=1)
    ]
    share: float = pydantic.Field(0.1, ge=0, le=1)
    start: float = pydantic.Field(0.0, ge=0, lt=1)
    rising: bool = False
    patches: int | None = pydantic.Field(None, gt=0, multiple_of=MERGE**2)
    bad_files: Literal["refuse", "skip"] = "refuse"

    @pydantic.model_validator(mode="after")
    def _check_peak(self) -> Self:
        if self.peak > 1:
            raise ValueError(
                f"a share of {self.share} on this schedule would fill {float(self.peak):.0%} of "
                "the last batches. Lower share, or start earlier."
            )
        return self

    @property
    def peak(self) -> Fraction:
        """The largest share of any stretch of rows."""
        return _exact(self.share) / (1 - _exact(self.start)) * (1 + self.rising)

    @property
    def is_scheduled(self) -> bool:
        """Whether a row's kind depends on the length of the run."""
        return self.start > 0 or self.rising

    def rows_among(self, first: int, total: int) -> int:
        """How many of the first rows hold media, of `total` in all."""
        start = _exact(self.start)
        progress = max(Fraction(first, total) - start, Fraction(0)) / (1 - start)
        return math.floor(_exact(self.share) * total * progress ** (1 + self.rising))

    def row_patches(self, seq_len: int) -> int:
        return self.patches or MERGE**2 * seq_len


def _exact(number: float) -> Fraction:
    """As it was written, so that rounding costs no arm a row."""
    return Fraction(str(number))


class DataConfig(Config):
    sources: tuple[Source, ...] = (Source(path=PYTHON),)
    format: Literal["text", "chat"] = "text"
    """With `chat`, the sources hold conversations, and only the assistant's tokens are scored."""
    tokenizer: str = BYTES
    """`bytes`, `bpe:N`, a file, a folder or a Hub name. Prepared folders replace the default."""
    held_out: float = pydantic.Field(0.02, gt=0, le=0.5)
    """The share of each source that is kept for evaluation."""
    task: pydantic.SerializeAsAny[TaskConfig] | None = None
    """Generated rows in the place of text. A task has its own tokens and held-out rows."""
    vision: VisionData | None = None

    @pydantic.model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if self.task and self.sources != (Source(path=PYTHON),):
            raise ValueError("a task reads no text. Give no sources, or set data.task=null.")
        if self.format == "chat" and (self.task or self.vision):
            raise ValueError(
                "format: chat takes no task and no vision, as its images are in its messages. "
                "Set them to null."
            )
        if self.task and self.vision:
            raise ValueError("a task has no images. Set data.vision=null or data.task=null.")
        return self

    @property
    def only_media(self) -> bool:
        """Whether there is no text, not even to evaluate on."""
        is_all = self.vision is not None and self.vision.share == 1
        return is_all and self.sources == (Source(path=PYTHON),)

    @pydantic.model_serializer(mode="wrap")
    def _without_absent_parts(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        """Runs are named by a hash of their settings, and stored runs on text have no such key."""
        absent = {key for key in ("task", "vision") if getattr(self, key) is None}
        absent |= {"format"} if self.format == "text" else set()
        return {key: value for key, value in dump(self).items() if key not in absent}

    @pydantic.field_validator("sources", mode="before")
    @classmethod
    def _as_list(cls, raw: Any) -> Any:
        if isinstance(raw, str | os.PathLike | Mapping | Source):
            return [raw]
        if not raw:
            raise ValueError(f"is empty. List at least one path, or {PYTHON!r}.")
        return raw

    @pydantic.field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, spec: str) -> str:
        if not spec.removesuffix(CHAT):
            raise ValueError("is empty. Give bytes, bpe:N, a file, a folder or a Hub name.")
        bpe_size(spec)
        return spec


def bpe_size(spec: str) -> int | None:
    """The N of `bpe:N`, or None for any other tokenizer."""
    kind, _, size = spec.removesuffix(CHAT).partition(":")
    if kind != "bpe":
        return None
    if not size.isdecimal() or not 257 <= int(size) <= 2**24:
        raise ValueError(f"{spec!r} needs a vocabulary size from 257 to 2^24, as in bpe:4096.")
    return int(size)
