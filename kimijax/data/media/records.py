"""Documents that interleave text and media, from JSON Lines, Parquet, WebDataset and PDF files."""

import base64
import itertools
import os
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kimijax.data.config import Source
from kimijax.data.media.decode import FILE_BYTES, Kind, Media, kind_of, media_file
from kimijax.data.sources import readers
from kimijax.data.sources.files import list_files
from kimijax.data.sources.readers import from_cell
from kimijax.errors import UserError
from kimijax.storage.text import decode

_FIELDS: dict[str, Kind] = {
    "image": "image",
    "images": "image",
    "video": "video",
    "videos": "video",
    "pdf": "pdf",
}
_EXAMPLE = '{"image": "cat.jpg", "text": "A cat"}'


class Document(NamedTuple):
    """A document's `held_out` is set if its data has a split, and `paged` if it is a bare PDF."""

    parts: list[str | Media]
    held_out: bool | None = None
    paged: bool = False


def read_records(source: Source) -> Iterator[Document]:
    """Yield documents without decoding their media. PDFs are documents if no file has records."""
    files = list(list_files(source))
    listings = [path for path in files if _is_tar(path) or readers.holds_records(path)]
    listings = [p for p in listings if readers.suffix_of(p) not in readers.DOUBTFUL] or listings
    pdfs = [path for path in files if kind_of(path) == "pdf"]
    if not listings and not pdfs:
        raise UserError(
            f"{source.path} holds no JSON Lines, CSV, Parquet, WebDataset (.tar) or PDF files. "
            f"List the media in a .jsonl file, one to a line: {_EXAMPLE}"
        )
    for path in listings:
        if _is_tar(path):
            yield from _read_tar(path, source.text_field)
            continue
        for place, record in readers.read_records(path, [source.text_field, "file_name", *_FIELDS]):
            yield _Record(f"{path}, {place}", path.parent, {}).document(record, source.text_field)
    if not listings:
        yield from (Document([media_file(path)], paged=True) for path in pdfs)


class _Record(NamedTuple):
    """A record's origin. Its media are found among a tar file's `members`, or else in `folder`."""

    name: str
    folder: Path
    members: Mapping[str, bytes]

    def document(self, record: Mapping[str, Any], text_field: str) -> Document:
        """Read a record's parts from `content`, or else as its media and then its text."""
        if isinstance(content := from_cell(record.get("content")), list):
            return Document([part for entry in content for part in self._entry(entry)])
        if not isinstance(text := record.get(text_field), str):
            raise UserError(
                f"{self.name} has no text in {text_field!r} and no list in 'content', among "
                f"{', '.join(record)}. Set the source's text_field, or write it as {_EXAMPLE}"
            )
        if not record.keys() & {*_FIELDS, "file_name"}:
            raise UserError(
                f"{self.name} has no 'image', 'video' or 'pdf', among {', '.join(record)}. "
                f"Write it as {_EXAMPLE}"
            )
        return Document([*self._all_media(record), readers.well_formed(text)])

    def _entry(self, entry: Any) -> list[str | Media]:
        entry = {"text": entry} if isinstance(entry, str) else entry
        if isinstance(entry, Mapping) and (url := entry.get("image_url")):  # as in a message
            entry = {"image": url.get("url", "") if isinstance(url, Mapping) else url}
        if isinstance(entry, Mapping) and entry.keys() & {"text", *_FIELDS}:
            text = [readers.well_formed(t) for t in [entry.get("text")] if isinstance(t, str)]
            return [*self._all_media(entry), *text]
        raise UserError(
            f"{self.name}: 'content' holds {str(entry)[:60]}. "
            'Write each part as {"text": ...}, {"image": ...}, {"video": ...} or {"pdf": ...}.'
        )

    def _all_media(self, record: Mapping[str, Any]) -> Iterator[Media]:
        named = {"file_name": kind_of(str(record.get("file_name"))) or "image"}
        has_own = any(record.get(field) for field in _FIELDS)
        for field, kind in (_FIELDS if has_own else named).items():
            values = from_cell(record.get(field)) if field.endswith("s") else record.get(field)
            for value in values if isinstance(values, list) else [values]:
                if not readers.is_blank(value):
                    yield named_media(kind, value, self.name, self.folder, self.members)


def named_media(
    kind: Kind,
    value: Any,
    place: str,
    folder: Path = Path(),
    members: Mapping[str, bytes] | None = None,
) -> Media:
    if isinstance(value, Mapping):  # as the datasets library stores a file
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Media(kind, place, value)
    if not isinstance(value, str) or "://" in value[:10]:
        raise UserError(
            f"{place}: the {kind} is {str(value)[:60]}. Give a path, a data: URL or "
            "bytes. Nothing is downloaded."
        )
    if value.startswith("data:"):
        try:
            return Media(kind, place, base64.b64decode(value.partition(",")[2]))
        except ValueError:
            return Media(kind, place, b"")  # to be refused or skipped as corrupt
    path = folder / value  # It may have been listed on Windows.
    if "\\" in value and not os.path.exists(path):  # noqa: PTH110 (which raises for a long name)
        path = folder / value.replace("\\", "/")
    return Media(kind, f"{place}: {value[:200]}", (members or {}).get(value, path))


def _is_tar(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def _read_tar(path: Path, text_field: str) -> Iterator[Document]:
    """Stream a WebDataset. A sample is a run of members whose names agree up to the first dot."""
    for key, group in itertools.groupby(_members(path), lambda member: member[0]):
        members = {suffix: content for _, suffix, content in group}
        sample = _Record(f"{path}, sample {key}", path.parent, members)
        record: dict[str, Any] = {}
        if "json" in members:
            record = readers.json_object(decode(members["json"], sample.name), sample.name)
        if "txt" in members:
            record[text_field] = (
                decode(members["txt"], sample.name).replace("\r\n", "\n").removesuffix("\n")
            )
        for field, kind in _FIELDS.items():
            record.pop(field, None)
            if field == kind and (own := [name for name in members if kind_of(name) == kind]):
                record[field] = own
        yield sample.document(record, text_field)


def _members(path: Path) -> Iterator[tuple[str, str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                folder, slash, name = member.name.rpartition("/")
                stem, _, suffix = name.partition(".")
                if stem and member.isfile() and (file := archive.extractfile(member)):
                    FILE_BYTES.check(member.size, f"{path}: {member.name}")
                    yield folder + slash + stem, suffix, file.read()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read as a tar file ({error}). Fetch it again."
        ) from error
