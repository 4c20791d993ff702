"""The process that trains one run of a study, known by that run's folder."""

import sys
from pathlib import Path

from kimijax.text import read_text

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
    """The last line, with the one before it if an error begins there."""
    lines = read_text(log).strip().splitlines()[-2:] if log.exists() else []
    if not lines:
        return "no output"
    continued = len(lines) > 1 and lines[0].startswith("error: ")
    return (" ".join(lines) if continued else lines[-1])[:400]


def explain(code: int, log: Path, for_more_memory: str) -> str:
    """Why a trainer ended, if its run has not."""
    if code == _KILLED:
        return f"it was killed, perhaps for want of memory; {for_more_memory} (see {log})"
    return f"{last_words(log)} (exit code {code}, see {log})"
