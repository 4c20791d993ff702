"""Where a study's runs are trained: the `launch` section, and what each kind of it builds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

import pydantic

from kimijax.config.base import Component, Config, Raw, validate
from kimijax.errors import UserError, suggest

if TYPE_CHECKING:  # A design holds a study, which holds a `LaunchConfig`.
    from kimijax.sweeps.grid import Cell, Design

SPEED_OF_A_CORE = 20e9
SPEED_OF_AN_ACCELERATOR = 100e12


class Job(Protocol):
    def poll(self) -> str | None:
        """None while it waits or runs. Then the reason to give if its run has not ended too."""

    def interrupt(self) -> None:
        """The study is stopping. A job that cannot go on alone is asked to save and end."""

    def close(self) -> None:
        """Return once nothing of the job is left on this machine, by force if need be."""


class Launcher(Protocol):
    workers: int
    """How many jobs may be under way at once."""
    speed: float
    """A rough guess at one job's FLOP/s, used until some have been measured."""

    def devices(self, cell: Cell) -> int | None:
        """How many a run of this cell would get, if known. Refuses a request that cannot be met."""

    def start(self, ready: Mapping[Path, Cell], most: int) -> Iterator[tuple[Path, Job]]:
        """Start the trainers of the first run folders for which there is room."""


class _Choice(Config):
    """The rungs that an entry of `launch.rungs` is for."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str | None = None
    min_params: pydantic.PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.name is None) == (self.min_params is None):
            raise ValueError("say which rungs it is for, with either `name` or `min_params`.")
        return self

    def includes(self, name: str, params: int) -> bool:
        return params >= self.min_params if self.min_params else name == self.name


class LaunchConfig(Component):
    """How runs are carried out. It never enters their identity, so it may change at any time.

    Attributes:
        rungs: other settings for some rungs, such as `{min_params: 1e9, gpus: 8}`. Later ones win.
    """

    rungs: tuple[Raw, ...] = ()

    @pydantic.model_validator(mode="after")
    def _check_rungs(self) -> Self:
        for index, entry in enumerate(self.rungs):
            try:
                _, settings = _split(entry)
                self.override({**settings, "rungs": []})
            except UserError as error:
                raise ValueError(f"rungs.{index}: {error}") from None
        return self

    def by_rung(self, design: Design) -> dict[str, Self]:
        """The settings for each rung. A rung's size is the baseline's active parameters."""
        configs = dict.fromkeys(design.rungs, self.override({"rungs": []}))
        for choice, settings in map(_split, self.rungs):
            if choice.name and choice.name not in configs:
                raise UserError(
                    f"launch.rungs: no rung is called {choice.name}. "
                    f"{suggest(choice.name, configs)}"
                )
            for rung, config in configs.items():
                if choice.includes(rung, design.cells[design.baseline, rung].params):
                    configs[rung] = config.override(settings)
        return configs

    def build(self, design: Design, folder: Path) -> Launcher:
        """A launcher for the study in `folder`. Building it starts nothing and writes nothing."""
        raise NotImplementedError


def _split(entry: Raw) -> tuple[_Choice, Raw]:
    settings = {key: value for key, value in entry.items() if key not in _Choice.model_fields}
    return validate(_Choice, {key: entry[key] for key in entry.keys() - settings}), settings
