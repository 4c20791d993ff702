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

from kimijax.errors import DamagedError, UserError
from kimijax.runs import inputs
from kimijax.storage.files import exclusive, is_vacant, local_path, write_atomic
from kimijax.storage.integrity import (
    CHECKSUMS,
    file_checksum,
    read_record,
    seal,
    sealed,
    write_record,
)
from kimijax.sweeps import held_out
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
    """Refuse a folder that holds anything but a study. One with runs may have lost its manifest."""
    real = local_path(folder, "a study's folder").resolve()  # `absent/..` may hold anything
    has_runs = any(real.glob("runs/*x*-seed*-????????????.yaml"))
    if _read_rows(real) is None and not has_runs and not is_vacant(real):
        raise UserError(f"{folder} is not empty and holds no study. Choose another with --out.")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a study's folder, or an empty one, against other processes."""
    check(folder)
    with exclusive(folder):
        _clear_damage(folder)
        yield


def _clear_damage(folder: Path) -> None:
    """All of these can be written again from the runs. What is left of them is kept."""
    records = (MANIFEST, VERDICT, held_out.FILE, inputs.FILE, CHECKSUMS)
    altered = [name for name in records if _read(folder / name) is None]
    if CHECKSUMS not in altered:
        altered += [name for name, was in sealed(folder).items() if _differs(folder / name, was)]
    if altered := [name for name in altered if (folder / name).exists()]:
        place = _set_aside(folder)
        for name in altered:
            (folder / name).replace(place / name)
        logger.warning(
            "warning: %s was damaged or edited. It is kept in %s, and written again from the runs.",
            " and ".join(str(folder / name) for name in altered),
            place,
        )


def _differs(file: Path, checksum: str) -> bool:
    return file.exists() and file_checksum(file) != checksum


def write_runs(ledger: Ledger) -> None:
    """Write the manifest and the table, first setting aside results that they would not list."""
    design = ledger.design
    rows = [_row(ledger, run) for run in ledger.runs]
    if _results(_read_rows(ledger.folder) or []) - _results(rows):
        place = _set_aside(ledger.folder)
        logger.info("Some finished runs no longer count. The earlier results are in %s.", place)
    _note_inputs(ledger)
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
    (ledger.folder / CHECKSUMS).unlink(missing_ok=True)  # so that a kill leaves no false alarm
    write_atomic(ledger.folder / RESULTS, table.getvalue())
    seal(ledger.folder, [RESULTS])


def _note_inputs(ledger: Ledger) -> None:
    """A run of the first release is taken to have had today's, so that later changes show."""
    if ledger.design.known_weights:
        inputs.write_inputs(ledger.folder, ledger.design.known_weights)
    for run in ledger.runs:
        if run.inputs and ledger.record(run) and not (ledger.path(run) / inputs.FILE).exists():
            inputs.write_inputs(ledger.path(run), run.inputs)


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
        "reason": ledger.failures[run.name] if status == "failed" else record and record.reason,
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


def _read(file: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged."""
    with contextlib.suppress(DamagedError):
        return read_record(file, version=_VERSION) if file.is_file() else None
    return None


def _read_rows(folder: Path) -> list[dict[str, Any]] | None:
    return (_read(folder / MANIFEST) or {}).get("runs")


def _results(rows: list[dict[str, Any]]) -> set[tuple[Any, ...]]:
    return {
        (row["arm"], row["rung"], row["folder"], row["purpose"] == "tuning")
        for row in rows
        if row["status"] in ("finished", "diverged")
    }


def _set_aside(folder: Path) -> Path:
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    for name in (MANIFEST, RESULTS, VERDICT, "report.html"):
        if (folder / name).exists():
            shutil.copy2(folder / name, place)
    return place
