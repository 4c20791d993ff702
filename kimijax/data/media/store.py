"""One source's documents, decoded and tokenized once into a folder of the cache."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from kimijax.config.base import digest
from kimijax.config.vision import PatchConfig
from kimijax.data.cache import cached, remedy_for
from kimijax.data.checked import CheckedArray, write_sums
from kimijax.data.config import Source, VisionData
from kimijax.data.media import fashion
from kimijax.data.media.decode import BadMediaError, Media, Shown, content_of, decode, page_texts
from kimijax.data.media.records import Document, read_records
from kimijax.data.media.render import mark_ids, render
from kimijax.data.sources.documents import lottery
from kimijax.data.sources.listing import files_fingerprint
from kimijax.data.splits.examples import Lots
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Item
from kimijax.storage.integrity import checksum, read_record, write_record

logger = logging.getLogger(__name__)

# Raise this with any change to what is read, how it is cut up or how it is stored.
_VERSION = 2
_TOKEN = np.dtype([("id", "<i4"), ("scored", "?")])
# Positions are in the stream of tokens. `held_out` is -1 where the lottery decides.
_DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("lottery", "<f8"), ("held_out", "i1")])
_ITEM = np.dtype(
    [*((name, "<i8") for name in ("start", "place", "stop", "offset", "size")), ("grid", "<i4", 3)]
)
_MARK = np.dtype([("mark", "<f8"), ("owner", "<i8")])
_TABLES = {"documents": _DOCUMENT, "items": _ITEM, "marks": _MARK}
_LARGE = {"tokens": _TOKEN, "pixels": np.dtype("u1")}


class Decoded(NamedTuple):
    """A document, any side that its data gives it, and the marks of its image files."""

    parts: list[str | Shown]
    held_out: bool | None = None
    marks: Sequence[float] = ()


Read = Callable[[list[str]], Iterable[Decoded]]
"""Gives documents, and notes in the list why it skips any."""


class Store:
    """A stream of documents, each begun by eos, and the items whose placeholders lie in it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        record = read_record(folder / "media.json", version=_VERSION)
        self.fingerprint: str = record["sha256"]
        self.documents, self.items, marks = (
            np.fromfile(folder / file, dtype) for file, dtype in _TABLES.items()
        )
        self.tokens, self._pixels = (
            CheckedArray(folder / file, dtype, remedy_for(folder)) for file, dtype in _LARGE.items()
        )
        sides = self.documents["held_out"]
        given = sides == 1 if sides[0] >= 0 else None
        self.lots = Lots(name, self.documents["lottery"], marks["mark"], marks["owner"], given)
        if skipped := record["skipped"]:
            logger.warning(
                "warning: skipped %d document(s) of %s, all listed in %s. The first: %s",
                *(len(skipped), self.name, folder / "media.json", skipped[0]),
            )

    def item(self, number: int) -> Item:
        entry = self.items[number]
        start, size = int(entry["offset"]), int(entry["size"])
        content = zstandard.decompress(self._pixels.read(start, start + size).data)
        return Item(np.frombuffer(content, np.uint8).reshape(*entry["grid"], -1))


@functools.lru_cache(16)
def _opened(folder: Path, name: str, built_at: int) -> Store:
    """A folder that was damaged has been built again, and is then another store."""
    return Store(folder, name)


def files_mark(checksums: Sequence[str]) -> float:
    """Of some image files, which RL can tell without decoding them."""
    return lottery(" ".join(checksums))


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
    folder = cached("media", key, lambda out: _write(out, name, read, tokenizer))
    return _opened(folder, name, (folder / "media.json").stat().st_mtime_ns)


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

    records = files_fingerprint([source])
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
            return [Decoded([*page]) for page in zip(parts, page_texts(pdf), strict=True)]
        images = [p for p in document.parts if isinstance(p, Media) and p.kind == "image"]
        files = [content_of(image) for image in images if not isinstance(image.content, list)]
        return [Decoded(parts, document.held_out, [files_mark([checksum(f)]) for f in files])]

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
        dtypes = _TABLES | _LARGE
        files = {table: stack.enter_context((out / table).open("wb")) for table in dtypes}

        def append(table: str, entries: list[tuple]) -> None:
            files[table].write(np.array(entries, dtypes[table]).tobytes())

        start = 0
        for number, (parts, held_out, marks) in enumerate(read(skipped)):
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
                marks = [*marks, _drawn(hashlib.sha256(pixels))] if items[1:] else marks
            content.update(lot.digest() + repr((tokens, held_out)).encode())
            side = -1 if held_out is None else held_out
            append("documents", [(start, start + len(tokens), _drawn(lot), side)])
            append("marks", [(mark, number) for mark in marks])
            append("tokens", list(zip(tokens, scored, strict=True)))
            start += len(tokens)
        append("tokens", [(tokenizer.eos_id, True)])
        if not files["pixels"].tell():
            cause = skipped[0] if skipped else "Give records that name images, videos or PDFs."
            raise UserError(f"{name} holds no readable media. {cause}")
    for table in _LARGE:
        write_sums(out / table)
    record = {"sha256": content.hexdigest(), "skipped": skipped}
    write_record(out / "media.json", record, version=_VERSION)


def _drawn(lot: "hashlib._Hash") -> float:
    return int.from_bytes(lot.digest()[:6]) / 2**48
