"""The errors that the command line prints without a traceback, and its warnings."""

import difflib
import functools
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType

logger = logging.getLogger(__name__)


class UserError(Exception):
    """A mistake in the input. The message names the file or field, the cause and the fix."""


class DamagedError(UserError):
    """Something that kimijax stored is no longer as it was written."""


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
