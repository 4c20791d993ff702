"""Checking a kernel's values and gradients on the device itself, once, before trusting it."""

import concurrent.futures
import functools
import logging
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import backends, problems, store
from pallas_kernels.backends import Interpret
from pallas_kernels.problems import Arrays, Problem

# Seconds. On a device the run takes milliseconds.
_PATIENCE = {"compile": 900.0, "run": 60.0}

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    failure: str | None
    error: float | None = None  # the worst relative error, if it is a number


class HangError(RuntimeError):
    """The device or the compiler is stuck, so this process cannot carry on."""


class Check(NamedTuple):
    """A back end against XLA in float32, or XLA against the reference."""

    problem: Problem
    backend: str
    tiles: Any = None
    interpret: Interpret = False

    def verdict(self, again: bool = False) -> Verdict:
        """The stored verdict, or a new one if there is none or `again` asks for it.

        The record says that the process died until the check ends and corrects it. So a kernel
        that kills or hangs one process is spared the next. `again` gives it one more chance.
        """
        device = jax.local_devices()[0]
        path = store.folder(device) / f"check-{self.problem.op}-{store.digest(self)}.json"
        with store.turn(path) as alone:
            before = store.read(path)
            known = before.keys() >= set(Verdict._fields)
            deaths = before.get("deaths", 0) if known else 0
            if known and (not again or deaths > 1):
                return Verdict(before["failure"], before["error"])

            def record(verdict: Verdict, **more: int) -> None:
                store.write(path, {"check": repr(self)} | verdict._asdict() | more)

            def presume_death() -> None:
                if alone:  # or others would take a check in progress for a death
                    death = f"an earlier process hung or died while checking it (see {path})"
                    record(Verdict(death), deaths=deaths + 1)

            how = ", interpreted" if self.interpret else ""
            logger.info("%s: checking the %s back end%s", self.problem.op, self.backend, how)
            presume_death()
            try:
                try:
                    program = self._apart("compile", lambda: self._compile(device))
                except KeyboardInterrupt:  # impatience with a compiler is no fault of the kernel
                    store.write(path, before)
                    raise
                verdict = self._judge(program, device)
            except HangError:
                raise
            except Exception as error:
                verdict = Verdict(describe(error))
            if "RESOURCE_EXHAUSTED" in (verdict.failure or ""):  # memory may be free next time
                store.write(path, {})
            else:
                record(verdict)
            return verdict

    def _compile(self, device: jax.Device) -> tuple[Callable[[Arrays], Arrays], ...]:
        kernel = backends.load(self.problem.op, self.backend, self.interpret, self.tiles)
        twin = backends.load(self.problem.op, "reference" if self.backend == "xla" else "xla")

        def exactly(inputs: Arrays) -> Arrays:
            with jax.default_matmul_precision("highest"):
                return self.problem.both_passes(twin, problems.widened(inputs, jnp.float32))

        with jax.default_device(device):
            return tuple(
                jax.jit(function).lower(self.problem.shapes()).compile()
                for function in (functools.partial(self.problem.both_passes, kernel), exactly)
            )

    def _judge(
        self, programs: tuple[Callable[[Arrays], Arrays], ...], device: jax.Device
    ) -> Verdict:
        def errors(inputs: Arrays) -> list[tuple[float, str]]:
            on_device = jax.device_put(inputs, device)
            found, expected = (jax.device_get(program(on_device)) for program in programs)
            return [(error, name) for name, error in problems.errors(found, expected).items()]

        usual = self.problem.draw()
        hard = self.problem.harden(usual, np.random.default_rng(0))
        error, name = max(self._apart("run", lambda: errors(usual) + errors(hard)))
        if not math.isfinite(error):
            return Verdict(f"{name} is not finite")
        if error > (allowed := problems.TOLERANCE[self.problem.dtype]):
            return Verdict(f"{name} is off by {error:.1e}, and {allowed:.0e} is allowed", error)
        return Verdict(None, error)

    def _apart(self, stage: str, work: Callable[[], Any]) -> Any:
        """A new thread is outside the caller's trace and mesh, and can be given up on."""
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        seconds = None if self.interpret else _PATIENCE[stage]
        if not concurrent.futures.wait([result], seconds).done:
            raise HangError(
                f"{self.problem.op}: the {self.backend} back end did not {stage} in {seconds:g} "
                'seconds. Start again: backend="auto" will then avoid it.'
            )
        return result.result()


def describe(error: BaseException) -> str:
    """One line, since a compiler's complaint can fill pages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
