"""The files that version 1 of the split reads, so that a stored run goes on with the same text."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kimijax.data.config import PYTHON, Source
from kimijax.data.sources import folders, hub, listing, readers
from kimijax.errors import UserError
from kimijax.storage.text import read_chunks, read_lines

_CARDS = {"readme", "license", "licence", "citation"}
_AS_WINDOWS = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(128, 256)}
_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def stamp(sources: Sequence[Source]) -> str:
    return listing.stamp_of((each, map(listing.state_of, list_files(each))) for each in sources)


def list_files(source: Source) -> Iterator[Path]:
    if source.path == PYTHON:
        yield from listing.list_files(source)
        return
    root, pattern = Path(), str(Path(source.path).expanduser())
    if source.is_on_hub:
        pattern = hub.parse(source.path).path_in_repo
        # To the Hub client `*` crosses folders, so it covers `**/`, which may also match no folder.
        wanted = pattern.replace("**/", "*")
        root = hub.snapshot(source.path, [wanted, f"{wanted}/*"] if pattern else None)
    for match in folders.matches(root, pattern, source.path):
        yield from _folder_files(match) if match.is_dir() else [match]


def read_file(path: Path, text_field: str) -> Iterator[str]:
    """Tables and JSON that is not JSON Lines are passed over, and containers are plain text."""
    suffix = readers.suffix_of(path)
    if suffix in readers.TABLES or path.suffix.lower() == ".dz":
        return iter(())
    if suffix in {".parquet", *readers.BINARY}:
        return readers.read_file(path, text_field)
    if suffix not in readers.JSON:
        return readers.cut(read_chunks(path, _decode), readers.MAX_DOCUMENT)
    texts = _json_texts(path, text_field)
    return (piece for text in texts for piece in readers.cut([text], readers.MAX_DOCUMENT))


def _json_texts(path: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(filter(str.strip, read_lines(path, _decode))):
        try:
            if not isinstance(
                text := readers.json_object(line, str(path)).get(field, 0), str | None
            ):
                raise UserError(f"{path}: a record has no text under {field!r}. Restore the file.")
        except UserError:
            if not number and readers.suffix_of(path) == ".json":
                return
            raise
        yield readers.well_formed(text or "")


def _decode(content: bytes, source: object) -> str:
    """UTF-8, in which any other byte is Windows-1252."""
    return content.decode(errors="surrogateescape").translate(_AS_WINDOWS).removeprefix("\ufeff")


def _folder_files(folder: Path) -> Iterator[Path]:
    """All files, except a data set's card and, if it has a train split, its evaluation splits."""
    files = [path for path in folders.walk(folder) if path.is_file()]
    splits = {
        path: _SPLITS.intersection(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))
        for path in files
        if readers.suffix_of(path) in {*readers.JSON, ".parquet"}
    }
    has_train = any("train" in each for each in splits.values())
    for path in files:
        if path in splits:
            if not has_train or not splits[path] or "train" in splits[path]:
                yield path
        elif not (splits and path.stem.lower() in _CARDS):
            yield path
