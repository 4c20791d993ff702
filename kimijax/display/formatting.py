"""Numbers as the report and the command line write them."""

import json
import math
from typing import Any

from kimijax.fit.verdict import Gain, times

TIMES = "\N{MULTIPLICATION SIGN}"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def factor(value: float) -> str:
    """A short ladder's interval can span many orders, and those digits would mean nothing."""
    if not 0.001 <= value < 999.5:
        return f"under 0.001{TIMES}" if value < 1 else f"over 999{TIMES}"
    return times(value).removesuffix("x") + TIMES


def interval(low: float, high: float) -> str:
    return f"{factor(low).removesuffix(TIMES)} to {factor(high).removesuffix(TIMES)}"


def gain(value: Gain | None) -> str:
    return f"{factor(value.multiplier)} ({interval(value.low, value.high)})" if value else ""


def scientific(value: float) -> str:
    """For an axis: a power of ten, with its coefficient unless that is 1."""
    digits, _, power = f"{value:.3e}".partition("e")
    coefficient = "" if float(digits) == 1 else f"{float(digits):g}{TIMES}"
    return f"{coefficient}10{str(int(power)).translate(_SUPERSCRIPTS)}"


def flops(value: float) -> str:
    return f"{value:.2e}".replace("e+0", "e").replace("e+", "e")


def compact(value: float) -> str:
    """1.25M for 1,250,000."""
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
    """A config's value, as it could be given to `--set`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def in_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"
