"""The rows of a CSV or TSV file of any size, as spreadsheets and scripts write them."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from kimijax.errors import UserError
from kimijax.storage.text import LINE_CHARACTERS, read_lines

SEPARATORS = ",\t;|"
HEADER_WITHIN = 50
"""Titles and notes may come before the header."""

_NAME = re.compile(r"[^\W\d][\w .()-]{0,63}")


def read_rows(path: Path, fields: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row after its place. A column that is one of `fields`, in any case, is spelled so."""
    csv.field_size_limit(LINE_CHARACTERS.most)
    spellings = {field.casefold(): field for field in fields}
    lines = read_lines(path)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    start, separator = _find_header(head, spellings)
    reader = csv.reader(
        itertools.chain(head[start:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in "".join(head[start : start + 1]),
        strict=True,
    )
    try:
        first = next(reader, [])
        header = [spellings.get(name.strip().casefold(), name.strip()) for name in first]
        for name in (name for name in set(header) if name and header.count(name) > 1):
            raise UserError(f"{path}: two columns are named {name!r}. Rename one.")
        for cells in reader:
            place = f"line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, {place}: {len(cells)} cells under a header of {len(header)}. "
                    f"Put quotes around any value that holds {separator!r}."
                )
            if cells not in (first, ["```"]) and any(cell.strip() for cell in cells):
                row = itertools.zip_longest(header, cells, fillvalue="")
                yield place, {name: cell for name, cell in row if name}
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start + reader.line_num}: {error}. A value that begins with a quote "
            'must end with one, and spell its own quotes "".'
        ) from None


def _find_header(head: Sequence[str], expected: Collection[str]) -> tuple[int, str]:
    """The first line with an expected name, or else with several names, and its separator."""
    candidates = [((False, False, -HEADER_WITHIN, 0), 0, SEPARATORS[0])]
    for (index, line), separator in itertools.product(enumerate(head), SEPARATORS):
        with contextlib.suppress(csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
            is_known = any(cell.casefold() in expected for cell in cells)
            names = sum(bool(_NAME.fullmatch(cell)) for cell in cells)
            if is_known or names:
                rank = (is_known, is_known or names > 1, -index, len(cells))
                candidates.append((rank, index, separator))
    _, start, separator = max(candidates, key=lambda candidate: candidate[0])
    return start, separator
