"""What a process keeps from one run to the next: compiled steps, and its place on a shared GPU."""

import collections
import contextlib
import gc
import logging
import threading
from contextlib import AbstractContextManager
from typing import Any

import jax

from kimijax.config.base import digest
from kimijax.plan.parallelism import Parallelism
from kimijax.runtime.turns import Count, Pace, Turns
from kimijax.train.pipeline import Pipeline
from kimijax.train.setup import RunSetup, StageSetup

logger = logging.getLogger(__name__)


class Worker:
    """A worker takes runs one after another. Those of one shape share a trace and an executable.

    They share nothing else, so each computes exactly what it would in a process of its own.
    """

    def __init__(self, turns: Turns | None = None) -> None:
        self._turns = turns
        self._steps: dict[str, dict[Parallelism, jax.stages.Compiled]] = {}
        self._paces: dict[tuple[str, Parallelism], Pace] = collections.defaultdict(Pace)
        self._compiles = True

    def take(self, run: RunSetup) -> None:
        """Give a run the steps that are compiled for it, and free what the run before has left."""
        shapes = list(map(shape_of, run.setups))
        if self._steps:
            self._steps = {shape: steps for shape, steps in self._steps.items() if shape in shapes}
            if not self._steps:
                jax.clear_caches()
            gc.collect()
        for setup, shape in zip(run.setups, shapes, strict=True):
            setup.compiled = self._steps.setdefault(shape, {})
        self._compiles = not all(setup.parallelism in setup.compiled for setup in run.setups)

    def preparing(self, stop: threading.Event) -> AbstractContextManager[None]:
        """Wrap the start of a stage, unless it has nothing to compile."""
        return self.aside(stop) if self._compiles else contextlib.nullcontext()

    def compile_ahead(self, pipeline: Pipeline) -> None:
        """On a shared GPU, compile the evaluation now, so that no turn is spent on it."""
        if self._turns and self._compiles:
            with jax.set_mesh((setup := pipeline.setup).mesh):
                setup.objective.compile_evaluation(pipeline.model(), setup.parallelism.microbatches)

    def aside(self, stop: threading.Event) -> AbstractContextManager[None]:
        """Wrap work on the devices that takes no turn."""
        return self._turns.compiling(stop) if self._turns else contextlib.nullcontext()

    def stepping(self, setup: StageSetup, stop: threading.Event) -> AbstractContextManager[Count]:
        """Wrap a stage's steps. It yields the function that counts each one's seconds."""
        if not self._turns:
            return contextlib.nullcontext(lambda seconds: seconds)
        logger.info("Waiting for a turn on the shared GPU")
        return self._turns.stepping(self._paces[shape_of(setup), setup.parallelism], stop)


def shape_of(setup: StageSetup) -> str:
    """Hash all that a stage's trace can depend on: every setting but those known to stay outside.

    The learning rate is an argument of the step, but a plugin's optimizer may read its own as well.
    """
    config = setup.stage.config
    raw: dict[str, Any] = config.to_raw() | {"seed": None, "init": None, "init_match": None}
    raw["train"] |= {"steps": None, "keep_steps": None, "fork": None}
    if type(config.optimizer).__module__.startswith("kimijax."):
        raw["optimizer"] |= {"lr": None, "schedule": None}
    return digest([raw, sorted(setup.frozen)])
