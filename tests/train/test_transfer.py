"""`init` and `load_matching` between models that differ."""

import dataclasses
import shutil
import sys

import jax
import numpy as np
import pytest

import kimijax
from kimijax import params
from kimijax.config.base import merge, validate
from kimijax.config.plugins import load_plugins
from kimijax.errors import UserError
from kimijax.layers import MixerConfig
from kimijax.models import LanguageModel, ModelConfig
from kimijax.models.stack import fold, places
from kimijax.runs.schema import InitReport
from kimijax.train import RunFolder, load_run_config, train
from tests.models import every_seam

HEADS = {"heads": 2, "head_dim": 4}
BASE = {
    "vocab_size": 257,
    "width": 16,
    "layers": 5,
    "pattern": ["kda", "gqa"],
    "mixers": {"kda": HEADS, "gqa": HEADS, "gdn": HEADS},
    "mlp": {"hidden": 8},
    "moe": {"experts": 4, "top_k": 2, "hidden": 8},
    "residual": "block_attnres",
}
TOWER = {"width": 8, "layers": 1, "heads": 2, "hidden": 8, "table_size": 2, "patch_size": 2}
PLUGIN = """
from kimijax import layers, params
from kimijax.layers.mixers.gqa import GQA


class ScaledConfig(layers.GQAConfig):
    kind: str = "transfer_scaled"

    def build(self, *sizes):
        layer = GQA(self, *sizes)
        layer.scale = params.gain(1)
        return layer


class TwinConfig(layers.MixerConfig):
    kind: str = "transfer_twin"

    def build(self, *sizes):
        return GQA(layers.GQAConfig(heads=2, head_dim=4), *sizes)

    def flops_per_token(self, width, seq_len):
        return 0
"""


def settings(**changes):
    return validate(ModelConfig, merge(BASE, changes))


def trained(config, path):
    """Save a model in which no two values are alike, and return its tensors."""
    model, rng = LanguageModel.create(config), np.random.default_rng(1)
    model = jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape), np.float32), model)
    kimijax.save(model, path, tokenizer="bytes")
    return by_layer(model)


def by_layer(model):
    weights = jax.device_get(params.arrays(model))
    found = {path: x for path, x in weights.items() if not path.startswith("spans.")}
    for number, (prefix, repeat) in enumerate(places(model.config)):
        own = (path for path in weights if path.startswith(f"{prefix}."))
        found |= {f"layers.{number}{p.removeprefix(prefix)}": weights[p][repeat] for p in own}
    return found


def loaded(source, config, **options):
    """Check each tensor against the list that it is on, and return them with the lists."""
    path, old = source
    model, report = kimijax.load_matching(path, config, seed=3, **options)
    new, drawn = by_layer(model), by_layer(LanguageModel.create(config, seed=3))
    for name in new.keys() & {*report.loaded, *report.fresh} - report.adapted.keys():
        expected = drawn[name] if name in report.fresh else old[name]
        np.testing.assert_array_equal(new[name], expected, err_msg=name, strict=True)
    return new, report


def under(prefix, names):
    return {name for name in names if name.startswith(prefix)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "model"
    return path, trained(settings(), path)


def test_a_swapped_layer_is_fresh_and_the_others_move_to_their_new_spans(source, caplog):
    caplog.set_level("INFO")
    config = settings(last_mixer="gqa")
    assert fold(config.layer_specs()) != fold(settings().layer_specs())
    new, report = loaded(source, config)
    assert set(report.fresh) == under("layers.4.mixer.", new)
    assert set(report.unused) == under("layers.4.mixer.", source[1])
    assert set(report.loaded) == new.keys() - report.fresh.keys()
    assert "unrelated" in report.fresh["layers.4.mixer.q"] and "by_name" in caplog.text
    assert not loaded(source, config, match="by_name")[1].fresh
    with pytest.raises(UserError, match=r"(?s)layers\.4\.mixer\.q .*init_match=partial"):
        kimijax.load_matching(source[0], config, match="exact")


def test_a_variant_keeps_what_it_shares_with_its_parent(source):
    _, report = loaded(source, settings(last_mixer="gdn", **{"moe.kind": "quantile_moe"}))
    assert set(report.fresh) == {"layers.4.mixer.decay", "layers.4.mixer.dt_bias"}


@pytest.mark.parametrize("depth", [3, 6])
def test_another_depth_keeps_the_first_layers_and_their_queries(source, depth):
    new, report = loaded(source, settings(layers=depth))
    assert under("layers.", report.fresh) == under("layers.5.", new)
    assert under("layers.", report.unused) == under("layers.", source[1].keys() - new.keys())
    old, query, kept = source[1]["residual.query"], new["residual.query"], 2 * min(depth, 5)
    np.testing.assert_array_equal(query[[*range(kept), -1]], old[[*range(kept), -1]])
    assert not query[kept:-1].any()


def test_a_head_is_tied_or_untied(source, tmp_path):
    assert loaded(source, settings(tie_embeddings=True))[1].unused == ["head"]
    tied = tmp_path / "tied", trained(settings(tie_embeddings=True), tmp_path / "tied")
    new, report = loaded(tied, settings(vocab_size=260))
    np.testing.assert_array_equal(new["head"], new["embedding"].T)
    assert not report.fresh and set(report.adapted) == {"embedding", "head"}
    with pytest.raises(UserError, match="head is absent there"):
        kimijax.load_matching(tied[0], settings(), match="exact")


def test_every_table_follows_the_vocabulary(tmp_path):
    source = tmp_path / "model", trained(every_seam.config(), tmp_path / "model")
    grown, report = loaded(source, every_seam.config(vocab_size=263), match="exact")
    cut, _ = loaded(source, every_seam.config(vocab_size=258))
    tables = {"embedding", "head", *(f"layers.{number}.mixer.table" for number in range(4))}
    assert set(report.adapted) == tables and not report.fresh
    for name in tables:
        old, more, fewer = (
            x[name].T if name == "head" else x[name] for x in (source[1], grown, cut)
        )
        np.testing.assert_array_equal(more[:260], old)
        np.testing.assert_allclose(more[260:], [old.mean(0)] * 3, atol=1e-6)
        np.testing.assert_array_equal(fewer, old[:258])
    with pytest.raises(UserError, match="260 tokens there and 258 here"):
        kimijax.load_matching(source[0], every_seam.config(vocab_size=258), match="exact")


def test_a_tower_is_added_freely_and_deepened_or_dropped_on_request(source, tmp_path):
    _, report = loaded(source, settings(vision=TOWER), match="exact")
    assert {name.split(".")[0] for name in report.fresh} == {"vision", "projector"}
    seeing = tmp_path / "seeing", trained(settings(vision=TOWER), tmp_path / "seeing")
    deeper, report = loaded(seeing, settings(vision=TOWER | {"layers": 2}))
    name = "vision.blocks.up.weight"
    np.testing.assert_array_equal(deeper[name][:1], seeing[1][name])
    assert set(report.fresh) == under("vision.blocks.1.", report.fresh) != set()
    with pytest.raises(UserError, match=r"projector\..* is absent here"):
        kimijax.load_matching(seeing[0], settings(), match="exact")


def test_a_plugins_layers_are_matched_without_running_its_code(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    load_plugins([tmp_path / "plugin.py"])
    own = {"mixers.kda": {"kind": "transfer_scaled"}, "last_mixer": "transfer_twin"}
    source = tmp_path / "model", trained(settings(**own), tmp_path / "model")
    for kind in ("transfer_scaled", "transfer_twin"):
        monkeypatch.delitem(MixerConfig.kinds, kind)
    monkeypatch.setattr("kimijax.config.plugins._by_package", {})
    before = set(sys.modules)
    _, report = loaded(source, settings(pattern=["gqa"]))
    assert not report.fresh and report.unused == ["layers.0.mixer.scale", "layers.2.mixer.scale"]
    assert "unrelated" in loaded(source, settings())[1].fresh["layers.0.mixer.q"]
    assert not under("kimijax_plugin", sys.modules.keys() - before)
    assert "transfer_scaled" not in MixerConfig.kinds


def test_a_run_keeps_the_lists_and_resumes(small_file, tmp_path, history, caplog):
    changes = {"train.steps": 2, "train.keep_steps": [1], "init": str(tmp_path / "start")}
    config = load_run_config(small_file, changes)
    trained(config.model.override({"pattern": ["kda"], "vocab_size": 257}), tmp_path / "start")
    with pytest.raises(UserError, match="init_match=partial"):
        train(config, tmp_path / "run")
    config = config.override({"init_match": "partial", "train.max_loss": 1000})
    with caplog.at_level("INFO"):
        train(config, tmp_path / "run")
    report = InitReport.read(tmp_path / "run/init.json")
    assert "embedding" in report.loaded and "layers.0.mixer.a_log" in report.unused
    assert f"Drawn afresh: {len(report.fresh)} in layers.0.mixer" in caplog.text

    folder, rows = RunFolder(tmp_path / "run"), history(tmp_path / "run")
    shutil.rmtree(folder.latest_checkpoint())
    folder.write_record(dataclasses.replace(folder.record(), status="running"))
    with pytest.raises(UserError, match="init_match was 'partial'"):
        train(config.override({"init_match": "by_name"}), folder.path)
    train(config, folder.path)
    assert history(folder.path) == rows and InitReport.read(folder.path / "init.json") == report


@pytest.mark.slow
@pytest.mark.four_devices
def test_a_mesh_changes_nothing_that_is_loaded_or_saved(source, tmp_path):
    config = settings(layers=7, last_mixer="gqa", vocab_size=260)
    whole = params.arrays(kimijax.load_matching(source[0], config)[0])
    for name, mesh in {"a": {"fsdp": 2, "tensor": 2}, "b": {"data": 2, "expert": 2}}.items():
        split, _ = kimijax.load_matching(source[0], config, mesh=mesh)
        assert any(not x.is_fully_replicated for x in jax.tree.leaves(split))
        with jax.set_mesh(split.embedding[...].sharding.mesh):
            kimijax.save(split, tmp_path / name)
        for model in (split, kimijax.load_matching(tmp_path / name, config)[0]):
            jax.tree.map(np.testing.assert_array_equal, params.arrays(model), whole)
