"""One source's conversations as training examples, tokenized once into the cache."""

import dataclasses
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
from kimijax.data.chat.conversations import read_conversations, record_keys
from kimijax.data.chat.format import Chat, Example
from kimijax.data.chat.images import PAD, count_images, images_of, placed
from kimijax.data.config import Source
from kimijax.data.media.decode import Media, decode
from kimijax.data.media.store import TOKEN, DecodedDocument, fingerprint_with_media, store_of
from kimijax.data.splits.examples import SplitKeys
from kimijax.errors import UserError, error_context
from kimijax.patches import Placed
from kimijax.storage.integrity import CheckedArray, write_sums

logger = logging.getLogger(__name__)

# Raise this with any change to how conversations are rendered or stored.
_VERSION = 4


class Segment(NamedTuple):
    """An example's ids, which of them are scored, and the images whose placeholders they hold."""

    ids: Int[np.ndarray, " length"]
    scored: Bool[np.ndarray, " length"]
    media: Sequence[Placed] = ()


class _Tables(NamedTuple):
    """The schema of tables.npz. Images are numbered through the whole source.

    Attributes:
        images: the range of the images that each example shows.
        conversations: the conversation that each example is from.
        primary, secondary, owners: the conversations' split keys.
        user_images: the number of each image that a user shows, and that of its conversation.
    """

    sha256: np.ndarray
    lengths: Int[np.ndarray, " examples"]
    images: Int[np.ndarray, "examples 2"]
    conversations: Int[np.ndarray, " examples"]
    primary: np.ndarray
    secondary: np.ndarray
    owners: np.ndarray
    user_images: Int[np.ndarray, "images 2"]


class Examples:
    """An image is stored as one placeholder. Given `vision`, it is read with one for each token."""

    def __init__(self, source: Source, chat: Chat, vision: PatchConfig | None = None) -> None:
        tokenizer = chat.tokenizer
        state = fingerprint_with_media("conversations", source, _all_images(source))
        key = [state, tokenizer.fingerprint, tokenizer.chat_template, tokenizer.spellings]
        folder = cached("conversations", [_VERSION, key], lambda out: _write(out, source, chat))
        with np.load(folder / "tables.npz") as stored:
            tables = _Tables(**stored)
        self.fingerprint, self.conversations = str(tables.sha256), tables.conversations
        self.lengths, self._images = tables.lengths, tables.images
        self.keys = SplitKeys(source.path, tables.primary, tables.secondary, tables.owners)
        self._bounds = np.append(0, np.cumsum(self.lengths))
        self._tokens = CheckedArray(folder / "tokens.bin", TOKEN, remedy_for(folder))
        counts = np.diff(self._images).ravel()
        self.has_images, self.patches = bool(counts.any()), np.zeros_like(counts)
        if vision and self.has_images:
            documents = (DecodedDocument([*decode(each, vision)]) for each in _all_images(source))
            self._store = store_of(source.path, state, documents, vision, tokenizer)
            self._pad = tokenizer.control_ids[PAD]
            before = np.append(0, np.cumsum(self._store.items["grid"].prod(1)))
            self.patches = np.diff(before[self._images]).ravel()
            self.lengths = self.lengths + self.patches // MERGE**2 - counts
            self.fingerprint += self._store.fingerprint
            # The pixels give keys too, as one image may have been saved in two different files.
            images, owners = tables.user_images.T
            self.keys = dataclasses.replace(
                self.keys,
                secondary=np.append(tables.secondary, self._store.keys.primary[images]),
                owners=np.append(tables.owners, owners),
            )

    def __getitem__(self, number: int) -> Segment:
        tokens = self._tokens.read(*self._bounds[number : number + 2].tolist())
        if not self.patches[number]:
            return Segment(tokens["id"], tokens["scored"])
        items = [self._store.item(image) for image in range(*self._images[number])]
        repeats = np.ones(len(tokens), int)
        repeats[tokens["id"] == self._pad] = [item.tokens for item in items]
        tokens = np.repeat(tokens, repeats)
        return Segment(tokens["id"], tokens["scored"], placed(items, tokens["id"], self._pad))


def record_examples(record: dict[str, Any], place: str, chat: Chat) -> list[Example]:
    with error_context(place):
        if not isinstance(thinking := record.get("thinking"), bool | None):
            raise UserError("thinking: must be true or false.")
        return chat.examples(record["messages"], record.get("tools"), thinking=thinking)


def _all_images(source: Source) -> Iterator[Media]:
    for place, record in read_conversations(source):
        yield from (m._replace(name=f"{place}: {m.name}") for m in images_of(record["messages"]))


def _write(folder: Path, source: Source, chat: Chat) -> None:
    logger.info("Tokenizing %s", source.path)
    lengths, images, conversations, user_images = (array("q") for _ in range(4))
    content, first_image, pad = hashlib.sha256(), 0, chat.tokenizer.control_ids.get(PAD, -1)
    inline_reasoning = None
    all_keys: list[list[float]] = []
    with (folder / "tokens.bin").open("wb") as file:
        for place, record in read_conversations(source):
            replies = (m["content"] for m in record["messages"] if m["role"] == "assistant")
            if any("</think>" in text for text in replies):
                inline_reasoning = inline_reasoning or place
            for example in (examples := record_examples(record, place, chat)):
                file.write(tokens := np.rec.fromarrays(example, dtype=TOKEN).tobytes())
                content.update(tokens)
                conversations.append(len(all_keys))
                lengths.append(len(example.ids))
                images.extend([first_image, first_image + example.ids.count(pad)])
            for role in (m["role"] for m in record["messages"] for _ in range(count_images([m]))):
                if examples and role == "user":
                    user_images.extend([first_image, len(all_keys)])
                first_image += 1
            all_keys += [record_keys(record)] if examples else []
    if not lengths:
        raise UserError(f"{source.path} holds no reply to learn from. Add assistant messages.")
    if inline_reasoning:
        logger.warning(
            "warning: %s: a reply spells out </think>, which stays text. "
            "To teach reasoning, move it to the message's reasoning_content.",
            inline_reasoning,
        )
    write_sums(folder / "tokens.bin")
    keys = SplitKeys.of(source.path, all_keys)
    tables = _Tables(
        np.array(content.hexdigest()),
        *(np.array(lengths), np.reshape(images, (-1, 2)), np.array(conversations)),
        *(keys.primary, keys.secondary, keys.owners, np.reshape(user_images, (-1, 2))),
    )
    np.savez(folder / "tables.npz", allow_pickle=False, **tables._asdict())
