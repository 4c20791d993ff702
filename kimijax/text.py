"""Users' files as text, however an editor or a spreadsheet saved them."""

import functools
import logging
from pathlib import Path

from kimijax.errors import UserError
from kimijax.limits import Limit

logger = logging.getLogger(__name__)

FILE_BYTES = Limit("Bytes in a file that is read whole", 2**28, "Check the path, or split it.")


def decode(content: bytes, source: object) -> str:
    """Valid UTF-8 is always UTF-8, and a byte-order mark is believed. The rest is recognized."""
    from bs4.dammit import UnicodeDammit  # slow to import

    found = UnicodeDammit(content, user_encodings=["utf-8"])
    if found.unicode_markup and not str(found.original_encoding).startswith("utf"):
        _mention(str(source), str(found.original_encoding))
    return found.unicode_markup or ""


@functools.cache
def _mention(source: str, encoding: str) -> None:
    logger.warning("%s is not all UTF-8, and is read as %s.", source, encoding)


def read_text(path: Path, limit: Limit = FILE_BYTES) -> str:
    """A whole file, with plain newlines."""
    try:
        with path.open("rb") as file:
            content = file.read(limit.most + 1)
    except OSError as error:
        raise UserError(
            f"{path}: {error.strerror or 'it cannot be read'}. Check the path."
        ) from error
    limit.check(len(content), path)
    return decode(content, path).replace("\r\n", "\n").replace("\r", "\n")
