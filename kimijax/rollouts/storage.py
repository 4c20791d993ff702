"""Groups as JSON, so that unfinished ones can go on in another process."""

import base64
import dataclasses
import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from kimijax.config.base import Raw, validate
from kimijax.data.media.decode import FILE_BYTES
from kimijax.errors import UserError
from kimijax.patches import Item
from kimijax.rollouts.environment import Environment
from kimijax.rollouts.episode import Episode, Group
from kimijax.rollouts.policies.base import Dialogue
from kimijax.storage.integrity import read_record, write_record

FORMAT_VERSION = 2
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    zstandard.ZstdError,
)


def save_groups(path: str | Path, groups: Iterable[Group]) -> None:
    write_record(Path(path), pack(groups), version=FORMAT_VERSION)


def load_groups(path: str | Path) -> list[Group]:
    """Environments are stored as their settings. Load the plugins that define them first."""
    record = read_record(Path(path), version=FORMAT_VERSION)
    try:
        return unpack(record)
    except _MALFORMED as error:
        raise UserError(f"{path} holds no groups. Give a file from save_groups.") from error


def pack(groups: Iterable[Group]) -> Raw:
    environments: dict[int, tuple[int, Raw]] = {}
    images: dict[int, tuple[int, Item]] = {}

    def written(dialogue: Dialogue) -> Raw:
        arrays = {name: list(getattr(dialogue, name)) for name in ("ids", "sampled", "logprobs")}
        media = [[at, images.setdefault(id(x), (len(images), x))[0]] for at, x in dialogue.media]
        return _fields(dialogue) | arrays | {"media": media}

    def packed(episode: Episode) -> Raw:
        environment = episode.environment
        if id(environment) not in environments:
            environments[id(environment)] = len(environments), environment.to_raw()
        _check_json(episode)
        return _fields(episode) | {
            "environment": environments[id(environment)][0],
            "dialogue": written(episode.dialogue),
            "earlier": list(map(written, episode.earlier)),
            "children": list(map(packed, episode.children)),
        }

    stored = [{"episodes": list(map(packed, g.episodes)), "finished": g.finished} for g in groups]
    return {
        "environments": [raw for _, raw in environments.values()],
        "images": [_packed_item(item) for _, item in images.values()],
        "groups": stored,
    }


def unpack(record: Raw) -> list[Group]:
    environments = [validate(Environment, raw, "environment") for raw in record["environments"]]
    images = [_unpacked_item(raw) for raw in record.get("images", ())]

    def read(raw: Raw) -> Dialogue:
        arrays: Raw = {
            "ids": array("i", raw["ids"]),
            "sampled": bytearray(iter(raw["sampled"])),
            "logprobs": array("f", raw["logprobs"]),
            "media": [(at, images[number]) for at, number in raw.get("media", ())],
        }
        return Dialogue(**raw | arrays)

    def unpacked(raw: Raw) -> Episode:
        parts: Raw = {
            "environment": environments[raw["environment"]],
            "dialogue": read(raw["dialogue"]),
            "earlier": list(map(read, raw.get("earlier", ()))),
            "children": list(map(unpacked, raw["children"])),
        }
        return Episode(**raw | parts)

    return [Group(list(map(unpacked, g["episodes"])), g["finished"]) for g in record["groups"]]


def _packed_item(item: Item) -> Raw:
    """The very patches that were seen, since a file may change or go."""
    content = zstandard.compress(item.pixels.tobytes(), level=1)
    return {"shape": list(item.pixels.shape), "zstd": base64.b64encode(content).decode()}


def _unpacked_item(raw: Raw) -> Item:
    packed = base64.b64decode(raw["zstd"])
    FILE_BYTES.check(zstandard.frame_content_size(packed), "A stored image")
    content = zstandard.decompress(packed)
    return Item(np.frombuffer(content, np.uint8).reshape(raw["shape"]))


def _fields(value: Any) -> Raw:
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if name != "runner"}


def _check_json(episode: Episode) -> None:
    """A tuple or a numbered key would come back as something else, and only after a restart."""
    for name, value in ("task", episode.task), ("state", episode.state):
        try:
            survives = json.loads(json.dumps(value, allow_nan=False)) == value
        except (TypeError, ValueError, RecursionError):
            survives = False
        if not survives:
            raise UserError(
                f"environment {episode.environment.kind}: an episode's {name} is not plain JSON. "
                "Keep to text, finite numbers, lists, and dicts with text for keys."
            )
