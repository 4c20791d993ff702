import os
import subprocess
import sys
import time

import pytest

from kimijax.errors import UserError, warn_once
from kimijax.launch import local, local_job, machine, trainer
from kimijax.launch.local import default_workers
from kimijax.launch.local_job import LocalJob
from kimijax.launch.machine import Host
from kimijax.sweeps import run_study
from kimijax.sweeps.grid import Design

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
    assert job.poll() == f"broken (exit code 1, see {log})"
    assert log.read_text() == "before\nbroken\n"


def test_an_interrupted_job_may_save_its_work(tmp_path):
    saver = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit('saved')); "
    log = tmp_path / "log"
    job = LocalJob([sys.executable, "-c", saver + SLEEPER], log)
    until(log.read_text)
    job.interrupt()
    job.close()
    assert log.read_text().endswith("saved\n")


def test_a_job_that_ignores_the_request_is_killed(monkeypatch, tmp_path):
    monkeypatch.setattr(local_job, "_SECONDS_TO_SAVE", 0.1)
    deaf = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    log = tmp_path / "log"
    job = LocalJob([sys.executable, "-c", deaf + SLEEPER], log)
    pid = int(until(log.read_text))
    job.interrupt()
    job.close()
    assert "workers=1" in job.poll()
    assert not is_alive(pid)


@pytest.mark.slow
def test_no_job_outlives_a_killed_parent(tmp_path):
    log = tmp_path / "log"
    log.touch()
    script = (
        "import pathlib, sys, time\n"
        "from kimijax.launch.local_job import LocalJob\n"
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


@pytest.fixture
def on(monkeypatch):
    """Pretend to be on another machine, whose trainers note their GPUs and wait to be stopped."""
    seen = "$CUDA_VISIBLE_DEVICES $XLA_PYTHON_CLIENT_PREALLOCATE $XLA_CLIENT_MEM_FRACTION"
    script = f'echo "{seen}"; exec sleep 600'
    monkeypatch.setattr(trainer, "command", lambda run: ["sh", "-c", script])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    return lambda *found: monkeypatch.setattr(local, "this_machine", lambda: Host(*found))


class Bench:
    """A launcher for the study's baseline, with one run to start for each width asked for."""

    def __init__(self, lab, **overrides):
        study = lab.study(**{"arms.muon": False, "rungs": [16, 32], **overrides})
        self.design, self.folder = Design(study), lab.out.parent
        self.launcher = self.design.launcher(lab.out)
        self.jobs = {}

    def start(self, **widths):
        """The runs that it had room for, each with what its trainer saw."""
        points = {
            self.folder / run: self.design.points["adamw", f"{w}x2"].request
            for run, w in widths.items()
        }
        started = dict(self.launcher.start(points, self.launcher.workers - len(self.jobs)))
        self.jobs |= {run.name: job for run, job in started.items()}
        return {run.name: until(trainer.log_file(run).read_text).strip() for run in started}

    def end(self, *runs):
        for run in runs:
            self.jobs[run].interrupt()
            self.jobs.pop(run).close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end(*self.jobs)


def test_workers_follow_the_machine(lab, on):
    assert [default_workers(cores) for cores in (1, 2, 4, 8, 24, 128)] == [1, 2, 4, 4, 6, 8]
    assert Bench(lab, workers=3).launcher.workers == 3
    on("gpu", 8)
    assert Bench(lab).launcher.workers == 8
    on("tpu", 8)
    with Bench(lab, workers=3) as bench:
        assert list(bench.start(a=16, b=16)) == ["a"]


def test_each_run_sees_only_its_own_of_the_visible_gpus(lab, on, monkeypatch):
    on("gpu", 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,GPU-7f")
    with Bench(lab, **{"launch.rungs": [{"name": "32x2", "gpus": 2}]}) as bench:
        assert bench.start(a=32, b=32, c=16, d=16) == {"a": "5,2", "c": "GPU-7f"}
        bench.end("c")
        assert bench.start(b=32) == {}
        bench.end("a")
        assert bench.start(d=16, b=32) == {"d": "5", "b": "2,GPU-7f"}


def test_a_stated_mesh_gets_its_gpus(lab, on):
    on("gpu", 4)
    with Bench(lab, **{"mesh.fsdp": 2}) as bench:
        assert bench.start(a=16, b=16, c=16) == {"a": "0,1", "b": "2,3"}


def test_more_workers_than_gpus_share_them_and_their_memory(lab, on, caplog):
    warn_once.cache_clear()
    on("gpu", 2)
    with Bench(lab, workers=3) as bench:
        seen = bench.start(a=16, b=16, c=16, d=16)
    assert seen == {"a": "0 false 0.45", "b": "1 false 0.45", "c": "0 false 0.45"}
    assert "not by wall time" in caplog.text


@pytest.mark.parametrize(
    ("found", "settings", "message"),
    [
        (
            ("gpu", 2),
            {"launch.rungs": [{"name": "64x2", "gpus": 4}]},
            r"64x2: .* 4 .* 2 .*launch\.gpus",
        ),
        (("gpu", 4), {"launch.gpus": 4, "mesh.tensor": 4}, "arm adamw, rung 16x2: .*mesh"),
        (("cpu", 1), {"launch.gpus": 1}, r"launch\.gpus"),
        (("cpu", 1), {"mesh.data": 2}, "arm adamw, rung 16x2: .*mesh"),
        (("gpu", 2), {"launch.rungs": [{"name": "64x4", "gpus": 2}]}, "64x4.*'64x2'"),
    ],
)
def test_what_the_machine_cannot_run_is_refused_at_once(lab, on, found, settings, message):
    on(*found)
    with pytest.raises(UserError, match=message):
        run_study(lab.study(**settings), lab.out)
    assert not lab.out.exists()


def test_a_finished_study_is_fitted_again_without_its_devices(lab):
    settings = {"rungs": [16], "mesh.data": 2}
    lab.run(**settings)
    assert run_study(lab.study(**settings), lab.out).to_raw()["complete"]


def test_accelerators_are_counted_by_a_process_that_reserves_no_memory(monkeypatch):
    reply = "import json, os; print('[noise]'); print(json.dumps(['gpu', len(os.environ[%r])]))"
    monkeypatch.setattr(machine, "_PROBE", reply % "XLA_PYTHON_CLIENT_PREALLOCATE")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu,cuda")
    assert machine.this_machine() == Host("gpu", len("false"))
    monkeypatch.setattr(machine, "_PROBE", "raise SystemExit('no driver')")
    assert machine.this_machine() == Host(None, None)


@pytest.mark.slow
def test_the_real_probe_describes_the_machine(monkeypatch):
    monkeypatch.setattr(
        machine, "_PROBE", f"import os; os.environ['JAX_PLATFORMS'] = 'cpu'{machine._PROBE}"
    )
    monkeypatch.setenv("JAX_PLATFORMS", "cpu,cuda")
    found = machine.this_machine()
    assert (found.platform, found.kind, found.memory) == ("cpu", "cpu", 0)
    assert found.host_memory > 2**27


@pytest.mark.parametrize(
    ("env", "devices"),
    [
        ({}, 1),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}, 4),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_NUM_CPU_DEVICES": "2"}, 2),
    ],
)
def test_simulated_cpu_devices_are_read_from_the_environment(monkeypatch, env, devices):
    defaults = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": ""}
    for name, value in (defaults | env).items():
        monkeypatch.setenv(name, value)
    assert machine.this_machine() == Host("cpu", devices)
