"""Checks a study's folder, sets aside what is damaged, and writes its manifest and its table."""

import contextlib
import csv
import io
import itertools
import logging
import shutil
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from kimijax.errors import DamagedError, UserError
from kimijax.results.schema import FORMAT_VERSION, Manifest, Predictions, StudyVerdict
from kimijax.runs import inputs
from kimijax.storage.files import is_vacant, local_path, write_atomic
from kimijax.storage.integrity import CHECKSUMS, file_checksum, read_record, seal, sealed
from kimijax.sweeps.config import Study
from kimijax.sweeps.state import StudyState

logger = logging.getLogger(__name__)

RESULTS = "results.csv"
_COLUMNS = [
    *("arm", "rung", "seed", "params", "tokens", "flops", "loss", "bits_per_byte", "seconds"),
    *("trunk", "status", "lr", "budget", "steps", "params_total", "run", "accuracy"),
    *("batch_size", "weight_decay", "tuning_regret", "eval_set"),
]


def checked(study: Study, out: Path | None) -> Path:
    """Return a study's folder, refusing one that holds anything else. Runs alone are enough."""
    folder = out or Path("runs", study.name)
    real = local_path(folder, "a study's folder").resolve()  # `absent/..` may hold anything.
    has_runs = any(real.glob("runs/*x*-seed*-????????????.yaml"))
    if not (_stored_manifest(real) or has_runs or is_vacant(real)):
        raise UserError(f"{folder} is not empty and holds no study. Choose another with --out.")
    return folder


def clear_damage(folder: Path) -> None:
    """Move aside the study's damaged files, all of which can be written again from the runs."""
    altered = []
    for name in (Manifest.FILE, StudyVerdict.FILE, Predictions.FILE, inputs.FILE, CHECKSUMS):
        try:
            if (folder / name).exists():
                read_record(folder / name, version=FORMAT_VERSION)
        except DamagedError:
            altered.append(name)
    for name, checksum in sealed(folder).items() if CHECKSUMS not in altered else ():
        if (folder / name).exists() and file_checksum(folder / name) != checksum:
            altered.append(name)
    if altered:
        place = _set_aside(folder)
        for name in altered:
            (folder / name).replace(place / name)
        logger.warning(
            "warning: %s was damaged or edited. It is kept in %s, and written again from the runs.",
            " and ".join(str(folder / name) for name in altered),
            place,
        )


def write_runs(state: StudyState) -> None:
    """Write the manifest and the table, first setting aside results that they would not list."""
    manifest, stored = state.manifest(), _stored_manifest(state.folder)
    if stored and _ended(stored) - _ended(manifest):
        place = _set_aside(state.folder)
        logger.info("Some finished runs no longer count. The earlier results are in %s.", place)
    _record_inputs(state)
    manifest.write(state.folder)

    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    columns = dict.fromkeys([*_COLUMNS, *(name for run in manifest.runs for name in run.scores)])
    writer.writerow(columns)
    for run in manifest.runs:
        if run.purpose != "tuning" and run.status != "waiting":
            cells = run.scores | dict(run) | {"run": run.folder}
            writer.writerow(_as_text(cells.get(column)) for column in columns)
    (state.folder / CHECKSUMS).unlink(missing_ok=True)  # A kill must not look like damage.
    write_atomic(state.folder / RESULTS, table.getvalue())
    seal(state.folder, [RESULTS])


def _record_inputs(state: StudyState) -> None:
    """Record the digests of the inputs. A run of the first release is given today's."""
    if state.design.known_weights:
        inputs.write_inputs(state.folder, state.design.known_weights)
    for run in state.runs:
        if run.inputs and state.record(run) and not (state.path(run) / inputs.FILE).exists():
            inputs.write_inputs(state.path(run), run.inputs)


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from taking a name such as `+kda` for a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def _stored_manifest(folder: Path) -> Manifest | None:
    with contextlib.suppress(DamagedError):
        return Manifest.read(folder) if (folder / Manifest.FILE).is_file() else None
    return None


def _ended(manifest: Manifest) -> set[Hashable]:
    ended = (run for run in manifest.runs if run.status in ("finished", "diverged"))
    return {(run.arm, run.rung, run.folder, run.purpose == "tuning") for run in ended}


def _set_aside(folder: Path) -> Path:
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    for name in (Manifest.FILE, RESULTS, StudyVerdict.FILE, "report.html"):
        if (folder / name).exists():
            shutil.copy2(folder / name, place)
    return place
