"""KDA's ablations and Kimi K3 in PyTorch, and checkpoints that are laid out as K3's release."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kimijax
from kimijax.config.base import merge
from kimijax.errors import UserError
from kimijax.export import export_model, import_model, open_model
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families import family_of
from kimijax.export.hf.families.latent import text_model
from kimijax.train import load_run_config
from tests.export import zoo


def with_mixers(*kinds):
    mixers = {f"mixers.{kind}": zoo.BASE["mixers"]["kda"] for kind in kinds}
    return {"layers": len(kinds), "pattern": list(kinds), **mixers}


ABLATIONS = {
    "less": {
        **with_mixers("gdn", "kda_no_conv", "kda_no_gate"),
        "mlp": zoo.BASE["moe"] | {"kind": "latent_moe", "latent": 10, "shared": 0},
        "moe.kind": "quantile_moe",
    },
    # One layer each: a stack of random KDA layers can amplify float32's rounding past 1e-4.
    **{
        kind: {**with_mixers(kind), "dense_layers": 0, "moe": {"kind": "situ_moe", **zoo.SITU}}
        for kind in ("kda_silu_gate", "kda_full_gate", "kda_bounded")
    },
}


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablations_compute_generate_and_come_back(name, make_case, assert_parity, pytorch):
    ablation = make_case(zoo.model_config(ABLATIONS[name]))
    assert assert_parity(ablation)["routings"]
    assert pytorch("generation", ablation.folder)
    back = kimijax.load(ablation.folder)
    assert back.config == ablation.config
    zoo.assert_same_weights(back, ablation.weights)


def test_k3_generates_and_runs_in_bfloat16(case, pytorch, tmp_path):
    assert pytorch("generation", case("kimijax-k3").folder)
    export_model(case("kimijax-k3").run, tmp_path / "out", dtype="bfloat16", verified=False)
    assert "model.layers.0.self_attn.A_log" in pytorch("float32_in_bfloat16", tmp_path / "out")


TEXT_CONFIG = {
    "model_type": "kimi_linear",
    "vocab_size": 263,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-2,
    "eos_token_id": 7,
    "attn_res_block_size": 1,
    "hidden_act": "situ",
    "activation_situ_beta": 0.7,
    "activation_situ_linear_beta": 1.5,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 2,
        "head_dim": 8,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -3.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 2,
    "q_lora_rank": 10,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "intermediate_size": 20,
    "first_k_dense_replace": 1,
    "num_experts": 6,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 12,
    "routed_expert_hidden_size": 14,
    "latent_moe_use_norm": True,
    "routed_scaling_factor": 1.7,
}
A_LOG = "language_model.model.layers.0.self_attn.A_log"


@pytest.fixture
def release(case, tmp_path):
    """Writes the small K3 under the release's names, with changes to its fields and tensors."""
    weights = {}
    for name, weight in load_file(case("kimijax-k3").folder / "model.safetensors").items():
        name = name.replace("layers.1.mlp.", "layers.1.block_sparse_moe.")
        for ours, theirs in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            name = name.replace(ours, theirs) if ".experts." in name else name
        weights[f"language_model.{name}"] = weight
    weights[A_LOG] = np.pad(weights[A_LOG].ravel(), (0, 6))
    for name in ("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"):
        weights[name] = np.ones((2, 2), "f4")

    def write(fields=(), tensors=()):
        (folder := tmp_path / "k3").mkdir()
        settings = {"model_type": "kimi_k3", "text_config": TEXT_CONFIG, "vision_config": {}}
        (folder / "config.json").write_text(json.dumps(merge(settings, dict(fields))))
        save_file(weights | dict(tensors), folder / "model.safetensors")
        return folder

    return write


def test_k3s_layout_imports_without_its_vision_tensors(release, case, caplog, tmp_path):
    folder = release()
    import_model(folder, tmp_path / "run")
    assert (folder, 2) in [record.args for record in caplog.records]
    for model in map(kimijax.load, (folder, tmp_path / "run")):
        assert model.config.layer_specs() == case("kimijax-k3").config.layer_specs()
        assert model.config.residual == case("kimijax-k3").config.residual
        zoo.assert_same_weights(model, case("kimijax-k3").weights)
    assert open_model(tmp_path / "run").origin.token_ids["eos_token_id"] == 7


MXFP4 = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"text_config.quantization_config": MXFP4}, {}, "text_config.quantization_config.config_"),
        ({"quantization_config": MXFP4}, {}, ": quantization_config.config_groups"),
        ({"text_config.latent_moe_use_norm": False}, {}, "latent_moe_use_norm is false"),
        ({}, {A_LOG: np.ones(8, "f4")}, r"A_log .*\[8\]"),
        ({}, {"audio_tower.weight": np.ones(2, "f4")}, "audio_tower.weight"),
    ],
)
def test_what_is_not_k3s_is_refused(fields, tensors, message, release):
    with pytest.raises(UserError, match=message):
        open_model(release(fields, tensors))


def test_the_preset_is_the_release_and_its_tensors_fill_the_releases_bytes(published):
    fields = text_model(Fields(published["Kimi-K3"]["config"], "config.json"))
    family, config = family_of(fields), load_run_config("kimi-k3").model
    assert family.read(fields) == config

    def stored_bytes(tensor):
        size = 128 if tensor.name.endswith("A_log") else math.prod(tensor.shape)
        if ".experts." in tensor.name:
            return size // 2 + size // 32  # MXFP4, and its scales
        exact = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "correction_bias")
        return size * (4 if tensor.name.endswith(exact) else 2)

    counts = published["Kimi-K3"]["computed"]
    vision = 2 * (counts["vision_tower"] + counts["projector"])
    total = sum(map(stored_bytes, family.tensors(config))) + vision
    assert total == published["Kimi-K3"]["checkpoint"]["bytes"]
