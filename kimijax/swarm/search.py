"""What agents are set to find, with which tools, and how an answer is scored."""

import abc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from kimijax.config.base import Component
from kimijax.data import Source
from kimijax.data.sources.files import list_files
from kimijax.data.sources.readers import (
    TABLES,
    from_cell,
    is_blank,
    read_records,
    suffix_of,
    to_nfc,
)
from kimijax.errors import UserError
from kimijax.rollouts import Task
from kimijax.swarm.documents import read_documents
from kimijax.swarm.library import Library

_DECORATION = re.compile(r"^\s*([-*•]|\d+[.)])\s+|[*`]|\.\s*$")


class Search(Component):
    """Shared by an orchestrator, its subagents and the single agent that they are compared with."""

    instructions: ClassVar[str] = "Answer from what the tools give you."

    @abc.abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Each has a `prompt`, and an `answer` if it can be scored.

        Subagents' tasks inherit its `shared`, which is for the tools.
        """

    @abc.abstractmethod
    def tools(self) -> Sequence[Callable[..., Any]]: ...

    def contents(self) -> Any:
        """As `Environment.contents`: what its tools can find."""
        return None

    def score(self, answer: str, truth: Any) -> float:
        return item_f1(answer, truth)


def item_f1(answer: str, truth: Any) -> float:
    """Each line is an item. The truth is one, a list of them, or a mapping for `name: value`."""
    if isinstance(truth, Mapping):
        truth = [f"{name}: {_written(value)}" for name, value in truth.items()]
    wanted = _items("\n".join(map(_written, truth if isinstance(truth, list) else [truth])))
    given = _items(answer)
    return 2 * len(given & wanted) / (len(given) + len(wanted)) if given or wanted else 1.0


def _written(value: Any) -> str:
    """A table saves 12 as 12.0 if its column has any fraction or gap."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _items(text: str) -> set[str]:
    """Without case, bullets, emphasis and differences of spacing."""
    lines = (_DECORATION.sub("", line).casefold() for line in to_nfc(text).splitlines())
    return {" ".join(line.replace(":", " : ").split()) for line in lines} - {""}


class Documents(Search):
    """
    Attributes:
        path: a folder, a file or a glob.
        question, questions: one to ask, and a file of them, each with `prompt` and maybe `answer`.
        bad_files: what becomes of a document that cannot be read.
    """

    kind: str = "documents"
    path: str = Field(min_length=1)
    question: str | None = None
    questions: str | None = None
    bad_files: Literal["refuse", "skip"] = "refuse"
    instructions: ClassVar[str] = "Answer from the documents, which you can search and read."

    def tasks(self) -> Iterator[Task]:
        if self.question:
            yield {"prompt": self.question}
        for file in self._question_files():
            for place, task in read_records(file, ["prompt", "answer"]):
                if not isinstance(task.get("prompt"), str) or not task["prompt"].strip():
                    raise UserError(f'{file}, {place}: has no text under "prompt". Add it.')
                answer = task.get("answer")
                if suffix_of(file) in TABLES and isinstance(
                    items := from_cell(answer), list | dict
                ):
                    answer = items
                yield {"prompt": task["prompt"], "answer": None if is_blank(answer) else answer}

    def tools(self) -> Sequence[Callable[..., Any]]:
        return self._library.search, self._library.read

    def contents(self) -> str:
        return self._library.fingerprint

    @cached_property
    def _library(self) -> Library:
        """Without the questions, in which an agent could look up their answers."""
        without, skip = self._question_files(), self.bad_files == "skip"
        return Library(read_documents(self.path, without=without, skip=skip))

    def _question_files(self) -> list[Path]:
        return list(list_files(Source(path=self.questions))) if self.questions else []
