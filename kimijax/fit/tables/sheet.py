"""One file of results: its columns, the values in its cells, and the tests of `--where`."""

import contextlib
import functools
import json
import math
import operator
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kimijax.errors import UserError
from kimijax.fit.tables import numbers
from kimijax.fit.tables.columns import Column, find_columns, is_loss, is_score, named, recognised
from kimijax.fit.tables.numbers import DecimalMark, key, number_or_nan, parse_number
from kimijax.fit.tables.reader import Line, read_cells
from kimijax.storage.text import read_text

NUMERIC = ("params", "tokens", "flops", "loss", "seconds", "tuning_regret")
TABLE = "table"
"""The column that says which of several tables a row is from."""

_USUAL_LOSS = 1, 12
_CONDITION = re.compile(r"(.+?)(<=|>=|!=|==|=|<|>)(.*)")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Sheet:
    """A sheet is one file of results. It has a `name` if several are read together."""

    def __init__(
        self,
        path: Path,
        name: str | None,
        mapped: Mapping[str, str],
        decimal: DecimalMark | None,
        higher_is_better: bool | None,
    ) -> None:
        self.name, self._decimal = name, decimal
        self.path = path / "results.csv" if path.is_dir() else path
        self.cells = read_cells(self.path, lambda row: recognised(row, mapped.values()))
        if name:
            self.cells.header.append(TABLE)
            for _, row in self.cells.rows:
                row.append(name)
        metric, rises, flags = _of_study(self.path)
        if metric:
            mapped = {"loss": metric, **mapped}
        self.columns = find_columns(self.path, self.cells, mapped, bool(higher_is_better))
        if higher_is_better is None and self.columns["loss"].name == metric:
            higher_is_better = rises
        self._marks_in = functools.cache(
            lambda index: numbers.decimal_marks(row[index] for _, row in self.cells.rows)
        )
        numeric = [self.columns[role].index for role in NUMERIC if role in self.columns]
        self._all_marks = set().union(*map(self._marks_in, numeric))
        if higher_is_better is None and self._looks_like_a_score():
            raise UserError(
                f"{self.path}: {self.columns['loss'].name!r} may be a score, not a loss. "
                "Say which way it runs with --higher-is-better or --lower-is-better."
            )
        self.higher_is_better = bool(higher_is_better)
        self.warnings = [*flags, *self._check_against(metric)]

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}" if self.name else f"line {line}"

    def number(self, row: Line, column: Column) -> float:
        """Parse a cell, with the decimal mark of its column, or else of the whole table."""
        text = row[1][column.index]
        is_time = column is self.columns.get("seconds")
        if is_time and (seconds := numbers.parse_duration(text)) is not None:
            return seconds
        marks = self._marks_in(column.index) or self._all_marks
        if not marks and self.cells.separator != ";" and "," not in text:
            marks = {"."}
        try:
            value = parse_number(text, self._decimal or (min(marks) if len(marks) == 1 else None))
        except ValueError as error:
            fix = " A time may be 1:02:03, and --column seconds= ignores times." * is_time
            raise UserError(
                f"{self.path}, line {row[0]}, column {column.name!r}: {error}{fix}"
            ) from None
        return value * column.scale if column.scale and text[-1:].isdigit() else value

    def values(self, column: Column) -> dict[str, str | float]:
        """Map each cell of a column to its value, so that 1e-3 equals 0.001 and C4 equals c4."""
        values: dict[str, str | float] = {}
        for line, cells in self.cells.rows:
            if (text := cells[column.index]) not in values:
                values[text] = text.casefold()
                with contextlib.suppress(UserError):
                    number = self.number((line, cells), column)
                    values[text] = "" if math.isnan(number) else number
        return values

    def _looks_like_a_score(self) -> bool:
        """Go by the measure's name, or else by whether it lies outside a loss's usual range."""
        column = self.columns["loss"]
        if is_score(column.name) or is_loss(column.name):
            return is_score(column.name)
        values = [value for value in self.values(column).values() if isinstance(value, float)]
        return bool(values) and not _USUAL_LOSS[0] < statistics.median(values) < _USUAL_LOSS[1]

    def _check_against(self, metric: str | None) -> Iterator[str]:
        """Refuse or warn of a column of a study that does not compare between its arms."""
        measure, header = self.columns["loss"].name, self.cells.header
        if metric and metric.endswith("bits_per_byte") and measure.endswith("loss"):
            raise UserError(
                f"{self.path}: {measure} is per token, and the study goes by bits per byte. Use "
                f"--column loss={measure.removesuffix('loss')}bits_per_byte."
            )
        if measure in ("loss", "bits_per_byte") and f"common_{measure}" in header:
            yield (
                f"{measure} is on each arm's own text, so a lower one may only mean easier text. "
                f"common_{measure} is on the same text for all."
            )


def _of_study(table: Path) -> tuple[str | None, bool, list[str]]:
    """Return the metric of a study's own verdict, whether higher is better, and its findings."""
    path = table.with_name("verdict.json")
    if table.name != "results.csv" or not path.is_file():
        return None, False, []
    try:
        verdict = json.loads(read_text(path))
        flags = [each["message"] for each in verdict.get("fairness", {}).get("findings", ())]
        return verdict.get("metric"), bool(verdict.get("higher_is_better")), flags
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. Run the study again, or remove the file.") from None


def condition(text: str, sheet: Sheet) -> Callable[[Line], bool]:
    """Parse a test of `--where`, such as `loss<3.5`, `data=c4` or `seed!=0|1`."""
    if not (match := _CONDITION.fullmatch(text)):
        raise UserError(f"--where {text}: write it like data=c4, 'arm!=a|b' or 'loss<3.5'.")
    name, relation, wanted = (part.strip() for part in match.groups())
    column = _column(name, sheet)
    if relation in _ORDERINGS:
        if math.isnan(limit := number_or_nan(wanted)):
            raise UserError(f"--where {text}: {wanted!r} is not a number. Write it like 2.5 or 1B.")
        return lambda row: _ORDERINGS[relation](sheet.number(row, column), limit)

    choices = {choice.strip().casefold() for choice in wanted.split("|")}
    amounts = [number_or_nan(choice) for choice in choices]
    equal = {
        cell
        for cell, value in sheet.values(column).items()
        if cell.casefold() in choices
        or (isinstance(value, float) and any(math.isclose(value, each) for each in amounts))
    }
    return lambda row: (row[1][column.index] in equal) != (relation == "!=")


def _column(name: str, sheet: Sheet) -> Column:
    """Find a column by the file's name for it or by its role, with the unit that it is read in."""
    if key(name) in sheet.columns and key(name) not in map(key, sheet.cells.header):
        return sheet.columns[key(name)]
    column = named(sheet.path, sheet.cells.header, name)
    return next((read for read in sheet.columns.values() if read.index == column.index), column)
