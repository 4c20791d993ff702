"""The one rule for which files of a folder, a glob or a Hub data set hold a split."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from kimijax.data.config import ALL, TRAIN
from kimijax.data.sources.readers import holds_records, suffix_of
from kimijax.errors import UserError, warn_once

LeftOut = dict[str, list[str]]
"""Names, under the reason for leaving them out."""

EVALUATION = "as evaluation splits (the source's `split` asks for one, or for `all`)"
_COMPANIONS = "as notes, scripts or checksums beside the data"

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["eval", "evaluation"], "eval"),
    **dict.fromkeys(["heldout", "holdout"], "heldout"),
}
_FILLERS = {
    "data",
    "dataset",
    "of",
    "part",
    "raw",
    "set",
    "shard",
    "split",
    "text",
    "tokens",
    "txt",
}
_PLAIN = {".raw", ".text", ".tokens", ".txt"}
_CHECKSUM = re.compile(r"(.*\.)?(md5|sha\d+)(sums?)?(\.txt)?|checksums?(\.txt)?", re.IGNORECASE)
_CARDS = {"citation", "licence", "license", "readme", "requirements"}
_SCRIPTS = {".log", ".out", ".py", ".sbatch", ".sh", ".toml", ".yaml", ".yml"}
_MOST_NAMED = 20


def select(sizes: Mapping[PurePath, int], split: str, where: str) -> tuple[list[PurePath], LeftOut]:
    """Choose among files by their sizes and their paths below the folder that was named."""
    companions = _companions(sizes)
    names = [name for name in sizes if name not in companions]
    splits = _splits_of(names)
    if split == TRAIN:
        # Whoever names nothing but evaluation splits has asked for them.
        kept = [name for name in names if splits[name] == TRAIN] or names
    elif split == ALL:
        kept = names
    elif not (kept := [name for name in names if splits[name] == _named(split)]):
        found = ", ".join(sorted({*splits.values(), ALL}))
        raise UserError(f"{where} has no files of the split {split!r}. Choose from: {found}.")
    others = set(names).difference(kept) if split == TRAIN else ()
    left_out = {EVALUATION: others, _COMPANIONS: companions}
    return kept, {reason: sorted(map(str, each)) for reason, each in left_out.items() if each}


def mention(where: str, left_out: LeftOut) -> None:
    for reason, names in left_out.items():
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        warn_once(f"Left out of {where}, {reason}: {', '.join(names[:_MOST_NAMED])}{more}")


def _companions(sizes: Mapping[PurePath, int]) -> set[PurePath]:
    """In a folder of notes or of code, a README and a script are documents like any other."""
    checksums = {name for name in sizes if _CHECKSUM.fullmatch(name.name)}
    cards = {name for name in sizes if name.stem.lower() in _CARDS and not holds_records(name)}
    scripts = {name for name in sizes if suffix_of(name) in _SCRIPTS}
    data = {name for name in sizes if _is_data(name)} - cards - checksums

    def size(names: Iterable[PurePath]) -> int:
        return sum(sizes[name] for name in names)

    is_data_set = any(map(holds_records, data)) or 2 * size(data) > size(sizes.keys() - cards)
    found = checksums | (cards if is_data_set else set())
    found |= scripts if size(data) > size(scripts) else set()
    return found if len(found) < len(sizes) else set()


def _is_data(name: PurePath) -> bool:
    return holds_records(name) or suffix_of(name) in {*_PLAIN, ".tar"}


def _splits_of(names: Sequence[PurePath]) -> dict[PurePath, str]:
    """By the last part of its path that names one.

    A word such as "test" is also in the names of ordinary documents. It counts for a file of
    records, at the end of a .txt file's name or folder, and wherever "train" has the same place.
    """
    parts = {name.parts[:end] for name in names for end in range(1, len(name.parts) + 1)}
    named = {part: split for part in parts if (split := _split_in(part[-1]))}
    alike = collections.defaultdict(set)
    for part, split in named.items():
        alike[_shape(part)].add(split)

    by_suffix = any(suffix_of(name) == ".train" for name in names)

    def split_of(name: PurePath) -> str:
        if by_suffix and (split := _SPLITS.get(suffix_of(name)[1:])):
            return split
        for part in (name.parts[:end] for end in range(len(name.parts), 0, -1)):
            if part not in named:
                continue
            is_last = _is_data(name) and _ends_in_split(part[-1], suffix_of(name))
            if holds_records(name) or is_last or TRAIN in alike[_shape(part)]:
                return named[part]
        return TRAIN

    return {name: split_of(name) for name in names}


def _words(part: str) -> list[str]:
    joined = re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", part.lower())
    return re.findall("[a-z]+", re.sub(rf"({'|'.join(_SPLITS)})(data|set)", r"\1 \2", joined))


def _named(split: str) -> str:
    return _SPLITS.get("".join(_words(split)), split)


def _split_in(part: str) -> str | None:
    found = [_SPLITS[word] for word in _words(part) if word in _SPLITS]
    return TRAIN if TRAIN in found else next(reversed(found), None)


def _ends_in_split(part: str, suffix: str) -> bool:
    words = [word for word in _words(part.lower().split(suffix)[0]) if word not in _FILLERS]
    return bool(words) and words[-1] in _SPLITS


def _shape(parts: tuple[str, ...]) -> tuple[str, ...]:
    """What a path has in common with those of the other splits."""
    return *parts[:-1], " ".join("*" if word in _SPLITS else word for word in _words(parts[-1]))
