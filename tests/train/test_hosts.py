"""Real processes that train together over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import pytest

from kimijax import hosts
from kimijax.cli.processes import joined
from kimijax.errors import UserError
from kimijax.files import exclusive
from kimijax.train import RunFolder

DEADLINE = 600  # seconds, after which a process counts as hung


@pytest.fixture
def start(small_file):
    """`start(out, ...)` gives a process for each folder. None outlives the test."""
    started = []

    def start(*outs, settings=(), devices=1, only_last=(), **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            coordinator = f"127.0.0.1:{free.getsockname()[1]}"
        environment = os.environ | environment | {"JAX_NUM_CPU_DEVICES": str(devices)}
        for number, out in enumerate(outs):
            own = [*settings, *(only_last if number == len(outs) - 1 else ())]
            command = [sys.executable, "-m", "kimijax", "train", small_file, "--out", out, "--json"]
            command += [part for setting in own for part in ("--set", setting)]
            if len(outs) > 1:
                command += ["--coordinator", coordinator, "--processes", str(len(outs))]
                environment["KIMIJAX_PROCESS_ID"] = str(number)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-len(outs) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def ends(processes):
    """The exit codes, standard outputs and standard errors."""
    outputs, errors = zip(*(p.communicate(timeout=DEADLINE) for p in processes), strict=True)
    return [process.returncode for process in processes], outputs, errors


def wait_for(condition, processes):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert all(process.poll() is None for process in processes), ends(processes)
        assert time.monotonic() < deadline
        time.sleep(0.005)


def losses(folder):
    rows = folder.metrics()
    return {
        (row["step"], key): row[key] for row in rows for key in ("loss", "eval_loss") if key in row
    }


@pytest.mark.slow
def test_two_processes_are_stopped_then_killed_and_one_carries_on(start, small_run, tmp_path):
    folder, cache = RunFolder(tmp_path / "run"), str(tmp_path / "cache")
    pair = {"devices": 2, "settings": ["mesh={fsdp: 2, tensor: 2}", "train.microbatches=2"]}

    processes = start(folder.path, folder.path, **pair)
    wait_for(folder.metrics, processes)
    processes[1].send_signal(signal.SIGUSR1)
    codes, _, errors = ends(processes)
    assert codes == [130, 130], errors
    stopped_at = folder.metrics()[-1]["step"]
    assert folder.checkpoint_steps()[-1] == stopped_at
    assert folder.record().device == "4 x cpu"

    processes = start(folder.path, folder.path, settings=["mesh.fsdp=2"], KIMIJAX_CACHE=cache)
    wait_for(lambda: folder.metrics()[-1]["step"] > (stopped_at // 20 + 2) * 20, processes)
    processes[1].kill()
    codes, _, errors = ends(processes)
    assert codes[0] != 0 and codes[1] == -signal.SIGKILL
    assert stopped_at < folder.checkpoint_steps()[-1] < small_run.record().steps
    assert len(list(tmp_path.glob("cache/shards/*/shards.json"))) == 1

    assert ends(start(folder.path))[0] == [0]
    assert len(folder.metrics()) == len(small_run.metrics())
    assert losses(folder) == pytest.approx(losses(small_run), abs=1e-3)


@pytest.mark.slow
def test_what_one_process_finds_ends_them_all(start, small_run, tmp_path):
    def refusals(*outs, **options):
        codes, _, errors = ends(start(*outs, **options))
        assert codes == [1, 1] and "Traceback" not in "".join(errors), errors
        return errors

    with exclusive(tmp_path / "busy"):
        assert all("in use" in error for error in refusals(tmp_path / "busy", tmp_path / "busy"))
    assert all("same --out" in error for error in refusals(tmp_path / "one", tmp_path / "other"))
    errors = refusals(tmp_path / "run", tmp_path / "run", only_last=["seed=1"])
    assert all("seed is 0 in process 0 and 1 in process 1" in error for error in errors)

    codes, outputs, errors = ends(start(small_run.path, small_run.path))
    assert codes == [0, 0], errors
    assert json.loads(outputs[0])["loss"] == small_run.record().loss and not outputs[1]


@pytest.mark.slow
def test_processes_diverge_together(start, tmp_path):
    settings = ["mesh.fsdp=2", "train.max_loss=1"]
    codes, outputs, errors = ends(start(tmp_path, tmp_path, settings=settings))
    assert codes == [1, 1] and "Traceback" not in "".join(errors), errors
    assert json.loads(outputs[0])["status"] == "diverged" and not outputs[1]


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's, so that nothing is detected or contacted."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: calls.append(settings))
    return calls


def test_jax_looks_for_a_cluster_only_when_asked(initialize):
    with joined(None, None, None, False):
        assert initialize == []
    with joined(None, None, None, True):
        assert initialize == [{}]
    with joined("127.0.0.1:8476", 2, 1, False):
        assert initialize[1]["cluster_detection_method"] == "deactivate"
        assert initialize[1]["coordinator_bind_address"] == "127.0.0.1:8476"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("127.0.0.1:8476", None, None, False), "needs --processes and --process-id"),
        ((None, 2, None, True), "Leave out it or --processes"),
        (("127.0.0.1", 2, 0, False), "HOST:PORT"),
        (("127.0.0.1:8476", 2, 2, False), "0 to 1"),
    ],
)
def test_bad_options_are_refused_before_any_contact(initialize, options, message):
    with pytest.raises(UserError, match=message), joined(*options):
        pass
    assert initialize == []


def test_a_port_in_use_is_explained(initialize):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="free port"),
    ):
        hosts.join(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)
