"""A study carried out by someone else's scheduler, from the commands that it prints."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kimijax.report
from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.sweeps import next_commands


def test_each_round_is_valid_in_any_order_and_the_last_gives_the_verdict(lab, tmp_path):
    phases = {"tuning": {"rates": [0.002, 0.004, 0.008], "rungs": 1}, "tokens_per_param": [20, 40]}
    phases |= {"hold_out": True}
    lab.best_rate = lambda kind, params: 0.004
    lab.run(**phases)
    table, lab.out = lab.table(), tmp_path / "it's a $study"

    rounds = []
    while commands := next_commands(lab.study(**phases), lab.out)[0]:
        rounds.append((len(commands), (lab.out / "predictions.json").exists()))
        for command in reversed(commands):
            *_, verb, config, flag, run = shlex.split(command)
            assert (verb, config, flag) == ("train", f"{run}.yaml", "--out")
            lab.train(Path(run))
    assert rounds == [(6, False), (6, False), (4, False), (2, True), (2, True)]
    assert lab.table() == table and lab.read("verdict.json")["complete"]


def test_standard_output_holds_nothing_but_commands(lab, monkeypatch):
    monkeypatch.setattr(kimijax.report, "write_report", lambda folder: folder / "report.html")
    verb = ["ladder", str(lab.study_file), "--out", str(lab.out), "--set=rungs=[16]", "--commands"]
    commands = CliRunner().invoke(app, verb).stdout.splitlines()
    assert json.loads(CliRunner().invoke(app, [*verb, "--json"]).stdout)["commands"] == commands
    for command in commands:
        lab.train(Path(shlex.split(command)[-1]))
    done = CliRunner().invoke(app, verb)
    assert (len(commands), done.exit_code, done.stdout) == (2, 0, "")
    assert "held-out loss" in done.stderr and "report.html" in done.stderr


def test_an_impossible_mesh_gets_no_commands(lab):
    with pytest.raises(UserError, match="mesh"):
        next_commands(lab.study(**{"mesh.tensor": 7}), lab.out)


@pytest.mark.parametrize("verb", [["ladder", "smoke", "--out"], ["report"]])
def test_a_study_in_a_bucket_is_refused(verb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, [*verb, "gs://bucket/study"]).exception
    assert isinstance(error, UserError) and "gs://bucket/study" in str(error)
    assert not any(tmp_path.iterdir())
