"""Where metrics go: always metrics.jsonl, and on request TensorBoard or Weights & Biases."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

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


Write = Callable[[int, Mapping[str, Any]], None]
"""It takes a step and its metrics."""


def _library(tracker: str) -> ModuleType:
    """Import what a tracker needs, or say how to install it."""
    module = {"tensorboard": "tensorboardX"}.get(tracker, tracker)
    return require(module, extra=tracker, purpose="train.trackers")


@contextlib.contextmanager
def tensorboard(place: Path, step: int) -> Iterator[Write]:
    def write(step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    folder = str(place / "tensorboard")
    with _library("tensorboard").SummaryWriter(folder, purge_step=step + 1) as writer:
        yield write


@contextlib.contextmanager
def weights_and_biases(folder: RunFolder, place: Path, config: RunConfig) -> Iterator[Write]:
    """Take the account, project and mode from W&B's own environment variables.

    W&B draws the id, since it never accepts that of a deleted run again.
    """
    wandb, project = _library("wandb"), os.environ.get("WANDB_PROJECT", "kimijax")
    settings = {"project": project, "name": place.name, "dir": place, "config": config.to_raw()}
    # W&B names its folder for each start [offline-]run-DATE_TIME-ID.
    starts = sorted(path.name.partition("run-")[2] for path in folder.path.glob("wandb/*run-*"))
    last_id = [start.partition("-")[2] for start in starts[-1:]]
    for known in (*last_id, None):
        try:
            run = wandb.init(id=known, resume="allow", **settings)
            break
        except wandb.Error as error:
            if known is None:
                raise UserError(f"train.trackers: W&B did not start: {error}") from error
            logger.warning("warning: W&B cannot resume %s, so it gets a new run.", known)
    run.define_metric("*", step_metric="step")
    try:
        yield lambda step, scalars: run.log({"step": step, **scalars})
    finally:
        run.finish()


def check_installed(trackers: Iterable[str]) -> None:
    for tracker in trackers:
        _library(tracker)


class MetricsLogger(contextlib.ExitStack):
    """A run's metrics and profile. Every process makes each call, and only the primary writes."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        super().__init__()
        self._folder, self._config, self._stages = folder, config, stages_of(config)
        self._trackers: list[Write] = []
        self._lines: JsonLines | None = None
        self._syncs: list[Callable[[], None]] = []
        self._place = folder.path
        self.profile_bounds = 0, 0

    def open(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Start again from the rows that led to `step`."""

        def on_primary() -> tuple[int, int]:
            self._place, upload = self.enter_context(gcs.upload_mirror(self._folder.path))
            self._lines = self.enter_context(JsonLines(self._place, map(self._with_stage, rows)))
            self._syncs = [self._lines.sync, upload]
            trackers = {
                "tensorboard": tensorboard(self._place, step),
                "wandb": weights_and_biases(self._folder, self._place, self._config),
            }
            for name in dict.fromkeys(self._config.train.trackers):
                self._trackers.append(self.enter_context(trackers[name]))
            return self._profile_window(step)

        self.profile_bounds = distributed.on_primary(on_primary)

    def _with_stage(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row that was inherited from another run may have had another stage, or none."""
        name = up_to(self._stages, row["step"])[-1].name
        rest = {key: value for key, value in row.items() if key != "stage"}
        return {"step": row["step"], "stage": name, **rest} if name else rest

    def write(self, step: int, **values: Any) -> None:
        if self._lines:
            self._lines.write(self._with_stage({"step": step, **values}))
        scalars = {name: x for name, x in values.items() if isinstance(x, int | float)}
        for write in self._trackers:
            write(step, scalars)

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
