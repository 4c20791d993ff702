"""The files of a data set on the Hugging Face Hub, listed and hashed before any is fetched."""

import contextlib
import functools
import glob
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from kimijax.data.config import ALL, TRAIN, Source
from kimijax.data.sources import selection
from kimijax.data.sources.selection import EVALUATION, LeftOut, fixed_part, matches, select, walk
from kimijax.errors import UserError, require, suggest
from kimijax.storage import hub

_CARDS = ["README.md", ".huggingface.yaml", ".gitattributes"]


class HubFiles(NamedTuple):
    """The files of a data set at one commit. `hashes` has Git's hash of each, by its path."""

    address: str
    commit: str
    hashes: dict[str, str]
    left_out: LeftOut

    def download(self) -> list[Path]:
        """Fetch all the files, or raise an error if the Hub fails half way."""
        folder = snapshot(self.address, list(map(glob.escape, self.hashes)), self.commit)
        return [folder / name for name in self.hashes]


@functools.cache  # A branch may move while a process reads it.
def resolve(address: str, split: str, subset: str | None) -> HubFiles:
    """List the files under the address's path or, without one, those that the card declares."""
    import huggingface_hub

    uri, cards = parse(address), snapshot(address, _CARDS)
    with hub.explain_errors(uri.id):
        tree = huggingface_hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=cards.name)
    files = {file.path: file for file in tree}
    with _skeleton(uri.id, list(files), cards) as skeleton:
        if uri.path_in_repo:
            sizes = {name: file.size for name, file in files.items()}
            names, left_out = _under_path(skeleton, address, sizes, split, subset)
        else:
            names, left_out = _declared(skeleton, address, split, subset)
    return HubFiles(address, cards.name, {name: files[name].blob_id for name in names}, left_out)


def of_source(source: Source) -> HubFiles:
    files = resolve(source.path, source.split, source.subset)
    selection.warn_left_out(source.path, files.left_out)
    return files


def parse(address: str) -> Any:
    import huggingface_hub

    with contextlib.suppress(ValueError):
        if (uri := huggingface_hub.parse_hf_uri(address.rstrip("/"))).type == "dataset":
            return uri
    raise UserError(f"{address}: write it as hf://datasets/OWNER/NAME[@REVISION][/PATH].")


def snapshot(address: str, patterns: list[str] | None, commit: str | None = None) -> Path:
    uri = parse(address)
    return hub.download(uri.id, patterns, repo_type=uri.type, revision=commit or uri.revision)


@contextlib.contextmanager
def _skeleton(repository: str, names: Sequence[str], cards: Path) -> Iterator[Path]:
    """Yield a copy of the repository in which every file but the card is empty."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, PurePath(repository).name).resolve()
        folder.mkdir()
        for name in names:
            if (file := folder / name).resolve().is_relative_to(folder):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes((cards / name).read_bytes() if name in _CARDS else b"")
        yield folder


def _declared(
    skeleton: Path, address: str, split: str, subset: str | None
) -> tuple[list[str], LeftOut]:
    splits = _splits(skeleton, address, subset)
    if split != ALL and split not in splits:
        raise UserError(
            f"{address} has no split {split!r}. Set the source's split. {suggest(split, splits)}"
        )
    names = [name for each in splits if split in (each, ALL) for name in splits[each]]
    others = sorted({name for each in splits.values() for name in each}.difference(names))
    return list(dict.fromkeys(names)), {EVALUATION: others} if others and split == TRAIN else {}


def _splits(skeleton: Path, address: str, subset: str | None) -> dict[str, list[str]]:
    datasets = require("datasets", extra="hub", purpose=f"Reading the card of {address}")
    try:
        builder = datasets.load_dataset_builder(
            str(skeleton), subset, cache_dir=str(skeleton.parent)
        )
    except Exception as error:  # The library has many errors, and each names its cause.
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        raise UserError(
            f"{address}: {cause.replace(str(skeleton), address)[:600]}\n"
            "Set the source's subset, or add to its path the folder or the glob of the data."
        ) from error
    return {
        str(split): [Path(file).relative_to(skeleton).as_posix() for file in files]
        for split, files in builder.config.data_files.items()
    }


def _under_path(
    skeleton: Path, address: str, sizes: dict[str, int], split: str, subset: str | None
) -> tuple[list[str], LeftOut]:
    pattern = parse(address).path_in_repo
    found = [
        file.relative_to(skeleton)
        for match in matches(skeleton, pattern, address)
        for file in (walk(match) if match.is_dir() else [match])
    ]
    inside = {file.as_posix() for file in found}
    if subset:
        names, left_out = _declared(skeleton, address, split, subset)
        return [name for name in names if name in inside], left_out
    if (skeleton / pattern).is_dir():
        _check_one_subset(skeleton, address, inside)
    base = PurePath(pattern).parent if (skeleton / pattern).is_file() else fixed_part(pattern)
    below = {PurePath(file.relative_to(base)): sizes[file.as_posix()] for file in found}
    kept, left_out = select(below, split, address)
    return [(base / name).as_posix() for name in kept], left_out


def _check_one_subset(skeleton: Path, address: str, inside: set[str]) -> None:
    """Refuse a folder of several subsets, since they may be samples of each other."""
    import huggingface_hub

    configs: list[Any] = []
    with contextlib.suppress(Exception):  # Without a card that can be read, none is declared.
        configs = huggingface_hub.DatasetCard.load(skeleton / "README.md").data.get("configs") or []
    shares = {}
    for config in configs:
        files = {file for each in _patterns(config) for file in selection.expand(skeleton, each)}
        if share := files & inside:
            shares[config.get("config_name", "default")] = share
    if shares and set().union(*shares.values()) not in shares.values():
        raise UserError(
            f"{address} holds several subsets, which may repeat each other's text: "
            f"{', '.join(list(shares)[:20])}. Set the source's subset, or end its path in /** "
            "to take them all."
        )


def _patterns(declared: Any) -> list[str]:
    """Flatten a card's data files: a pattern, a list of them, or a list of splits with either."""
    if isinstance(declared, dict):
        return _patterns(declared.get("data_files") or declared.get("path") or [])
    if isinstance(declared, list):
        return [pattern for each in declared for pattern in _patterns(each)]
    return [str(declared)]
