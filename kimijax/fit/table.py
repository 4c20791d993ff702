"""A table of training runs: which column is which, and which rows count."""

import contextlib
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kimijax.errors import UserError, suggest
from kimijax.fit.cells import Cells, read_cells
from kimijax.fit.numbers import DecimalMark, decimal_marks, parse_number, unit_of
from kimijax.fit.results import Result, is_positive

_NAMES = {
    "arm": ("variant",),
    "seed": (),
    "rung": (),
    "trunk": (),
    "status": (),
    "params": ("parameters", "n_params", "num_params"),
    "tokens": ("n_tokens", "num_tokens", "train_tokens", "training_tokens"),
    "flops": ("flop", "compute", "train_flops", "training_flops"),
    "loss": ("val_loss", "eval_loss", "validation_loss", "final_loss"),
    "seconds": (),
}
"""Each column that is read, and the other names it goes by."""

_NUMERIC = ("params", "tokens", "flops", "loss", "seconds")
_FINISHED = {"", "finished", "complete", "completed", "done", "ok", "success", "succeeded"}
_CONDITION = re.compile(r"(.+?)(<=|>=|!=|==|=|<|>)(.*)")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Table:
    """The usable rows by column, with a note for every row that was left out."""

    path: Path
    numbers: dict[str, np.ndarray]
    labels: dict[str, list[str]]
    left_out: list[str]

    def results(self) -> list[Result]:
        def result(index: int) -> Result:
            fields: dict[str, Any] = {"arm": "all"}
            fields |= {name: cells[index] for name, cells in self.labels.items() if cells[index]}
            for name, values in self.numbers.items():
                if is_positive(values[index]):
                    fields[name] = float(values[index])
            return Result(**fields)

        return [result(index) for index in range(len(self.numbers["loss"]))]


def read_table(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    where: Iterable[str] = (),
    decimal: DecimalMark | None = None,
) -> Table:
    """Read runs from a file. `columns` maps our names to the file's; `where` selects rows.

    Of params, tokens and flops, a missing one is derived from the other two as C = 6 N D.
    """
    path = Path(path)
    columns = {_key(ours): theirs for ours, theirs in (columns or {}).items()}
    for name in columns.keys() - _NAMES.keys():
        raise UserError(f"--column {name}: no such column is read. {suggest(name, _NAMES)}")
    known = {_key(name) for name in (*_NAMES, *sum(_NAMES.values(), ()), *columns.values())}
    cells = read_cells(path, lambda row: len(known & set(map(_key, row))))
    found = _find_columns(path, cells.header, columns)
    reader = _NumberReader(path, cells, [found[n] for n in _NUMERIC if n in found], decimal)
    conditions = [_condition(text, reader) for text in where]
    needed = ["loss", *(["flops"] if "flops" in found else ["params", "tokens"])]

    numbers: dict[str, list[float]] = {name: [] for name in _NUMERIC if name in found}
    labels: dict[str, list[str]] = {n: [] for n in ("arm", "seed", "rung", "trunk") if n in found}
    left_out, unselected = [], 0
    for line, row in cells.rows:
        text = {name: row[index] for name, index in found.items()}
        place = f"line {line}" + (f" ({text['arm']})" if text.get("arm") else "")
        if not all(holds(line, row) for holds in conditions):
            unselected += 1
        elif text.get("status", "").lower() not in _FINISHED:
            left_out.append(f"{place}: its status is {text['status']!r}")
        elif text.get("arm") == "":
            left_out.append(f"{place}: it has no arm")
        elif bad := [n for n in needed if not is_positive(reader.read(line, row, found[n]))]:
            left_out.append(f"{place}: its {bad[0]} is {text[bad[0]] or 'blank'}")
        else:
            for name, values in numbers.items():
                values.append(reader.read(line, row, found[name]))
            for name, texts in labels.items():
                texts.append(re.sub(r"^(\d+)[.,]0+$", r"\1", text[name]))
    if unselected:
        left_out.append(f"{unselected} row{'s' * (unselected > 1)} that --where does not select")
    if not numbers["loss"]:
        reasons = f" Left out {'; '.join(left_out[-3:])}." if left_out else ""
        raise UserError(f"{path} has no usable rows.{reasons} Give it a row for each finished run.")
    if "arm" in labels:
        labels["arm"] = _one_spelling(labels["arm"])
    return Table(path, _complete(numbers), labels, left_out)


def _one_spelling(names: list[str]) -> list[str]:
    """Names that differ only in letter case become the commonest of them."""
    commonest_last = reversed(Counter(names).most_common())
    spelling = {name.casefold(): name for name, _ in commonest_last}
    return [spelling[name.casefold()] for name in names]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _index(path: Path, header: Sequence[str], names: Iterable[str]) -> int | None:
    keys = set(map(_key, names))
    matches = [index for index, cell in enumerate(header) if cell and _key(cell) in keys]
    if len(matches) > 1:
        both = " and ".join(repr(header[index]) for index in matches)
        raise UserError(
            f"{path}: the columns {both} mean the same. Rename one, or choose with --column."
        )
    return matches[0] if matches else None


def _named(path: Path, header: Sequence[str], name: str) -> int:
    index = header.index(name) if header.count(name) == 1 else _index(path, header, [name])
    if index is None:
        raise UserError(f"{path} has no column {name!r}. {suggest(name, filter(None, header))}")
    return index


def _find_columns(path: Path, header: list[str], columns: Mapping[str, str]) -> dict[str, int]:
    """Where each column is. Mapping one to nothing ignores it."""
    found = {ours: _named(path, header, theirs) for ours, theirs in columns.items() if theirs}
    free = ["" if index in found.values() else cell for index, cell in enumerate(header)]
    for name, others in _NAMES.items():
        for spellings in ([name], others):
            is_open = name not in columns and name not in found
            if is_open and (index := _index(path, free, spellings)) is not None:
                found[name] = index
    has = f"Its columns are {', '.join(filter(None, header))}."
    if "loss" not in found:
        raise UserError(f"{path} has no loss column. {has} Name it with --column loss=NAME.")
    if "flops" not in found and not {"params", "tokens"} <= found.keys():
        raise UserError(
            f"{path} needs a flops column, or params and tokens. {has} "
            "Name them like --column flops=NAME."
        )
    return found


def _complete(columns: Mapping[str, list[float]]) -> dict[str, np.ndarray]:
    numbers = {name: np.array(values) for name, values in columns.items()}
    if "flops" not in numbers:
        numbers["flops"] = 6 * numbers["params"] * numbers["tokens"]
    for have, lack in (("params", "tokens"), ("tokens", "params")):
        if have in numbers and lack not in numbers and all(map(is_positive, numbers[have])):
            numbers[lack] = numbers["flops"] / (6 * numbers[have])
    return numbers


class _NumberReader:
    """Settles each column's decimal mark from its own numbers, or else from the whole table's."""

    def __init__(
        self, path: Path, cells: Cells, numeric: Sequence[int], decimal: DecimalMark | None
    ) -> None:
        self.path, self.cells, self._decimal = path, cells, decimal
        self._marks: dict[int, set[DecimalMark]] = {}
        self._all_marks = set().union(*map(self._marks_in, numeric))

    def read(self, line: int, row: Sequence[str], index: int) -> float:
        marks = self._marks_in(index) or self._all_marks
        if not marks and self.cells.separator != ";" and "," not in row[index]:
            marks = {"."}
        mark = self._decimal or (min(marks) if len(marks) == 1 else None)
        column = self.cells.header[index]
        try:
            return parse_number(row[index], mark) * unit_of(column, row[index])
        except ValueError as error:
            raise UserError(f"{self.path}, line {line}, column {column!r}: {error}") from None

    def _marks_in(self, index: int) -> set[DecimalMark]:
        if index not in self._marks:
            self._marks[index] = decimal_marks(row[index] for _, row in self.cells.rows)
        return self._marks[index]


def _condition(text: str, reader: _NumberReader) -> Callable[[int, Sequence[str]], bool]:
    """A test such as `loss<3.5`, `data=c4` or `seed!=0|1`."""
    if not (match := _CONDITION.fullmatch(text)):
        raise UserError(f"--where {text}: write it like data=c4, 'arm!=a|b' or 'loss<3.5'.")
    name, relation, wanted = (part.strip() for part in match.groups())
    index = _named(reader.path, reader.cells.header, name)
    if relation in _ORDERINGS:
        if math.isnan(limit := _number_or_nan(wanted)):
            raise UserError(f"--where {text}: {wanted!r} is not a number. Write it like 2.5 or 1B.")

        def in_order(line: int, row: Sequence[str]) -> bool:
            return _ORDERINGS[relation](reader.read(line, row, index), limit)

        return in_order

    def equal(line: int, row: Sequence[str]) -> bool:
        for choice in map(str.strip, wanted.split("|")):
            if row[index].casefold() == choice.casefold():
                return True
            with contextlib.suppress(UserError):
                if reader.read(line, row, index) == _number_or_nan(choice):
                    return True
        return False

    return lambda line, row: equal(line, row) != (relation == "!=")


def _number_or_nan(text: str) -> float:
    try:
        return parse_number(text, ".")
    except ValueError:
        return math.nan
