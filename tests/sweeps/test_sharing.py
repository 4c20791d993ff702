"""Which trainer, and which GPU, a run gets. The trainers are stand-ins that end when told to."""

import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from kimijax.launch import local, trainer
from kimijax.launch.base import Request
from kimijax.launch.machine import Host
from kimijax.launch.slurm.queue import Queue
from kimijax.sweeps import run_study
from kimijax.train import RunFolder, train
from tests.sweeps.test_launch import is_alive, until

STAND_IN = """
import itertools, json, os, pathlib, signal, sys, time
from kimijax.launch.trainer import runs_handed_over

signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
options = dict(zip(sys.argv[2::2], sys.argv[3::2]))
for run in itertools.chain([sys.argv[1]], runs_handed_over(int(options["--channel"]))):
    env = [os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")]
    print(json.dumps([os.getpid(), *env, options.get("--turns")]), flush=True)
    while not (end := pathlib.Path(run).with_suffix(".end")).exists():
        time.sleep(0.01)
    end.unlink()
"""
GB = 1e9


class Seen(NamedTuple):
    pid: int
    gpus: str | None
    preallocates: str | None
    turns: str | None


def gpus(count, host_memory=1000 * GB):
    return Host("gpu", count, "NVIDIA H100 80GB HBM3", 60 * GB, host_memory)


class Node:
    """A launcher, driven as the scheduler does. A run's shape is the letter in its name."""

    def __init__(self, folder, workers):
        self.launcher = local.LocalLauncher(Queue(folder), {"rung": None}, workers)
        self.folder, self.jobs = folder, {}
        self.gigabytes, self.seconds, self.with_plugins = {}, {}, ""

    def request(self, shape):
        size = self.gigabytes.get(shape, 1) * GB
        return Request("rung", 1, shape, shape in self.with_plugins, lambda machine: size)

    def start(self, names):
        ready = {self.folder / name: self.request(name[0]) for name in names.split()}
        launcher = self.launcher
        launcher.expect({run: self.seconds.get(run.name, 5) for run in [*ready, *self.jobs]})
        for run in ready:
            trainer.log_file(run).write_text("")
        started = dict(launcher.start(ready, launcher.workers + launcher.ahead - len(self.jobs)))
        self.jobs |= started
        return {run.name: Seen(*json.loads(until(log_of(run)))) for run in started}

    def finish(self, *names):
        for name in names:
            (self.folder / f"{name}.end").touch()
            self.collect(name)

    def collect(self, name):
        until((job := self.jobs.pop(self.folder / name)).poll)
        job.close()

    def fail(self, name, pid, number=signal.SIGKILL):
        os.kill(pid, number)
        self.collect(name)
        return self.launcher.retries(self.folder / name)

    def close(self):
        for job in self.jobs.values():
            job.interrupt()
            job.close()
        self.launcher.close()


def log_of(run):
    return lambda: (text := trainer.log_file(run).read_text()).endswith("\n") and text


@pytest.fixture
def on(monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "command", lambda run: [sys.executable, "-c", STAND_IN, str(run)])
    monkeypatch.setattr(local, "usable_cores", lambda: list(range(64)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    nodes = []

    def node(machine, workers=None):
        monkeypatch.setattr(local, "this_machine", lambda: machine)
        nodes.append(Node(tmp_path, workers))
        return nodes[-1]

    yield node
    for each in nodes:
        each.close()


def test_small_runs_fill_empty_gpus_first_and_then_share_them(on):
    seen = on(gpus(2)).start("a b c d e f g h i")
    assert "".join(each.gpus for each in seen.values()) == "01010101"
    assert {each.preallocates for each in seen.values()} == {"false"}
    assert len({(each.gpus, each.turns) for each in seen.values()}) == 2
    assert seen["a"].turns != seen["b"].turns


def test_a_run_joins_only_when_the_gpu_will_soon_be_free(on):
    node = on(gpus(1))
    node.seconds = {"a": 3600, "b": 600}
    assert list(node.start("a b c")) == ["a"]
    node.seconds["a"] = 60
    assert list(node.start("b c")) == ["b"]


def test_a_long_run_waits_for_a_gpu_of_its_own(on):
    node = on(gpus(1))
    node.seconds = {"b": 3600}
    assert list(node.start("a b")) == ["a"]
    node.finish("a")
    assert list(node.start("b")) == ["b"]


def test_a_trainer_dies_with_its_guard(on):
    node = on(gpus(1))
    pid = node.start("a")["a"].pid
    node.fail("a", os.getpgid(pid))
    until(lambda: not is_alive(pid))


def test_runs_share_only_while_twice_their_estimates_fit(on):
    node = on(gpus(1))
    node.gigabytes = {"a": 15, "b": 10, "c": 10, "z": 40}
    assert list(node.start("a b c")) == ["a", "b"]
    node.finish("b")
    assert node.start("z d") == {}, "small runs must not keep a large one waiting"
    node.finish("a")
    [large] = node.start("z d").values()
    assert (large.preallocates, large.turns) == (None, None)


@pytest.mark.parametrize(("machine", "workers"), [(gpus(1), 1), (gpus(1, 10 * GB), None)])
def test_stated_workers_or_a_small_host_turn_sharing_off(on, machine, workers):
    [alone] = on(machine, workers).start("a b").values()
    assert (alone.preallocates, alone.turns) == (None, None)


def test_runs_of_one_shape_follow_each_other_in_one_trainer(on):
    node = on(gpus(1))
    first = node.start("a1 a2 b1 b2")
    assert list(first) == ["a1", "b1"]
    node.finish("b1")
    assert node.start("a2 b2") == {"b2": first["b1"]}
    node.finish("a1", "b2")
    assert node.start("a2") == {"a2": first["a1"]}
    assert not is_alive(first["b1"].pid)


def test_long_runs_of_one_shape_keep_their_place_in_the_queue(on):
    node = on(gpus(2))
    node.seconds = {"a1": 3600, "a2": 3600}
    assert list(node.start("a1 a2 b")) == ["a1", "a2"]


def test_without_gpus_a_trainer_takes_any_shape_unless_there_are_plugins(on):
    node = on(Host("tpu", 4))
    node.with_plugins = "p"
    pids = []
    for name in ("a", "b", "p1", "p2", "c"):
        pids.append(node.start(name)[name].pid)
        assert sum(map(is_alive, set(pids))) == 1, "a TPU takes one process at a time"
        node.finish(name)
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 2, 4]


def test_a_run_that_fails_in_company_is_tried_once_more_alone(on):
    node = on(gpus(1))
    seen = node.start("a b")
    assert node.fail("a", seen["a"].pid)
    assert node.start("a") == {}
    assert node.jobs[node.folder / "b"].poll() is None
    node.finish("b")
    [again] = node.start("a c").values()
    assert (again.preallocates, again.turns) == (None, None)
    assert not node.fail("a", again.pid)


def test_a_run_that_was_asked_to_stop_is_not_started_again(on):
    node = on(gpus(1))
    assert not node.fail("a", node.start("a")["a"].pid, signal.SIGTERM)


def test_the_scheduler_tries_a_run_again_if_its_launcher_says_so(lab):
    lab.fate = lambda config: "error" if len(lab.started) == 1 else None
    lab.retries = lambda run: True
    assert lab.run(**{"rungs": [16], "arms.muon": False}).to_raw()["complete"]
    assert len(lab.started) == 2


def test_the_scheduler_offers_runs_again_while_others_train(lab):
    offers, start = [], lab.start

    def start_slowly(ready, most):
        offers.append((lab.clock.now, len(ready), most))
        for run, job in start(ready, 0 if lab.running else 1):
            job.poll = lambda poll=job.poll: poll() if lab.clock.now > 50 else None
            yield run, job

    lab.workers, lab.ahead, lab.start = 1, 2, start_slowly
    lab.run(rungs=[16])
    assert offers[:3] == [(0, 2, 3), (20, 1, 2), (40, 1, 2)]


@pytest.mark.slow
def test_real_trainers_share_a_gpu_and_end_as_they_do_alone(lab, monkeypatch, tmp_path):
    """The launcher believes in a GPU, and the trainers take their turns on the CPU."""
    monkeypatch.setattr(local, "this_machine", lambda: gpus(1))
    monkeypatch.setattr(local, "usable_cores", lambda: list(range(64)))
    settings = {"rungs": [16], "seeds": 2, "train.steps": 5}
    assert run_study(lab.study(**settings), lab.out).to_raw()["complete"]
    logs = {row["run"]: (lab.out / f"{row['run']}.log").read_text() for row in lab.table()}
    assert all("shared GPU" in log and f"{run}: finished" in log for run, log in logs.items())
    assert ["Compiling" in log for log in logs.values()] == [True, False, True, False]
    last = RunFolder(lab.out / lab.table()[-1]["run"])
    assert train(last.config(), tmp_path / "alone").loss == last.record().loss


@pytest.mark.slow
def test_sizing_a_run_starts_no_device_in_the_studys_process():
    """JAX is told of a platform that does not exist, so starting a back end is an error."""
    script = (
        "from kimijax.plan.mesh_search import memory_on_a_gpu, stages_of\n"
        "from kimijax.runs.config import load_run_config\n"
        "[stage] = stages_of(load_run_config('tiny'))\n"
        "print(memory_on_a_gpu(stage, 'NVIDIA H100 80GB HBM3', 60e9))"
    )
    script = f"import jax; jax.config.update('jax_platforms', 'absent')\n{script}"
    assert 1e6 < float(subprocess.check_output([sys.executable, "-c", script])) < GB
