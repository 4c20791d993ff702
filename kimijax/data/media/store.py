"""One source's documents, decoded and tokenized once into a folder of the cache."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from kimijax.config import digest
from kimijax.data.cache import cached
from kimijax.data.config import Source, VisionData
from kimijax.data.listing import stamp
from kimijax.data.media import fashion
from kimijax.data.media.decode import BadMediaError, Media, Shown, decode, page_texts
from kimijax.data.media.records import Document, read_records
from kimijax.data.media.render import mark_ids, render
from kimijax.data.tokenizer import Tokenizer
from kimijax.errors import UserError
from kimijax.integrity import read_record, write_record
from kimijax.patches import Item, PatchConfig

logger = logging.getLogger(__name__)

# Raise this with any change to what is read, how it is cut up or how it is stored.
_VERSION = 1
_TOKEN = np.dtype([("id", "<i4"), ("scored", "?")])
# Positions are in the stream of tokens. `held_out` is -1 where the lottery decides.
_DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("lottery", "<f8"), ("held_out", "i1")])
_ITEM = np.dtype(
    [*((name, "<i8") for name in ("start", "place", "stop", "offset", "size")), ("grid", "<i4", 3)]
)
_TABLES = {"tokens": _TOKEN, "documents": _DOCUMENT, "items": _ITEM, "pixels": np.dtype("u1")}

Decoded = tuple[list[str | Shown], bool | None]
Read = Callable[[list[str]], Iterable[Decoded]]
"""Gives documents, and notes in the list why it skips any."""


class Store:
    """A stream of documents, each begun by eos, and the items whose placeholders lie in it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        record = read_record(folder / "media.json", version=_VERSION)
        self.fingerprint: str = record["sha256"]
        self.tokens, self.documents, self.items, self._pixels = (
            np.asarray(np.memmap(folder / file, dtype, "r")) for file, dtype in _TABLES.items()
        )
        if skipped := record["skipped"]:
            logger.warning(
                "warning: skipped %d document(s) of %s, all listed in %s. The first: %s",
                *(len(skipped), self.name, folder / "media.json", skipped[0]),
            )

    def item(self, number: int) -> Item:
        entry = self.items[number]
        content = zstandard.decompress(self._pixels[entry["offset"] :][: entry["size"]].tobytes())
        return Item(np.frombuffer(content, np.uint8).reshape(*entry["grid"], -1))


_opened = functools.lru_cache(16)(Store)


def open_store(
    source: Source, settings: VisionData, config: PatchConfig, tokenizer: Tokenizer
) -> Store:
    mark_ids(tokenizer)
    limits = settings.max_pixels, settings.max_frames, settings.bad_files
    read = functools.partial(_decoded, source, settings, config)
    return store_of(source.path, _stamp(source), read, config, tokenizer, limits)


def store_of(
    name: str, state: str, read: Read, config: PatchConfig, tokenizer: Tokenizer, limits: Any = None
) -> Store:
    """`state` and `limits` change whenever what `read` gives would."""
    cutting = {key: getattr(config, key) for key in PatchConfig.model_fields}
    key = [_VERSION, state, cutting, limits, tokenizer.fingerprint]
    return _opened(cached("media", key, lambda out: _write(out, name, read, tokenizer)), name)


def _stamp(source: Source) -> str:
    if source.path in fashion.BUILT_IN:
        return digest([source.path, _states(fashion.files())])

    def named() -> Iterator[Media]:
        return (p for doc in read_records(source) for p in doc.parts if isinstance(p, Media))

    return stamp_with_files("media", source, named)


def stamp_with_files(kind: str, source: Source, named: Callable[[], Iterable[Media]]) -> str:
    """Changes with the records, and with any file that they name. `kind` is the cache's."""

    def list_named(out: Path) -> None:
        paths = [str(m.content.absolute()) for m in named() if isinstance(m.content, Path)]
        (out / "files.json").write_text(json.dumps(paths))

    records = stamp([source])
    listed = cached(kind, [_VERSION, records], list_named) / "files.json"
    return digest([records, _states(map(Path, json.loads(listed.read_text())))])


def _states(paths: Iterable[Path]) -> str:
    state = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            state.update(repr((path, status.st_size, status.st_ctime_ns)).encode())
    return state.hexdigest()


def _decoded(
    source: Source, settings: VisionData, config: PatchConfig, skipped: list[str]
) -> Iterator[Decoded]:
    def shown(document: Document) -> list[Decoded]:
        parts: list[str | Shown] = []
        for part in document.parts:
            parts += [part] if isinstance(part, str) else decode(part, config, settings)
        if document.paged and isinstance(pdf := document.parts[0], Media):
            return [([*page], None) for page in zip(parts, page_texts(pdf), strict=True)]
        return [(parts, document.held_out)]

    built_in = fashion.BUILT_IN.get(source.path)
    for document in built_in() if built_in else read_records(source):
        try:
            yield from shown(document)
        except BadMediaError as error:
            if settings.bad_files == "refuse":
                raise UserError(f"{error} Or set data.vision.bad_files=skip.") from error
            skipped.append(str(error))


def _write(out: Path, name: str, read: Read, tokenizer: Tokenizer) -> None:
    logger.info("Decoding %s", name)
    skipped: list[str] = []
    content, compressor = hashlib.sha256(), zstandard.ZstdCompressor(level=1)
    with contextlib.ExitStack() as stack:
        files = {table: stack.enter_context((out / table).open("wb")) for table in _TABLES}

        def append(table: str, entries: list[tuple]) -> None:
            files[table].write(np.array(entries, _TABLES[table]).tobytes())

        start = 0
        for parts, held_out in read(skipped):
            tokens, scored, items, spans = render(parts, tokenizer, [tokenizer.eos_id])
            # The media alone draw the lot, so one picture's captions all fall on one side.
            lot = hashlib.sha256(b"" if items else repr(tokens).encode())
            for (place, item), span in zip(items, spans, strict=True):
                pixels, grid = item.pixels.tobytes(), item.pixels.shape[:3]
                offset, packed = files["pixels"].tell(), compressor.compress(pixels)
                positions = (start + at for at in (span.start, place, span.stop))
                append("items", [(*positions, offset, len(packed), grid)])
                files["pixels"].write(packed)
                lot.update(pixels)
            content.update(lot.digest() + repr((tokens, held_out)).encode())
            lottery, side = int.from_bytes(lot.digest()[:6]) / 2**48, held_out
            append(
                "documents", [(start, start + len(tokens), lottery, -1 if side is None else side)]
            )
            append("tokens", list(zip(tokens, scored, strict=True)))
            start += len(tokens)
        append("tokens", [(tokenizer.eos_id, True)])
        if not files["pixels"].tell():
            cause = skipped[0] if skipped else "Give records that name images, videos or PDFs."
            raise UserError(f"{name} holds no readable media. {cause}")
    record = {"sha256": content.hexdigest(), "skipped": skipped}
    write_record(out / "media.json", record, version=_VERSION)
