import csv

import pytest

from kimijax.config.loading import to_yaml
from kimijax.data import open_corpus
from kimijax.launch import trainer
from kimijax.launch.base import Launcher
from kimijax.launch.slurm.queue import Queue
from kimijax.report import build_report
from kimijax.storage.files import to_json
from kimijax.sweeps import load_study, plan_study, run_study
from kimijax.train import RunFolder, RunRecord, load_run_config

STUDY = {
    "base": {"extends": "tiny", "data.task": "stack", "model.layers": 1},
    "arms": {"attention": {"model.pattern": ["gqa"]}, "kda": {}},
    "rungs": [16, 32, 64],
    "seeds": 2,
}


class FakeLauncher(Launcher):
    """Trains nothing. KDA is always right, and attention's accuracy follows width and seed."""

    workers, speed = 100, 1e9

    def start(self, ready, most):
        for path in ready:
            config, folder = load_run_config(trainer.config_file(path)), RunFolder(path)
            accuracy = (
                1
                if "kda" in config.model.pattern
                else (config.model.width + 10 * config.seed) / 100
            )
            scores = {"loss": 1.0 - accuracy, "bits_per_byte": 1.0 - accuracy, "accuracy": accuracy}
            fingerprint = open_corpus(config.data).fingerprint
            folder.write_record(
                RunRecord("finished", 1, 1, 1.0, data_fingerprint=fingerprint, **scores)
            )
            rows = [{"step": 5, "eval_accuracy": 0.0}, {"step": 9, "eval_accuracy": accuracy}]
            folder.metrics_file.write_text("".join(to_json(row) + "\n" for row in rows))
            yield path, self

    def poll(self):
        return ""

    def close(self): ...


def test_a_study_on_a_task_shows_accuracy_everywhere(tmp_path, drawn, html):
    (tmp_path / "study.yaml").write_text(to_yaml(STUDY))
    study, out = load_study(tmp_path / "study.yaml"), tmp_path / "out"
    assert "all generated" in plan_study(study, out).summary()
    summary = run_study(study, out, FakeLauncher(Queue(out))).summary()
    assert "0.2100  0.3700  0.6900" in summary.partition("held-out accuracy")[2]
    with (out / "results.csv").open(newline="") as file:
        accuracies = [float(row["accuracy"]) for row in csv.DictReader(file)]
    assert sorted(accuracies) == [0.16, 0.26, 0.32, 0.42, 0.64, 0.74, *[1] * 6]

    build_report(out)
    assert "attention 32x1 2 37.0% 32.0% 42.0%" in html(out / "report.html").text
    assert [list(line.get_ydata()) for line in drawn["accuracy"].lines] == [[0, 0.64], [0, 1]]
    assert drawn["accuracy_by_size"].lines[0].get_ydata() == pytest.approx([0.21, 0.37, 0.69])
