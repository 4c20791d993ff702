"""The process that trains one run of a study, known by that run's folder."""

import re
import sys
from pathlib import Path

_TAIL_BYTES = 2**13
_KILLED = 128 + 9
"""The exit code that a shell gives to SIGKILL."""


def config_file(run: Path) -> Path:
    return run.with_suffix(".yaml")


def log_file(run: Path, process: int = 0) -> Path:
    return run.with_suffix(f".{process}.log" if process else ".log")


def command(run: Path) -> list[str]:
    run = run.absolute()
    # With -P it imports what this process does, and not a stray `random.py` where it runs.
    verb = [sys.executable, "-P", "-m", "kimijax", "train"]
    return [*verb, str(config_file(run)), "--out", str(run)]


def last_words(log: Path) -> str:
    """The last line, or the whole of an error that ends there."""
    if not log.exists():
        return "no output"
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read().decode(errors="replace").strip()
    last = re.search(r"(?m)^(error: .*\n(  .*\n)*)?.*\Z", tail)
    return " ".join(last[0].split())[:400] if last and tail else "no output"


def explain(code: int, log: Path, for_more_memory: str) -> str:
    """Why a trainer ended, if its run has not."""
    if code == _KILLED:
        return f"it was killed, perhaps for want of memory; {for_more_memory} (see {log})"
    return f"{last_words(log)} (exit code {code}, see {log})"
