"""Rendering text and media as tokens, with Kimi's placeholders where the media go."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kimijax.config.vision import PatchConfig
from kimijax.data.media.decode import TimedItem, decode, media_file
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Placed

MEDIA_TOKENS = ("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")


class Rendered(NamedTuple):
    """A rendered document. `spans` has the tokens of each item, none of which is `scored`."""

    tokens: list[int]
    scored: list[bool]
    items: list[Placed]
    spans: list[range]


def media_prompt(
    parts: Iterable[str | os.PathLike], tokenizer: Tokenizer, config: PatchConfig | None
) -> tuple[list[int], list[Placed]]:
    """Return a prompt's tokens and its placed items, as such documents appear in training.

    A string among the parts is text, and a `Path` is a file. `config` is the model's `vision`.
    """
    if config is None:
        raise UserError("This model has no vision tower. Give it only text.")
    shown: list[str | TimedItem] = []
    for part in parts:
        shown += [part] if isinstance(part, str) else decode(media_file(os.fspath(part)), config)
    rendered = render(shown, tokenizer, tokenizer.opening or [tokenizer.eos_id])
    return rendered.tokens, rendered.items


def media_token_ids(tokenizer: Tokenizer) -> list[int]:
    if missing := [name for name in MEDIA_TOKENS if name not in tokenizer.control_ids]:
        raise UserError(
            f"The tokenizer has no {missing[0]}, so it cannot mark images. "
            "Add +chat to data.tokenizer, as in bytes+chat."
        )
    return [tokenizer.control_ids[name] for name in MEDIA_TOKENS]


def render(
    parts: Iterable[str | TimedItem], tokenizer: Tokenizer, start: Iterable[int]
) -> Rendered:
    """Render the parts after the tokens of `start`. Text never becomes a placeholder."""
    begin, content, pad, end = media_token_ids(tokenizer)
    tokens = list(start)
    rendered = Rendered(tokens, [True] * len(tokens), [], [])
    for part in _joined(parts):
        first = len(tokens)
        if isinstance(part, str):
            tokens += tokenizer.encode(part)
        else:
            is_clip = part.seconds is not None
            tokens += tokenizer.encode(_timestamp(part.seconds or 0)) if is_clip else []
            tokens += [begin, *tokenizer.encode("video" if is_clip else "image"), content]
            rendered.items.append((len(tokens), part.item))
            tokens += [*[pad] * part.item.tokens, end]
            rendered.spans.append(range(first, len(tokens)))
        rendered.scored.extend([isinstance(part, str)] * (len(tokens) - first))
    return rendered


def _joined(parts: Iterable[str | TimedItem]) -> Iterator[str | TimedItem]:
    """Put a newline after each image, and join adjacent texts."""
    spaced: list[str | TimedItem] = []
    for part in parts:
        spaced += [part, "\n"] if isinstance(part, TimedItem) and part.seconds is None else [part]
    for is_text, group in itertools.groupby(spaced, lambda part: isinstance(part, str)):
        run = list(group)
        yield from ["".join(map(str, run))] if is_text else run


def _timestamp(seconds: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.gmtime(seconds))}.{int(seconds % 1 * 1000):03d}"
