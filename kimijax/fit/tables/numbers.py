"""Parses numbers as people write them (1.2B, 1,234,567, 2,5, 3x10^18, 1:02:03), and their units."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import numpy as np

DecimalMark = Literal[".", ","]

SECONDS = {
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}

_MISSING = re.compile(
    r"[-\N{EN DASH}\N{EM DASH}]*|[+-]?(nan|inf|infinity)|#?n/?a|none|null|#(num|value|div/0)!"
)
_SUFFIXES = {"": 0, "k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12, "p": 15, "%": -2}
_NUMBER = re.compile(r"(?P<digits>[+-]?[.,]?\d[\d.,]*)(?:e(?P<power>[+-]?\d+))?(?P<suffix>\D*)")
_PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_CLOCK = re.compile(r"(?:(\d+)(?:-| *days?,? *))?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)")
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)[\s,]*")
_TIMES_TEN = re.compile(r"[x*\N{MULTIPLICATION SIGN}]10(\^|\*\*)")
_IGNORED = re.compile(r"[\s_'\N{RIGHT SINGLE QUOTATION MARK}]")


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    return _TIMES_TEN.sub("e", _IGNORED.sub("", text))


def _read(text: str, decimal: DecimalMark) -> float | None:
    if _PLAIN.fullmatch(text) and (decimal == "." or "." not in text):
        return float(text)
    match = _NUMBER.fullmatch(_tidy(text))
    if match is None or match["suffix"] not in _SUFFIXES:
        return None
    whole, _, fraction = match["digits"].partition(decimal)
    group = "," if decimal == "." else r"\."
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}"
    digits = r"\d*" if match["power"] else rf"\d*|{grouped}"
    if not re.fullmatch(rf"[+-]?({digits})", whole) or not re.fullmatch(r"\d*", fraction):
        return None
    power = int(match["power"] or 0) + _SUFFIXES[match["suffix"]]
    return float(f"{re.sub('[.,]', '', whole)}.{fraction}0e{power}")


def decimal_marks(texts: Iterable[str]) -> set[DecimalMark]:
    """Return the decimal marks that some of these numbers need. "1,234" reads both ways."""
    marks: set[DecimalMark] = set()
    for text in set(texts):
        if "." in marks and _PLAIN.fullmatch(text):
            continue
        as_point, as_comma = _read(text, "."), _read(text, ",")
        if (as_point is None) != (as_comma is None):
            marks.add("," if as_point is None else ".")
    return marks


def parse_number(text: str, decimal: DecimalMark | None) -> float:
    """Return a cell's value, or NaN if it is missing. Raise `ValueError` if it is no number."""
    if not _PLAIN.fullmatch(text) and _MISSING.fullmatch(_tidy(text)):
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


def number_or_nan(text: str) -> float:
    """Parse a number from the command line."""
    try:
        return parse_number(text, ".")
    except ValueError:
        return math.nan


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as 1:02:03 or 1h 2m 3s, or None if it is not one."""
    text = re.sub(r"(?<=\d),(?=\d)", ".", text.lower())
    if clock := _CLOCK.fullmatch(text):
        lengths = (SECONDS[unit] for unit in "dhms")
        return sum(float(n or 0) * each for n, each in zip(clock.groups(), lengths, strict=True))
    spans = _SPAN.findall(text)
    if spans and not _SPAN.sub("", text) and all(unit in SECONDS for _, unit in spans):
        return sum(float(count) * SECONDS[unit] for count, unit in spans)
    return None


_COUNTS = {"thousands": 1e3, "millions": 1e6, "billions": 1e9, "trillions": 1e12}
_LETTERS = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_PREFIXES = {"mega": 1e6, "giga": 1e9, "tera": 1e12, "peta": 1e15, "exa": 1e18, "zetta": 1e21}
_PF_DAY = 1e15 * SECONDS["day"]
_COMPUTE = {f"{prefix[0].upper()}FLOPs": scale for prefix, scale in _PREFIXES.items()}
_COMPUTE["PF-days"] = _PF_DAY
_SCALES = _LETTERS | _COUNTS | {word[:-1]: scale for word, scale in _COUNTS.items()}
_OF_COMPUTE = {
    start + end: scale
    for prefix, scale in _PREFIXES.items()
    for start in (prefix, prefix[0])
    for end in ("flop", "flops")
} | {
    start + end: _PF_DAY
    for start in ("pf", "pfs", "pflop", "pflops", "petaflop", "petaflops")
    for end in ("day", "days")
}
_UNITS: dict[str, Mapping[str, float]] = {
    "params": _SCALES,
    "tokens": _SCALES,
    "flops": _SCALES | _OF_COMPUTE | {"p": 1e15, "e": 1e18},
    "seconds": SECONDS,
}

_BRACKETED = re.compile(r"(.+?)\s*[(\[]\s*(?:in )?([^()\[\]]+?)\s*[)\]]")
_POWER_OF_TEN = re.compile(r"(?i)[x*\N{MULTIPLICATION SIGN}]? ?(?:1e\+?|10\^)(\d\d?)(?: ?flops?)?")
_FAR_FROM_6ND = 300
_USUAL_TOKENS_PER_PARAM = 20
_FEWEST_TOKENS_PER_PARAM = 1e-3


def key(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_unit(header: str, role: str = "") -> tuple[str, float | None]:
    """Split a header such as "Params (M)" into its name and its unit's size, if it has a unit."""
    units = _UNITS.get(role, {})
    if match := _BRACKETED.fullmatch(header):
        name, unit = match.groups()
        if scale := (units or _LETTERS).get(key(unit)) or _factor(unit, role):
            return name, scale
    for word in re.finditer(r"(?:^|[\W_]+(?:in[\W_]+)?)(?=\w)", header.casefold()):
        unit = key(header[word.end() :])
        if unit in units and unit in _OF_COMPUTE:
            return f"{header[: word.start()]} flops", units[unit]
        if unit in units and word.start():
            return header[: word.start()], units[unit]
    return header, None


def _factor(unit: str, role: str) -> float | None:
    """Return the size of a unit such as 1, 1e18, x10^9, % or the quantity's own name."""
    if power := _POWER_OF_TEN.fullmatch(unit):
        return 10.0 ** int(power[1])
    return {"1": 1.0, role: 1.0, role.rstrip("s"): 1.0, "%": 0.01}.get(unit.casefold())


def implausible_sizes(numbers: Mapping[str, np.ndarray]) -> Iterator[tuple[str, int, str, str]]:
    """Yield the column, row, evidence and likeliest unit of each size that no run can have."""
    params, tokens, flops = map(numbers.get, ("params", "tokens", "flops"))
    if params is None or np.isnan(params).all():
        return
    if params[row := int(np.nanargmin(params))] < 1e3 and np.nanmax(params) < 1e6:
        yield "params", row, f"{params[row]:g} parameters are too few for a real run", "millions"

    role, units = ("flops", _COMPUTE) if tokens is None else ("tokens", _COUNTS)
    ratios = numbers[role] / (6 * params**2 if tokens is None else params)
    if np.mean(ratios < _FEWEST_TOKENS_PER_PARAM) > 0.5:
        row = int(np.nanargmin(ratios))
        evidence = f"{numbers[role][row]:.3g} means {ratios[row]:.2g} tokens per parameter"
        yield role, row, evidence, _nearest(units, _USUAL_TOKENS_PER_PARAM / np.nanmedian(ratios))

    if tokens is not None and flops is not None:
        shares = flops / (6 * params * tokens)
        for row in map(int, np.flatnonzero(np.abs(np.log(shares)) > math.log(_FAR_FROM_6ND))[:1]):
            evidence = f"{flops[row]:.3g} FLOPs are {shares[row]:.2g} of 6 x params x tokens"
            if shares[row] > 1:
                yield "tokens", row, evidence, _nearest(_COUNTS, shares[row])
            elif 0.5 < shares[row] * tokens[row] < 2:
                evidence += ", about the cost of one token"
            yield "flops", row, evidence, _nearest(_COMPUTE, 1 / shares[row])


def _nearest(units: Mapping[str, float], scale: float) -> str:
    return min(units, key=lambda unit: abs(math.log(units[unit] / scale)))
