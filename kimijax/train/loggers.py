"""Where metrics go: always metrics.jsonl, and on request TensorBoard or Weights & Biases."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeVar

import jax

from kimijax.errors import UserError, require
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder
from kimijax.runs.metrics_file import JsonLines
from kimijax.runs.stages import Stage, stages_of, up_to
from kimijax.runtime import distributed
from kimijax.storage import gcs

logger = logging.getLogger(__name__)

T = TypeVar("T")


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
    """A run's metrics and profile. Every process makes each call, and only the primary writes."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        super().__init__()
        self._folder, self._config, self._stages = folder, config, stages_of(config)
        self._trackers: list[Tracker] = []
        self._syncs: list[Callable[[], None]] = []
        self._place = folder.path
        self.profile_bounds = 0, 0

    def open(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Start again from the rows that led to `step`."""

        def on_primary() -> tuple[int, int]:
            self._place, upload = self.enter_context(gcs.upload_mirror(self._folder.path))
            self._add(lines := JsonLines(self._place, map(self._with_stage, rows)))
            self._syncs = [lines.sync, upload]
            for name in self._config.train.trackers:
                self._add(TRACKERS[name](self._folder, self._place, self._config, step))
            return self._profile_window(step)

        self.profile_bounds = distributed.on_primary(on_primary)

    def _add(self, tracker: Tracker) -> None:
        self.callback(tracker.close)
        self._trackers.append(tracker)

    def _with_stage(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row that was inherited from another run may have had another stage, or none."""
        name = up_to(self._stages, row["step"])[-1].name
        rest = {key: value for key, value in row.items() if key != "stage"}
        return {"step": row["step"], "stage": name, **rest} if name else rest

    def write(self, step: int, **values: Any) -> None:
        values = self._with_stage({"step": step, **values})
        del values["step"]
        for tracker in self._trackers:
            tracker.write(step, values)

    def sync(self) -> None:
        """Make all rows so far durable, before a checkpoint comes to depend on them."""
        distributed.on_primary(lambda: [sync() for sync in self._syncs])

    def _profile_window(self, step: int) -> tuple[int, int]:
        """It counts from `step` in a run that has passed it unseen, and moves up in a short one."""
        if not (profile := self._config.train.profile):
            return 0, 0
        start = profile.start
        if step >= start + profile.steps and not (self._folder.path / "profile").exists():
            start += step
        start = max(min(start, self._config.train.steps - profile.steps), 0)
        return start, start + profile.steps

    def profiled(self, steps: Iterator[T], done: int, stage: Stage) -> Iterator[T]:
        """Pass on a stage's steps after `done`, and trace those in the window on the primary."""
        return self.enter_context(contextlib.closing(self._profiled(steps, done, stage)))

    def _profiled(self, steps: Iterator[T], done: int, stage: Stage) -> Generator[T, None, None]:
        start, stop = self.profile_bounds
        yield from itertools.islice(steps, max(start - done, 0))
        if distributed.is_primary() and (count := min(stop, stage.stop) - max(start, done)) > 0:
            with jax.profiler.trace(self._place / "profile"):
                yield from itertools.islice(steps, count - 1)
                last = next(steps)
            yield last
        yield from steps
