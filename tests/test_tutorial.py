"""docs/extending.md, as a reader would follow it."""

import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.models import LanguageModel, cache_size
from kimijax.train import load_run_config

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
PLUGIN, CHECK, STUDY, COMMAND = BLOCKS[:4]


def test_the_tutorial_shows_the_files_that_ship():
    assert (ROOT / "configs/ideas/sliding_window.py").read_text().endswith(PLUGIN)
    assert (ROOT / "configs/sliding_window.yaml").read_text().replace("ideas/", "").endswith(STUDY)


def test_a_token_reaches_as_far_as_the_window_and_the_flops_say_so():
    settings = {"layers": 1, "vocab_size": 8, "pattern": ["sliding_window"], "residual": "plain"}
    plugins = [str(ROOT / "configs/ideas/sliding_window.py")]
    config = load_run_config("tiny", {"plugins": plugins, "model": settings}).model
    tokens = np.zeros((2, 24), np.int32)
    tokens[1, 2] = 1
    one, other = jax.device_get(LanguageModel.create(config)(tokens).hidden)
    window = config.mixers["sliding_window"]
    reached = np.flatnonzero(np.abs(one - other).max(-1) > 1e-5)
    assert reached.tolist() == list(range(2, 2 + window.window))
    full = config.mixers["gqa"].flops_per_token
    assert window.flops_per_token(64, window.window) == full(64, window.window)
    assert cache_size(config, "float32") == (0, 2 * (window.window - 1) * 64 * 4)
    assert window.flops_per_token(64, 128) < full(64, 128)


@pytest.mark.slow
def test_the_tutorial_runs_outside_the_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sliding_window.py").write_text(PLUGIN)
    (tmp_path / "sliding_window.yaml").write_text(STUDY)
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-W", "error:The mixer", "-c", CHECK], env=env, check=True)

    (tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(2000)))
    brief = ["arms.full=false", "rungs=[32]", "seeds=1", "train.steps=20", "train.eval_tokens=512"]
    brief += ["model.layers=1", "optimizer.kind=adamw"]
    flags = [word for setting in brief for word in ("--set", setting)]
    done = CliRunner().invoke(app, [*shlex.split(COMMAND)[1:], *flags, "--data", "text.txt"])
    assert done.exit_code == 0, done.output
    out = tmp_path / "runs/sliding_window"
    [row] = csv.DictReader((out / "results.csv").read_text().splitlines())
    assert row["arm"] == "window" and float(row["bits_per_byte"]) < 7
    assert "Loss curves" in (out / "report.html").read_text("utf-8")
