"""Reads one or more tables of training runs, and accounts for every column and row."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimijax.display.formatting import abridged
from kimijax.errors import UserError, error_context, suggest
from kimijax.fit.observations import Result, grouped
from kimijax.fit.tables import confounds, selection
from kimijax.fit.tables.columns import ROLES, SWEPT, are_same_loss, column_kind, named, words
from kimijax.fit.tables.entries import Entry, needs_sizes, read_entries, sizes, without_zeros
from kimijax.fit.tables.numbers import DecimalMark, key
from kimijax.fit.tables.reader import ROWS
from kimijax.fit.tables.sheet import TABLE, Sheet

_ROWS_SHOWN = 5
_REASONS_SHOWN = 10
_SAME_LOSS = 1e-5
_SAME_SIZE = 0.25


@dataclass(frozen=True)
class Table:
    """A table holds the rows that count, and a reason for leaving out each of the others."""

    sheets: list[Sheet]
    entries: list[Entry]
    warnings: list[str]

    def results(self) -> list[Result]:
        return [entry.result for entry in self.entries if not entry.exclusion]

    def keeping(self, results: Iterable[Result], reason: str) -> "Table":
        """Return the table with all other results left out. Rungs and regrets need not match."""
        kept = Counter(map(_bare, results))
        entries = []
        for entry in self.entries:
            run = _bare(entry.result)
            kept[run] -= not entry.exclusion
            is_unchanged = entry.exclusion or kept[run] >= 0
            entries.append(entry if is_unchanged else replace(entry, exclusion=reason))
        return replace(self, entries=entries)

    @property
    def name(self) -> str:
        return ", ".join(str(sheet.path) for sheet in self.sheets)

    @property
    def higher_is_better(self) -> bool:
        return self.sheets[0].higher_is_better

    @property
    def columns(self) -> dict[str, str]:
        """The file's name for each column that was read; `a|b` where files differ."""
        read = [pair for sheet in self.sheets for pair in sheet.columns.items()]
        names = {role: dict.fromkeys(c.name for own, c in read if own == role) for role in ROLES}
        return {role: "|".join(each) for role, each in names.items() if each}

    @property
    def left_out(self) -> list[str]:
        return [f"{place}: {reason}" for place, reason in self._exclusions()] + self._unselected()

    def to_raw(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "higher_is_better": self.higher_is_better,
            "rows": self._rows(),
            "rows_used": len(self.results()),
            "left_out": self.left_out,
        }

    def summary(self) -> str:
        """Say what was read and what was left out, in a few lines however long the table."""
        read = [role if role == name else f"{role}={name}" for role, name in self.columns.items()]
        is_derived = any("tokens" in sizes(sheet) for sheet in self.sheets)
        derived = "; flops are 6 x params x tokens" * is_derived
        lines = [
            f"Used {len(self.results()):,} of {self._rows():,} rows, and the columns "
            f"{', '.join(read)}{derived}."
        ]
        reasons = list(grouped(self._exclusions(), lambda exclusion: exclusion[1]).items())
        for reason, exclusions in reasons[:_REASONS_SHOWN]:
            places = abridged([place for place, _ in exclusions], _ROWS_SHOWN)
            places += ", which --json lists" * (len(exclusions) > _ROWS_SHOWN)
            lines.append(f"Left out {places}: {reason}.")
        if rest := sum(len(exclusions) for _, exclusions in reasons[_REASONS_SHOWN:]):
            lines.append(f"Left out {rest:,} more for other reasons, which --json lists.")
        return "\n".join([*lines, *(f"Left out {rows}." for rows in self._unselected())])

    def _rows(self) -> int:
        return sum(len(sheet.cells.rows) + len(sheet.cells.commented) for sheet in self.sheets)

    def _exclusions(self) -> list[tuple[str, str]]:
        commented = [sheet.place(line) for sheet in self.sheets for line in sheet.cells.commented]
        exclusions = [(entry.place, entry.exclusion) for entry in self.entries if entry.exclusion]
        return exclusions + [(place, "it is commented out") for place in commented]

    def _unselected(self) -> list[str]:
        count = sum(len(sheet.cells.rows) for sheet in self.sheets) - len(self.entries)
        return [f"{count:,} row{'s' * (count > 1)} that --where does not select"] if count else []


def _bare(run: Result) -> Result:
    return replace(run, rung=None, trunk=None, tuning_regret=None)


def read_table(
    path: str | Path,
    *more: str | Path,
    columns: Mapping[str, str] | None = None,
    where: Iterable[str] = (),
    ignore: Iterable[str] = (),
    best_of: Iterable[str] = (),
    decimal: DecimalMark | None = None,
    higher_is_better: bool | None = None,
) -> Table:
    """Read runs from files or studies' folders. `columns` maps our names to the files' own.

    `where` selects rows. Of a sweep over learning rates, batch sizes or the columns in `best_of`,
    the best setting at each point is kept. Any other column that splits an arm's runs is refused,
    unless it is in `ignore`.
    """
    roles = {key(role): role for role in ROLES}
    mapped = {roles.get(key(ours), ours): theirs for ours, theirs in (columns or {}).items()}
    for role in mapped.keys() - ROLES.keys():
        raise UserError(f"--column {role}: no such column is read. {suggest(role, ROLES)}")
    paths = list(dict.fromkeys(Path(each) for each in (path, *more)))
    names = _short_names(paths) if paths[1:] else [None]
    sheets: list[Sheet] = []
    for each, name in zip(paths, names, strict=True):
        sheets.append(Sheet(each, name, mapped, decimal, higher_is_better))
        ROWS.check(sum(len(sheet.cells.rows) for sheet in sheets), each)
    warnings = list(_check_agreement(sheets, "loss" in mapped))
    ignored, chosen = _unread(sheets, ignore, "--ignore"), _unread(sheets, best_of, "--best-of")
    for name in ignored & chosen:
        raise UserError(f"--ignore and --best-of both name {name!r}. Give one of them.")
    where = list(where)
    entries = [row for sheet in sheets for row in read_entries(sheet, where, ignored, chosen)]
    table = Table(sheets, entries, warnings)
    if table.results():
        with error_context(table.name):
            warnings += _select(table, chosen)
    if not table.results():
        raise UserError(
            f"{table.name} has no usable rows. Give it a row for each finished run, or ignore its "
            f"statuses with --column status=\n"
            f"{table.summary()}"
        )
    _check_sizes(table)
    warnings += (warning for sheet in sheets for warning in sheet.warnings)
    if "loss" not in mapped and words(table.columns["loss"]) & {"train", "training"}:
        warnings.append(f"No held-out loss was found, so {table.columns['loss']!r} is fitted.")
    return table


def _unread(sheets: Sequence[Sheet], names: Iterable[str], option: str) -> set[str]:
    """Return the settings that an option names, refusing any column that the fit reads."""
    header = list(dict.fromkeys(name.casefold() for s in sheets for name in s.cells.header))
    found = {named(sheets[0].path, header, name).name for name in names}
    for role, column in (pair for sheet in sheets for pair in sheet.columns.items()):
        if column.name.casefold() in found:
            raise UserError(
                f"{option} {column.name}: the fit reads that column. Give --column {role}= as well."
            )
    return found


def _select(table: Table, best_of: set[str]) -> list[str]:
    """Exclude each row that does not count, and return the warnings."""

    def usable() -> list[Entry]:
        return [entry for entry in table.entries if not entry.exclusion]

    def ended() -> list[Entry]:
        return [entry for entry in table.entries if not entry.exclusion or entry.diverged]

    _unify_arm_names(ended())
    warnings = list(_join(usable())) if table.sheets[1:] else []
    names = list(dict.fromkeys(name for entry in usable() for name in entry.settings))
    tuned = [name for name in names if name in best_of or column_kind(name) in SWEPT]
    others = [name for name in names if name not in tuned]
    warnings += confounds.check_comparable(usable(), others)
    warnings += confounds.between_arms(usable(), others)
    warnings += confounds.diverged_runs(table.entries)
    if not sizes(table.sheets[0]):  # Rows that seem to share a point may be of any size.
        confounds.check_one_size(usable(), names)
        return warnings
    if step := next((name for name in others if column_kind(name) == "step"), None):
        confounds.check_splits(usable(), others, [*tuned, step])
        warnings += selection.last_checkpoints(ended(), step, others, tuned)
    confounds.check_splits(usable(), others, tuned)
    warnings += selection.best_settings(ended(), tuned, -1 if table.higher_is_better else 1)
    return [*warnings, *confounds.repeated_seeds(usable())]


def _check_sizes(table: Table) -> None:
    """Refuse a table that gives no compute, unless all its runs are of one size."""
    if sizes(sheet := table.sheets[0]):
        return
    runs = table.results()
    arms = {run.arm for run in runs}
    if (
        "arm" not in sheet.columns
        or len({(run.arm, run.seed) for run in runs}) < len(runs)
        or len({(run.arm, run.rung, run.params, run.tokens) for run in runs}) > len(arms)
    ):
        unless = "it has one size, a seed column, and one row for each arm and seed"
        raise needs_sizes(sheet, unless)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name each table after its file or its study, if those tell the tables apart."""
    whole = [path.resolve() for path in paths]
    short = [path.parent.name if path.name == "results.csv" else path.name for path in whole]
    return short if len(set(short)) == len(short) else list(map(str, paths))


def _check_agreement(sheets: Sequence[Sheet], is_measure_named: bool) -> Iterator[str]:
    for one, other in itertools.permutations(sheets, 2):
        ours, theirs = one.columns["loss"].name, other.columns["loss"].name
        is_synonym = are_same_loss(ours, theirs)
        is_synonym &= key(ours) not in map(key, other.cells.header)
        if one.higher_is_better != other.higher_is_better or not (
            is_measure_named or is_synonym or key(ours) == key(theirs)
        ):
            raise UserError(
                f"{one.path} would be judged by {ours!r} and {other.path} by {theirs!r}. Choose "
                f"one measure with --column loss=NAME or, if these are the same, with "
                f"--column 'loss={theirs}|{ours}'."
            )
        if "arm" in one.columns and "arm" not in other.columns:
            raise UserError(
                f"{one.path} has an arm column and {other.path} has none. Add one, or name its "
                f"arm after it with --column 'arm={one.columns['arm'].name}|{TABLE}'."
            )
        if sizes(one) and not sizes(other):
            raise needs_sizes(other, "no other table has them")
    if len(set(map(sizes, sheets))) > 1:
        yield (
            "Some tables give their flops, and for the others they are 6 x params x tokens. "
            "If the two counts differ, so does the verdict; --column flops= derives them all."
        )


def _unify_arm_names(entries: list[Entry]) -> None:
    """Respell names that differ only in letter case, or as 1 and 1.0 do, as the commonest."""
    counts = Counter(entry.result.arm for entry in entries)
    for names in grouped(counts, lambda name: without_zeros(name).casefold()).values():
        commonest = max(names, key=counts.__getitem__)
        for entry in (row for row in entries if row.result.arm in names) if names[1:] else ():
            entry.result = replace(entry.result, arm=commonest)


def _join(entries: list[Entry]) -> Iterator[str]:
    """Make rungs and trunks mean the same in all tables, and count a shared run once."""
    rungs_agree = _rungs_agree(entries)
    for entry in entries:
        run = entry.result
        trunk = run.trunk and f"{run.trunk} of {run.params or entry.sheet.name}"
        entry.result = replace(run, trunk=trunk, rung=run.rung if rungs_agree else None)
    if not rungs_agree:
        yield "The tables name their rungs differently, so runs are lined up by size instead."

    same = grouped(entries, lambda e: (e.result.arm, e.result.seed, f"{e.result.flops:.4g}"))
    for rows in same.values():
        for before, row in itertools.pairwise(sorted(rows, key=lambda row: row.result.loss)):
            if row.sheet is not before.sheet and math.isclose(
                row.result.loss, before.result.loss, rel_tol=_SAME_LOSS
            ):
                row.exclusion = f"the same run is in {before.sheet.name}"


def _rungs_agree(entries: list[Entry]) -> bool:
    """Return whether all tables name their rungs or none does, and each name means one size."""
    rungs = grouped(entries, lambda entry: (entry.sheet.name, entry.result.rung))
    if len({rung is None for _, rung in rungs}) > 1:
        return False
    role = "params" if all(entry.result.params for entry in entries) else "flops"
    size = {
        (table, rung): min(getattr(row.result, role) for row in rows)
        for (table, rung), rows in rungs.items()
        if rung is not None
    }
    return all(
        (one[1] == other[1]) == math.isclose(size[one], size[other], rel_tol=_SAME_SIZE)
        for one, other in itertools.combinations(size, 2)
        if one[0] != other[0] and (one[1] == other[1] or (one[0], other[1]) not in size)
    )
