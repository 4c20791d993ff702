"""The files that a source names, and a fingerprint that changes whenever they do."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from kimijax.data.config import PYTHON, Source
from kimijax.data.sources import built_in, hub, selection
from kimijax.data.sources.built_in import python_files
from kimijax.data.sources.selection import EVALUATION, LeftOut, select, warn_left_out
from kimijax.storage.files import local_path

_OURS = "as kimijax's own output"


def list_files(source: Source) -> Iterator[Path]:
    """Yield a source's files, in an order that does not depend on where they are stored."""
    if source.path == PYTHON:
        return python_files()
    if source.path in built_in.BUILT_IN:
        return iter([built_in.built_in_file(source.path)])
    if source.is_on_hub:
        return iter(_on_hub(source).download())
    files, left_out = _local_files(source)
    warn_left_out(source.path, left_out)
    return iter(files)


def left_out_of(source: Source) -> LeftOut:
    if source.path == PYTHON or source.path in built_in.BUILT_IN:
        return {}
    return hub.of_source(source).left_out if source.is_on_hub else _local_files(source)[1]


def of_one_split(given: Sequence[Source]) -> tuple[list[Source], LeftOut]:
    """Apply the selection rule to paths that a shell has expanded from a glob."""
    plain = [each for each in given if not each.weight and Path(each.path).exists()]
    if len(plain) < 2 or len({each.split for each in plain}) > 1:
        return list(given), {}
    base = os.path.commonpath([Path(each.path).absolute().parent for each in plain])
    names = {
        each: [PurePath(file.absolute().relative_to(base)) for file in _local_files(each)[0]]
        if Path(each.path).is_dir()
        else [PurePath(Path(each.path).absolute().relative_to(base))]
        for each in plain
    }
    sizes = {name: Path(base, name).stat().st_size for own in names.values() for name in own}
    kept, left_out = select(sizes, plain[0].split, base)
    # A folder of scripts that was named is no companion of the data.
    unwanted = {*map(PurePath, left_out.get(EVALUATION, ()))}
    unwanted |= {names[each][0] for each in plain if Path(each.path).is_file()}.difference(kept)
    dropped = {each for each, own in names.items() if own and unwanted.issuperset(own)}
    gone = {str(name) for each in dropped for name in names[each]}
    left_out = {why: own for why, all_of in left_out.items() if (own := sorted(gone & {*all_of}))}
    warn_left_out(base, left_out)
    return [each for each in given if each not in dropped], left_out


def files_fingerprint(sources: Sequence[Source]) -> str:
    """Return a hash that changes with any file's edit, addition or removal. No file is read."""
    return fingerprint_of((source, _states(source)) for source in sources)


def fingerprint_of(states: Iterable[tuple[Source, Iterable[bytes]]]) -> str:
    found = hashlib.sha256()
    for source, of_files in states:
        found.update(repr(source.text_field).encode())
        for state in of_files:
            found.update(state)
    return found.hexdigest()


def state_of(path: Path) -> bytes:
    status = path.stat()
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return repr((str(path.absolute()), status.st_size, times)).encode()


def _states(source: Source) -> Iterable[bytes]:
    if source.is_on_hub:
        return [repr(file).encode() for file in _on_hub(source).hashes.items()]
    return _python_states() if source.path == PYTHON else map(state_of, list_files(source))


@functools.cache
def _python_states() -> list[bytes]:
    """Return the states of the Python corpus, which is assumed not to change in a process."""
    return list(map(state_of, python_files()))


def _on_hub(source: Source) -> hub.HubFiles:
    files = hub.of_source(source)
    warn_left_out(source.path, files.left_out)
    return files


def _local_files(source: Source) -> tuple[list[Path], LeftOut]:
    path = local_path(source.path, "text or prepared shards")
    base = path.parent if path.is_file() else path if path.is_dir() else None
    base = base or Path(selection.fixed_part(str(path)))
    is_ours = functools.cache(selection.is_ours)
    sizes: dict[PurePath, int] = {}
    ours = set()
    for match in selection.matches(Path(), str(path), source.path):
        for file in selection.walk(match) if match.is_dir() else [match]:
            name = file.relative_to(base)
            above = [folder for folder in name.parents[:-1] if is_ours(base / folder)]
            if above or file.is_dir() or (file != path and selection.is_report(file)):
                ours.add(str(above[-1] if above else name))
            else:
                sizes[name] = file.stat().st_size
    kept, left_out = select(sizes, source.split, source.path)
    return [base / name for name in kept], left_out | ({_OURS: sorted(ours)} if ours else {})
