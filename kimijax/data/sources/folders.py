"""The files that a local folder or a glob holds, apart from what kimijax wrote there."""

import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from kimijax.data.sources.readers import CORPUS_RECORD
from kimijax.errors import UserError
from kimijax.storage.files import LOCK, cache_dir

_REPORT_INDEX = ".index.json"
_OUR_RECORDS = (CORPUS_RECORD, "run.json", "study.json", "kimijax.json", _REPORT_INDEX)


def matches(root: Path, pattern: str, name: str) -> Iterator[Path]:
    """Files and folders, none of them inside another."""
    if (root / pattern).exists():
        found = [pattern]
    else:
        # Path.glob takes no absolute pattern, and it matches hidden files.
        found = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not found:
        raise UserError(
            f"{name}: no such file or folder. Check the path. "
            "A Hub data set is written hf://datasets/OWNER/NAME."
        )
    folders: set[Path] = set()
    for match in (root / each for each in found):
        if folders and not folders.isdisjoint(match.parents):
            continue  # `**` matches a folder and also what it holds.
        if match.is_dir():
            folders.add(match)
        elif not match.is_file():
            raise UserError(f"{match} is a pipe, a device or a broken link. Give a regular file.")
        yield match


def fixed_part(pattern: str) -> PurePath:
    """The folder above a glob's first wildcard."""
    return PurePath(*itertools.takewhile(lambda p: not glob.has_magic(p), PurePath(pattern).parts))


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Visible files, following links but not their loops. A folder of ours is given whole."""
    if folder.resolve() in above:
        return
    if above and is_ours(folder):
        yield folder
        return
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (names are far smaller than paths)
        if name.startswith("."):
            continue
        if (path := folder / name).is_dir():
            yield from walk(path, (*above, folder.resolve()))
        elif path.is_file():
            yield path


def is_ours(folder: Path) -> bool:
    """Whether it holds a run, a study, shards, an export, a report or the cache."""
    if (folder / LOCK).exists() or folder.resolve() == cache_dir().resolve():
        return True
    return any(_is_record(folder / name) for name in _OUR_RECORDS)


def is_report(file: Path) -> bool:
    """These are written into any folder, beside the user's files."""
    if file.name not in ("report.html", "swarm.json"):
        return False
    return any(_is_record(file.parent / name) for name in ("swarm.json", f"report/{_REPORT_INDEX}"))


def _is_record(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"format_version"' in file.read(100)
