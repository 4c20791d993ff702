"""A progress bar on standard error."""

import contextlib
from collections.abc import Iterator
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class ProgressBar:
    """A bar with a line of text. It is drawn only on a terminal, and vanishes on exit."""

    def __init__(self, text: str = "") -> None:
        console = Console(stderr=True)
        self.is_visible = console.is_terminal
        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, transient=True, disable=not self.is_visible)
        self._task = self._bar.add_task(text, total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_visible:
            self._bar.stop()

    def update(self, text: str, fraction: float | None = None) -> None:
        total = None if fraction is None else 1
        self._bar.update(self._task, description=text, completed=fraction, total=total)
        self._bar.refresh()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Remove the bar while lines are logged."""
        self.__exit__()
        yield
        self.__enter__()
