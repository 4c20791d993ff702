"""These helpers time a forward pass, and both passes, on inputs already on the device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.autotune.workloads import Arrays, Workload
from pallas_kernels.common import backends

Work = Callable[[int], object]  # does something so many times, and waits for the last


class Variant(NamedTuple):
    """A variant is one implementation with one choice of tile sizes."""

    setting: str
    prepare: Callable[[], tuple[Work, Work]]  # the forward pass, and both passes


@functools.lru_cache(maxsize=1)
def inputs(workload: Workload) -> Arrays:
    return workload.draw()


def ours(workload: Workload, backend: str, tiles: Any = None) -> Variant:
    def prepare() -> tuple[Work, Work]:
        kernel, arrays = backends.load(workload.op, backend, tiles=tiles), inputs(workload)
        forward, both = (
            functools.partial(f, kernel) for f in (workload.forward, workload.both_passes)
        )
        return jitted(forward, both, arrays)

    return Variant(name_of(tiles), prepare)


def name_of(tiles: Any) -> str:
    return " ".join(f"{name}={size}" for name, size in tiles._asdict().items()) if tiles else ""


def jitted(
    forward: Callable[[Any], Any], both: Callable[[Any], Any], arrays: Any
) -> tuple[Work, Work]:
    arrays = jax.device_put(arrays)

    def work(function: Callable[[Any], Any], times: int) -> object:
        for _ in range(times - 1):
            function(arrays)
        return jax.block_until_ready(function(arrays))

    return functools.partial(work, jax.jit(forward)), functools.partial(work, jax.jit(both))


def seconds(work: Work) -> float:
    """Return the median of five batches. Each is queued at once, which hides launch latency."""

    def each(times: int) -> float:
        start = time.perf_counter()
        work(times)
        return (time.perf_counter() - start) / times

    work(2)  # compiles
    batch = min(max(round(0.03 / each(1)), 1), 100)
    return statistics.median(each(batch) for _ in range(5))
