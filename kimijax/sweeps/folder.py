"""A study's folder: the manifest, the table of results and the verdict."""

import contextlib
import csv
import io
import itertools
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.files import exclusive, is_vacant, local_path, write_atomic
from kimijax.integrity import read_record, write_record
from kimijax.sweeps.runs import Ledger, Run

logger = logging.getLogger(__name__)

MANIFEST = "study.json"
RESULTS = "results.csv"
VERDICT = "verdict.json"
_VERSION = 1
_COLUMNS = [
    *("arm", "rung", "seed", "params", "tokens", "flops", "loss", "bits_per_byte", "seconds"),
    *("trunk", "status", "lr", "budget", "steps", "params_total", "run", "accuracy"),
    *("batch_size", "weight_decay", "tuning_regret", "eval_set"),
]


def check(folder: Path) -> None:
    """Refuse a folder that holds anything but a study."""
    local_path(folder, "a study's folder")
    if (folder / MANIFEST).is_file():
        _read_rows(folder)
    elif not is_vacant(folder):
        raise UserError(f"{folder} is not empty and holds no study. Choose another with --out.")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a study's folder, or an empty one, against other processes."""
    check(folder)
    with exclusive(folder):
        yield


def write_runs(ledger: Ledger) -> None:
    """Write the manifest and the table, first setting aside results that they would not list."""
    design = ledger.design
    rows = [_row(ledger, run) for run in ledger.runs]
    if _results(_read_rows(ledger.folder)) - _results(rows):
        _set_aside(ledger.folder)
    manifest = {
        "name": design.study.name,
        "notes": design.study.notes,
        "baseline": design.baseline,
        "arms": [arm.name for arm in design.arms],
        "rungs": design.rungs,
        "held_out": design.held_out,
        "has_rl": design.has_rl,
        "runs": rows,
        "config": design.study.to_raw(),
    }
    write_record(ledger.folder / MANIFEST, manifest, version=_VERSION)

    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row["scores"])]))
    writer.writerow(columns)
    for row in rows:
        if row["purpose"] != "tuning" and row["status"] != "waiting":
            cells = row["scores"] | row | {"run": row["folder"]}
            writer.writerow(_as_text(cells.get(column)) for column in columns)
    write_atomic(ledger.folder / RESULTS, table.getvalue())


def write_verdict(folder: Path, verdict: dict[str, Any]) -> None:
    write_record(folder / VERDICT, verdict, version=_VERSION)


def _row(ledger: Ledger, run: Run) -> dict[str, Any]:
    record, status = ledger.record(run), ledger.status(run)
    finished = record if status == "finished" else None
    return {
        "arm": run.cell.arm.name,
        "rung": run.cell.rung,
        "seed": run.seed,
        "budget": run.budget,
        "purpose": run.purpose,
        "folder": f"runs/{run.name}" if run.name else None,
        "status": status,
        "reason": record.reason if record else ledger.failures.get(run.name),
        "steps": run.steps,
        "tokens": run.tokens,
        "flops": run.flops,
        "params": run.cell.params,
        "params_total": run.cell.params_total,
        **run.settings,
        "searches": run.searches and run.searches.field(),
        "tuning_regret": None if run.searches else ledger.regret(run),
        "eval_set": ledger.metrics[0].contents(run.cell),
        "trunk": run.trunk,
        "loss": finished.loss if finished else None,
        "bits_per_byte": finished.bits_per_byte if finished else None,
        "accuracy": finished.accuracy if finished else None,
        "scores": ledger.scores(run),
        "seconds": record.seconds if record else None,
    }


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from taking a name such as `+kda` for a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def _read_rows(folder: Path) -> list[dict[str, Any]]:
    if not (folder / MANIFEST).exists():
        return []
    return read_record(folder / MANIFEST, version=_VERSION)["runs"]


def _results(rows: list[dict[str, Any]]) -> set[tuple[Any, ...]]:
    return {
        (row["arm"], row["rung"], row["folder"], row["purpose"] == "tuning")
        for row in rows
        if row["status"] in ("finished", "diverged")
    }


def _set_aside(folder: Path) -> None:
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    for name in (MANIFEST, RESULTS, VERDICT, "report.html"):
        if (folder / name).exists():
            shutil.copy2(folder / name, place)
    logger.info("The study has changed. Its earlier results are kept in %s.", place)
