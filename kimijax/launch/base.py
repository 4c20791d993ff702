"""The `launch` section of a study, and the base class of the launchers that it builds."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import pydantic

from kimijax.config.base import Component, Config, Raw, validate
from kimijax.errors import UserError, suggest
from kimijax.launch.machine import Host
from kimijax.launch.trainer import Job

CORE_FLOPS = 20e9
ACCELERATOR_FLOPS = 100e12


class Request(NamedTuple):
    """The resources that a run asks for: those of its rung, and at least its mesh's devices.

    Attributes:
        shape: equal for runs that take the same compiled step. With None, the run needs a process
            and devices of its own.
        has_plugins: a plugin may change its process, which then suits only runs of its shape.
        memory: it estimates the run's bytes on one GPU of a machine.
    """

    rung: str
    min_devices: int
    shape: Hashable = None
    has_plugins: bool = False
    memory: Callable[[Host], float] = lambda machine: math.inf


class Allocation(NamedTuple):
    """The devices that a run would get, if known, and the processes that would share them."""

    devices: int | None
    processes: int = 1


class Clock(Protocol):
    """The source of time for scheduling. The module `time` is one."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class JobQueue(Protocol):
    """A study's jobs that outlive its process. Any launcher adopts them, since a study may move."""

    clock: Clock

    def adopt(self, runs: Path) -> AbstractContextManager[Mapping[Path, Job]]: ...


class Launcher:
    """A launcher starts up to `workers` jobs at once. `speed` guesses one job's FLOP/s.

    It may start up to `ahead` more, which compile and then wait for their turn.
    The base class starts nothing, which suits runs that another scheduler starts.
    """

    workers = 1
    ahead = 0
    speed = ACCELERATOR_FLOPS
    poll_seconds = 0.1

    def __init__(self, queue: JobQueue) -> None:
        self.queue = queue

    def allocation(self, request: Request) -> Allocation:
        """Return what a run would get, or refuse a request that cannot be met."""
        return Allocation(None)

    def start(self, ready: Mapping[Path, Request], most: int) -> Iterator[tuple[Path, Job]]:
        """Start the trainers of the first run folders for which there is room."""
        return iter(())

    def expect(self, seconds: Mapping[Path, float]) -> None:
        """Learn, before `start`, the training time that is left of the ready and started runs."""

    def retries(self, run: Path) -> bool:
        """Return whether a run that has just failed deserves another try, under better terms."""
        return False

    def close(self) -> None:
        """Free what the launcher holds, once all its jobs are closed."""


class _Choice(Config):
    """The keys with which an entry of `launch.rungs` selects its rungs."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str | None = None
    min_params: pydantic.PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.name is None) == (self.min_params is None):
            raise ValueError("say which rungs it is for, with either `name` or `min_params`.")
        return self


class LaunchConfig(Component):
    """The settings for launching runs. They are no part of a run's identity, so they may change.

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

    def by_rung(self, sizes: Mapping[str, int]) -> dict[str, Self]:
        """Return the settings for each rung, given the baseline's active parameters at each."""
        configs = dict.fromkeys(sizes, self.override({"rungs": []}))
        for choice, settings in map(_split, self.rungs):
            if (name := choice.name) and name not in sizes:
                raise UserError(f"launch.rungs: no rung is called {name}. {suggest(name, sizes)}")
            for rung, params in sizes.items():
                if params >= choice.min_params if choice.min_params else rung == name:
                    configs[rung] = configs[rung].override(settings)
        return configs

    def build(
        self, sizes: Mapping[str, int], out: Path, clock: Clock, workers: int | None
    ) -> Launcher:
        """Return a launcher for one study. This starts nothing and writes nothing."""
        raise NotImplementedError


def _split(entry: Raw) -> tuple[_Choice, Raw]:
    settings = {key: value for key, value in entry.items() if key not in _Choice.model_fields}
    return validate(_Choice, {key: entry[key] for key in entry.keys() - settings}), settings
