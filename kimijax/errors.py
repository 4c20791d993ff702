"""The errors that the command line prints without a traceback, and its warnings."""

import contextlib
import dataclasses
import difflib
import functools
import importlib
import logging
from collections.abc import Iterable, Iterator
from types import ModuleType

logger = logging.getLogger(__name__)


class UserError(Exception):
    """A mistake in the input. The message names the file or field, the cause and the fix."""


class DamagedError(UserError):
    """Something that kimijax stored is no longer as it was written."""


@contextlib.contextmanager
def error_context(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any `UserError` from the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


@functools.cache
def warn_once(message: str) -> None:
    """For what is met again and again, as when the same text is indexed and then tokenized."""
    logger.warning(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice nearest to a mistyped word, or else all of them."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which install extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"In the kimijax checkout, run: pip install '.[{extra}]'"
        ) from error


@dataclasses.dataclass(frozen=True)
class Limit:
    """The most that an input may hold. Check it before the work that the input would cause."""

    what: str
    """What is counted, as the table in the docs names it, such as "Runs in a study"."""
    most: int
    advice: str

    def check(self, found: float, where: object) -> None:
        if found > self.most:
            raise self.refusal(where)

    def within(self, found: float) -> float:
        """As a config's validator, whose caller names the setting."""
        if found > self.most:
            raise ValueError(str(self.refusal(f"got {found:,}")))
        return found

    def refusal(self, where: object) -> UserError:
        what = self.what[0].lower() + self.what[1:]
        return UserError(f"{where}: the limit on {what} is {self.most:,}. {self.advice}")
