"""The command line with real trainers, on the smallest models that will do."""

import csv
import json
import signal
import subprocess
import sys
import time

import filelock
import pytest

from kimijax.train import RunFolder, train

LADDER = [sys.executable, "-m", "kimijax", "ladder"]


def table(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.exhaustive
def test_the_smoke_preset_runs_from_an_empty_folder(tmp_path):
    done = subprocess.run(
        [*LADDER, "smoke", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    verdict = json.loads(done.stdout)
    gain = verdict["verdicts"]["kimi"]
    assert verdict["complete"]
    assert "mla_adamw" in (tmp_path / "runs/smoke/report.html").read_text()
    assert gain["low"] < gain["multiplier"] < gain["high"]
    for row in table(tmp_path / "runs/smoke"):
        record = RunFolder(tmp_path / "runs/smoke" / row["run"]).record()
        assert float(row["bits_per_byte"]) == record.bits_per_byte < 8
        assert float(row["flops"]) == pytest.approx(record.flops)


@pytest.mark.slow
def test_a_stopped_and_killed_trunk_ends_as_a_plain_run_does(study_file, tmp_path):
    out = tmp_path / "out"
    settings = ["arms.muon=false", "rungs=[16]", "tokens_per_param=[2, 4]", "workers=1"]
    command = [*LADDER, study_file, "--out", out, *(f"--set={setting}" for setting in settings)]

    def steps_logged():
        return sum(len(RunFolder(path.parent).metrics()) for path in out.glob("runs/*/run.json"))

    for stop, code in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        before = steps_logged()
        with subprocess.Popen(command) as ladder:
            while steps_logged() <= before:
                assert ladder.poll() is None
                time.sleep(0.01)
            ladder.send_signal(stop)
        assert ladder.returncode == code
        for lock in out.glob("runs/*/.lock"):
            with filelock.FileLock(lock, timeout=60):  # no trainer is left holding it
                assert RunFolder(lock.parent).record().status == "running"

    subprocess.run(command, check=True)
    branch = RunFolder(out / table(out)[1]["run"])
    assert branch.config().train.fork.step > 0
    plain = train(branch.config().override({"train.fork": None}), tmp_path / "plain")
    assert float(table(out)[1]["loss"]) == plain.loss


@pytest.mark.slow
def test_a_failed_run_is_named_and_the_exit_code_says_so(study_file, tmp_path):
    settings = ["rungs=[16]", "train.steps=3", "arms.muon.init=nowhere"]
    command = [*LADDER, study_file, "--out", tmp_path, *(f"--set={each}" for each in settings)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "nowhere" in done.stdout
    assert "Traceback" not in done.stderr
    assert [row["status"] for row in table(tmp_path)] == ["finished", "failed"]
