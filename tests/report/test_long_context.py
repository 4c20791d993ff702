import numpy as np
import pytest

from kimijax.export.scoring import in_bands
from kimijax.report import build_report
from kimijax.results.study import score_study
from kimijax.runs.long_context import FILE, ContextScores, Recall
from kimijax.train import RunFolder

SIZES = {"trained_length": 64, "cache_bytes_per_token": 1280, "cache_bytes_fixed": 0}


def by_position(run):
    """The loss is the seed, plus 2 beyond the trained length."""
    losses = RunFolder(run).config().seed + 2.0 * (np.arange(256) >= 64)
    return ContextScores(**SIZES, by_position=in_bands(np.tile(losses, (3, 1))))


def recall(run):
    right = [[1, 1], [0, RunFolder(run).config().seed]]
    found = Recall(lengths=[128, 256], depths=[0, 1], trials=1, accuracy=right, loss=right)
    return ContextScores(**SIZES, recall={"needle": found})


def test_a_study_shows_each_arms_top_runs_with_their_cache(copy, drawn, html, odd_name):
    scored = score_study(copy, by_position)
    assert [RunFolder(copy / run).config().model.width for run in scored] == [96] * 4
    score_study(copy, recall)
    page = html(build_report(copy).path)
    assert "Long context" in page.headings
    assert {"needle_by_length", "needle_map_arm1", "needle_map_arm2"} < drawn.keys()
    curve = drawn["loss_by_position"].lines[0].get_ydata()
    assert (curve[0], curve[-1]) == (pytest.approx(0.5), pytest.approx(2.5))
    assert page.texts.count(odd_name) >= 2
    table = (copy / "report/long_context.md").read_text()
    assert "| plain | 64 | 1,280 | 0 |" in table and "| 0.500 ± 0.707 | 2.500 ± 0.707 |" in table
    assert "| plain | Needle recall | 100% | 25% |" in (copy / "report/recall.md").read_text()

    run = copy / next(iter(scored))
    assert "Long context" in html(build_report(run).path).headings
    (run / FILE).write_text('{"format_version": 1}')
    assert "Long context" not in html(build_report(run).path).headings
