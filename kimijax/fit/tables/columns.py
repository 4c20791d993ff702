"""Finds the columns that the fit reads, and classifies the others by their names."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kimijax.errors import UserError, suggest
from kimijax.fit.tables.numbers import key, split_unit
from kimijax.fit.tables.reader import Cells

ROLES = {
    "arm": ("variant",),
    "seed": ("random_seed",),
    "rung": (),
    "trunk": (),
    "status": (
        "state",
        "run_state",
        "run_status",
        "job_state",
        "job_status",
        "finished",
        "completed",
    ),
    "params": ("parameters", "n_params", "num_params", "num_parameters"),
    "tokens": (
        *("n_tokens", "num_tokens", "train_tokens", "training_tokens", "total_tokens"),
        *("tokens_seen", "num_input_tokens_seen"),
    ),
    "flops": ("flop", "compute", "train_flops", "training_flops", "total_flops", "total_flos"),
    "loss": (),
    "seconds": ("train_runtime", "train_time", "wall_time", "runtime", "duration"),
    "tuning_regret": (),
}
"""The roles of the columns that are read, each with its other names, the preferred first."""

_KNOWN = {key(name) for role, others in ROLES.items() for name in (role, *others)}
_SECTION = re.compile(r"(?i)^(config|summary|train|model)[./]")
_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev", "heldout", "held"}
_PLAIN = {"loss", "final", "out", "nats", "summary", "metrics"}
_MEASURES = {"loss", "nll", "bpb", "ce", "xent", "entropy", "crossentropy"}
_PERPLEXITY = {"ppl", "perplexity"}
_NOT_THE_LOSS = {"std", "stderr", "sem", "err", "aux", "z", "scale", "weight", "step", "min", "max"}
_SCORES = {"acc", "accuracy", "f1", "em", "match", "pass", "reward", "score", "bleu", "auc"}
_OF_A_STUDY = {"rung", "trunk", "bits_per_byte", "params_total", "run"}
_COMMON = ("common_bits_per_byte", "common_loss")


@dataclass(frozen=True)
class Column:
    """A column of a file. `scale` is the size of its unit, if the header or the user states one."""

    index: int
    name: str
    scale: float | None = None


def words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|loss)", " ", re.sub(r"(?i)^vloss$", "val loss", name))
    return set(re.findall(r"[^\W_]+", spaced.casefold()))


def is_study(header: Iterable[str]) -> bool:
    """Return whether this is the header of a study's results.csv."""
    return set(header) >= _OF_A_STUDY


def is_score(name: str) -> bool:
    """Return whether the name says that higher is better."""
    return bool(words(name) & _SCORES) and not words(name) & (_MEASURES | _NOT_THE_LOSS)


def is_loss(name: str) -> bool:
    """Return whether the name says that lower is better."""
    return bool(words(name) & {*_MEASURES, *_PERPLEXITY, "bits", "nats", "error", "err", "mse"})


def are_same_loss(one: str, other: str) -> bool:
    """Return whether both names spell `loss`, or both spell `val_loss`."""
    held_out = {bool(words(name) & _VALIDATION) for name in (one, other)}
    return is_plain_loss(one) and is_plain_loss(other) and len(held_out) == 1


def is_plain_loss(name: str) -> bool:
    """Return whether this spells `loss` or `val_loss`, and names no other unit or data set."""
    return "loss" in words(name) and words(name) <= _VALIDATION | _PLAIN


def recognised(row: Sequence[str], mapped: Iterable[str]) -> int:
    """Count the cells of a row that look like the names of columns."""
    known = _KNOWN | {key(name) for names in mapped for name in names.split("|")}
    return sum(key(split_unit(cell)[0]) in known or is_plain_loss(cell) for cell in set(row))


def named(path: Path, header: Sequence[str], names: str, role: str = "") -> Column:
    """Return the column that the user names: the first present of `a|b`, perhaps with a unit."""
    for name in (names, *map(str.strip, names.split("|"))):
        if header.count(name) == 1:
            return _column(header, header.index(name), role)
        if column := _called(path, header, name, role):
            return column
        bare, scale = split_unit(name, role)
        if name.endswith((")", "]")) and (column := _called(path, header, bare, role)):
            return Column(column.index, f"{column.name}{name[len(bare) :]}", scale)
    raise UserError(f"{path} has no column {names!r}. {suggest(names, filter(None, header))}")


def find_columns(
    path: Path, cells: Cells, mapped: Mapping[str, str], of_scores: bool
) -> dict[str, Column]:
    """Find the column for each role. A role that is mapped to an empty name is ignored."""
    header = cells.header
    found = {role: named(path, header, name, role) for role, name in mapped.items() if name}
    taken = {column.index for column in found.values()}
    free = ["" if index in taken else name for index, name in enumerate(header)]
    filled = [name if any(row[i] for _, row in cells.rows) else "" for i, name in enumerate(free)]
    for role in (role for role in ROLES if role not in mapped):
        if role == "loss":
            measures = _measures(filled, of_scores) or _measures(free, of_scores)
            column = _only(path, header, measures, role)
        else:
            column = _by_name(path, filled if cells.rows else free, role, found.keys())
        if column:
            found[role] = column
    if "loss" not in found:
        score = ", or give --higher-is-better for a score" * any(map(is_score, header))
        raise UserError(
            f"{path} has no loss column. {listing(header)} Name it with --column loss=NAME{score}."
        )
    return {role: found[role] for role in ROLES if role in found}


def listing(header: Iterable[str]) -> str:
    return f"Its columns are {', '.join(filter(None, header))}."


def _by_name(path: Path, header: list[str], role: str, found: Collection[str]) -> Column | None:
    if role == "flops" and "params" in found and "tokens" in found:
        # Trainers log their speed under this name.
        header = ["" if key(_SECTION.sub("", name)) == "tflops" else name for name in header]
    for spelt in (header, [_SECTION.sub("", name) for name in header]):
        for name in (role, *ROLES[role]):
            if column := _called(path, spelt, name, role):
                return _column(header, column.index, role)
    return None


def _measures(header: list[str], of_scores: bool) -> list[int]:
    """Return the best candidates for the measure. Held-out ones come before any other."""
    said = {index: words(name) for index, name in enumerate(header)}
    losses = [
        i for i in said if said[i] & (_MEASURES | _PERPLEXITY) and not said[i] & _NOT_THE_LOSS
    ]
    held_out = [i for i in losses if said[i] & (_VALIDATION | {"test"})]
    in_logs = [i for i in held_out if not said[i] & _PERPLEXITY]
    plain = [i for i in losses if is_plain_loss(header[i])]
    bare = [i for i in plain if said[i] == {"loss"}]
    ours = (*_COMMON, "loss" if is_study(header) else None)
    candidates = [
        [i for i in said if of_scores and is_score(header[i])],
        *([i for i in said if header[i] == name] for name in ours),
        [i for i in plain if i not in bare] if set(plain) & set(held_out) else [],
        in_logs,
        # Perplexity follows another law than its logarithm does, so it is never chosen unasked.
        held_out + bare if bare else plain,
        [i for i in losses if "loss" in said[i] and said[i] <= _PLAIN | {"train", "training"}],
    ]
    return next(filter(None, candidates), [])


def _called(path: Path, header: Sequence[str], name: str, role: str) -> Column | None:
    """Return the column with this name, or else with this name and a unit."""
    for spelt in (header, [split_unit(cell, role)[0] for cell in header]):
        if matches := [i for i, cell in enumerate(spelt) if cell and key(cell) == key(name)]:
            return _only(path, header, matches, role)
    return None


def _only(path: Path, header: Sequence[str], matches: list[int], role: str) -> Column | None:
    if len(matches) > 1:
        names = " and ".join(repr(header[index]) for index in matches)
        fix = f"Choose with --column {role}=NAME, or rename one." if role else "Rename one."
        raise UserError(f"{path}: the columns {names} may mean the same. {fix}")
    return _column(header, matches[0], role) if matches else None


def _column(header: Sequence[str], index: int, role: str) -> Column:
    return Column(index, header[index], split_unit(header[index], role)[1])


Kind = Literal["data", "length", "lr", "tuned", "size", "step", "identity", "record", "unknown"]
"""The `data` set and the sequence `length` change what a loss means.

The `lr` and other `tuned` settings are swept, and so is a model's `size` at a fixed budget. An
`identity` names a run, and a `record` changes nothing.
"""
SWEPT = ("lr", "tuned", "size")

_BY_NAME: dict[Kind, str] = {
    "data": r"(train|training|pretrain|eval|evaluation|val|validation|test)?"
    r"(data|datasets?|corpus|set|split|(data)?mix(ture)?|task|benchmark|lang(uage)?|domain"
    r"|tokeni[sz]er)(name|path|dir|files?|config|version)?|n?vocab(size)?"
    r"|(input)?(eval|evaluation|val|valid|validation|test)(path|dir|files?|bin)",
    "length": r"(max|train|eval)?(seq(uence)?|context|ctx)(len|length|size)|blocksize|nctx",
    "size": r"dmodel|(model)?(width|depth)|model(dim|size)|hidden(size|dim)"
    r"|nembd|(n|num)?(hidden)?layers?",
    "step": r"(global|train|checkpoint|ckpt)?step|iter(ation)?|checkpoint|ckpt",
    "identity": r"(wandb|run|job|exp|experiment)?(name|id)|run|created",
}
_TUNED = {"batch", "batchsize", "bs", "bsz", "gbs", "wd", "decay", "warmup", "momentum", "dropout"}
_TUNED |= {"beta1", "beta2", "betas", "eps", "epsilon", "clip"}
_RECORDS = {
    *("loss", "ppl", "perplexity", "bpb", "nll", "throughput", "mfu", "tflops", "memory", "sec"),
    *("time", "timestamp", "date", "created", "updated", "runtime", "duration", "second"),
    *("seconds", "user", "host", "hostname", "node", "gpu", "gpus", "notes", "note", "comment"),
    *("tags", "sweep", "agent", "commit", "url", "output", "log", "trial", "rep", "replicate"),
    *("repeat", "index", "unnamed", "steps", "status", "state", "seed"),
}


@functools.cache
def column_kind(name: str) -> Kind:
    """Classify a column. A name such as `config.data.tokenizer` is also read by its last parts."""
    parts = re.split(r"[./]", name)
    for kind, pattern in _BY_NAME.items():
        tails = range(1 if kind == "identity" else len(parts))
        if any(re.fullmatch(pattern, key("".join(parts[start:]))) for start in tails):
            return kind
    said = words(name)
    if said & {"lr", "learningrate"} or said >= {"learning", "rate"}:
        return "lr"
    if said & _TUNED and not said & {"loss", "time", "eval"}:
        return "tuned"
    return "record" if not said or said & _RECORDS or is_score(name) else "unknown"
