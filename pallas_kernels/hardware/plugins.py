"""JAX's accelerator plugins should not start on a machine that has no accelerator.

Started there, libtpu prints errors and takes a lock, and the CUDA plugin's version check can
crash the process. Both still compile for absent hardware when JAX is told to run on the CPU.
"""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

import jax

_NVIDIA_DRIVERS = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg")


def leave_unstarted() -> None:
    """Restrict JAX to the CPU if its plugins have no device. Call this before JAX's first use.

    The environment is left alone, because a job sent from here to a GPU node would inherit it.
    """
    # JAX has already named its platforms if it has found a TPU.
    if jax.config.jax_platforms is not None or "PJRT_NAMES_AND_LIBRARY_PATHS" in os.environ:
        return
    if any(Path(driver).exists() for driver in _NVIDIA_DRIVERS):
        return
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if (plugins or importlib.util.find_spec("libtpu")) and all("cuda" in p.name for p in plugins):
        jax.config.update("jax_platforms", "cpu")
