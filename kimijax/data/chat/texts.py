"""Conversations as documents, so that evaluation sets can be drawn from them."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence

import numpy as np

from kimijax.data.chat.conversations import Passages, with_sides
from kimijax.data.chat.messages import count_images
from kimijax.data.chat.split import marks
from kimijax.data.config import Source
from kimijax.data.sources.listing import files_fingerprint
from kimijax.data.splits.index import Overlap
from kimijax.data.splits.texts import Text


@dataclasses.dataclass(frozen=True)
class ChatText:
    """Each conversation without images, as JSON. With no `held_out`, all are held out."""

    source: Source
    held_out: float | None

    @property
    def name(self) -> str:
        return self.source.path

    @functools.cached_property
    def key(self) -> object:
        return [type(self).__name__, files_fingerprint([self.source]), self.held_out]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        for record, is_held_out in with_sides(self.source, self.held_out):
            if not count_images(record["messages"]):
                kept = {key: record.get(key) for key in ("messages", "tools", "thinking")}
                yield json.dumps(kept, default=str), is_held_out


class MessageText(ChatText):
    """The messages one by one, in which to look for plain text."""

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        return iter(Passages(self.source, self.held_out))


def chat_overlap(conversations: Sequence[str], text: Text) -> Overlap:
    """One is trained on if any of its prompts is, whatever the replies."""

    def prompts(conversation: str) -> set[float]:
        return set(marks(json.loads(conversation)["messages"]))

    trained, held, size = set[float](), set(), 0
    for other, is_held_out in text:
        size += len(other)
        if is_held_out:
            held.add(other)
        else:
            trained |= prompts(other)
    sizes = list(map(len, conversations))
    return Overlap(
        np.array([bool(prompts(each) & trained) for each in conversations], bool).repeat(sizes),
        np.array([each in held for each in conversations], bool).repeat(sizes),
        size,
    )
