"""Where metrics go: always metrics.jsonl, and on request TensorBoard or Weights & Biases."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import jax

from kimijax import buckets, hosts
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


class Journal(contextlib.ExitStack):
    """All that a run reports as it goes. In any process but the first, it goes nowhere."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        super().__init__()
        self._folder, self._config = folder, config
        self._trackers: list[Tracker] = []

    def open(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """For the first process to call."""
        self._place, self._send = self.enter_context(buckets.outbox(self._folder.path))
        self._lines = JsonLines(self._place / self._folder.metrics_file.name, rows)
        self._add(self._lines)
        for name in self._config.train.trackers:
            self._add(TRACKERS[name](self._place, self._config, step))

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
        if not hosts.is_first():
            return contextlib.nullcontext()
        return jax.profiler.trace(self._place / "profile")
