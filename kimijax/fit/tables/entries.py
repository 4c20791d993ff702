"""Turns a file's rows into results, and groups those of one arm, model and token budget."""

import math
import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimijax.errors import UserError
from kimijax.fit.observations import Result, grouped, is_positive
from kimijax.fit.tables.columns import Column, column_kind, is_study, listing
from kimijax.fit.tables.numbers import implausible_sizes
from kimijax.fit.tables.reader import Line
from kimijax.fit.tables.sheet import NUMERIC, Sheet, condition

Value = str | float

_LABELS = ("seed", "rung", "trunk")
_TOTALS = ("total", "totals", "grand total")
_FEW_VALUES = 100
_FINISHED = {"", "finished", "complete", "completed", "done", "ok", "success", "succeeded"}
_FINISHED |= {"true", "yes", "1"}
_SAME_BUDGET = 1.01


@dataclass(eq=False)
class Entry:
    """A parsed row. `exclusion` is why it is left out. One that `diverged` lacks only a loss."""

    sheet: Sheet
    line: int
    result: Result
    settings: dict[str, Value]
    exclusion: str | None
    diverged: bool

    @property
    def place(self) -> str:
        arm = self.result.arm if "arm" in self.sheet.columns else ""
        return self.sheet.place(self.line) + (f" ({arm})" if arm else "")


def read_entries(
    sheet: Sheet, where: Iterable[str], ignored: Collection[str], wanted: Collection[str]
) -> list[Entry]:
    """Parse the rows that pass `where`, with the settings that may matter or are `wanted`."""
    conditions = [condition(text, sheet) for text in where]
    rows = [row for row in sheet.cells.rows if all(holds(row) for holds in conditions)]
    read = {column.index for column in sheet.columns.values()}
    unread = {
        name: (index, sheet.values(Column(index, name)))
        for index, name in enumerate(map(str.casefold, sheet.cells.header))
        if index not in read and name not in ignored
        if name in wanted or _may_matter(name, sheet, [cells[index] for _, cells in rows])
    }
    entries = []
    for line, cells in rows:
        settings = {name: values[cells[index]] for name, (index, values) in unread.items()}
        entries.append(_entry(sheet, (line, cells), settings))
    _check_units(sheet, [entry for entry in entries if not entry.exclusion])
    return entries


def sizes(sheet: Sheet) -> tuple[str, ...]:
    """Return the roles that give a run's compute. A table of one size may have none."""
    given = (("flops",), ("params", "tokens"))
    return next((roles for roles in given if sheet.columns.keys() >= set(roles)), ())


def needs_sizes(sheet: Sheet, unless: str) -> UserError:
    return UserError(
        f"{sheet.path} needs a flops column, or params and tokens, unless {unless}. "
        f"{listing(sheet.cells.header)} Name them like --column flops=NAME."
    )


def without_zeros(label: str) -> str:
    """Undo a spreadsheet's writing of the label 1 as 1.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label)


def _may_matter(name: str, sheet: Sheet, cells: list[str]) -> bool:
    """Return whether a column is neither a measurement nor a setting that a study has chosen."""
    kind = column_kind(name)
    if kind == "unknown":
        return len(set(cells)) <= max(len(cells) / 2, _FEW_VALUES)
    return kind == "data" if is_study(sheet.cells.header) else kind != "record"


def _entry(sheet: Sheet, row: Line, settings: dict[str, Value]) -> Entry:
    line, cells = row
    text = {role: cells[column.index] for role, column in sheet.columns.items()}
    fields: dict[str, Any] = {"arm": text.get("arm", "all"), "flops": 1.0, "loss": math.nan}
    fields |= {role: without_zeros(text[role]) for role in _LABELS if text.get(role)}
    exclusion, diverged = None, False
    if text.get("status", "").lower().rstrip(".") not in _FINISHED:
        exclusion = f"its status is {text['status']!r}"
        diverged = text["status"].lower() == "diverged"
    elif settings.pop("diverged", "") in ("true", "yes", 1):
        exclusion, diverged = "it is marked as diverged", True
    elif line == sheet.cells.rows[-1][0] and cells[0].lower().rstrip(":") in _TOTALS:
        exclusion = "it is the total of the others"
    elif not fields["arm"]:
        exclusion = "it has no arm"
    else:
        numbers = _numbers(sheet, row)
        if bad := [role for role in ("loss", *sizes(sheet)) if role not in numbers]:
            exclusion = f"its {bad[0]} is {text[bad[0]] or 'blank'}"
        diverged = bad == ["loss"] and bool(text["loss"])
        fields |= numbers
    return Entry(sheet, line, Result(**_completed(fields, sheet)), settings, exclusion, diverged)


def _numbers(sheet: Sheet, row: Line) -> dict[str, float]:
    """Return the usable numbers of a row. A score may be 0."""
    numbers = {role: sheet.number(row, c) for role, c in sheet.columns.items() if role in NUMERIC}
    return {
        role: value
        for role, value in numbers.items()
        if is_positive(value) or (role == "loss" and sheet.higher_is_better and value == 0)
    }


def _completed(fields: dict[str, Any], sheet: Sheet) -> dict[str, Any]:
    """Derive a missing one of params, tokens and flops from the other two."""
    if "flops" not in sheet.columns:
        if "params" in fields and "tokens" in fields:
            fields["flops"] = 6 * fields["params"] * fields["tokens"]
        return fields
    for have, lack in (("params", "tokens"), ("tokens", "params")):
        if have in fields and lack not in sheet.columns:
            fields[lack] = fields["flops"] / (6 * fields[have])
    return fields


def _check_units(sheet: Sheet, entries: list[Entry]) -> None:
    if not entries or not sizes(sheet) or is_study(sheet.cells.header):
        return
    numbers: dict[str, np.ndarray] = {
        role: np.array([getattr(entry.result, role) for entry in entries], dtype=float)
        for role in ("params", "tokens", "flops")
        if role in sheet.columns
    }
    for role, row, evidence, unit in implausible_sizes(numbers):
        column = sheet.columns[role]
        if column.scale is None or (role == "flops" and column.scale != 1):
            name = sheet.cells.header[column.index]
            can_derive = role == "flops" and len(numbers) == 3
            derive = " To use 6 x params x tokens, give --column flops=" * can_derive
            raise UserError(
                f"{sheet.path}, line {entries[row].line}, column {column.name!r}: {evidence}, so "
                f"the column seems to be in another unit. State it in the header or like "
                f"--column '{role}={name} ({unit})'; the unit (1) keeps the numbers.{derive}"
            )


def model(entry: Entry) -> Hashable:
    return (entry.result.arm, entry.result.rung, entry.result.params)


def budget(entry: Entry) -> float:
    return entry.result.tokens or entry.result.flops


def repeats(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Return the groups of entries that share their arm, model, budget and seed."""
    runs = grouped(entries, lambda entry: (model(entry), budget(entry), entry.result.seed))
    return [rows for rows in runs.values() if len(rows) > 1]


def by_arm(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    return grouped(entries, lambda entry: entry.result.arm)


def points(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Group entries by arm, model and budget, allowing for budgets rounded to whole batches."""
    found: list[list[Entry]] = []
    for rows in grouped(entries, model).values():
        near: list[list[Entry]] = []
        for entry in sorted(rows, key=budget):
            if not near or budget(entry) > _SAME_BUDGET * budget(near[-1][-1]):
                near.append([])
            near[-1].append(entry)
        for chain in near:
            is_one = budget(chain[-1]) <= _SAME_BUDGET**2 * budget(chain[0])
            found += [chain] if is_one else grouped(chain, budget).values()
    return found
