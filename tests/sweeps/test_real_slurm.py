"""A study on a real one-node Slurm, which needs root and these Debian packages:

apt-get install slurmctld slurmd slurm-client munge iproute2
"""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from kimijax.config.loading import to_yaml
from kimijax.train import RunFolder, train

PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"]
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
KIMIJAX = [sys.executable, "-m", "kimijax"]


def until(condition, process):
    """Wait for something that a running process should bring about."""
    deadline = time.monotonic() + 900
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return found


def obstacle():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        return f"needs {', '.join(missing)}"
    if subprocess.run([*UNSHARE, "true"]).returncode:
        return "needs the right to make namespaces"
    return None


class Cluster:
    """Runs commands as on its login node."""

    def __init__(self, pid, home):
        self.enter = ["nsenter", f"--target={pid}", "--net", "--uts"]
        self.enter += ["env", f"SLURM_CONF={home}/slurm.conf"]
        self.started = []

    def start(self, *command, **options):
        self.started.append(subprocess.Popen([*self.enter, *command], text=True, **options))
        return self.started[-1]

    def __call__(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True)


@pytest.fixture
def cluster():
    if reason := obstacle():
        (pytest.fail if os.environ.get("KIMIJAX_CI") == "1" else pytest.skip)(reason)
    script = Path(__file__).with_name("slurm_node.sh")
    # A socket's path has to be short, and pytest's folders are not.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        subprocess.Popen([*UNSHARE, "bash", script, home]) as daemons,
    ):
        cluster = Cluster(daemons.pid, home)
        try:
            until(Path(home, "ready").exists, daemons)
            yield cluster
        finally:
            for process in (*cluster.started, daemons):
                process.kill()
                process.wait()


@pytest.mark.slow
def test_a_job_of_two_tasks_trains_a_run(cluster, study_file, tmp_path):
    settings = ["arms.muon=false", "rungs=[16]", "model.layers=1", "train.steps=3"]
    settings += ["train.eval_tokens=64", "launch={kind: slurm, gpus: 0, tasks_per_node: 2}"]
    options = [f"--set={setting}" for setting in settings]
    printed = cluster(*KIMIJAX, "ladder", study_file, "--out", tmp_path, "--json", *options)
    [record] = (RunFolder(file.parent).record() for file in tmp_path.glob("runs/*/run.json"))
    assert json.loads(printed)["complete"]
    assert (record.status, record.device) == ("finished", "2 x cpu")


@pytest.mark.exhaustive
def test_preemption_a_time_limit_and_two_tasks_change_no_result(cluster, study_file, tmp_path):
    steps, tokens_per_step = 2000, 2 * 16
    study = {
        "extends": str(study_file),
        "arms.muon": False,
        "rungs": [
            {"name": "long", "width": 16, "tokens": steps * tokens_per_step, "seeds": 2},
            {"name": "two tasks", "width": 24, "tokens": 20 * tokens_per_step},
        ],
        "model.layers": 1,
        "train": {"eval_tokens": 256, "eval_every": steps, "checkpoint_every": steps},
    }
    # Each job fills the node, so they run in turn.
    two_tasks = {"name": "two tasks", "tasks_per_node": 2, "cpus": 1}
    launch = {"kind": "slurm", "gpus": 0, "cpus": 2, "rungs": [two_tasks]}
    (tmp_path / "study.yaml").write_text(to_yaml(study))
    (tmp_path / "cluster.yaml").write_text(to_yaml({"launch": launch}))
    out = tmp_path / "it's a $(study) #1"
    command = [*KIMIJAX, "ladder", tmp_path / "study.yaml", "--out", out]
    command += ["--cluster", tmp_path / "cluster.yaml"]

    listing = ["--noheader", "--array", "--partition=main"]

    def freeze_in_mid_run(seed, ladder):
        """Holds a job still, so that it cannot finish before it is told to stop."""
        metrics = f"runs/16x1-seed{seed}-*/metrics.jsonl"
        until(lambda: any(file.stat().st_size for file in out.glob(metrics)), ladder)
        job = cluster("squeue", *listing, "--states=RUNNING", "--format=%i").strip()
        cluster("scancel", "--signal=STOP", job)
        return job

    with (tmp_path / "first.log").open("w") as log:
        ladder = cluster.start(*command, stderr=log)
    preempted = freeze_in_mid_run(0, ladder)
    ladder.send_signal(signal.SIGINT)
    assert ladder.wait() == 130
    assert re.search(r" 3 .* scancel \d", (tmp_path / "first.log").read_text())
    runs = json.loads(cluster(*KIMIJAX, "report", out, "--json"))["runs"]
    assert (runs["running"], runs["queued"]) == (1, 2)

    ladder = cluster.start(*command)
    cluster("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    warned = freeze_in_mid_run(1, ladder)
    for name in ("USR2", "CONT"):  # as Slurm does before a time limit
        cluster("scancel", f"--signal={name}", warned)
    assert ladder.wait(900) == 0

    columns = "--Format=JobArrayID,State,RestartCnt,NumTasks"
    lines = cluster("squeue", *listing, "--states=all", columns).splitlines()
    jobs = {job: rest for job, *rest in map(str.split, lines)}
    assert jobs.pop(preempted) == jobs.pop(warned) == ["COMPLETED", "1", "1"]
    assert list(jobs.values()) == [["COMPLETED", "0", "2"]], "nothing was submitted twice"

    with (out / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3
    for row in rows:
        folder = RunFolder(out / row["run"])
        local = train(folder.config(), tmp_path / "local" / row["run"])
        if row["rung"] == "long":
            assert "Going on from" in (out / f"{row['run']}.log").read_text()
            assert float(row["loss"]) == local.loss
        else:
            assert folder.record().device == "2 x cpu"
            assert float(row["loss"]) == pytest.approx(local.loss, rel=1e-4)
