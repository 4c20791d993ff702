"""Real processes that train together over loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from kimijax.cli.common import joined
from kimijax.errors import UserError
from kimijax.export import score_model
from kimijax.runtime import distributed
from kimijax.train import RunFolder
from tests.train import fake_gcs

DEADLINE = 600  # seconds, after which a process counts as hung


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def python():
    """Starts Python. No process outlives the test."""
    started = []

    def python(*arguments, devices, **environment):
        environment = os.environ | environment | {"JAX_NUM_CPU_DEVICES": str(devices)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, *arguments], env=environment, **pipes))
        return started[-1]

    yield python
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def start(python, small_file):
    """Starts `kimijax train` as a pair of processes, or as one."""

    def start(out, *settings, pair=True, devices=1):
        command = ["-m", "kimijax", "train", small_file, "--out", out, "--json"]
        command += [f"--set={setting}" for setting in settings]
        if not pair:
            return [python(*command, devices=devices)]
        command += ["--coordinator", free_address(), "--processes", "2"]
        return [python(*command, devices=devices, KIMIJAX_PROCESS_ID=number) for number in "01"]

    return start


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
    folder = RunFolder(tmp_path)
    processes = start(folder.path, "mesh={fsdp: 2, tensor: 2}", "train.microbatches=2", devices=2)
    wait_for(folder.metrics, processes)
    processes[1].send_signal(signal.SIGUSR1)
    codes, _, errors = ends(processes)
    assert codes == [130, 130], errors
    stopped_at = folder.metrics()[-1]["step"]
    assert folder.checkpoint_steps()[-1] == stopped_at
    assert folder.record().device == "4 x cpu"

    processes = start(folder.path, "mesh.fsdp=2")
    wait_for(lambda: folder.metrics()[-1]["step"] > (stopped_at // 20 + 2) * 20, processes)
    processes[1].kill()
    codes, _, errors = ends(processes)
    assert codes[0] != 0 and codes[1] == -signal.SIGKILL
    assert stopped_at < folder.checkpoint_steps()[-1] < small_run.record().steps

    assert ends(start(folder.path, pair=False))[0] == [0]
    assert len(folder.metrics()) == len(small_run.metrics())
    assert losses(folder) == pytest.approx(losses(small_run), abs=1e-3)


@pytest.mark.slow
def test_processes_share_batches_refusals_and_weights(python, small_file, small_run, tmp_path):
    script, coordinator = Path(__file__).with_name("in_two_processes.py"), free_address()
    paths = small_file, small_run.path, tmp_path
    codes, _, errors = ends([python(script, coordinator, n, *paths, devices=2) for n in "01"])
    assert codes == [0, 0], "\n".join(errors)


@pytest.mark.slow
def test_two_processes_score_evaluation_sets_as_one_does(start, small_run, tmp_path):
    from tests.evaluate.test_lm_eval import SETS, write_tasks

    write_tasks(tmp_path)
    sets = {name: each | {"task": str(tmp_path / each["task"])} for name, each in SETS.items()}
    setting = f"data.eval={json.dumps(sets | {'text': str(tmp_path / 'tasks/examples.jsonl')})}"
    scores = []
    for pair in (False, True):
        out = shutil.copytree(small_run.path, tmp_path / f"run-{pair}")
        codes, outputs, errors = ends(start(out, setting, *["mesh.fsdp=2"] * pair, pair=pair))
        assert not any(codes), "\n".join(errors)
        scores.append(json.loads(outputs[0])["eval"])
    assert scores[0].keys() == {*SETS, "text"}
    assert scores[1] == {name: pytest.approx(each, rel=1e-4) for name, each in scores[0].items()}


@pytest.mark.slow
def test_two_processes_train_into_a_bucket_and_the_first_reports(start, monkeypatch):
    pytest.importorskip("google.auth")
    out = f"gs://{fake_gcs.BUCKET}/pair"
    with fake_gcs.serving(monkeypatch):
        settings = "mesh.fsdp=2", "train.steps=6", "train.checkpoint_every=2"
        codes, outputs, errors = ends(start(out, *settings))
        assert codes == [0, 0], errors
        assert not outputs[1] and RunFolder(out).checkpoint_steps() == [6]
        assert score_model(out).loss == pytest.approx(json.loads(outputs[0])["loss"], abs=1e-5)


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
        assert initialize == [{"local_device_ids": None}]
    with joined("127.0.0.1:8476", 2, 1, False):
        assert initialize[1]["cluster_detection_method"] == "deactivate"
        assert initialize[1]["coordinator_bind_address"] == "127.0.0.1:8476"


def in_slurm(tasks, node, rank, **others):
    place = {"STEP_TASKS_PER_NODE": tasks, "NODEID": node, "LOCALID": rank, **others}
    return {f"SLURM_{name}": str(value) for name, value in place.items()}


@pytest.mark.parametrize(
    ("variables", "visible", "used"),
    [
        (in_slurm("1(x4)", 3, 0), 8, range(8)),
        (in_slurm("8(x2)", 1, 5), 8, [5]),
        (in_slurm("4(x2),2", 2, 1), 8, [4, 5, 6, 7]),
        (in_slurm("2", 0, 1, GPUS_PER_TASK=4), 4, range(4)),
        (in_slurm("8", 0, 5), 1, [0]),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, 4, [2, 3]),
    ],
)
def test_the_processes_of_a_node_share_all_its_gpus(
    initialize, monkeypatch, variables, visible, used
):
    names = ",".join(f"GPU-{number}" for number in range(visible))
    for name, value in (variables | {"CUDA_VISIBLE_DEVICES": names}).items():
        monkeypatch.setenv(name, value)
    distributed.discover()
    chosen = initialize[0]["local_device_ids"]
    assert chosen is not None and (chosen or list(range(visible))) == list(used)
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "0")
    distributed.discover()
    assert initialize[1]["local_device_ids"] is None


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


def test_finding_no_cluster_is_explained(monkeypatch):
    def initialize(**settings):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(UserError, match=r"--distributed.*--coordinator"):
        distributed.discover()


def test_a_port_in_use_is_explained(initialize):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="--coordinator: process 0"),
    ):
        distributed.join(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)
