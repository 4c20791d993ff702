"""A run's record, and the files that say how far it has got.

This is the part of a run folder that needs no config class, so a report can import it quickly.
"""

import dataclasses
from pathlib import Path
from typing import Any

from kimijax.config.base import Raw, merge
from kimijax.errors import DamagedError, UserError
from kimijax.runs.metrics_file import METRICS, read_rows, warn_of_spare
from kimijax.runs.schema import Diagnostics, RunRecord, StoredEpisode, Transcripts
from kimijax.runs.stage_config import read_settings
from kimijax.storage import gcs, integrity
from kimijax.storage.files import as_path

FORMAT_VERSION = 1
"""This versions the whole folder, checkpoints included."""

_SPARE_RECORD = "spare/record.json"  # A search for run.json should find only runs.
SPARE_CONFIG = "config.original.yaml"  # beside the other, for the sake of its relative paths
_AS_EDITED = f"To have the folder read with your own edits, remove its {integrity.CHECKSUMS}."


def _read_run_record(file: Path) -> RunRecord:
    try:
        return RunRecord(**integrity.read_record(file, version=FORMAT_VERSION))
    except TypeError:
        raise integrity.damaged(file) from None


class StoredRun:
    """The record, the raw settings and the logs in a run's folder."""

    def __init__(self, path: str | Path) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics_file = self.path / METRICS

    def record(self) -> RunRecord | None:
        """Read run.json, or return None if no run has started here."""
        with gcs.explain_errors(self.path):
            if not (self.path / "run.json").exists():
                return None
        try:
            return _read_run_record(self.path / "run.json")
        except DamagedError:
            if not (spare := self.path / _SPARE_RECORD).exists():
                raise
        record = _read_run_record(spare)
        warn_of_spare(self.path / "run.json", spare)
        return record

    def write_record(self, record: RunRecord) -> None:
        for file in (self.path / "run.json", self.path / _SPARE_RECORD):
            integrity.write_record(file, dataclasses.asdict(record), version=FORMAT_VERSION)

    def raw_config(self) -> Raw:
        """Read the stored settings without running any plugin."""
        if self.record() is None:
            raise UserError(
                f"{self.path} is not a run folder: it has no run.json. "
                "Give the folder that `kimijax train` wrote."
            )
        self._verify("plugins/")
        # The first release did not state its split.
        return merge({"data": {"split_version": 1}}, self._stored_settings())

    def _stored_settings(self) -> Raw:
        try:
            self._verify("config.yaml")
        except DamagedError:
            self._verify(SPARE_CONFIG)
            warn_of_spare(self.path / "config.yaml", self.path / SPARE_CONFIG, _AS_EDITED)
            return read_settings(self.path / SPARE_CONFIG)
        return read_settings(self.path / "config.yaml")

    def _verify(self, prefix: str) -> None:
        names = integrity.sealed(self.path, "Remove that file, and the folder is read unchecked.")
        chosen = [name for name in names if name.startswith(prefix)]
        integrity.verify(self.path, chosen, f"{integrity.RESTORE} {_AS_EDITED}")

    def metrics(self) -> list[dict[str, Any]]:
        """Read the rows of metrics.jsonl, without one that is still being written."""
        return read_rows(self.path)

    def diagnostics(self) -> dict[str, Any]:
        """Read the last evaluation's statistics by depth. Before the first, they are empty."""
        path = self.path / "diagnostics.json"
        return Diagnostics.read(path).model_dump() if path.exists() else {}

    def transcripts(self, step: int) -> list[StoredEpisode]:
        """Read the held-out episodes of an evaluation in RL."""
        path = self.path / f"transcripts/{step}.json"
        return Transcripts.read(path).episodes if path.exists() else []
