"""What to train on: sources of text with their tokenizer and held-out share, or a task."""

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
"""This path names the built-in corpus. A folder of that name is written `./python`."""

BYTES = "bytes"
TRAIN, ALL = "train", "all"

CHAT = "+chat"
"""After a tokenizer's name, this adds Kimi's control tokens and chat template."""

YAML = (".yaml", ".yml")

_SET_NAME = re.compile(r"(?!(eval|aux)(_|$))[A-Za-z][A-Za-z0-9_]*")


class Source(Config):
    """A source is a file, a folder, a glob, `hf://datasets/OWNER/NAME` or a prepared folder.

    Attributes:
        weight: its relative share of the training sequences. By default, sources count by size.
        text_field: the key or column that holds a document, in a file of records.
        split: which files of a folder, a glob or a Hub data set to read, such as `validation`.
        subset: one of the configs that a Hub data set's card declares.
    """

    path: str = pydantic.Field(min_length=1)
    weight: pydantic.PositiveFloat | None = None
    text_field: str = "text"
    split: str = added(TRAIN, min_length=1)
    subset: str | None = added(None)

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


Sources = Annotated[tuple[Source, ...], pydantic.BeforeValidator(_listed)]
Mixtures = Annotated[tuple["TextConfig", ...], pydantic.BeforeValidator(_listed)]


class MediaLimits(Config):
    """A media file is refused if a picture has more pixels, or if it has more frames or pages."""

    max_pixels: pydantic.PositiveInt = 2**27
    max_frames: pydantic.PositiveInt = 2048


class VisionData(MediaLimits):
    """Sequences with images or video are mixed among those of text on this schedule.

    Attributes:
        share: their share of all the sequences of a run or stage, whatever the schedule.
        start: the fraction of the run or stage that passes before the first of them.
        rising: whether their share of a batch then rises linearly from zero, or is constant.
        patches: the most patches in one of them. By default, it is four for each token.
    """

    sources: Sources = pydantic.Field(min_length=1)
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
        """The largest share that media have at any point of the schedule."""
        return _exact(self.share) / (1 - _exact(self.start)) * (1 + self.rising)

    @property
    def is_scheduled(self) -> bool:
        """Whether the length of the run decides which sequences hold media."""
        return self.start > 0 or self.rising

    def media_among(self, first: int, total: int) -> int:
        """Count the sequences with media among the `first` of a run's `total` sequences."""
        start = _exact(self.start)
        progress = max(Fraction(first, total) - start, Fraction(0)) / (1 - start)
        return math.floor(_exact(self.share) * total * progress ** (1 + self.rising))

    def patch_capacity(self, seq_len: int) -> int:
        return self.patches or MERGE**2 * seq_len


def _exact(number: float) -> Fraction:
    """Return a number as it was written, so that rounding costs no arm a sequence."""
    return Fraction(str(number))


class TextConfig(Config):
    """A mixture of text, and how it is split into training and held-out text.

    Attributes:
        format: with `chat`, the sources hold conversations, and only the replies are scored.
        held_out: the share of each source that is kept for evaluation.
        also_held_out: mixtures whose held-out text is held out here too, except from conversations.
        split_version: the rules that choose, split and frame text. Runs stored by 0.1.0 keep 1.
    """

    sources: tuple[Source, ...] = (Source(path=PYTHON),)
    format: Literal["text", "chat"] = added("text")
    held_out: float = pydantic.Field(0.02, gt=0, le=0.5)
    also_held_out: Mixtures = added(())
    split_version: Literal[1, 2] = added(2)

    @property
    def is_weighted(self) -> bool:
        return any(source.weight for source in self.sources)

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
            raise ValueError("takes no conversations: their prompts alone decide their split.")
        return others


class EvalSetConfig(Config):
    """An evaluation set is a task if it is a YAML file or has a `task`, and otherwise text."""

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
    """An evaluation set of text or conversations.

    Attributes:
        held_out_of: in place of sources, take the held-out text that these mixtures share.
        max_bytes: a larger set is sampled. By default, it is `train.eval_tokens`.
        decontaminate: whether to leave out the text that the run trains on.
        unseen_by: also leave out what these mixtures train on, such as a study's other arms.
    """

    sources: Sources = ()
    held_out_of: Mixtures = ()
    format: Literal["text", "chat"] = "text"
    max_bytes: pydantic.PositiveInt | None = None
    decontaminate: bool = True
    unseen_by: Mixtures = ()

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
    """A task or a group of lm-evaluation-harness, given by its name or its YAML file.

    Attributes:
        limit: how many of each task's examples are scored. By default, all are.
        num_fewshot, generation_kwargs: these replace the task's own.
    """

    task: str = pydantic.Field(min_length=1)
    limit: pydantic.PositiveInt | None = None
    num_fewshot: pydantic.NonNegativeInt | None = None
    generation_kwargs: Raw = pydantic.Field(default_factory=dict)


class DataConfig(TextConfig):
    """The `data` section of a run's config.

    Attributes:
        tokenizer: `bytes`, `bpe:N`, a file, a folder or a Hub name. Prepared folders bring theirs.
        start_token: the id before each document. By default, eos or an imported model's bos.
        task: a synthetic task in place of text. It has its own tokens and held-out sequences.
        eval: evaluation sets by name. They change nothing that is trained.
    """

    tokenizer: str = BYTES
    start_token: pydantic.NonNegativeInt | None = added(None)
    task: pydantic.SerializeAsAny[TaskConfig] | None = added(None)
    vision: VisionData | None = added(None)
    eval: dict[str, pydantic.SerializeAsAny[EvalSetConfig]] = added({})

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
        """The mixture of text that is trained on, if there is one."""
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
    """Return the distinct mixtures of text that these configs train on."""
    return list(dict.fromkeys(text for data in datas if (text := data.text)))


def bpe_size(spec: str) -> int | None:
    """Return the N of `bpe:N`, or None for any other tokenizer."""
    kind, _, size = spec.removesuffix(CHAT).partition(":")
    if kind != "bpe":
        return None
    if not size.isdecimal() or not 257 <= int(size) <= 2**24:
        raise ValueError(f"{spec!r} needs a vocabulary size from 257 to 2^24, as in bpe:4096.")
    return int(size)
