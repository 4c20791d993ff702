"""What to train on: sources of text with their tokenizer and held-out share, or else a task."""

import os
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from kimijax.config import Config
from kimijax.data.tasks import TaskConfig

PYTHON = "python"
"""The path of the built-in corpus. A folder of that name is `./python`."""

BYTES = "bytes"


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


class DataConfig(Config):
    sources: tuple[Source, ...] = (Source(path=PYTHON),)
    tokenizer: str = BYTES
    """`bytes`, `bpe:N`, a file, a folder or a Hub name. Prepared folders replace the default."""
    held_out: float = pydantic.Field(0.02, gt=0, le=0.5)
    """The share of each source that is kept for evaluation."""
    task: pydantic.SerializeAsAny[TaskConfig] | None = None
    """Generated rows in the place of text. A task has its own tokens and held-out rows."""

    @pydantic.model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if self.task and self.sources != (Source(path=PYTHON),):
            raise ValueError("a task reads no text. Give no sources, or set data.task=null.")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _without_absent_task(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        """Runs are named by a hash of their settings, and stored runs on text have no such key."""
        return {key: value for key, value in dump(self).items() if key != "task" or self.task}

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
        if not spec:
            raise ValueError("is empty. Give bytes, bpe:N, a file, a folder or a Hub name.")
        bpe_size(spec)
        return spec


def bpe_size(spec: str) -> int | None:
    """The N of `bpe:N`, or None for any other tokenizer."""
    kind, _, size = spec.partition(":")
    if kind != "bpe":
        return None
    if not size.isdecimal() or not 257 <= int(size) <= 2**24:
        raise ValueError(f"{spec!r} needs a vocabulary size from 257 to 2^24, as in bpe:4096.")
    return int(size)
