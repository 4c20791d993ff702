"""One display for a whole study, fed from its run folders."""

import contextlib
import logging
import statistics
import time
from collections.abc import Iterator
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from kimijax.display.formatting import duration
from kimijax.errors import UserError
from kimijax.launch.base import Launcher
from kimijax.runs.folder import RunFolder
from kimijax.sweeps.cost import Clock, makespan
from kimijax.sweeps.runs import Ledger, Run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REDRAWS = 1.0
_SECONDS_BETWEEN_LINES = 60.0


class StudyProgress:
    """A bar on a terminal; elsewhere, a line now and then."""

    def __init__(self, ledger: Ledger, launcher: Launcher) -> None:
        self._ledger = ledger
        self._workers = launcher.workers
        self._clock = Clock(ledger, launcher.speed)
        self._began = self._shown = time.monotonic()
        self._active: dict[Run, float] = {}
        self._overheads: list[float] = []
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            auto_refresh=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Take the bar away while lines are logged."""
        self.__exit__()
        yield
        self.__enter__()

    def started(self, run: Run) -> None:
        self._active[run] = time.monotonic()

    def ended(self, run: Run, how: str) -> None:
        """Say so, and learn from the time that the run took."""
        elapsed = time.monotonic() - self._active.pop(run)
        record = self._ledger.record(run)
        if record and record.status == "finished" and record.seconds:
            self._clock.speeds[run.cell] = run.flops / record.seconds
            overhead = elapsed - self._clock.training_seconds(run.cell, run.own_steps)
            self._overheads.append(max(overhead, 0))
            self._clock.start_seconds = statistics.fmean(self._overheads)
        with self.paused():
            logger.info("%s: %s", run.label, how)

    def update(self) -> None:
        now = time.monotonic()
        pause = _SECONDS_BETWEEN_LINES if self._bar.disable else _SECONDS_BETWEEN_REDRAWS
        if now - self._shown < pause:
            return
        self._shown = now

        runs = self._ledger.distinct()
        running = {run.name: self._seconds_left(run) for run in self._active}
        waiting = [run for run in runs if self._ledger.status(run) == "waiting"]
        times = [running.get(run.name, self._clock.seconds(run)) for run in waiting]
        left = makespan(times, self._workers)
        line = f"{len(runs) - len(waiting)} of {len(runs)} runs done"
        line += f", about {duration(left)} left" if left >= 1 else ""
        if self._bar.disable:
            logger.info("%s", line)
        else:
            done = (now - self._began) / (now - self._began + left)
            self._bar.update(self._task, completed=done, description=line, refresh=True)

    def _seconds_left(self, run: Run) -> float:
        recent = []
        with contextlib.suppress(UserError):  # its trainer reports any damage
            rows = RunFolder(self._ledger.path(run)).metrics()
            recent = [row for row in rows if row.get("flops_per_second")][-5:]
        if not recent:
            starting = time.monotonic() - self._active[run]
            return self._clock.seconds(run) - min(starting, self._clock.start_seconds)
        self._clock.speeds[run.cell] = statistics.median(row["flops_per_second"] for row in recent)
        return self._clock.training_seconds(run.cell, run.steps - recent[-1]["step"])
