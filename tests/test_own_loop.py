"""docs/own-loop.md, as a reader would follow it, and its loop against the trainer's step."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from typer.testing import CliRunner

from kimijax import params
from kimijax.cli import app
from kimijax.data import Batch
from kimijax.models import LanguageModel, ModelConfig, total_loss, update
from kimijax.optim import muon_clip
from kimijax.train import RunConfig
from kimijax.train.step import TrainStep

PAGE = Path(__file__).parents[1] / "docs/own-loop.md"


@pytest.mark.slow
def test_the_page_runs_and_the_commands_take_its_folder(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("a loop of one's own. " * 200)
    page = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8"))), page)
    assert page["loss"] < 1 and page["losses"][-1] < page["losses"][0] / 2
    assert page["exported"].verification.status == "verified"
    assert list(page["report"].fresh)[:2] == ["layers.1.mixer.a_log", "layers.1.mixer.beta"]

    done = CliRunner().invoke(app, ["eval", "runs/mine", "--data", "text.txt", "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["loss"] < 1.5


@pytest.mark.slow
def test_the_loop_takes_the_trainers_step():
    config = ModelConfig(
        vocab_size=16,
        width=8,
        layers=1,
        pattern=["gqa"],
        mixers={"gqa": {"heads": 2, "head_dim": 4}},
        mlp={"kind": "moe", "experts": 4, "top_k": 2, "hidden": 8, "balance_loss": 0.5},
        loss={"z_loss": 0.1},
        init_std=0.3,
        remat="none",
    )
    tokens, targets = np.random.default_rng(0).integers(0, 16, (2, 2, 8))
    segments = np.array([[1] * 3 + [2] * 5] * 2)
    weights = np.float32(targets > 3)
    model = LanguageModel.create(config)
    before = jax.device_get(params.arrays(model))

    run = RunConfig(model=config, optimizer={"threshold": 0.5}, train={"grad_clip": 0.1})
    with jax.set_mesh(model.final_norm[...].sharding.mesh):
        step = TrainStep(run, model)
        state = step.initial_state(params.arrays(LanguageModel.create(config)))
        batch = Batch(*(x[None] for x in (tokens, targets, segments, segments, weights)))
        expected, metrics = step.jitted(state, batch, np.float32(0.01))

    chain = optax.clip_by_global_norm(0.1), muon_clip(0.01, params.roles(model), threshold=0.5)

    @nnx.jit
    def own_step(model, optimizer):
        grads, stats = nnx.grad(total_loss, has_aux=True)(model, tokens, targets, segments, weights)
        update(model, optimizer, grads, stats)
        return stats["loss"].value

    loss = own_step(model, nnx.Optimizer(model, optax.chain(*chain), wrt=nnx.Param))
    np.testing.assert_allclose(loss, metrics.loss, rtol=1e-6)
    for path, weight in params.arrays(model).items():
        assert not np.array_equal(weight, before[path]), path
        np.testing.assert_allclose(weight, expected.weights[path], atol=1e-5, err_msg=path)
