"""One task of a Slurm job, with a shell script for its trainer."""

import signal
import subprocess
import sys

import pytest

from kimijax.launch import trainer
from kimijax.launch.slurm import task
from kimijax.launch.slurm.queue import failure_files

SAVE = 'mkdir -p "$0/checkpoints/7"'


def stopped_by(name, then):
    """A trainer whose task gets a signal, and which does something once it is told to stop."""
    return f"trap '{then}; exit 130' USR2; while kill -{name} $PPID; do sleep 0.05; done"


class Node:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.state, self.requeued = "RUNNING", []

    def ask_slurm(self, *command):
        self.requeued += command[-1:] if command[0] == "scontrol" else ()
        return f"{self.state}\n"

    def run(self, script, gpus=0, **slurm):
        env = {"JOB_ID": 43, "ARRAY_JOB_ID": 41, "ARRAY_TASK_ID": 2, **slurm}
        for key, value in env.items():
            self.monkeypatch.setenv(f"SLURM_{key}", str(value))
        self.monkeypatch.setattr(trainer, "command", lambda run: ["sh", "-c", script, str(run)])
        task.train(self.folder / "run", gpus)


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch)
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SUBMITIT_FOLDER", str(tmp_path))
    monkeypatch.setattr(task, "ask_slurm", node.ask_slurm)
    before = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGTERM, signal.SIGUSR2)}
    yield node
    for number, handler in before.items():
        signal.signal(number, handler)


def test_each_task_learns_its_peers_and_its_gpus(node):
    show = "echo $KIMIJAX_COORDINATOR $KIMIJAX_PROCESS_ID/$KIMIJAX_PROCESSES $JAX_LOCAL_DEVICE_IDS"
    node.run(show, gpus=4, NTASKS=4, PROCID=3, LOCALID=1, JOB_NODELIST="gpu[07-08]")
    assert (node.folder / "run.3.log").read_text() == "gpu07:20043 3/4 4,5,6,7\n"


@pytest.mark.parametrize(
    ("script", "state", "rank", "requeued"),
    [
        pytest.param(stopped_by("USR2", SAVE), "RUNNING", 0, True, id="time limit"),
        pytest.param(stopped_by("TERM", ":"), "RUNNING", 0, True, id="preemption with grace"),
        pytest.param(stopped_by("TERM", SAVE), "COMPLETING", 0, False, id="scancel"),
        pytest.param(stopped_by("USR2", SAVE), "RUNNING", 1, False, id="not the first task"),
        pytest.param(stopped_by("USR2", "exit 0"), "RUNNING", 0, False, id="finished anyway"),
    ],
)
def test_a_stopped_job_requeues_itself_unless_slurm_has_decided(
    node, script, state, rank, requeued
):
    node.state = state
    node.run(script, NTASKS=2, PROCID=rank)
    assert node.requeued == ["41_2"] * requeued
    assert not list(node.folder.glob("*failure*"))


def test_a_time_limit_too_short_for_one_step_does_not_requeue_for_ever(node):
    with pytest.raises(SystemExit, match=r"raise launch\.minutes"):
        node.run(stopped_by("USR2", ":"))
    assert not node.requeued


def test_the_first_task_to_fail_gives_the_cause(node):
    for rank, words in ((1, "out of memory"), (0, "lost a peer")):
        with pytest.raises(SystemExit):
            node.run(f"echo {words} >&2; exit 3", NTASKS=2, PROCID=rank)
    cause = (node.folder / "41_2_failure.txt").read_text()
    assert cause == f"out of memory (exit code 3, see {node.folder}/run.1.log)"


def test_a_job_is_not_requeued_because_one_of_its_tasks_failed(node):
    with pytest.raises(SystemExit):
        node.run("exit 3", NTASKS=2, PROCID=1)
    node.run(stopped_by("TERM", SAVE), NTASKS=2, PROCID=0)
    assert not node.requeued


def test_a_task_leaves_jax_to_its_trainer():
    check = "import sys, kimijax.launch.slurm.task; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_failure_counts_only_for_its_own_attempt(node):
    with pytest.raises(SystemExit):
        node.run("echo a bad node; exit 3")
    node.run(stopped_by("USR2", SAVE), RESTART_COUNT=1)
    assert node.requeued == ["41_2"] and not failure_files(node.folder, "41_2")
    with pytest.raises(SystemExit):
        node.run("echo a full disk; exit 3", RESTART_COUNT=2)
    (failure,) = failure_files(node.folder, "41_2")
    assert failure.read_text().startswith("a full disk")


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("", "no output"),
        ("step 1\n" * 10**5 + "Killed\n", "Killed"),
        ("step 1\nerror: shapes:\n  head\n  norm\nFix it.\n", "error: shapes: head norm Fix it."),
        ("error: of an earlier attempt\nCompiling\nAborted\n", "Aborted"),
    ],
    ids=["empty", "long", "list", "earlier"],
)
def test_a_log_gives_its_tail(log, words, tmp_path):
    (tmp_path / "log").write_text(log)
    assert trainer.log_tail(tmp_path / "log") == words
