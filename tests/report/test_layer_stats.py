"""The statistics of a model's own layers, on a run's page and on a study's."""

import json
import math

import numpy as np
import pytest

from kimijax.report import build_report
from kimijax.results.study import read_study
from kimijax.runs.folder import RunFolder
from kimijax.storage.files import to_json


def record(run, values, by_layer=(), reduction="mean"):
    """Give a stored run these stats, which are functions of the step."""
    folder = RunFolder(run)
    rows, diagnostics = folder.metrics(), folder.diagnostics()
    for row in (row for row in rows if "loss" in row):
        row |= {name: value(row["step"]) for name, value in values.items()}
    folder.metrics_file.write_text("".join(to_json(row) + "\n" for row in rows))
    if diagnostics:
        summary = {"reduction": reduction, "value": 0.25, "by_layer": by_layer}
        folder.write_diagnostics(diagnostics | {"stats": dict.fromkeys(values, summary)})


@pytest.fixture
def run(copy):
    return copy / json.loads((copy / "study.json").read_text())["runs"][-1]["folder"]


def test_a_study_draws_a_stat_for_the_arms_that_have_it(copy, odd_name, drawn, html):
    for each in read_study(copy).runs:
        if each.arm == odd_name and each.status == "finished":
            record(copy / each.folder, {"mixer/gate": lambda step: 2 * step}, [None, 3, None, 5])
    page = html(build_report(copy).path)
    assert "Layer statistics" in page.headings
    [line], [profile] = drawn["stat_mixer_gate"].lines, drawn["depth_mixer_gate"].lines
    np.testing.assert_allclose(line.get_ydata(), 2 * line.get_xdata())
    assert profile.get_xydata().tolist() == [[2, 3], [4, 5]]
    start = page.texts.index("mixer/gate")
    assert page.texts[start + 1 : start + 3] == [odd_name, "mean"]


def test_odd_names_stay_text_and_get_files_of_their_own(run, odd_name, drawn, html):
    names = [f"ffn/{odd_name}", "ffn/../x", "ffn/___x", "ffn/___X", "ffn/" + "x" * 500]
    record(run, dict.fromkeys(names, float))
    report = build_report(run)
    assert set(names) <= set(html(report.path).texts)
    figures = [file for file in report.files if file.match("stat_ffn_*.svg")]
    assert len({file.name.lower() for file in figures}) == len(names)
    assert {file.parent for file in figures} == {run / "report"}


def test_a_spike_is_kept_and_a_nan_is_pointed_out(run, drawn, html):
    steps = [row["step"] for row in RunFolder(run).metrics()]
    values = {"mixer/peak": lambda step: 9 * (step == steps[7]), "loss/bad": lambda step: math.nan}
    record(run, values, reduction="max")
    text = html(build_report(run).path).text
    assert drawn["stat_mixer_peak"].lines[0].get_ydata().max() == 9
    assert "stat_loss_bad" not in drawn and "loss/bad, at 200 logged steps from step 1." in text


def test_many_stats_are_listed_even_before_the_first_evaluation(run, drawn, html):
    (run / "diagnostics.json").unlink()
    record(run, values := {f"norm/x{number}": float for number in range(20)})
    assert values.keys() <= set(html(build_report(run).path).texts)
    assert sum(name.startswith("stat_") for name in drawn) == 12


def test_a_plugins_training_loss_is_not_taken_for_cross_entropy(run, drawn, html):
    assert "a plugin's, which" not in html(build_report(run).path).text
    config = (
        (run / "config.yaml").read_text().replace("\nmodel:\n", "\nmodel:\n  loss: {kind: own}\n")
    )
    (run / "config.yaml").write_text(config)
    (run / "checksums.json").unlink()
    assert "a plugin's, which" in html(build_report(run).path).text


def test_layers_may_differ_in_their_number_of_experts(run, drawn, edit):
    edit(run / "diagnostics.json", lambda own: own["sublayers"][1].update(expert_load=[1, 3]))
    build_report(run)
    assert drawn["expert_map"].images[0].get_array()[0, :3].tolist() == [0.5, 1.5, None]
