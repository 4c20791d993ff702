"""The files that `split_version: 1` reads, so that a run stored by 0.1.0 keeps its text."""

import re
from collections.abc import Iterator
from pathlib import Path

from kimijax.data.config import Source
from kimijax.data.sources import hub, readers, selection
from kimijax.errors import UserError
from kimijax.storage.text import read_chunks, read_lines

_CARDS = {"readme", "license", "licence", "citation"}
_AS_WINDOWS = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(128, 256)}
_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def list_files(source: Source) -> Iterator[Path]:
    root, pattern = Path(), str(Path(source.path).expanduser())
    if source.is_on_hub:
        pattern = hub.parse(source.path).path_in_repo
        # To the Hub client `*` crosses folders, so it covers `**/`, which may also match no folder.
        wanted = pattern.replace("**/", "*")
        root = hub.snapshot(source.path, [wanted, f"{wanted}/*"] if pattern else None)
    for match in selection.matches(root, pattern, source.path):
        yield from _folder_files(match) if match.is_dir() else [match]


def read_file(path: Path, text_field: str) -> Iterator[str]:
    """Read a file, skipping tables and JSON other than JSON Lines. Containers count as text."""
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
            text = readers.json_object(line, str(path)).get(field, 0)
            if not isinstance(text, str | None):
                raise UserError(f"{path}: a record has no text under {field!r}. Restore the file.")
        except UserError:
            if not number and readers.suffix_of(path) == ".json":
                return
            raise
        yield readers.well_formed(text or "")


def _decode(content: bytes, source: object) -> str:
    """Decode as UTF-8, and any byte that is not valid there as Windows-1252."""
    return content.decode(errors="surrogateescape").translate(_AS_WINDOWS).removeprefix("\ufeff")


def _folder_files(folder: Path) -> Iterator[Path]:
    """Yield all files but a data set's card and, beside a train split, its evaluation splits."""
    files = [path for path in selection.walk(folder) if path.is_file()]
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
