"""Tables of training runs, read into results, with an account of every column and row."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimijax.errors import UserError, suggest
from kimijax.fit import confounds, joining, selection
from kimijax.fit.cells import ROWS
from kimijax.fit.columns import ROLES, named, words
from kimijax.fit.entries import Entry, needs_sizes, read_entries, sizes
from kimijax.fit.layout import grouped
from kimijax.fit.numbers import DecimalMark
from kimijax.fit.results import Result
from kimijax.fit.settings import SWEPT, kind_of
from kimijax.fit.sheet import Sheet
from kimijax.fit.units import key

_ROWS_SHOWN = 5
_REASONS_SHOWN = 10


@dataclass(frozen=True)
class Table:
    """The rows that count, and a reason for each of the others."""

    sheets: list[Sheet]
    entries: list[Entry]
    warnings: list[str]

    def results(self) -> list[Result]:
        return [entry.result for entry in self.entries if not entry.fault]

    def keeping(self, results: Iterable[Result], reason: str) -> "Table":
        """The table with all other results left out. Their rungs and regrets may differ."""
        kept = Counter(map(_bare, results))
        entries = []
        for entry in self.entries:
            run = _bare(entry.result)
            kept[run] -= not entry.fault
            entries.append(entry if entry.fault or kept[run] >= 0 else replace(entry, fault=reason))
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
        return [f"{place}: {reason}" for place, reason in self._faults()] + self._unselected()

    def to_raw(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "higher_is_better": self.higher_is_better,
            "rows": self._rows(),
            "rows_used": len(self.results()),
            "left_out": self.left_out,
        }

    def summary(self) -> str:
        """What was read and what was left out, in a few lines however long the table."""
        read = [role if role == name else f"{role}={name}" for role, name in self.columns.items()]
        is_derived = any("tokens" in sizes(sheet) for sheet in self.sheets)
        derived = "; flops are 6 x params x tokens" * is_derived
        lines = [
            f"Used {len(self.results()):,} of {self._rows():,} rows, and the columns "
            f"{', '.join(read)}{derived}."
        ]
        reasons = list(grouped(self._faults(), lambda fault: fault[1]).items())
        for reason, faults in reasons[:_REASONS_SHOWN]:
            places = ", ".join(place for place, _ in faults[:_ROWS_SHOWN])
            if len(faults) > _ROWS_SHOWN:
                places += f" and {len(faults) - _ROWS_SHOWN:,} more, which --json lists"
            lines.append(f"Left out {places}: {reason}.")
        if rest := sum(len(faults) for _, faults in reasons[_REASONS_SHOWN:]):
            lines.append(f"Left out {rest:,} more for other reasons, which --json lists.")
        return "\n".join([*lines, *(f"Left out {rows}." for rows in self._unselected())])

    def _rows(self) -> int:
        return sum(len(sheet.cells.rows) + len(sheet.cells.commented) for sheet in self.sheets)

    def _faults(self) -> list[tuple[str, str]]:
        commented = [sheet.place(line) for sheet in self.sheets for line in sheet.cells.commented]
        faults = [(entry.place, entry.fault) for entry in self.entries if entry.fault]
        return faults + [(place, "it is commented out") for place in commented]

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

    `where` selects rows. Of a sweep over rates, batch sizes or the columns in `best_of`, the best
    setting at each point is kept. Any other column that splits an arm's runs is refused, unless
    it is in `ignore`.
    """
    roles = {key(role): role for role in ROLES}
    mapped = {roles.get(key(ours), ours): theirs for ours, theirs in (columns or {}).items()}
    for role in mapped.keys() - ROLES.keys():
        raise UserError(f"--column {role}: no such column is read. {suggest(role, ROLES)}")
    paths = list(dict.fromkeys(Path(each) for each in (path, *more)))
    names = joining.short_names(paths) if paths[1:] else [None]
    sheets: list[Sheet] = []
    for each, name in zip(paths, names, strict=True):
        sheets.append(Sheet(each, name, mapped, decimal, higher_is_better))
        ROWS.check(sum(len(sheet.cells.rows) for sheet in sheets), each)
    warnings = list(joining.check_agreement(sheets, "loss" in mapped))
    ignored, chosen = _unread(sheets, ignore, "--ignore"), _unread(sheets, best_of, "--best-of")
    for name in ignored & chosen:
        raise UserError(f"--ignore and --best-of both name {name!r}. Give one of them.")
    where = list(where)
    entries = [row for sheet in sheets for row in read_entries(sheet, where, ignored, chosen)]
    table = Table(sheets, entries, warnings)
    if table.results():
        try:
            warnings += _select(table, chosen)
        except UserError as error:
            raise UserError(f"{table.name}: {error}") from None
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
    """The settings that an option names."""
    header = list(dict.fromkeys(name.casefold() for s in sheets for name in s.cells.header))
    found = {named(sheets[0].path, header, name).name for name in names}
    for role, column in (pair for sheet in sheets for pair in sheet.columns.items()):
        if column.name.casefold() in found:
            raise UserError(
                f"{option} {column.name}: the fit reads that column. Give --column {role}= as well."
            )
    return found


def _select(table: Table, best_of: set[str]) -> list[str]:
    """Give a fault to each row that does not count, and return the warnings."""

    def usable() -> list[Entry]:
        return [entry for entry in table.entries if not entry.fault]

    def ended() -> list[Entry]:
        return [entry for entry in table.entries if not entry.fault or entry.diverged]

    joining.spell_arms_alike(ended())
    warnings = list(joining.join(usable())) if table.sheets[1:] else []
    names = list(dict.fromkeys(name for entry in usable() for name in entry.settings))
    tuned = [name for name in names if name in best_of or kind_of(name) in SWEPT]
    others = [name for name in names if name not in tuned]
    warnings += confounds.check_meaning(usable(), others)
    warnings += confounds.between_arms(usable(), others)
    warnings += confounds.lost_runs(table.entries)
    if not sizes(table.sheets[0]):  # Rows that seem to share a point may be of any size.
        confounds.check_one_size(usable(), names)
        return warnings
    if step := next((name for name in others if kind_of(name) == "step"), None):
        confounds.check_splits(usable(), others, [*tuned, step])
        warnings += selection.last_checkpoints(ended(), step, others, tuned)
    confounds.check_splits(usable(), others, tuned)
    warnings += selection.best_settings(ended(), tuned, -1 if table.higher_is_better else 1)
    return [*warnings, *confounds.unexplained(usable())]


def _check_sizes(table: Table) -> None:
    """A table that does not say its runs' compute must be one of a single size."""
    if sizes(sheet := table.sheets[0]):
        return
    runs = table.results()
    arms = {run.arm for run in runs}
    if (
        "arm" not in sheet.columns
        or len({(run.arm, run.seed) for run in runs}) < len(runs)
        or len({(run.arm, run.rung, run.params, run.tokens) for run in runs}) > len(arms)
    ):
        raise needs_sizes(
            sheet, "it has one size, a seed column, and one row for each arm and seed"
        )
