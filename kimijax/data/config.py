"""What to train on: sources of text with their tokenizer and held-out share, or else a task."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import pydantic

from kimijax.config.base import Config, Raw, added
from kimijax.config.vision import MERGE
from kimijax.data.synthetic_tasks import TaskConfig

PYTHON = "python"
"""The path of the built-in corpus. A folder of that name is `./python`."""

BYTES = "bytes"
TRAIN, ALL = "train", "all"

CHAT = "+chat"
"""After a tokenizer's name, this adds Kimi's control tokens and chat template."""

YAML = (".yaml", ".yml")

_SET_NAME = re.compile(r"(?!(eval|aux)(_|$))[A-Za-z][A-Za-z0-9_]*")


class Source(Config):
    """Text in a file, a folder, a glob, `hf://datasets/OWNER/NAME` or a prepared folder."""

    path: str = pydantic.Field(min_length=1)
    weight: pydantic.PositiveFloat | None = None
    """Relative share of the training rows. With no weights, sources count by their size."""
    text_field: str = "text"
    """The key or column that holds a document, in a file of records."""
    split: str = added(TRAIN, min_length=1)
    """Which files of a folder, a glob or a Hub data set: `validation`, say, or `all`."""
    subset: str | None = added(None)
    """One of the configs that a Hub data set's card declares."""

    @property
    def is_on_hub(self) -> bool:
        return self.path.startswith("hf://")

    @pydantic.model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.subset and not self.is_on_hub:
            raise ValueError("only a Hub data set has a subset. Remove it, and give its folder.")
        if self.path == PYTHON and self.split != TRAIN:
            raise ValueError("the built-in corpus has no splits. Remove split.")
        return self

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


class TextConfig(Config):
    """A mixture of text, and how it is split."""

    sources: tuple[Source, ...] = (Source(path=PYTHON),)
    format: Literal["text", "chat"] = "text"
    """With `chat`, the sources hold conversations, and only the assistant's tokens are scored."""
    held_out: float = pydantic.Field(0.02, gt=0, le=0.5)
    """The share of each source that is kept for evaluation."""
    also_held_out: Annotated[tuple["TextConfig", ...], pydantic.BeforeValidator(_listed)] = ()
    """What these mixtures hold out is held out of this one too, if it is not of conversations."""
    split_version: Literal[1, 2] = added(2)
    """The rules that choose, split and frame the text. A run stored by 0.1.0 keeps the first."""

    @property
    def is_weighted(self) -> bool:
        return any(source.weight for source in self.sources)

    @pydantic.model_serializer(mode="wrap")
    def _without_absent_parts(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        """Runs are named by a hash of their settings, and stored runs on text have no such key."""
        optional = ("task", "vision", "eval", "also_held_out")
        absent = {key for key in optional if not getattr(self, key, None)}
        absent |= {"format"} if self.format == "text" else set()
        return {key: value for key, value in dump(self).items() if key not in absent}

    @pydantic.field_validator("sources", mode="before")
    @classmethod
    def _as_list(cls, raw: Any) -> Any:
        if not (raw := _listed(raw)):
            raise ValueError(f"is empty. List at least one path, or {PYTHON!r}.")
        return raw

    @pydantic.field_validator("also_held_out")
    @classmethod
    def _check_plain(cls, others: tuple["TextConfig", ...]) -> Any:
        if any(other.format == "chat" for other in others):
            raise ValueError("takes no conversations: their prompts decide their side everywhere.")
        return others


class EvalSetConfig(Config):
    """Paths are a set of text. A YAML file, or a mapping with `task`, is a task."""

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose_kind(cls, raw: Any, handler: Any) -> Any:
        if cls is not EvalSetConfig or isinstance(raw, cls):
            return handler(raw)
        # Where a setting is laid over a bare path, `merge` takes the path for a kind.
        raw = dict(raw) if isinstance(raw, Mapping) else {"kind": raw}
        if "kind" in raw:
            path = raw.pop("kind")
            raw.setdefault("task" if str(path).endswith(YAML) else "sources", path)
        return (TaskSetConfig if "task" in raw else TextSetConfig).model_validate(raw)


class TextSetConfig(EvalSetConfig):
    """
    Attributes:
        held_out_of: in place of sources, the held-out text that these mixtures have in common.
        max_bytes: a larger set is sampled. By default, as many as `train.eval_tokens`.
        decontaminate: leave out the text that the run trains on.
        unseen_by: leave out what these train on too, as the other arms of a study do.
    """

    sources: Annotated[tuple[Source, ...], pydantic.BeforeValidator(_listed)] = ()
    held_out_of: Annotated[tuple[TextConfig, ...], pydantic.BeforeValidator(_listed)] = ()
    format: Literal["text", "chat"] = "text"
    max_bytes: pydantic.PositiveInt | None = None
    decontaminate: bool = True
    unseen_by: Annotated[tuple[TextConfig, ...], pydantic.BeforeValidator(_listed)] = ()

    @pydantic.model_validator(mode="after")
    def _check_origin(self) -> Self:
        if bool(self.sources) == bool(self.held_out_of):
            raise ValueError("give one of sources, task and held_out_of.")
        if any(other.format != self.format for other in self.held_out_of):
            raise ValueError("give the set the format of those under held_out_of.")
        if self.unseen_by and not self.decontaminate:
            raise ValueError("unseen_by needs decontaminate. Remove one of them.")
        return self


class TaskSetConfig(EvalSetConfig):
    """A task or a group of lm-evaluation-harness, by its name or its YAML file.

    Attributes:
        limit: how many of each task's examples are scored. By default, all.
        num_fewshot, generation_kwargs: in place of the task's own.
    """

    task: str = pydantic.Field(min_length=1)
    limit: pydantic.PositiveInt | None = None
    num_fewshot: pydantic.NonNegativeInt | None = None
    generation_kwargs: Raw = pydantic.Field(default_factory=dict)


class DataConfig(TextConfig):
    tokenizer: str = BYTES
    """`bytes`, `bpe:N`, a file, a folder or a Hub name. Prepared folders replace the default."""
    start_token: pydantic.NonNegativeInt | None = added(None)
    """The id before each document. By default eos, or the bos of imported starting weights."""
    task: pydantic.SerializeAsAny[TaskConfig] | None = None
    """Generated rows in the place of text. A task has its own tokens and held-out rows."""
    vision: VisionData | None = None
    eval: dict[str, pydantic.SerializeAsAny[EvalSetConfig]] = pydantic.Field(default_factory=dict)
    """Evaluation sets by name. They change nothing that is trained."""

    @pydantic.field_validator("eval", mode="before")
    @classmethod
    def _check_names(cls, raw: Any) -> Any:
        if raw and not isinstance(raw, Mapping):
            raise ValueError("name each set, as in {wiki: wiki.txt, quiz: {task: quiz.yaml}}.")
        for name in raw or ():
            if not _SET_NAME.fullmatch(str(name)):
                raise ValueError(
                    f"{name!r} cannot begin a column's name. Use letters, digits and _, with a "
                    "letter first, and not the word eval or aux."
                )
        return {name: each for name, each in (raw or {}).items() if each not in (None, False)}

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
        if self.task and (self.eval or self.also_held_out):
            raise ValueError("a task's tokens spell no text. Remove eval and also_held_out.")
        return self

    @property
    def only_media(self) -> bool:
        """Whether there is no text, not even to evaluate on."""
        is_all = self.vision is not None and self.vision.share == 1
        return is_all and self.sources == (Source(path=PYTHON),)

    @property
    def text(self) -> TextConfig | None:
        """The text that it trains on, if any."""
        if self.task or self.only_media:
            return None
        return TextConfig(**{key: getattr(self, key) for key in TextConfig.model_fields})

    @pydantic.field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, spec: str) -> str:
        if not spec.removesuffix(CHAT):
            raise ValueError("is empty. Give bytes, bpe:N, a file, a folder or a Hub name.")
        bpe_size(spec)
        return spec


def texts_of(datas: Iterable[DataConfig]) -> list[TextConfig]:
    """The different mixtures of text among them."""
    return list(dict.fromkeys(text for data in datas if (text := data.text)))


def bpe_size(spec: str) -> int | None:
    """The N of `bpe:N`, or None for any other tokenizer."""
    kind, _, size = spec.removesuffix(CHAT).partition(":")
    if kind != "bpe":
        return None
    if not size.isdecimal() or not 257 <= int(size) <= 2**24:
        raise ValueError(f"{spec!r} needs a vocabulary size from 257 to 2^24, as in bpe:4096.")
    return int(size)
