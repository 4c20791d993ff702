"""A prompt of text and media files, as a model sees such documents in training."""

import os
from collections.abc import Iterable

from kimijax.config.vision import PatchConfig
from kimijax.data.media.decode import Shown, decode, media_file
from kimijax.data.media.render import render
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Placed


def media_prompt(
    parts: Iterable[str | os.PathLike], tokenizer: Tokenizer, config: PatchConfig | None
) -> tuple[list[int], list[Placed]]:
    """The tokens, and each item after its position. A string is text, and a `Path` is a file.

    `config` is the model's `vision`.
    """
    if config is None:
        raise UserError("This model has no vision tower. Give it only text.")
    shown: list[str | Shown] = []
    for part in parts:
        shown += [part] if isinstance(part, str) else decode(media_file(os.fspath(part)), config)
    rendered = render(shown, tokenizer, tokenizer.opening or [tokenizer.eos_id])
    return rendered.tokens, rendered.items
