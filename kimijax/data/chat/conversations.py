"""Files of conversations: their records, their split keys, and their use as plain texts."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kimijax.data.chat.images import count_images, images_of, with_images
from kimijax.data.chat.messages import Message, checked_messages
from kimijax.data.config import Source
from kimijax.data.media.decode import content_of
from kimijax.data.media.store import files_key
from kimijax.data.sources.files import files_fingerprint, hash_to_unit, list_files
from kimijax.data.sources.readers import from_cell, is_blank, read_records, to_nfc
from kimijax.data.splits.examples import SplitKeys, held_out
from kimijax.data.splits.index import Overlap
from kimijax.data.splits.texts import Text
from kimijax.errors import UserError, error_context, suggest
from kimijax.storage.integrity import checksum

SPLIT_BY = "split_by"
"""A record with this field is split as if its prompt were the field's text."""


def read_conversations(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record after its place for errors, with its `messages` checked."""
    field = "messages" if source.text_field == "text" else source.text_field
    for file in list_files(source):
        for line, record in read_records(file, [field, "tools", "thinking", "image", "images"]):
            with error_context(place := f"{file}, {line}"):
                if field not in record:
                    advice = f"Set the source's text_field. {suggest(field, record)}"
                    raise UserError(f"no field {field!r}. {advice}")
                record |= {k: from_cell(record.get(k)) for k in (field, "tools", "thinking")}
                messages = with_images(checked_messages(record[field]), record, file.parent)
            yield place, record | {"messages": messages}


def split_keys(messages: Sequence[Message]) -> list[float]:
    """Return a key for the prompt of each scored reply, then one for each of the user's images.

    A prompt's key is that of the images shown so far, or else of what the user has said. So all
    the questions about one image fall in one split, wherever its file is. SFT and RL both use this.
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
    words = [" ".join(to_nfc(text).split()) for text in said]
    found = [
        files_key(shown[:images]) if images else hash_to_unit(ascii(words[:texts]))
        for texts, images in dict.fromkeys(prompts or [(len(said), len(shown))])
    ]
    return list(dict.fromkeys([*found, *(files_key([image]) for image in shown)]))


def prompt_keys(prompt: str | Sequence[Message]) -> list[float]:
    """Return the keys of a task's prompt. Any replies in it are given, and are not scored."""
    if isinstance(prompt, str):
        return split_keys([{"role": "user", "content": prompt}])
    return split_keys([message for message in prompt if message["role"] == "user"])


def with_split_by(record: Mapping[str, Any], found: list[float]) -> list[float]:
    given = record.get(SPLIT_BY)
    return found if is_blank(given) else prompt_keys(str(given)) + found


def record_keys(record: dict[str, Any]) -> list[float]:
    return with_split_by(record, split_keys(record["messages"]))


def with_split(source: Source, share: float | None) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each record, and whether it is held out. With no `share`, all are."""
    records = (record for _, record in read_conversations(source))
    if share is None:
        return ((record, True) for record in records)
    keys = [record_keys(record) for _, record in read_conversations(source)]
    return zip(records, held_out(SplitKeys.of(source.path, keys), share).tolist(), strict=True)


@dataclasses.dataclass(frozen=True)
class ChatText:
    """A text whose documents are the conversations without images, as JSON."""

    source: Source
    held_out: float | None

    @property
    def name(self) -> str:
        return self.source.path

    @functools.cached_property
    def key(self) -> object:
        return [type(self).__name__, files_fingerprint([self.source]), self.held_out]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        for record, is_held_out in with_split(self.source, self.held_out):
            if not count_images(record["messages"]):
                kept = {key: record.get(key) for key in ("messages", "tools", "thinking")}
                yield json.dumps(kept, default=str), is_held_out


class MessageText(ChatText):
    """A text whose documents are single messages, to train a BPE on or to search for plain text."""

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        for record, is_held_out in with_split(self.source, self.held_out):
            for message in record["messages"]:
                texts = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
                texts += [message["role"], message.get("reasoning_content"), message["content"]]
                if isinstance(message["content"], list):
                    texts += [part.get("text") for part in message["content"]]
                for text in filter(lambda text: isinstance(text, str), texts):
                    yield text.encode(errors="replace").decode(), is_held_out


def chat_overlap(conversations: Sequence[str], text: Text) -> Overlap:
    """Find conversations in a text. One is trained on if any prompt is, whatever the replies."""

    def prompts(conversation: str) -> set[float]:
        return set(split_keys(json.loads(conversation)["messages"]))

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
