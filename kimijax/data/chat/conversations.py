"""Files of conversations, read as examples and kept in the cache as flat arrays."""

import dataclasses
import functools
import hashlib
import logging
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from kimijax.config.vision import MERGE, PatchConfig
from kimijax.data.cache import cached, remedy_for
from kimijax.data.chat.format import Chat, Example
from kimijax.data.chat.images import PAD, images_of, placed, with_images
from kimijax.data.chat.messages import checked_messages, count_images
from kimijax.data.chat.split import marks, with_own_ticket
from kimijax.data.checked import CheckedArray, write_sums
from kimijax.data.config import Source
from kimijax.data.media.decode import Media, decode
from kimijax.data.media.store import Decoded, stamp_with_files, store_of
from kimijax.data.sources.cells import from_cell
from kimijax.data.sources.listing import list_files
from kimijax.data.sources.readers import read_records
from kimijax.data.splits.examples import Lots, held_out
from kimijax.errors import UserError, suggest
from kimijax.patches import Placed
from kimijax.storage.integrity import read_record, write_record

logger = logging.getLogger(__name__)

# Raise this with any change to how conversations are rendered or stored.
_VERSION = 3
_TOKEN = np.dtype([("id", "<i4"), ("scored", "?")])
_TABLES = ("lengths", "images", "origins", "tickets", "marks", "owners", "shown")


class Piece(NamedTuple):
    """An example's ids, which of them are scored, and the images whose placeholders they hold."""

    ids: Int[np.ndarray, " length"]
    scored: Bool[np.ndarray, " length"]
    media: Sequence[Placed] = ()


class Examples:
    """One source's, with the `lots` of its conversations, and as `origins` the one each is from.

    An image is stored as one placeholder. Given `vision`, it is read with all that it needs.
    """

    def __init__(self, source: Source, chat: Chat, vision: PatchConfig | None = None) -> None:
        tokenizer = chat.tokenizer
        state = stamp_with_files("conversations", source, lambda: _all_images(source))
        key = [state, tokenizer.fingerprint, tokenizer.chat_template, tokenizer.spellings]
        folder = cached("conversations", [_VERSION, key], lambda out: _write(out, source, chat))
        self.fingerprint: str = read_record(folder / "examples.json", version=_VERSION)["sha256"]
        self.lengths, self._images, self.origins, *lots, shown = (
            np.load(folder / f"{name}.npy") for name in _TABLES
        )
        self.lots = Lots(source.path, *lots)
        self._bounds = np.append(0, np.cumsum(self.lengths))
        self._tokens = CheckedArray(folder / "tokens.bin", _TOKEN, remedy_for(folder))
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
            # A picture may have been saved twice, in files that differ.
            self.lots = dataclasses.replace(
                self.lots,
                marks=np.append(self.lots.marks, self._store.lots.tickets[shown[:, 0]]),
                owners=np.append(self.lots.owners, shown[:, 1]),
            )

    def __getitem__(self, number: int) -> Piece:
        tokens = self._tokens.read(*self._bounds[number : number + 2].tolist())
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
        for line, record in read_records(file, [field, "tools", "thinking", "image", "images"]):
            try:
                if field not in record:
                    advice = f"Set the source's text_field. {suggest(field, record)}"
                    raise UserError(f"no field {field!r}. {advice}")
                record |= {k: from_cell(record.get(k)) for k in (field, "tools", "thinking")}
                messages = with_images(checked_messages(record[field]), record, file.parent)
            except UserError as error:
                raise UserError(f"{file}, {line}: {error}") from None
            yield f"{file}, {line}", record | {"messages": messages}


def marks_of(record: dict[str, Any]) -> list[float]:
    return with_own_ticket(record, marks(record["messages"]))


def with_sides(source: Source, share: float | None) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each record, and whether it is held out. With no `share`, all are."""
    records = (record for _, record in read_conversations(source))
    if share is None:
        return ((record, True) for record in records)
    lots = Lots.of(source.path, [marks_of(record) for _, record in read_conversations(source)])
    return zip(records, held_out(lots, share).tolist(), strict=True)


def _all_images(source: Source) -> Iterator[Media]:
    for place, record in read_conversations(source):
        yield from (m._replace(name=f"{place}: {m.name}") for m in images_of(record["messages"]))


def _decoded(source: Source, vision: PatchConfig, skipped: list[str]) -> Iterator[Decoded]:
    return (Decoded([*decode(image, vision)]) for image in _all_images(source))


class Passages:
    """What a BPE learns from: the text of each message, and whether it is held out."""

    def __init__(self, source: Source, held_out: float | None) -> None:
        self._source, self._held_out = source, held_out

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        for record, is_held_out in with_sides(self._source, self._held_out):
            for message in record["messages"]:
                texts = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
                texts += [message["role"], message.get("reasoning_content"), message["content"]]
                if isinstance(message["content"], list):
                    texts += [part.get("text") for part in message["content"]]
                for text in filter(lambda text: isinstance(text, str), texts):
                    yield text.encode(errors="replace").decode(), is_held_out


def _write(folder: Path, source: Source, chat: Chat) -> None:
    logger.info("Tokenizing %s", source.path)
    lengths, origins, content = array("q"), array("q"), hashlib.sha256()
    inline, pad = None, chat.tokenizer.control_ids.get(PAD, -1)
    images, first_image = array("q"), 0  # An example shows its conversation's first few.
    marked: list[list[float]] = []
    shown = array("q")  # The number of each image of a user's, and that of its conversation.
    with (folder / "tokens.bin").open("wb") as file:
        for place, record in read_conversations(source):
            replies = (m["content"] for m in record["messages"] if m["role"] == "assistant")
            inline = inline or (place if any("</think>" in text for text in replies) else None)
            for example in (examples := _examples(record, place, chat)):
                tokens = np.rec.fromarrays(example, dtype=_TOKEN).tobytes()
                file.write(tokens)
                content.update(tokens)
                origins.append(len(marked))
                lengths.append(len(example.ids))
                images.extend([first_image, first_image + example.ids.count(pad)])
            for role in (m["role"] for m in record["messages"] for _ in range(count_images([m]))):
                shown.extend([first_image, len(marked)] if examples and role == "user" else [])
                first_image += 1
            marked += [marks_of(record)] if examples else []
    if not lengths:
        raise UserError(f"{source.path} holds no reply to learn from. Add assistant messages.")
    if inline:
        logger.warning(
            "warning: %s: a reply spells out </think>, which stays text. "
            "To teach reasoning, move it to the message's reasoning_content.",
            inline,
        )
    write_sums(folder / "tokens.bin")
    lots = Lots.of(source.path, marked)
    tables: list[Any] = [lengths, np.reshape(images, (-1, 2)), origins, lots.tickets, lots.marks]
    tables += [lots.owners, np.reshape(shown, (-1, 2))]
    for name, table in zip(_TABLES, tables, strict=True):
        np.save(folder / f"{name}.npy", table)
    write_record(folder / "examples.json", {"sha256": content.hexdigest()}, version=_VERSION)


def _examples(record: dict[str, Any], place: str, chat: Chat) -> list[Example]:
    try:
        if not isinstance(thinking := record.get("thinking"), bool | None):
            raise UserError("thinking: must be true or false.")
        return chat.examples(record["messages"], record.get("tools"), thinking=thinking)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
