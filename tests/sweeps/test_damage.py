"""Damage to a study's files loses nothing, and a study overwrites nothing of the user's."""

import dataclasses
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.sweeps import next_commands, plan_study, run_study
from kimijax.train import RunFolder


def flipped(content):
    at = content.rindex(b"1")
    return content[:at] + b"3" + content[at + 1 :]


DAMAGE = {"emptied": lambda _: b"", "zeroed": lambda old: bytes(len(old)), "flipped": flipped}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_run_fails_alone(lab, damage):
    lab.run(rungs=[16])
    table, file = lab.table(), lab.out / lab.table()[0]["run"] / "run.json"
    left = damage(file.read_bytes())
    for copy in (file, file.parent / "spare/record.json"):
        copy.write_bytes(left)
    assert plan_study(lab.study(rungs=[16, 32]), lab.out).runs_left == 2

    [failure] = lab.run(rungs=[16, 32]).failures
    assert str(file.parent) in failure and ".json" in failure and file.read_bytes() == left
    assert [row["status"] for row in lab.table()] == ["failed", *["finished"] * 3]

    file.parent.rename(lab.out / "aside")
    assert not lab.run(rungs=[16]).failures and lab.table() == table


def test_a_run_on_text_that_changed_is_not_fitted(lab):
    lab.run(rungs=[16])
    run = RunFolder(lab.out / lab.table()[0]["run"])
    run.write_record(dataclasses.replace(run.record(), data_fingerprint="other"))
    [failure] = lab.run(rungs=[16]).failures
    assert str(run.path) in failure and "text" in failure and not lab.table()[0]["loss"]


def test_the_files_of_a_study_are_written_again(lab, caplog):
    verdicts, table = lab.run(hold_out=True).to_raw()["verdicts"], lab.table()
    names = ["study.json", "results.csv", "verdict.json", "predictions.json", "checksums.json"]
    for number, name in enumerate(names, 1):
        (lab.out / name).write_bytes(left := flipped((lab.out / name).read_bytes()))
        caplog.clear()
        outcome = lab.run(hold_out=True).to_raw()
        assert (outcome["verdicts"], lab.table(), lab.started) == (verdicts, table, [])
        [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
        assert str(lab.out / name) in warning
        assert (lab.out / f"earlier/{number}/{name}").read_bytes() == left
    assert [each["blind"] for each in outcome["held_out"]] == [False, False]

    (lab.out / "study.json").unlink()
    assert lab.run(hold_out=True).to_raw()["verdicts"] == verdicts


def test_the_files_for_a_trainer_are_written_again(lab, tmp_path):
    (tmp_path / "plugin.py").write_text("ANSWER = 42\n")
    study = lab.study(rungs=[16], plugins=[str(tmp_path / "plugin.py")])
    next_commands(study, lab.out)
    files = [*lab.out.glob("runs/*.yaml"), *lab.out.glob("plugins/*")]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.write_bytes(b"")
    next_commands(study, lab.out)
    assert len(files) == 3 and [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("name", ["..", ".", "", "a/../..", "a\0", "x" * 300])
def test_a_name_stays_inside_runs(lab, name):
    with pytest.raises(UserError, match=r"name: .*runs/"):
        lab.study(name=name)


@pytest.mark.parametrize("out", [".", "absent/..", "results.csv"])
def test_no_out_reaches_the_files_of_the_user(lab, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    mine = {"results.csv": "a,b\n", "study.json": '{"runs": []}', "config.yaml": "a: 1"}
    for name, text in mine.items():
        Path(name).write_text(text)
    with pytest.raises(UserError, match=r"study.*--out"):
        run_study(lab.study(), Path(out), lab)
    text = lab.study_file.with_name("text.jsonl")
    error = CliRunner().invoke(app, ["train", "tiny", f"--data={text}", f"--out={out}"]).exception
    assert isinstance(error, UserError) and "--out" in str(error)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == mine
