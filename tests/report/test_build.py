"""Folders in every state: under way, damaged, in use, or someone else's."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.report import build_report, write_report
from kimijax.storage.files import exclusive


def last_run(study):
    return study / json.loads((study / "study.json").read_text())["runs"][-1]["folder"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(copy):
    return last_run(copy)


@pytest.fixture
def running(copy, run, edit):
    """The study's last run is half done, and in the middle of writing a row."""
    edit(copy / "study.json", lambda study: study["runs"][-1].update(status="waiting", loss=None))
    edit(run / "run.json", lambda record: record.update(status="running", step=0, loss=None))
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)[:100]
    (run / "metrics.jsonl").write_text("".join(lines) + '{"step": 99')
    return json.loads(lines[-1])


def test_progress_shows_while_a_study_runs_and_disturbs_nothing(copy, run, running, drawn, html):
    with exclusive(copy), exclusive(run):
        before = snapshot(copy)
        report = build_report(copy)
        assert before.items() <= snapshot(copy).items()
    [active] = report.progress.running
    assert (active.step, active.loss) == (running["step"], running["loss"])
    tokens = json.loads((run / "run.json").read_text())["tokens"]
    assert active.seconds_left == pytest.approx(tokens / 2 / 6000, rel=0.05)
    assert report.headline.startswith("Provisional")
    for shown in (report.summary(), html(report.path).text):
        assert f"step {active.step:,} of {active.steps:,}" in shown
        assert "1 running" in shown and "silent" not in shown


def test_a_run_that_has_gone_silent_is_pointed_out(run, running, drawn):
    for name in ("run.json", "metrics.jsonl"):
        os.utime(run / name, (0, 0))
    [active] = (report := build_report(run)).progress.running
    assert active.seconds_silent > 1e9 and "days" in report.summary()


def test_a_study_with_no_verdict_yet_shows_its_finished_runs(copy, running, drawn):
    (copy / "verdict.json").unlink()
    report = build_report(copy)
    assert report.progress.under_way and "plain" not in report.headline
    assert len(drawn["loss_vs_compute"].lines) == 2


def test_a_run_that_has_only_just_started(run, running, drawn, html):
    for name in ("metrics.jsonl", "diagnostics.json", "config.yaml"):
        (run / name).unlink()
    report = build_report(run)
    assert report.progress.running[0].step == 0 and " 0 " in report.headline
    assert html(report.path).headings == ["Conventions"]


def test_a_runs_page_plots_what_it_logged(run, drawn, html):
    page = html(write_report(run))
    assert page.headings == ["Training", "Diagnostics", "Config", "Conventions"]
    assert f"{json.loads((run / 'run.json').read_text())['loss']:.4f}" in page.texts

    stored = json.loads((run / "diagnostics.json").read_text())
    reads = [*stored["sublayers"], stored["output"]]
    weights = drawn["attnres_map"].images[0].get_array().filled(0)
    np.testing.assert_array_equal(weights, [read["source_weights"] for read in reads])
    after_each_layer = [read["stream_size"] for read in reads[2::2]]
    np.testing.assert_array_equal(drawn["output_size"].lines[0].get_ydata(), after_each_layer)
    loads = np.array([read["expert_load"] for read in reads if "expert_load" in read])
    shares = drawn["expert_map"].images[0].get_array()
    np.testing.assert_allclose(shares, 8 * loads / loads.sum(axis=1, keepdims=True))


def test_a_runs_plugins_are_never_run(run, drawn, tmp_path):
    (run / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = (run / "config.yaml").read_text().replace("plugins: []", "plugins: [code.py]")
    (run / "config.yaml").write_text(config)
    (run / "checksums.json").unlink()
    assert "code.py" in write_report(run).read_text(encoding="utf-8")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_log_costs_only_its_plots(run, drawn, caplog):
    (run / "metrics.jsonl").write_text("not json\n")
    build_report(run)
    assert "attnres_map" in drawn and "loss" not in drawn
    assert "metrics.jsonl, line 1" in caplog.text


def test_bad_folders_are_explained(copy, edit, tmp_path):
    with pytest.raises(UserError, match=r"absent .*study\.json.*run\.json"):
        build_report(tmp_path / "absent")
    edit(copy / "verdict.json", lambda verdict: verdict.update(bands=3))
    with pytest.raises(UserError, match=r"verdict\.json: bands"):
        build_report(copy)
    edit(copy / "study.json", lambda study: study.update(format_version=99))
    with pytest.raises(UserError, match=r"study\.json .* 99"):
        build_report(copy)


@pytest.mark.parametrize("theirs", ["report.html", "report/runs.md", "study.json"])
def test_nothing_but_an_earlier_report_is_replaced(study, tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("mine")
    with pytest.raises(UserError, match="--out"):
        build_report(study, tmp_path)
    assert snapshot(tmp_path) == {tmp_path / theirs: b"mine"}


def test_rebuilding_drops_stale_figures_and_keeps_the_users_files(run, drawn):
    build_report(run)
    assert (run / "report/attnres_map.svg").exists()
    (run / "report/mine.svg").write_text("mine")
    (run / "diagnostics.json").unlink()
    build_report(run)
    assert not (run / "report/attnres_map.svg").exists()
    assert (run / "report/mine.svg").read_text() == "mine"


def test_the_subcommand_writes_to_out_and_prints_json(run, running, drawn, tmp_path):
    before = snapshot(run)
    result = CliRunner().invoke(app, ["report", str(run), "--out", str(tmp_path / "o"), "--json"])
    printed = json.loads(result.stdout)
    assert printed["report"] == str(tmp_path / "o/report.html")
    assert printed["under_way"] and printed["running"][0]["step"] == running["step"]
    assert printed["report"] in result.stderr
    assert snapshot(run) == before


def test_a_search_can_be_watched_before_the_ladder_begins(copy, edit, drawn, html):
    def rewind(study):
        for run in study["runs"]:
            if run["purpose"] != "tuning":
                run.update(status="waiting", folder=None, lr=None, loss=None)

    edit(copy / "study.json", rewind)
    (copy / "verdict.json").unlink()
    assert "seed 0, lr 0.004" in html(build_report(copy).path).text
    assert {"tuning_rung1", "loss_curves"} <= drawn.keys() and "loss_vs_compute" not in drawn


def test_files_resaved_on_windows_give_the_same_report(copy, drawn):
    def tables():
        return [file.read_bytes() for file in build_report(copy).files]

    before = tables()
    for file in [*copy.rglob("*.json"), *copy.rglob("*.jsonl")]:
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert tables() == before
