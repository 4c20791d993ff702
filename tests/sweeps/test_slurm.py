"""Studies on a make-believe Slurm. test_real_slurm.py has the real one."""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
from submitit.core.utils import DelayedSubmission

from kimijax.errors import UserError
from kimijax.launch.slurm import queue
from kimijax.results.study import Progress, read_study
from kimijax.storage.integrity import read_record, write_record
from kimijax.sweeps import load_study, next_commands, plan_study, run_study
from kimijax.sweeps.grid import Design

CLUSTERS = Path(__file__).parents[2] / "configs/clusters"
SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
[ -e full ] && { echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
id=$(($(ls scripts | wc -l) + 1))
cp "$1" "scripts/$id"
echo "Submitted batch job $id"
"""


class Slurm:
    """Each look at the queue gives every job that has not ended the state that `fate` returns."""

    def __init__(self, lab, home):
        self.lab, self.home = lab, home
        self.states, self.trained = {}, []
        self.fate = self.train
        self.refusal = self.outage = ""

    def run(self, **overrides):
        settings = {"rungs": [16, 32], "launch.kind": "slurm", **overrides}
        study, out = self.lab.study(**settings), self.lab.out
        launcher = Design(study, out).launcher(out, self.lab.clock)
        launcher.poll_seconds = 10
        return run_study(study, out, launcher)

    def run_until_ctrl_c(self, **overrides):
        def press(job):
            self.fate = lambda job: "PENDING"
            raise KeyboardInterrupt

        self.fate = press
        with pytest.raises(KeyboardInterrupt):
            self.run(**overrides)

    def train(self, job):
        task = DelayedSubmission.load(self.lab.out / "slurm" / f"{job}_submitted.pkl").function
        self.trained.append(task.args[0].name)
        return "FAILED" if self.lab.train(task.args[0]) else "COMPLETED"

    def arrays(self):
        """The options of each submission, by job id."""
        scripts = sorted((self.home / "scripts").iterdir(), key=lambda path: int(path.name))
        return {
            path.name: dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", path.read_text(), re.M))
            for path in scripts
        }

    def answer(self, command, **_):
        if command[0] == "scontrol":
            self.states[command[-1]] = "PENDING"
        error = self.refusal if command[0] == "sbatch" else self.outage
        lines = self.listing() if command[0] == "squeue" and not error else []
        return subprocess.CompletedProcess(command, bool(error), "".join(lines), error)

    def listing(self):
        for array, options in self.arrays().items():
            last = re.match(r"0-(\d+)", options.get("array", ""))
            for index in range(int(last[1]) + 1) if last else ["N/A"]:
                job = f"{array}_{index}" if last else array
                if self.states.get(job, "PENDING") in ("PENDING", "RUNNING", "COMPLETING"):
                    self.states[job] = self.fate(job)
                if self.states[job] != queue.FORGOTTEN:
                    yield f"{options['job-name']}|{index}|{job}|{self.states[job]}|Priority\n"


@pytest.fixture
def slurm(lab, tmp_path, monkeypatch, caplog):
    home = tmp_path / "bin"
    (home / "scripts").mkdir(parents=True)
    for name in ("sbatch", "squeue", "srun"):
        (home / name).write_text(SBATCH if name == "sbatch" else "#!/bin/sh\nexit 1\n")
        (home / name).chmod(0o755)
    slurm = Slurm(lab, home)
    stand_in = types.SimpleNamespace(run=slurm.answer, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    monkeypatch.setattr(queue, "subprocess", stand_in)
    caplog.set_level(logging.INFO, "kimijax")
    return slurm


def test_each_set_of_resources_is_one_array(slurm, lab):
    large = {"min_params": 20_000, "nodes": 2, "memory_gb": 1.5, "sbatch.exclusive": True}
    launch = {"kind": "slurm", "cpus": 4, "sbatch": {"--mail_type": "END"}, "rungs": [large]}
    assert slurm.run(launch=launch).to_raw()["complete"]
    top, low = slurm.arrays().values()
    shared = {"array": "0-1%2", "gres": "gpu:1", "cpus-per-task": "4", "mail-type": "END"}
    shared |= {"requeue": "", "signal": "USR2@180", "time": "240"}
    assert low.items() >= (shared | {"nodes": "1"}).items() and "exclusive" not in low
    assert top.items() >= (shared | {"nodes": "2", "mem": "1536M", "exclusive": ""}).items()
    assert [name[:2] for name in slurm.trained] == ["32", "32", "16", "16"]


def test_a_study_in_phases_ends_as_it_does_locally(slurm, lab, tmp_path):
    lab.best_rate = lambda kind, params: 0.008
    phases = {"tuning": {"rates": [0.004, 0.008], "rungs": 1}, "tokens_per_param": [20, 40]}
    phases |= {"rungs": [16, 32, 48, 64], "hold_out": True}
    on_slurm = slurm.run(**phases).to_raw()
    table = lab.table()
    assert [check["blind"] for check in on_slurm["held_out"]] == [True] * 4
    assert len(slurm.trained) == len(set(slurm.trained)) == 2 * (3 + 7)

    lab.run(**phases)
    assert not lab.started, "where a study runs is no part of its identity"
    lab.out = tmp_path / "local"
    lab.run(**phases)
    assert lab.table() == table


def test_ctrl_c_leaves_the_jobs_and_the_next_command_adopts_them(slurm, lab, caplog):
    slurm.run_until_ctrl_c()
    assert re.search(r" 4 .* scancel 1\n", caplog.text)
    assert next_commands(lab.study(rungs=[16, 32]), lab.out)[0] == []

    slurm.fate = lambda job: slurm.train(job) if lab.clock.now else "RUNNING"
    assert slurm.run(seeds=2).to_raw()["complete"]
    assert [options["array"] for options in slurm.arrays().values()] == ["0-3%4"] * 2
    assert len(slurm.trained) == len(set(slurm.trained)) == 8


def test_a_local_command_follows_the_jobs_too_even_if_their_ids_were_never_noted(slurm, lab):
    slurm.run_until_ctrl_c()
    note = lab.out / "slurm/jobs.json"
    jobs = json.dumps(read_record(note, version=1))
    write_record(note, json.loads(re.sub(r'"1_\d"', "null", jobs)), version=1)
    slurm.fate = lambda job: slurm.train(job) if lab.clock.now else "PENDING"
    assert lab.run(rungs=[16, 32]).to_raw()["complete"]
    assert not lab.started


def test_jobs_cancelled_a_moment_ago_are_submitted_again(slurm):
    slurm.run_until_ctrl_c(rungs=[16])
    after = {"1_0": iter(["COMPLETING", "CANCELLED"]), "1_1": iter(["CANCELLED"])}
    slurm.fate = lambda job: next(after[job]) if job in after else slurm.train(job)
    assert slurm.run(rungs=[16]).to_raw()["complete"]


def test_workers_limit_the_jobs_in_the_queue(slurm):
    slurm.run_until_ctrl_c(workers=3)
    assert [options["array"] for options in slurm.arrays().values()] == ["0-2%3"]


def test_a_failed_job_gives_its_cause_and_its_log(slurm, lab):
    def fate(job):
        (lab.out / "slurm/1_0_failure.txt").write_text("out of luck (see its.log)")
        (lab.out / "slurm/1_1_0_log.out").write_text("oom-kill event\n")
        (lab.out / "slurm/1_2_0_log.out").write_text("python: not found\n")
        return ["FAILED", "OUT_OF_MEMORY", queue.FORGOTTEN, "CANCELLED"][int(job[-1])]

    slurm.fate, logs = fate, lab.out / "slurm"
    failures = slurm.run().failures
    expected = [
        ["out of luck (see its.log)"],
        ["launch.memory_gb", f"{logs}/1_1_0_log.out"],
        ["python: not found", f"{logs}/1_2_0_log.out"],
        ["cancelled", "1_3"],
    ]
    assert len(failures) == len(expected)
    assert all(any(all(part in each for part in parts) for each in failures) for parts in expected)
    slurm.fate = slurm.train
    assert slurm.run().to_raw()["complete"]


def test_a_job_that_the_first_release_queued_fails_cleanly_and_is_submitted_again(slurm, lab):
    slurm.run_until_ctrl_c(rungs=[16], **{"arms.muon": False})
    [config] = (lab.out / "runs").iterdir()
    (saved := config.with_suffix("") / "checkpoints/7").mkdir(parents=True)
    # This is the start of that release's pickle: the function that its jobs call.
    (lab.out / "slurm/1_submitted.pkl").write_bytes(b"ckimijax.jobs.task\ntrain\n.")

    def run_for_real(job):
        command = [sys.executable, "-m", "submitit.core._submit", lab.out / "slurm"]
        env = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": job}
        with (lab.out / f"slurm/{job}_0_log.out").open("w") as log:
            assert subprocess.run(command, env=env, stdout=log, stderr=log).returncode
        return "FAILED"

    slurm.fate = lambda job: run_for_real(job) if lab.clock.now else "PENDING"
    [failure] = slurm.run(rungs=[16], **{"arms.muon": False}).failures
    assert "kimijax.jobs" in failure and list(saved.parents[1].rglob("*")) == [saved.parent, saved]
    slurm.fate = slurm.train
    assert slurm.run(rungs=[16], **{"arms.muon": False}).to_raw()["complete"]
    assert slurm.trained == [config.stem]


def test_a_job_that_preemption_cancelled_is_requeued(slurm):
    slurm.fate = lambda job: slurm.train(job) if job in slurm.states else "PREEMPTED"
    assert slurm.run(rungs=[16]).to_raw()["complete"]
    assert len(slurm.arrays()) == 1


def test_a_result_may_show_later_than_its_jobs_end(slurm, lab):
    slurm.fate = lambda job: "COMPLETED"
    lab.clock.on_sleep = lambda: slurm.train("1")
    assert slurm.run(rungs=[16], **{"arms.muon": False}).to_raw()["complete"]


def test_an_outage_is_waited_out_but_nothing_is_submitted_blind(slurm, lab, caplog):
    lab.clock.on_sleep = lambda: setattr(slurm, "outage", "")
    slurm.outage = "Unable to contact slurm controller"
    assert slurm.run(rungs=[16]).to_raw()["complete"]
    assert caplog.text.count("Unable to contact") == 1

    slurm.outage = "Unable to contact slurm controller"
    with pytest.raises(UserError, match=slurm.outage):
        slurm.run()
    assert len(slurm.arrays()) == 1


def test_the_report_tells_queued_from_running_and_failed(slurm, lab):
    slurm.run_until_ctrl_c(seeds=2, workers=6)
    states = {"1_0": "RUNNING", "1_1": "TIMEOUT", "1_2": slurm.train("1_2")}
    slurm.fate = lambda job: states.get(job, "PENDING")
    progress = Progress.of_study(read_study(lab.out))
    assert Counter(progress.runs) == Counter(finished=1, failed=1, running=1, queued=3, waiting=2)
    [running], [failure] = progress.running, progress.failures
    assert (running.steps, progress.queued) == (0, {"Priority": 3})
    assert "launch.notice_seconds" in failure and "1_1" in failure
    assert len(progress.lines()) == 4

    slurm.outage = "Unable to contact slurm controller"
    assert Counter(Progress.of_study(read_study(lab.out)).runs) == Counter(finished=1, waiting=7)


def test_a_folders_name_stays_text_in_the_script(slurm, lab):
    lab.out = lab.out.with_name("it's a $(touch x); `study` #1")
    slurm.run(rungs=[16])
    srun = (slurm.home / "scripts/1").read_text().splitlines()[-1]
    assert shlex.split(srun)[-1] == str(lab.out / "slurm")


def test_what_slurm_cannot_run_is_refused_before_anything_is_submitted(slurm, lab, monkeypatch):
    with pytest.raises(UserError, match=r"rung 32x2: .*mesh"):
        slurm.run(**{"launch.rungs": [{"name": "32x2", "nodes": 7}]})
    slurm.refusal = "sbatch: error: invalid partition specified: gpuu"
    with pytest.raises(UserError, match=r"--partition=gpuu .*invalid partition"):
        slurm.run(**{"launch.partition": "gpuu"})
    lab.out = lab.out.with_name("100%j")
    with pytest.raises(UserError, match=r"100%j.*--out"):
        slurm.run()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"`sbatch`.*--cluster"):
        slurm.run()
    assert plan_study(lab.study(launch="slurm"), lab.out).runs_left == 8
    assert not lab.out.exists() and not slurm.arrays()


def test_a_refused_submission_can_be_repeated(slurm):
    (slurm.home / "full").touch()
    with pytest.raises(UserError, match=r"(?s)QOSMaxSubmitJobPerUserLimit.*workers=N"):
        slurm.run(rungs=[16])
    (slurm.home / "full").unlink()
    assert slurm.run(rungs=[16]).to_raw()["complete"]


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"kind": "slrum"}, "'slurm'"),
        ({"rungs": [{"gpus": 2}]}, "rungs.0: .*`min_params`"),
        ({"rungs": [{"name": 64, "gpu": 2}]}, "rungs.0: gpu: .*'gpus'"),
        ({"tasks_per_node": 2}, "`gpus`.*`tasks_per_node`"),
        ({"minutes": 4}, "`minutes`.*`notice_seconds`"),
        ({"sbatch": {"job_name": "mine"}}, "--job-name"),
        ({"sbatch": {"ntasks-per-node": 2}}, "launch.tasks_per_node"),
        ({"sbatch": {"comment": "a\nb"}}, "sbatch: comment"),
    ],
)
def test_a_mistaken_launch_section_is_explained(lab, launch, message):
    with pytest.raises(UserError, match=message):
        lab.study(launch={"kind": "slurm", **launch})


def test_a_cluster_file_replaces_the_studys_launch_and_yields_to_overrides(lab):
    overrides = {"launch.rungs.0.min_params": 20_000, "launch.partition": "a100"}
    study = load_study(lab.study_file, overrides, CLUSTERS / "slurm.yaml")
    sizes = {point.rung: point.params for point in Design(study).points.values()}
    by_rung = study.launch.by_rung(sizes)
    assert [(each.gpus, each.partition) for each in by_rung.values()] == [
        (gpus, "a100") for gpus in (1, 8, 8, 8)
    ]
    with pytest.raises(UserError, match="arms: "):
        load_study(lab.study_file, {}, lab.study_file)
    with pytest.raises(UserError, match="--cluster slurm"):
        load_study(lab.study_file, {}, "slurm")
