"""Where metrics go: always metrics.jsonl, and on request TensorBoard or Weights & Biases."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import jax

from kimijax.errors import UserError, require
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder
from kimijax.runs.metrics_file import JsonLines
from kimijax.runtime import distributed
from kimijax.storage import gcs

logger = logging.getLogger(__name__)


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


def _scalars(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _library(tracker: str) -> ModuleType:
    """Import what a tracker needs, or say how to install it."""
    module = {"tensorboard": "tensorboardX"}.get(tracker, tracker)
    return require(module, extra=tracker, purpose="train.trackers")


class TensorBoard:
    def __init__(self, run: RunFolder, place: Path, config: RunConfig, step: int) -> None:
        self._writer = _library("tensorboard").SummaryWriter(
            str(place / "tensorboard"), purge_step=step + 1
        )

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in _scalars(values).items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def _last_wandb_id(run: RunFolder) -> list[str]:
    """W&B names its folder for each start [offline-]run-DATE_TIME-ID."""
    starts = sorted(path.name.partition("run-")[2] for path in run.path.glob("wandb/*run-*"))
    return [start.partition("-")[2] for start in starts[-1:]]


class WeightsAndBiases:
    """Takes its account, project and mode from W&B's own environment variables.

    W&B draws the id, since it never accepts that of a deleted run again.
    """

    def __init__(self, run: RunFolder, place: Path, config: RunConfig, step: int) -> None:
        wandb = _library("wandb")
        start = functools.partial(
            wandb.init,
            project=os.environ.get("WANDB_PROJECT", "kimijax"),
            name=place.name,
            dir=place,
            config=config.to_raw(),
            resume="allow",
        )
        for known in (*_last_wandb_id(run), None):
            try:
                self._run = start(id=known)
                break
            except wandb.Error as error:
                if known is None:
                    raise UserError(f"train.trackers: W&B did not start: {error}") from error
                logger.warning("warning: W&B cannot resume %s, so it gets a new run.", known)
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({"step": step, **_scalars(values)})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[RunFolder, Path, RunConfig, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


def check_installed(trackers: Iterable[str]) -> None:
    for tracker in trackers:
        _library(tracker)


class MetricsLogger(contextlib.ExitStack):
    """All that a run reports as it goes. In any process but the first, it goes nowhere."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        super().__init__()
        self._folder, self._config = folder, config
        self._trackers: list[Tracker] = []

    def open(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """For the first process to call."""
        self._place, self._send = self.enter_context(gcs.upload_mirror(self._folder.path))
        self._lines = JsonLines(self._place, rows)
        self._add(self._lines)
        for name in self._config.train.trackers:
            self._add(TRACKERS[name](self._folder, self._place, self._config, step))

    def _add(self, tracker: Tracker) -> None:
        self.callback(tracker.close)
        self._trackers.append(tracker)

    def write(self, step: int, **values: Any) -> None:
        for tracker in self._trackers:
            tracker.write(step, values)

    def sync(self) -> None:
        """For the first process to call."""
        self._lines.sync()
        self._send()

    def trace(self) -> contextlib.AbstractContextManager[Any]:
        """Profile a block, on the first process's devices."""
        if not distributed.is_primary():
            return contextlib.nullcontext()
        return jax.profiler.trace(self._place / "profile")
