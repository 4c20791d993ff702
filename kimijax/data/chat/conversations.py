"""Files of conversations, read as examples and kept in the cache as flat arrays."""

import functools
import hashlib
import logging
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from kimijax.data.cache import cached
from kimijax.data.chat.format import Chat, Example
from kimijax.data.chat.images import PAD, images_of, placed, with_images
from kimijax.data.chat.messages import checked_messages, count_images
from kimijax.data.chat.split import ticket
from kimijax.data.config import Source
from kimijax.data.formats import read_records
from kimijax.data.listing import list_files
from kimijax.data.media.decode import Media, decode
from kimijax.data.media.store import Decoded, stamp_with_files, store_of
from kimijax.errors import UserError, suggest
from kimijax.integrity import read_record, write_record
from kimijax.patches import MERGE, PatchConfig, Placed

logger = logging.getLogger(__name__)

# Raise this with any change to how conversations are rendered or stored.
_VERSION = 2
_TOKEN = np.dtype([("id", "<i4"), ("scored", "?")])


class Piece(NamedTuple):
    """An example's ids, which of them are scored, and the images whose placeholders they hold."""

    ids: Int[np.ndarray, " length"]
    scored: Bool[np.ndarray, " length"]
    media: Sequence[Placed] = ()


class Examples:
    """One source's, with the ticket of the conversation that each is from.

    An image is stored as one placeholder. Given `vision`, it is read with all that it needs.
    """

    def __init__(self, source: Source, chat: Chat, vision: PatchConfig | None = None) -> None:
        tokenizer = chat.tokenizer
        state = stamp_with_files("conversations", source, lambda: _all_images(source))
        key = [state, tokenizer.fingerprint, tokenizer.chat_template, tokenizer.spellings]
        folder = cached("conversations", [_VERSION, key], lambda out: _write(out, source, chat))
        self.fingerprint: str = read_record(folder / "examples.json", version=_VERSION)["sha256"]
        self.tickets, self.lengths, self._images = (
            np.load(folder / f"{name}.npy") for name in ("tickets", "lengths", "images")
        )
        self._bounds = np.append(0, np.cumsum(self.lengths))
        self._tokens = np.memmap(folder / "tokens.bin", _TOKEN, "r")
        counts = np.diff(self._images).ravel()
        self.has_images, self.patches = bool(counts.any()), np.zeros_like(counts)
        if vision and self.has_images:
            read = functools.partial(_decoded, source, vision)
            self._store = store_of(source.path, state, read, vision, tokenizer)
            self._pad = tokenizer.control_ids[PAD]
            before = np.append(0, np.cumsum(self._store.items["grid"].prod(1)))
            self.patches = np.diff(before[self._images]).ravel()
            self.lengths = self.lengths + self.patches // MERGE**2 - counts
            self.fingerprint += self._store.fingerprint

    def __getitem__(self, number: int) -> Piece:
        tokens = self._tokens[self._bounds[number] : self._bounds[number + 1]]
        if not self.patches[number]:
            return Piece(tokens["id"], tokens["scored"])
        items = [self._store.item(image) for image in range(*self._images[number])]
        repeats = np.ones(len(tokens), int)
        repeats[tokens["id"] == self._pad] = [item.tokens for item in items]
        tokens = np.repeat(tokens, repeats)
        return Piece(tokens["id"], tokens["scored"], placed(items, tokens["id"], self._pad))


def read_conversations(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record after its place, with its `messages` checked."""
    field = "messages" if source.text_field == "text" else source.text_field
    for file in list_files(source):
        for line, record in read_records(file):
            try:
                if field not in record:
                    advice = f"Set the source's text_field. {suggest(field, record)}"
                    raise UserError(f"no field {field!r}. {advice}")
                messages = with_images(checked_messages(record[field]), record, file.parent)
            except UserError as error:
                raise UserError(f"{file}, {line}: {error}") from None
            yield f"{file}, {line}", record | {"messages": messages}


def _all_images(source: Source) -> Iterator[Media]:
    for place, record in read_conversations(source):
        yield from (m._replace(name=f"{place}: {m.name}") for m in images_of(record["messages"]))


def _decoded(source: Source, vision: PatchConfig, skipped: list[str]) -> Iterator[Decoded]:
    return (([*decode(image, vision)], None) for image in _all_images(source))


class Passages:
    """What a BPE learns from: the text of each message, and whether it is held out."""

    def __init__(self, source: Source, held_out: float) -> None:
        self._source, self._held_out = source, held_out

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        for _, record in read_conversations(self._source):
            is_held_out = ticket(record["messages"]) < self._held_out
            for message in record["messages"]:
                texts = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
                texts += [message["role"], message.get("reasoning_content"), message["content"]]
                if isinstance(message["content"], list):
                    texts += [part.get("text") for part in message["content"]]
                for text in filter(lambda text: isinstance(text, str), texts):
                    yield text.encode(errors="replace").decode(), is_held_out


def _write(folder: Path, source: Source, chat: Chat) -> None:
    logger.info("Tokenizing %s", source.path)
    tickets, lengths, content = array("d"), array("q"), hashlib.sha256()
    inline, pad = None, chat.tokenizer.control_ids.get(PAD, -1)
    images, first_image = array("q"), 0  # An example shows its conversation's first few.
    with (folder / "tokens.bin").open("wb") as file:
        for place, record in read_conversations(source):
            replies = (m["content"] for m in record["messages"] if m["role"] == "assistant")
            inline = inline or (place if any("</think>" in text for text in replies) else None)
            lot = ticket(record["messages"])
            for example in _examples(record, place, chat):
                tokens = np.rec.fromarrays(example, dtype=_TOKEN).tobytes()
                file.write(tokens)
                content.update(tokens)
                tickets.append(lot)
                lengths.append(len(example.ids))
                images.extend([first_image, first_image + example.ids.count(pad)])
            first_image += count_images(record["messages"])
    if not lengths:
        raise UserError(f"{source.path} holds no reply to learn from. Add assistant messages.")
    if inline:
        logger.warning(
            "warning: %s: a reply spells out </think>, which stays text. "
            "To teach reasoning, move it to the message's reasoning_content.",
            inline,
        )
    np.save(folder / "tickets.npy", tickets)
    np.save(folder / "lengths.npy", lengths)
    np.save(folder / "images.npy", np.reshape(images, (-1, 2)))
    write_record(folder / "examples.json", {"sha256": content.hexdigest()}, version=_VERSION)


def _examples(record: dict[str, Any], place: str, chat: Chat) -> list[Example]:
    try:
        if not isinstance(thinking := record.get("thinking"), bool | None):
            raise UserError("thinking: must be true or false.")
        return chat.examples(record["messages"], record.get("tools"), thinking=thinking)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
