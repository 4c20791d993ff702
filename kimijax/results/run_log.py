"""The metrics, diagnostics and transcripts that one run has logged so far."""

import functools
import logging
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kimijax.config.base import leaves
from kimijax.errors import UserError
from kimijax.fit.intervals import Vector
from kimijax.runs.long_context import ContextScores
from kimijax.runs.record import StoredRun
from kimijax.runs.schema import STAT_PREFIXES, RunRecord, StatSummary, StoredEpisode

logger = logging.getLogger(__name__)

T = TypeVar("T")


class RunLog:
    """A run's files, each read when first needed. A damaged one only costs its own plots."""

    def __init__(self, path: Path) -> None:
        self.folder = StoredRun(path)

    @functools.cached_property
    def record(self) -> RunRecord | None:
        return self._read(self.folder.record, None)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        rows: list[Any] = self._read(self.folder.metrics, [])
        return [row for row in rows if isinstance(row, dict) and _is_number(row.get("step"))]

    @functools.cached_property
    def diagnostics(self) -> dict[str, Any]:
        return self._read(self.folder.diagnostics, {})

    @functools.cached_property
    def long_context(self) -> ContextScores | None:
        return self._read(lambda: ContextScores.of_run(self.folder.path), None)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The run's config, which is empty for a moment after its first record is written."""
        stored = self.record and (self.folder.path / "config.yaml").exists()
        return self._read(self.folder.raw_config, {}) if stored else {}

    @property
    def has_own_loss(self) -> bool:
        """Whether the run or any of its stages trains on the loss of a plugin."""
        stated = (x for key, x in leaves(self.config) if re.search(r"model\.loss(\.kind)?$", key))
        return any(kind != "cross_entropy" for kind in stated)

    @property
    def step(self) -> int:
        """The latest step. The record moves only at checkpoints, so the metrics are fresher."""
        logged = self.rows[-1]["step"] if self.rows else 0
        return max(logged, self.record.step if self.record else 0)

    def series(self, key: str) -> tuple[Vector, Vector]:
        """Return the steps at which a metric was finite, and its values there."""
        # The loss of an RL step is its objective, which is no cross-entropy.
        rows = (row for row in self.rows if key != "loss" or "failed" not in row)
        points = [(row["step"], row[key]) for row in rows if _is_number(row.get(key))]
        steps, values = np.array(points, dtype=float).reshape(-1, 2).T
        return steps, values

    @property
    def rl_evaluations(self) -> list[dict[str, Any]]:
        """The rows of the evaluations on episodes. The first is from before RL."""
        return [row for row in self.rows if "eval_failed" in row]

    def transcripts(self, step: int) -> list[StoredEpisode]:
        return self._read(lambda: self.folder.transcripts(step), [])

    def stage_ends(self) -> dict[str, int]:
        """Return the last step that each stage has logged."""
        return {str(row["stage"]): row["step"] for row in self.rows if "stage" in row}

    def flops_at(self, steps: Vector) -> Vector:
        """Return the FLOPs spent by each of these steps. Stages differ in what a step costs."""
        assert self.record
        if not self.stage_ends():
            return steps * self.record.flops / self.record.steps
        logged, tokens = self.series("tokens")
        cost = self.series("flops_per_second")[1] / self.series("tokens_per_second")[1]
        return np.interp(steps, logged, np.cumsum(np.diff(tokens, prepend=0) * cost))

    def by_depth(self, key: str) -> list[tuple[dict[str, Any], Any]]:
        """Return the sublayers that report a statistic, each with its value."""
        return [(each, each[key]) for each in self.diagnostics.get("sublayers", []) if key in each]

    @functools.cached_property
    def held_out_stats(self) -> dict[str, StatSummary]:
        """The layers' own statistics at the last evaluation."""
        return {name: StatSummary(**own) for name, own in self.diagnostics.get("stats", {}).items()}

    @functools.cached_property
    def stat_names(self) -> set[str]:
        logged = {key for row in self.rows for key in row if key.startswith(STAT_PREFIXES)}
        return logged | self.held_out_stats.keys()

    def stat_by_layer(self, name: str) -> list[float | None]:
        return own.by_layer if (own := self.held_out_stats.get(name)) else []

    def steps_not_finite(self, key: str) -> list[int]:
        return [row["step"] for row in self.rows if key in row and not _is_number(row[key])]

    def seconds_left(self) -> float | None:
        _, speeds = self.series("tokens_per_second")
        if not (self.record and self.record.steps and speeds.any()):
            return None
        tokens_left = self.record.tokens * (1 - self.step / self.record.steps)
        return tokens_left / speeds[speeds > 0][-5:].mean()

    def seconds_silent(self) -> float:
        """Return the time since the last write. Testing the lock could turn a trainer away."""
        files = [self.folder.metrics_file, self.folder.path / "run.json"]
        now = time.time()
        written = max((file.stat().st_mtime for file in files if file.exists()), default=now)
        return max(now - written, 0)

    def _read(self, read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except UserError as error:
            logger.warning("warning: left out of the report: %s", error)
            return otherwise


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
