"""Text and items as tokens, with Kimi's placeholders where the items go."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kimijax.data.media.decode import Shown
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Placed

MARKS = ("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")


class Rendered(NamedTuple):
    """`scored` is false on all that an item brings with it, which `spans` gives for each."""

    tokens: list[int]
    scored: list[bool]
    items: list[Placed]
    spans: list[range]


def mark_ids(tokenizer: Tokenizer) -> list[int]:
    if missing := [mark for mark in MARKS if mark not in tokenizer.control_ids]:
        raise UserError(
            f"The tokenizer has no {missing[0]}, so it cannot mark images. "
            "Add +chat to data.tokenizer, as in bytes+chat."
        )
    return [tokenizer.control_ids[mark] for mark in MARKS]


def render(parts: Iterable[str | Shown], tokenizer: Tokenizer, start: Iterable[int]) -> Rendered:
    """The tokens of `start`, then the parts. Text never becomes a placeholder."""
    begin, content, pad, end = mark_ids(tokenizer)
    tokens = list(start)
    rendered = Rendered(tokens, [True] * len(tokens), [], [])
    for part in _joined(parts):
        first = len(tokens)
        if isinstance(part, str):
            tokens += tokenizer.encode(part)
        else:
            is_clip = part.seconds is not None
            tokens += tokenizer.encode(_stamp(part.seconds or 0)) if is_clip else []
            tokens += [begin, *tokenizer.encode("video" if is_clip else "image"), content]
            rendered.items.append((len(tokens), part.item))
            tokens += [*[pad] * part.item.tokens, end]
            rendered.spans.append(range(first, len(tokens)))
        rendered.scored.extend([isinstance(part, str)] * (len(tokens) - first))
    return rendered


def _joined(parts: Iterable[str | Shown]) -> Iterator[str | Shown]:
    """A newline follows each image, and adjacent texts are one."""
    spaced: list[str | Shown] = []
    for part in parts:
        spaced += [part, "\n"] if isinstance(part, Shown) and part.seconds is None else [part]
    for is_text, group in itertools.groupby(spaced, lambda part: isinstance(part, str)):
        run = list(group)
        yield from ["".join(map(str, run))] if is_text else run


def _stamp(seconds: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.gmtime(seconds))}.{int(seconds % 1 * 1000):03d}"
