"""Where metrics go: always metrics.jsonl, and on request TensorBoard or Weights & Biases."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from kimijax import hosts
from kimijax.config import digest
from kimijax.errors import require
from kimijax.files import to_json, write_atomic
from kimijax.train.config import RunConfig
from kimijax.train.folder import RunFolder


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """The record. It starts again from the rows that the restored checkpoint vouches for."""

    def __init__(self, path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        write_atomic(path, "".join(to_json(row) + "\n" for row in rows))
        self._file = path.open("a", encoding="utf-8")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._file.write(to_json({"step": step, **values}) + "\n")
        self._file.flush()

    def sync(self) -> None:
        """Make sure that no power cut leaves a checkpoint without its rows."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _scalars(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _library(tracker: str) -> ModuleType:
    """Import what a tracker needs, or say how to install it."""
    module = {"tensorboard": "tensorboardX"}.get(tracker, tracker)
    return require(module, extra=tracker, purpose="train.trackers")


class TensorBoard:
    def __init__(self, folder: Path, config: RunConfig, step: int) -> None:
        self._writer = _library("tensorboard").SummaryWriter(
            str(folder / "tensorboard"), purge_step=step + 1
        )

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in _scalars(values).items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Takes its account, project and mode from W&B's own environment variables."""

    def __init__(self, folder: Path, config: RunConfig, step: int) -> None:
        self._run = _library("wandb").init(
            project=os.environ.get("WANDB_PROJECT", "kimijax"),
            id=digest([config.identity(), str(folder.resolve())]),
            name=folder.name,
            dir=folder,
            config=config.to_raw(),
            resume="allow",
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({"step": step, **_scalars(values)})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Path, RunConfig, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


def check_installed(trackers: Iterable[str]) -> None:
    for tracker in trackers:
        _library(tracker)


class Journal:
    """All the places that a run's metrics go to. In any process but the first, there are none."""

    def __init__(
        self, folder: RunFolder, config: RunConfig, step: int, rows: Iterable[Mapping[str, Any]]
    ) -> None:
        self._trackers: list[Tracker] = []
        if hosts.is_first():
            self._lines = JsonLines(folder.metrics_file, rows)
            others = [TRACKERS[name](folder.path, config, step) for name in config.train.trackers]
            self._trackers = [self._lines, *others]

    def write(self, step: int, **values: Any) -> None:
        for tracker in self._trackers:
            tracker.write(step, values)

    def sync(self) -> None:
        if self._trackers:
            self._lines.sync()

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
