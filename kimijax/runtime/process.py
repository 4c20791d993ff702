"""What a process sets up around itself: compile cache, memory, signals and progress bar."""

import contextlib
import ctypes
import logging
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from kimijax.display.progress import ProgressBar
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
    """Yield `show(step, loss)`. Away from a terminal, it logs a line every 30 seconds."""
    bar = ProgressBar("starting")
    is_drawn = bar.is_visible and distributed.is_primary()
    began = shown_at = time.monotonic()

    def show(step: int, loss: float) -> None:
        nonlocal shown_at
        if (now := time.monotonic()) - shown_at > (0.5 if is_drawn else 30) or step == steps:
            shown_at, left = now, (now - began) * (steps - step) / (step - start)
            text = f"step {step} of {steps}: loss {loss:.4f}, {left:.0f} s left"
            if is_drawn:
                bar.update(text, step / steps)
            elif step < steps:
                logger.info(text)

    with bar if is_drawn else contextlib.nullcontext():
        yield show


def free_memory() -> float:
    """Return the free bytes, within the limit of a container or a scheduler's job."""
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
            for folder in (own, *own.parents):
                for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
                    if file.is_file() and (limit := file.read_text().strip()).isdigit():
                        limits.append(int(limit))
    return min(limits)
