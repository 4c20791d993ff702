"""Numbers as people write them: 1.2B, 1,234,567, 2,5 and 3x10^18."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","]

_MISSING = re.compile(
    r"[-\N{EN DASH}\N{EM DASH}]*|[+-]?(nan|inf|infinity)|#?n/?a|none|null|#(num|value|div/0)!"
)
_SUFFIXES = {"": 0, "k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12, "p": 15}
_NUMBER = re.compile(r"(?P<digits>[+-]?[.,]?\d[\d.,]*)(?:e(?P<power>[+-]?\d+))?(?P<suffix>[a-z]*)")
_TIMES_TEN = re.compile(r"[x*\N{MULTIPLICATION SIGN}]10(\^|\*\*)")
_IGNORED = re.compile(r"[\s_'\N{RIGHT SINGLE QUOTATION MARK}]")


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    return _TIMES_TEN.sub("e", _IGNORED.sub("", text))


def _read(text: str, decimal: DecimalMark) -> float | None:
    match = _NUMBER.fullmatch(_tidy(text))
    if match is None or match["suffix"] not in _SUFFIXES:
        return None
    whole, _, fraction = match["digits"].partition(decimal)
    group = "," if decimal == "." else r"\."
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}"
    if not re.fullmatch(rf"[+-]?(\d*|{grouped})", whole) or not re.fullmatch(r"\d*", fraction):
        return None
    power = int(match["power"] or 0) + _SUFFIXES[match["suffix"]]
    return float(f"{re.sub('[.,]', '', whole)}.{fraction}0e{power}")


def decimal_marks(texts: Iterable[str]) -> set[DecimalMark]:
    """The marks that some of these numbers need. "1,234" needs neither: it reads both ways."""
    marks: set[DecimalMark] = set()
    for text in texts:
        as_point, as_comma = _read(text, "."), _read(text, ",")
        if (as_point is None) != (as_comma is None):
            marks.add("," if as_point is None else ".")
    return marks


def parse_number(text: str, decimal: DecimalMark | None) -> float:
    """The value of a cell, NaN if it has none, or a `ValueError` that says what is wrong."""
    if _MISSING.fullmatch(_tidy(text)):
        return math.nan
    marks: list[DecimalMark] = [decimal] if decimal else [".", ","]
    readings = {_read(text, mark) for mark in marks}
    values = sorted(value for value in readings if value is not None)
    if not values:
        mark = f" with {decimal!r} as its decimal mark" if decimal and decimal_marks([text]) else ""
        raise ValueError(f"{text!r} is not a number{mark}. Write it like 2.5, 3e18 or 1.2B.")
    if len(values) > 1:
        raise ValueError(
            f"{text!r} could be {values[0]:g} or {values[1]:g}. "
            "Name the decimal mark with --decimal . or --decimal ,"
        )
    return values[0]


def unit_of(header: str, cell: str) -> float:
    """The scale that a header such as "Params (M)" gives a cell that has no suffix of its own."""
    unit = re.search(r"[(\[]\s*([kKMBGT]|[bB]n)\s*[)\]]\s*$", header)
    return 10.0 ** _SUFFIXES[unit[1].lower()] if unit and not cell.strip()[-1:].isalpha() else 1.0
