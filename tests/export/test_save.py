"""`kimijax.save`: a model from the user's own loop becomes a run folder."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import kimijax
from kimijax import layers, params
from kimijax.config.plugins import load_plugins
from kimijax.errors import UserError
from kimijax.export import export_model, open_model
from kimijax.models import LanguageModel, ModelConfig
from kimijax.train import RunFolder

TOKENS = np.arange(8)[None]
SMALL = ModelConfig(
    vocab_size=257,
    width=16,
    layers=1,
    pattern=["gqa"],
    mixers={"gqa": {"heads": 2, "head_dim": 8}},
    mlp={"hidden": 8},
    init_std=0.3,
)
HEAD = """
from kimijax import layers
{imports}

class {name}Config(layers.LinearHeadConfig):
    kind: str = "{name}"

    def build(self, *sizes):
        return Scaled()


class Scaled(layers.Head):
    def __call__(self, x, matrix):
        return FACTOR * x @ matrix
"""
ELSEWHERE = """
import sys, kimijax, numpy as np
for folder in sys.argv[1:]:
    np.save(folder, kimijax.load(folder, trust_plugins=True)(np.arange(8)[None]).logits)
"""


@pytest.fixture(scope="module")
def model():
    return LanguageModel.create(SMALL, seed=5)


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, params.arrays(one), params.arrays(other))


@pytest.mark.parametrize("form", [jnp.asarray, np.asarray, jnp.bfloat16])
def test_a_saved_model_loads_as_it_was(model, form, tmp_path):
    model = jax.tree.map(form, model)
    out = kimijax.save(model, tmp_path / "model", tokenizer="bytes", seq_len=48, start_token=7)
    assert_same_weights(kimijax.load(out), jax.tree.map(np.float32, model))
    saved = open_model(out)
    assert (saved.config, saved.seq_len, saved.start_token) == (SMALL, 48, 7)
    assert saved.tokenizer().vocab_size == 257
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_model_is_saved_like_the_one_that_it_came_from(model, tmp_path):
    kimijax.save(model, tmp_path / "first", tokenizer="bytes", seq_len=48, start_token=7)
    export_model(tmp_path / "first", tmp_path / "hf", verified=False)
    for parent in ("first", "hf"):
        out = kimijax.save(model, tmp_path / f"after-{parent}", like=tmp_path / parent)
        saved = open_model(out)
        assert (saved.seq_len, saved.start_token, saved.tokenizer().vocab_size) == (48, 7, 257)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(model, tmp_path, monkeypatch):
    out = kimijax.save(model, tmp_path / "model")
    with pytest.raises(UserError, match="already exists"):
        kimijax.save(LanguageModel.create(SMALL), out)
    assert_same_weights(kimijax.load(out), model)
    monkeypatch.setattr(RunFolder, "write_record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kimijax.save(model, tmp_path / "other")
    assert list(tmp_path.iterdir()) == [out]


def test_what_could_not_be_loaded_again_is_refused(model, tmp_path):
    for wrong, options, message in [
        (params.replaced(model, extra=nnx.data(nnx.Param(jnp.ones(2)))), {}, "declares: extra"),
        (LanguageModel.outline(SMALL), {}, "no values"),
        (nnx.Linear(2, 2, rngs=nnx.Rngs(0)), {}, "got Linear"),
        (model, {"tokenizer": "bytes+chat"}, "the model only 257"),
        (model, {"start_token": 257}, "start_token"),
        (model, {"seq_len": 0}, "seq_len"),
    ]:
        with pytest.raises(UserError, match=message):
            kimijax.save(wrong, tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_a_kind_without_a_file_is_accounted_for(tmp_path, caplog, monkeypatch):
    cell = HEAD.format(name="in_a_cell", imports="FACTOR = 2")
    exec(cell, {"__name__": "__main__"})
    model = LanguageModel.create(SMALL.override({"head": "in_a_cell"}))
    out = kimijax.save(model, tmp_path / "model", tokenizer="bytes")
    assert "the code for in_a_cell is not saved" in caplog.text
    assert_same_weights(kimijax.load(out), model)
    monkeypatch.delitem(layers.HeadConfig.kinds, "in_a_cell")
    with pytest.raises(UserError, match="no copy of the code for in_a_cell"):
        kimijax.load(out, trust_plugins=True)


def test_an_installed_kind_is_imported_and_not_copied(tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "their_head.py").write_text(HEAD.format(name="installed", imports="FACTOR = 2"))
    monkeypatch.syspath_prepend(installed)
    importlib.import_module("their_head")
    model = LanguageModel.create(SMALL.override({"head": "installed"}))
    out = kimijax.save(model, tmp_path / "model", tokenizer="bytes")
    assert [file.read_text() for file in (out / "plugins").iterdir()] == ["import their_head\n"]
    assert kimijax.load(out, trust_plugins=True).config == model.config


@pytest.mark.slow
def test_code_from_files_is_kept_as_it_ran(model, tmp_path, monkeypatch):
    code = tmp_path / "code"
    (code / "saved_lab").mkdir(parents=True)
    for name, text in {
        "plugin.py": HEAD.format(name="listed", imports="from saved_lab.sizes import FACTOR"),
        "saved_lab/head.py": HEAD.format(name="imported", imports="from .sizes import FACTOR"),
        "saved_lab/sizes.py": "FACTOR = 2",
    }.items():
        (code / name).write_text(text)
    load_plugins([code / "plugin.py"])
    monkeypatch.syspath_prepend(code)
    importlib.import_module("saved_lab.head")
    (code / "saved_lab/sizes.py").write_text("FACTOR = 3")
    folders = [tmp_path / "listed", tmp_path / "imported"]
    for out in folders:
        own = LanguageModel.create(SMALL.override({"head": out.name}), seed=5)
        kimijax.save(own, out, tokenizer="bytes")
    with pytest.raises(UserError, match="trust"):
        kimijax.load(tmp_path / "imported")
    shutil.rmtree(code)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", ELSEWHERE, *folders], env=env, check=True)
    for out in folders:
        np.testing.assert_allclose(np.load(f"{out}.npy"), 2 * model(TOKENS).logits, atol=1e-5)
