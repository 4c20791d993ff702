"""Keeps every test on the CPU unless asked, off the user's cache, and repeatable."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import hypothesis
import pytest

os.environ["JAX_PLATFORMS"] = "cuda,cpu" if os.environ.get("KERNELS_ON_GPU") == "1" else "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("KIMIJAX_CACHE", str(Path(tempfile.gettempdir()) / "kimijax-test-cache"))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{os.environ['KIMIJAX_CACHE']}/compiled")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# Tests spend far longer compiling small programs than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# The two test workers already fill a small machine; more threads only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The warpgroups of an interpreted GPU kernel wait for each other on XLA's threads.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 4)))
# A background job ignores Ctrl-C, and so would the commands that the tests interrupt.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

DEVICES = {"four_devices": "4", "eight_devices": "8"}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """JAX fixes its devices at start-up, so a test that needs several runs in a new process."""
    counts = [count for name, count in DEVICES.items() if pyfuncitem.get_closest_marker(name)]
    if not counts or "JAX_NUM_CPU_DEVICES" in os.environ:
        return None
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": counts[0]},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return True
