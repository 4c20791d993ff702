"""One display for a whole study, fed from its run folders."""

import logging
import time
from collections.abc import Collection
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from kimijax.sweeps.cost import START_SECONDS, Clock, duration, makespan
from kimijax.sweeps.runs import Ledger, Run
from kimijax.train import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REDRAWS = 1.0
_SECONDS_BETWEEN_LINES = 60.0


class StudyProgress:
    """A bar on a terminal; elsewhere, a line now and then."""

    def __init__(self, ledger: Ledger, workers: int) -> None:
        self._ledger = ledger
        self._workers = workers
        self._started = self._shown = time.monotonic()
        self._run_started: dict[Run, float] = {}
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

    def say(self, line: str) -> None:
        """Log a line without tearing the bar."""
        self.__exit__()
        logger.info("%s", line)
        self.__enter__()

    def update(self, active: Collection[Run]) -> None:
        now = time.monotonic()
        for run in active:
            self._run_started.setdefault(run, now)
        pause = _SECONDS_BETWEEN_LINES if self._bar.disable else _SECONDS_BETWEEN_REDRAWS
        if now - self._shown < pause:
            return
        self._shown = now

        runs = self._ledger.distinct()
        waiting = [run for run in runs if self._ledger.status(run) == "waiting"]
        clock = Clock(self._ledger)
        left = makespan((self._seconds_left(run, clock) for run in waiting), self._workers)
        line = f"{len(runs) - len(waiting)} of {len(runs)} runs done, about {duration(left)} left"
        if self._bar.disable:
            logger.info("%s", line)
        else:
            elapsed = now - self._started
            done = elapsed / (elapsed + left)
            self._bar.update(self._task, completed=done, description=line, refresh=True)

    def _seconds_left(self, run: Run, clock: Clock) -> float:
        if run not in self._run_started:
            return clock.seconds(run)
        elapsed = time.monotonic() - self._run_started[run]
        rows = RunFolder(self._ledger.path(run)).metrics()
        training = [row for row in rows if row.get("tokens_per_second")]
        if not training:
            return clock.seconds(run) - min(elapsed, START_SECONDS)
        tokens_left = (run.steps - training[-1]["step"]) * run.cell.tokens_per_step
        return tokens_left / max(row["tokens_per_second"] for row in training[-3:])
