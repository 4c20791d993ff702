"""A run on a synthetic task, from its training to its report."""

import json
import math

import numpy as np
import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.data import open_corpus
from kimijax.export import score_model
from kimijax.report import build_report
from kimijax.train import RunFolder, load_run_config, train

pytestmark = pytest.mark.slow

SETTINGS = {
    "model": {"width": 32, "layers": 1, "pattern": ["gqa"], "moe": None, "residual": "plain"},
    "optimizer": {"kind": "adamw", "lr": 0.01},
    "data.task": {"kind": "recall", "symbols": 8, "keys": 16, "pairs": 1},
    "train": {"steps": 100, "batch_size": 16, "seq_len": 16, "eval_tokens": 640, "eval_every": 50},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("task"))
    train(load_run_config("tiny", SETTINGS), folder.path)
    return folder


def test_one_layer_learns_to_recall_one_pair(run):
    logged = {row["step"]: row["eval_accuracy"] for row in run.metrics() if "eval_loss" in row}
    assert logged.keys() == {50, 100}
    assert 0.9 < logged[100] == run.record().accuracy <= 1
    assert run.record().bits_per_byte == pytest.approx(run.record().loss / math.log(2))


def test_accuracy_is_the_share_of_scored_targets_with_the_largest_logit(run, tmp_path):
    """With two pairs a row, the model is right only some of the time."""
    harder = {"data.task.pairs": 2, "init": str(run.path), "train.steps": 1, "optimizer.lr": 1e-6}
    config = load_run_config("tiny", SETTINGS).override(harder)
    record = train(config, tmp_path)
    [batch] = open_corpus(config.data).eval_batches(batch_size=40, seq_len=16, max_tokens=640)
    choices = np.argmax(np.asarray(RunFolder(tmp_path).model()(batch.tokens).logits), -1)
    expected = np.mean((choices == batch.targets)[batch.weights > 0])
    assert 0 < expected < 1
    assert record.accuracy == pytest.approx(expected)
    assert score_model(tmp_path).accuracy == pytest.approx(expected)


def test_eval_and_the_report_show_the_accuracy(run, tmp_path):
    result = CliRunner().invoke(app, ["eval", str(run.path), "--json"])
    scores, record = json.loads(result.stdout), run.record()
    assert scores["accuracy"] == record.accuracy
    assert scores["bits_per_byte"] == pytest.approx(record.bits_per_byte, rel=1e-3)
    build_report(run.path, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Accuracy in the course of training" in page and f"{record.accuracy:.1%}" in page
