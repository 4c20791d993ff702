import os
import signal
import subprocess
import sys
import time

import pytest

from kimijax.sweeps import launch
from kimijax.sweeps.launch import LocalJob, LocalLauncher, default_workers

SLEEPER = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


def until(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_job_passes_on_its_exit_code_and_adds_to_its_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("before\n")
    job = LocalJob([sys.executable, "-c", "import sys; sys.exit('broken')"], log)
    job.close()
    assert job.poll() == 1
    assert log.read_text() == "before\nbroken\n"


def test_an_interrupted_job_may_save_its_work(tmp_path):
    saver = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit('saved')); "
    log = tmp_path / "log"
    job = LocalJob([sys.executable, "-c", saver + SLEEPER], log)
    until(log.read_text)
    job.interrupt()
    job.close()
    assert log.read_text().endswith("saved\n")


def test_a_job_that_ignores_the_request_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_CHECKPOINT", 0.1)
    deaf = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    log = tmp_path / "log"
    job = LocalJob([sys.executable, "-c", deaf + SLEEPER], log)
    pid = int(until(log.read_text))
    job.interrupt()
    job.close()
    assert job.poll() == 128 + signal.SIGKILL
    assert not is_alive(pid)


def test_no_job_outlives_a_killed_parent(tmp_path):
    log = tmp_path / "log"
    log.touch()
    script = (
        "import pathlib, runpy, sys, time\n"
        f"LocalJob = runpy.run_path({launch.__file__!r})['LocalJob']\n"
        f"job = LocalJob([sys.executable, '-c', {SLEEPER!r}], pathlib.Path({str(log)!r}))\n"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            pid = int(until(log.read_text))
            assert is_alive(pid)
        finally:
            parent.kill()
    assert until(lambda: not is_alive(pid))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes to cores")
def test_a_job_keeps_to_its_cores(tmp_path):
    core = max(os.sched_getaffinity(0))
    show = "import os; print(*os.sched_getaffinity(0))"
    LocalJob([sys.executable, "-c", show], tmp_path / "log", [core]).close()
    assert (tmp_path / "log").read_text() == f"{core}\n"


def test_workers_follow_the_machine(monkeypatch):
    assert [default_workers(cores) for cores in (1, 2, 4, 8, 24, 128)] == [1, 2, 4, 4, 6, 8]
    assert LocalLauncher(3).workers == 3
    monkeypatch.setattr(launch, "_trains_on_cpu", lambda: False)
    assert LocalLauncher().workers == 1
