import csv
import json
import re
import shutil
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest

from kimijax.report import build_report
from tests.report.simulate import KIMI, simulate


def verdict_of(study):
    return json.loads((study / "verdict.json").read_text())


def test_the_page_opens_with_the_verdict_and_its_qualifications(study, report, html, odd_name):
    found = verdict_of(study)
    verdict = found["verdicts"][odd_name]
    opening = html(report.path).text.partition("Loss against compute")[0]
    assert report.headline.startswith(verdict["sentence"].partition(":")[0])
    assert verdict["outcome"] == "better" and report.headline in opening
    for gain in (verdict, verdict["wall_time"]):
        assert f"{gain['multiplier']:.2f}" in opening
        assert f"{gain['low']:.2f} to {gain['high']:.2f}" in opening
    assert found["held_out"] and found["fairness"]["findings"]
    assert all(check["sentence"] in opening for check in found["held_out"])
    assert all(flag["message"] in opening for flag in found["fairness"]["findings"])
    assert found["tuning"]["sentence"] in opening


def test_only_sections_with_data_appear(report, html):
    expected = ["Scaling", "Tuning", "Loss curves", "Diagnostics", "Runs", "Conventions"]
    assert html(report.path).headings == expected


def test_the_page_needs_nothing_outside_itself(report, html):
    page = html(report.path)
    links = [
        value
        for _, attributes in page.tags
        for name, value in attributes.items()
        if name.endswith(("href", "src"))
    ]
    links += re.findall(r"url\((.*?)\)", report.path.read_text(encoding="utf-8"))
    assert links
    assert all(link.startswith("data:") or link.removeprefix("#") in page.ids for link in links)
    assert len(page.ids) == len(set(page.ids))


def test_names_and_notes_stay_text(report, html, odd_name):
    page = html(report.path)
    assert "<script>alert(1)</script> & {{ 1 + 1 }}" in page.texts
    assert "script" not in {tag for tag, _ in page.tags}
    for name in ("loss_curves", "max_logit", "multiplier_vs_compute", "tuning_rung1"):
        figure = ElementTree.parse(report.path.parent / f"report/{name}.svg")
        assert odd_name in [text.text for text in figure.findall(".//{*}text")]


def test_every_figure_and_table_is_also_a_file(report, html):
    formats = {"figure": ("svg", "pdf"), "table": ("md", "tex")}
    shown = [each.partition("-") for each in html(report.path).ids]
    expected = {f"{name}.{end}" for kind, _, name in shown for end in formats.get(kind, ())}
    assert {file.name for file in report.files} == expected
    assert {"clipped_heads.svg", "attnres_map_arm2.pdf", "expert_map_arm1.svg"} <= expected
    for pdf in (file.read_bytes() for file in report.files if file.suffix == ".pdf"):
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_diverged_and_failed_runs_are_listed_with_reasons(report):
    table = (report.path.parent / "report/left_out.md").read_text()
    assert "| plain at 32x4, seed 0, lr 0.03 | diverged | loss nan" in table
    assert "| plain at 48x4, seed 1 | failed | RuntimeError: out of memory" in table


def test_the_main_chart_draws_the_results_and_the_fitted_laws(copy, drawn, odd_name):
    build_report(copy)
    with (copy / "results.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "finished"]
    lines = iter(drawn["loss_vs_compute"].lines)
    for arm in ("plain", odd_name):
        points, law, band = next(lines), next(lines), verdict_of(copy)["bands"][arm]
        results = [[float(row["flops"]), float(row["loss"])] for row in rows if row["arm"] == arm]
        assert sorted(points.get_xydata().tolist()) == sorted(results)
        np.testing.assert_array_equal(law.get_data(), [band["flops"], band["loss"]])
    [arrow] = [text for text in drawn["loss_vs_compute"].texts if text.arrow_patch]
    multiplier = verdict_of(copy)["verdicts"][odd_name]["multiplier"]
    assert arrow.xyann[0] / arrow.xy[0] == pytest.approx(multiplier)

    colours = {
        name: [line.get_color() for line in drawn[name].lines[:2]]
        for name in ("max_logit", "output_size")
    }
    assert colours["max_logit"] == colours["output_size"]
    assert colours["max_logit"][1] == law.get_color() != colours["max_logit"][0]


def test_matplotlib_settings_neither_leak_in_nor_out(copy, drawn):
    with mpl.rc_context({"text.usetex": True}):
        before = mpl.rcParams.copy()
        build_report(copy)
        assert mpl.rcParams.copy() == before
    assert not drawn["loss_vs_compute"].xaxis.label.get_usetex()


def test_a_study_without_its_run_folders_keeps_its_verdict(copy, drawn, html):
    shutil.rmtree(copy / "runs")
    page = html(build_report(copy).path)
    assert page.headings == ["Scaling", "Tuning", "Runs", "Conventions"]


def test_one_arm_has_no_verdict_and_says_why(tmp_path, drawn, html):
    study = simulate(tmp_path / "one", {"arms": {"only": {}}, "rungs": [32]})
    report = build_report(study)
    assert "only" not in report.headline and report.lead == verdict_of(study)["no_fit"]
    assert verdict_of(study)["no_fit"] in html(report.path).texts
    assert len(drawn["loss_vs_compute"].lines) == 1


def test_a_study_in_which_every_run_failed(tmp_path, drawn, html):
    settings = {"arms": {"a": {}, "b": KIMI}, "rungs": [32, 48]}
    study = simulate(tmp_path / "wreck", settings, lambda _: "failed")
    page = html((report := build_report(study)).path)
    assert page.headings == ["Runs", "Conventions"]
    assert report.progress.runs["failed"] == report.progress.total == 4
    assert report.progress.tally() in page.texts


def test_cannot_tell_comes_with_what_would_settle_it(tmp_path, drawn, html):
    settings = {"arms": {"a": {}, "b": {"seed_offset": 100}}, "rungs": [32, 48, 64]}
    study = simulate(tmp_path / "same", settings)
    report = build_report(study)
    assert verdict_of(study)["verdicts"]["b"]["outcome"] == "cannot tell"
    assert verdict_of(study)["verdicts"]["b"]["sentence"].startswith(report.headline[:-1])
    assert verdict_of(study)["verdicts"]["b"]["extra_runs"]["sentence"] in html(report.path).texts
    assert set(verdict_of(study)["warnings"]) <= set(html(report.path).texts)
    assert any("seed" in warning for warning in verdict_of(study)["warnings"])


@pytest.mark.slow
def test_changes_get_their_shares(tmp_path, html):
    changes = {key.split(".")[1]: {key: value} for key, value in KIMI.items()}
    study = simulate(tmp_path / "changes", {"changes": changes, "rungs": [32, 48, 64]})
    report = build_report(study)
    assert (
        f"{[v['outcome'] for v in verdict_of(study)['verdicts'].values()].count('better')} of 7"
        in report.headline
    )
    assert {"figure-shares", "figure-multipliers"} <= set(html(report.path).ids)
    table = (study / "report/shares.md").read_text(encoding="utf-8")
    assert all(f"{each['share']['value']:.0%} (" in table for each in verdict_of(study)["shares"])


@pytest.mark.slow
def test_isoflop_and_size_and_data_laws_pass_through_their_runs(tmp_path, drawn):
    settings = {
        "arms": {"plain": {}, "kimi": KIMI},
        "rungs": [16, 32, 48, 64, 128],
        "flops": [1e11, 3e11, 1e12, 3e12],
    }
    build_report(simulate(tmp_path / "isoflop", settings))
    assert len(drawn["loss_vs_compute"].lines[0].get_xdata()) == 4
    *profiles, optima = drawn["isoflop_arm2"].lines
    bottoms = [parabola.get_ydata().min() for parabola in profiles[1::2]]
    np.testing.assert_allclose(optima.get_ydata(), bottoms, atol=0.002)
    laws = drawn["size_and_data_arm1"].lines
    for law, runs in zip(laws[::2], laws[1::2], strict=True):
        fitted = np.interp(runs.get_xdata(), *law.get_data())
        np.testing.assert_allclose(fitted, runs.get_ydata(), rtol=0.02)


@pytest.mark.slow
def test_twenty_arms_all_get_a_verdict_on_a_small_page(tmp_path, html):
    arms = {f"decay {n}": {"optimizer.weight_decay": n / 50} for n in range(1, 21)}
    study = simulate(tmp_path / "many", {"arms": arms, "rungs": [32, 48, 64]})
    report = build_report(study)
    assert len((study / "report/verdicts.md").read_text(encoding="utf-8").splitlines()) == 2 + 19
    assert report.path.stat().st_size < 2e6
    assert set(arms) <= set(html(report.path).texts)
