"""The marks by which a conversation or a task is held out. SFT and RL agree on them."""

from collections.abc import Mapping, Sequence
from typing import Any

from kimijax.data.chat.images import images_of
from kimijax.data.chat.messages import Message
from kimijax.data.media.decode import content_of
from kimijax.data.media.store import files_mark
from kimijax.data.sources.documents import lottery
from kimijax.data.sources.readers import composed, is_blank
from kimijax.storage.integrity import checksum

SPLIT_BY = "split_by"
"""A record's field. It gets the side of a prompt with this text."""


def marks(messages: Sequence[Message]) -> list[float]:
    """One for the prompt of each scored reply, and then one for each image that the user shows.

    A prompt counts by what the user has said, or else only by what they have shown. So the
    questions about one picture all fall on one side, wherever its file lies.
    """
    said: list[str] = []
    shown: list[str] = []
    prompts = []
    for message in messages:
        if message["role"] == "user" and isinstance(message["content"], str):
            said.append(message["content"])
        elif message["role"] == "user":
            shown += [checksum(content_of(image)) for image in images_of([message])]
        elif message["role"] == "assistant" and message.get("weight") != 0:
            prompts.append((len(said), len(shown)))
    words = [" ".join(composed(text).split()) for text in said]
    found = [
        files_mark(shown[:images]) if images else lottery(ascii(words[:texts]))
        for texts, images in dict.fromkeys(prompts or [(len(said), len(shown))])
    ]
    return list(dict.fromkeys([*found, *(files_mark([image]) for image in shown)]))


def prompt_marks(prompt: str | Sequence[Message]) -> list[float]:
    """Of a task. Any replies in it are given, and only the one that follows is asked for."""
    if isinstance(prompt, str):
        return marks([{"role": "user", "content": prompt}])
    return marks([message for message in prompt if message["role"] == "user"])


def with_own_ticket(record: Mapping[str, Any], found: list[float]) -> list[float]:
    given = record.get(SPLIT_BY)
    return found if is_blank(given) else prompt_marks(str(given)) + found
