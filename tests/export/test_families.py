"""Choosing a class, and translating configs."""

import math

import hypothesis
import pytest

from kimijax.config.base import merge
from kimijax.errors import UserError
from kimijax.export.hf import weight_map
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families import family_for, family_of
from kimijax.storage.files import to_json
from kimijax.train import load_run_config
from tests.export import zoo
from tests.export.architectures import architectures

RELEASES = {
    "moonlight": "Moonlight-16B-A3B",
    "kimi-k2": "Kimi-K2",
    "kimi-linear": "Kimi-Linear-48B-A3B",
}


def read(raw):
    fields = Fields(raw, "config.json")
    return family_of(fields).read(fields)


def written(name):
    config = zoo.model_config(zoo.CASES[name])
    return family_for(config).write(config)


@pytest.mark.parametrize(
    "changes",
    [
        {"residual": "block_attnres"},
        {**zoo.HYBRID, "residual": "full_attnres"},
        {"pattern": ["kda", "mla"]},
        {**zoo.HYBRID, "tie_embeddings": True},
        {"pattern": ["kda"]},
        {"pattern": ["gqa"]},
        {"pattern": ["gqa", "mla"], "moe": None},
        {**zoo.DENSE_GQA, "mixers.gqa.rope": None},
        {**zoo.DENSE_GQA, "mixers.gqa.heads": 5},
        {"pattern": ["gqa"], "moe": {"kind": "mlp", "hidden": 8}},
        {"pattern": ["mla", "wide"], "mixers.wide": {"kind": "mla"}},
        {"mlp": zoo.BASE["moe"], "moe": {"kind": "mlp", "hidden": 8}},
        {"moe.experts": 1, "moe.top_k": 1},
        {"mixers.mla.kind": "gated_mla"},
        {"moe.kind": "situ_moe"},
        {"moe.kind": "quantile_moe"},
        {**zoo.HYBRID, "mixers.kda.kind": "kda_silu_gate"},
        {**zoo.DENSE_GQA, "mlp.kind": "situ_mlp"},
    ],
    ids=str,
)
def test_no_stock_class_gets_a_setting_that_it_would_ignore(changes):
    assert family_for(zoo.model_config(changes)).model_type == "kimijax"


@hypothesis.settings(max_examples=150)
@hypothesis.given(architectures(most_layers=9))
def test_config_json_says_everything(config):
    def function(config):
        """Without a stretch, YaRN's magnitudes do nothing."""
        layers = [part.to_raw() for spec in config.layer_specs() for part in spec]
        for rope in (layer["rope"] for layer in layers if layer.get("rope")):
            if rope.get("factor") == 1:
                rope.pop("mscale", None)
        blocks = getattr(config.residual, "block_size", config.residual.kind == "full_attnres")
        return layers, blocks, config.width, config.norm_eps, config.tie_embeddings

    assert function(read(family_for(config).write(config))) == function(config)


@hypothesis.settings(max_examples=25)
@hypothesis.given(architectures(most_layers=9))
def test_tensors_cover_each_weight_once(config):
    table = family_for(config).tensors(config)
    assert len({t.name for t in table}) == len({(t.path, t.index) for t in table}) == len(table)
    total = sum(map(math.prod, weight_map.weight_shapes(config).values()))
    assert sum(math.prod(t.shape) for t in table) == total


def test_a_weight_without_a_name_is_refused(monkeypatch):
    monkeypatch.delitem(weight_map._MOE, "bias")
    with pytest.raises(UserError, match=r"ffn\.bias "):
        family_for(zoo.model_config()).tensors(zoo.model_config())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-plain", {"model_type": "qwen2"}),
        ("llama-plain", {"attention_bias": True}),
        ("llama-plain", {"mlp_bias": True}),
        ("llama-plain", {"hidden_act": "gelu"}),
        ("llama-plain", {"sliding_window": 4096, "model_type": "mistral"}),
        ("llama-plain", {"partial_rotary_factor": 0.5}),
        ("llama-plain", {"num_key_value_heads": 3}),
        ("llama-plain", {"hidden_size": "24"}),
        ("llama-plain", {"rope_scaling.type": "dynamic"}),
        ("llama-grouped-yarn-tied", {"rope_scaling.truncate": False}),
        ("llama-grouped-yarn-tied", {"rope_scaling.attention_factor": 0.5}),
        ("deepseek_v3-plain", {"scoring_func": "softmax"}),
        ("deepseek_v3-plain", {"moe_layer_freq": 2}),
        ("deepseek_v3-plain", {"num_key_value_heads": 1}),
        ("kimi_linear-plain", {"attn_res_block_size": 12}),
        ("kimi_linear-plain", {"mla_use_nope": False}),
        ("kimi_linear-plain", {"mla_use_output_gate": True}),
        ("kimi_linear-plain", {"linear_attn_config.gate_lower_bound": -5.0}),
        ("kimi_linear-plain", {"linear_attn_config.kda_layers": [0]}),
        ("kimi_linear-plain", {"mlp_layer_types": ["sparse", "dense"]}),
        ("kimijax-everything", {"format_version": 3}),
        ("kimijax-everything", {"mixer_order": ["kda"]}),
    ],
    ids=str,
)
def test_unsupported_settings_are_named(name, change):
    with pytest.raises(UserError, match=f"config.json: {next(iter(change))} is "):
        read(merge(written(name), change))


def test_a_missing_field_is_not_guessed():
    raw = written("kimi_linear-plain")
    del raw["num_expert_group"]
    with pytest.raises(UserError, match=r"config\.json .*n_group"):
        read(raw)


def test_mistral_without_a_window_is_llama():
    mistral = written("llama-plain") | {"model_type": "mistral", "sliding_window": None}
    assert read(mistral) == read(written("llama-plain"))


@pytest.mark.parametrize("preset", RELEASES)
def test_presets_are_the_releases(preset, published):
    release, config = published[RELEASES[preset]], load_run_config(preset).model
    assert read(release["config"]) == config
    ours = family_for(config).write(config)
    for field in ours.keys() & release["config"].keys() - {"model_type", "rope_scaling"}:
        assert ours[field] == release["config"][field], field
    numbers = sum(math.prod(tensor.shape) for tensor in family_for(config).tensors(config))
    assert numbers == release["computed"]["parameters_plus_router_bias"]


def test_kimi_linear_has_the_releases_tensors():
    config = load_run_config("kimi-linear").model
    shapes = {tensor.name: tensor.shape for tensor in family_for(config).tensors(config)}
    assert len(shapes) == 20_493
    assert shapes["model.layers.0.mlp.gate_proj.weight"] == (9216, 2304)
    assert shapes["model.layers.1.block_sparse_moe.experts.255.w2.weight"] == (2304, 1024)
    assert shapes["model.layers.0.self_attn.A_log"] == (1, 1, 32, 1)


@pytest.mark.slow
@pytest.mark.parametrize("preset", RELEASES)
def test_full_size_tensors_match_transformers(preset, pytorch, tmp_path):
    config = load_run_config(preset).model
    family = family_for(config)
    (tmp_path / "config.json").write_text(to_json(family.write(config)))
    theirs = {
        # transformers misnames Kimi Linear's dense layer when it saves, and reads both names.
        name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): tuple(shape)
        for name, shape in pytorch("meta_shapes", tmp_path).items()
    }
    assert {tensor.name: tensor.shape for tensor in family.tensors(config)} == theirs


@pytest.mark.parametrize("name", zoo.CASES)
def test_a_huge_count_of_layers_is_refused_before_any_is_listed(name):
    with pytest.raises(UserError, match=r"num_hidden_layers: .*4,096"):
        read(written(name) | {"num_hidden_layers": 10**30})
