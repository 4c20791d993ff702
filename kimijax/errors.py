"""The error that the command line prints without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """A mistake in the input. The message names the file or field, the cause and the fix."""


class DamagedError(UserError):
    """Something that kimijax stored is no longer as it was written."""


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
