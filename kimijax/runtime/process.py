"""What a training process sets up around itself: compile cache, signals and progress bar."""

import contextlib
import ctypes
import logging
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import jax
from jax.experimental.compilation_cache import compilation_cache
from rich import progress
from rich.console import Console

from kimijax.runtime import distributed
from kimijax.storage import eviction
from kimijax.storage.files import cache_dir

logger = logging.getLogger(__name__)

# Schedulers warn of the end with SIGTERM or a user signal. Windows has only the first two.
_STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has told JAX where to."""
    if distributed.process_count() > 1 and jax.default_backend() == "cpu":
        # Only process 0 would find its program there, and a loaded one hangs beside a fresh one.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        eviction.trim_once(cache_dir())


def reuse_cpu_memory() -> None:
    """Spare a CPU step from faulting in its working memory anew each time.

    XLA frees that memory after every step, and glibc hands large blocks back to the system unless
    told otherwise, which works only for the main thread. These settings last for the process and
    must precede JAX's first use, so the command line makes them and `train` does not.
    """
    if platform.libc_ver()[0] == "glibc":
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


@contextlib.contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Turn stop signals into an event, so there is time to save.

    Only a further Ctrl-C interrupts, because schedulers repeat their warnings.
    """
    asked = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    signals = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handle) for number in signals}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def progress_bar(start: int, steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yields `show(step, loss)`. Away from a terminal, it logs a line every 30 seconds."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
        "left",
        console=console,
        refresh_per_second=2,
        disable=not (console.is_terminal and distributed.is_primary()),
    )
    task = bar.add_task("starting", total=steps, completed=start)
    logged_at, logged_step = time.monotonic(), start

    def show(step: int, loss: float) -> None:
        nonlocal logged_at, logged_step
        bar.update(task, completed=step, description=f"loss {loss:.4f}")
        if bar.disable and (elapsed := time.monotonic() - logged_at) > 30:
            left = elapsed * (steps - step) / (step - logged_step)
            logger.info("step %d of %d: loss %.4f, %.0f s left", step, steps, loss, left)
            logged_at, logged_step = time.monotonic(), step

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
