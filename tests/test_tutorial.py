"""docs/extending.md and docs/seams/, as a reader would follow it."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from kimijax import sharding
from kimijax.cli import app
from kimijax.config.base import Component
from kimijax.data import Batch
from kimijax.models import LanguageModel, cache_size
from kimijax.train import load_run_config
from kimijax.train.step import TrainStep

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
PLUGIN, CHECK, STUDY, COMMAND = BLOCKS[:4]
SEAMS = sorted(page.stem for page in ROOT.glob("docs/seams/*.md"))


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


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves a page's plugin and its run.yaml, and runs its check. Its kinds are then forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for family in Component.__subclasses__():
        monkeypatch.setattr(family, "kinds", dict(family.kinds))

    def page(name):
        text = (ROOT / f"docs/seams/{name}.md").read_text("utf-8")
        plugin, check = re.findall(r"(?s)```python\n(.*?)```", text)[:2]
        Path(re.search(r"Save this as `(\w+\.py)`", text)[1]).write_text(plugin)
        Path("run.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", text)[1])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The ")
            exec(check, {})
        return load_run_config("run.yaml", {"model.vocab_size": 260})

    return page


def trace_a_step(config):
    ids = np.zeros((1, 2, 16), np.int32)
    batch = Batch(tokens=ids, targets=ids, segment_ids=ids, positions=ids, weights=1.0 + ids)
    with jax.set_mesh(sharding.single_device()):
        step = TrainStep(config, LanguageModel.outline(config.model))
        return jax.eval_shape(step.jitted, step.abstract_state(), batch, 0.0)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.four_devices] if n == "meshes" else []) for n in SEAMS],
)
def test_a_seams_tutorial_passes_its_check_and_makes_a_training_step(name, follow):
    config = follow(name)
    assert config.model.plugin_parts() or not config.optimizer.is_built_in
    assert config.model.flops_per_token(128) > 0
    assert trace_a_step(config).loss.shape == ()


@pytest.mark.exhaustive
@pytest.mark.four_devices
@pytest.mark.parametrize("name", SEAMS)
def test_a_seams_tutorial_passes_on_meshes_and_learns(name, follow):
    follow(name)
    Path("text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(2000)))
    brief = ["train.steps=20", "train.eval_tokens=512", "train.seq_len=32", "model.layers=2"]
    flags = [word for setting in [*brief, "mesh.data=1"] for word in ("--set", setting)]
    done = CliRunner().invoke(
        app, ["train", "run.yaml", *flags, "--data", "text.txt", "--out", "r"]
    )
    assert done.exit_code == 0, done.output
    assert json.loads(Path("r/run.json").read_text())["bits_per_byte"] < 7.8
    page = (ROOT / f"docs/seams/{name}.md").read_text("utf-8")
    for metric in re.findall(r"`((?:by_layer|ffn|loss)/[\w/]+)`", page):
        assert f'"{metric}"' in Path("r/metrics.jsonl").read_text()
