"""Formats numbers, durations and lists for the report and the command line."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

TIMES = "\N{MULTIPLICATION SIGN}"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def factor(value: float) -> str:
    """Format a factor for a page. Extreme values are capped, since their digits mean nothing."""
    if not 0.001 <= value < 999.5:
        return f"under 0.001{TIMES}" if value < 1 else f"over 999{TIMES}"
    return times(value).removesuffix("x") + TIMES


def interval(low: float, high: float) -> str:
    return f"{factor(low).removesuffix(TIMES)} to {factor(high).removesuffix(TIMES)}"


def times(value: float) -> str:
    """Format a factor in ASCII, with enough digits to show which side of 1 it is on."""
    if not 0.1 <= value < 10:
        return f"{value:.3g}x"
    distance = abs(value - 1)
    digits = 2 if distance >= 0.02 else 4 if 0 < distance < 0.001 else 3
    return f"{value:.{digits}f}x"


def scientific(value: float) -> str:
    """Format an axis label as a power of ten, with its coefficient unless that is 1."""
    digits, _, power = f"{value:.3e}".partition("e")
    coefficient = "" if float(digits) == 1 else f"{float(digits):g}{TIMES}"
    return f"{coefficient}10{str(int(power)).translate(_SUPERSCRIPTS)}"


def flops(value: float) -> str:
    return f"{value:.2e}".replace("e+0", "e").replace("e+", "e")


def compact(value: float) -> str:
    """Format a count with a suffix, such as 1.25M for 1,250,000."""
    value = float(f"{value:.3g}")
    thousands = min(int(math.log10(max(abs(value), 1))) // 3, 4)
    return f"{value / 1000**thousands:g}{['', 'k', 'M', 'B', 'T'][thousands]}"


def fixed(value: float | None, places: int = 4) -> str:
    return "" if value is None else f"{value:.{places}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    amount = seconds / size
    return f"{amount:,.{0 if amount >= 10 else 1}f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def setting(value: Any) -> str:
    """Format a config's value as it could be given to `--set`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def in_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def abridged(names: Sequence[str], most: int = 10) -> str:
    """Join the first few names, and count the rest."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def with_warnings(lines: Iterable[str], warnings: Iterable[str]) -> str:
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def shortened(text: str, most: int = 2000) -> str:
    return text if len(text) <= most else f"{text[:most]} [...]"
