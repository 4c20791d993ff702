"""Exports compute the same function in PyTorch, whichever class they get."""

import shutil

import hypothesis
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import kimijax
from kimijax import params
from kimijax.export import export_model
from tests.export import zoo
from tests.export.architectures import architectures


@pytest.mark.parametrize("name", zoo.CASES)
def test_logits_and_expert_choices_agree(name, case, assert_parity):
    model_type = name.split("-")[0]
    assert zoo.read_json(case(name).folder / "config.json")["model_type"] == model_type
    assert any(case(name).folder.glob("*.py")) == (model_type == "kimijax")
    assert bool(assert_parity(case(name))["routings"]) == (model_type != "llama")


# CI takes one model of each of transformers' classes, and both of ours.
IN_CI = (
    "deepseek_v3-plain",
    "kimi_linear-plain",
    "llama-plain",
    "kimijax-everything",
    "kimijax-k3",
)
TIERS = {name: pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive for name in zoo.CASES}


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier) for name, tier in TIERS.items()])
def test_gradients_agree(name, case, pytorch, tmp_path):
    model = case(name).model
    tokens = np.random.default_rng(1).integers(model.config.vocabulary, size=(2, 71))

    def loss(weights):
        logits = params.with_arrays(model, weights)(tokens).logits[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    with model.mesh_context():
        ours = jax.jit(jax.grad(loss))(params.arrays(model, nnx.Param))
    pytorch("save_gradients", case(name).folder, tokens, tmp_path)
    shutil.copy(case(name).folder / "kimijax.json", tmp_path)
    theirs = params.arrays(kimijax.load(tmp_path))
    for path, gradient in ours.items():
        error = np.linalg.norm(np.asarray(gradient) - np.asarray(theirs[path]))
        assert error < 1e-3 * np.linalg.norm(gradient), path


CORNERS = {
    "deepseek_v3-dense": {"moe": None, "mixers.mla.rope": zoo.LLAMA3},
    "deepseek_v3-odd-unshared": {
        "width": 21,
        "mlp": {"kind": "moe", "experts": 3, "top_k": 3, "hidden": 7, "shared": 0},
        "moe": None,
        "mixers.mla.rope": zoo.YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "kimi_linear-dense-one-tap": {**zoo.HYBRID, "mixers.kda.conv_size": 1, "moe": None},
    "kimi_linear-only-mla": {"mixers.mla.rope": None, "mixers.mla.shared_dim": 3},
    "llama-llama3": {**zoo.DENSE_GQA, "mixers.gqa.rope": zoo.LLAMA3, "mixers.gqa.group_size": 4},
    "kimijax-only-kda-tied": {
        "pattern": ["kda"],
        "mixers.kda.conv_size": 1,
        "tie_embeddings": True,
    },
    "kimijax-two-sizes-full": {
        "pattern": ["gqa", "small"],
        "mixers.small": {"kind": "gqa", "heads": 5, "head_dim": 3, "rope": None},
        "moe": {"experts": 1, "top_k": 1, "shared": 0},
        "residual": "full_attnres",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CORNERS)
def test_corners_compute_and_generate(name, make_case, assert_parity, pytorch):
    corner = make_case(zoo.model_config(CORNERS[name]))
    assert corner.exported.model_type == name.split("-")[0]
    assert_parity(corner)
    assert pytorch("generation", corner.folder)


@pytest.mark.exhaustive
@hypothesis.settings(max_examples=25, phases=[hypothesis.Phase.generate])
@hypothesis.given(config=architectures(most_layers=3))
def test_any_architecture_exports(config, make_case, assert_parity):
    drawn = make_case(config)
    assert_parity(drawn)
    back = kimijax.load(drawn.folder)
    assert back.config == config
    zoo.assert_same_weights(back, drawn.weights)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        pytest.param("deepseek_v3-plain", {"rope_interleave": False}, id="rope pairs"),
        pytest.param(
            "deepseek_v3-rank-groups-yarn-tied",
            {"rope_scaling.mscale_all_dim": 0, "rope_scaling.attention_factor": 1.0},
            id="yarn's softmax correction",
        ),
        pytest.param("kimijax-everything", {"attn_res_sublayers": 2}, id="attnres blocks"),
    ],
)
def test_the_comparison_sees_known_mistakes(name, mistake, case, pytorch, tmp_path):
    folder = shutil.copytree(case(name).folder, tmp_path / "wrong")
    zoo.edit_json(folder / "config.json", mistake)
    assert pytorch("check", folder, case(name).expected)["logit_error"] > 1e-2


def test_yarn_scales_the_whole_logit(make_case, pytorch):
    sizes = {"content_dim": 128, "shared_dim": 64, "rope": {"kind": "yarn", "factor": 40}}
    exported = make_case(zoo.model_config({"mixers.mla": sizes, "layers": 1}))
    assert pytorch("logit_scale", exported.folder) == pytest.approx(0.135234, abs=1e-6)


@pytest.mark.parametrize("name", ["deepseek_v3-plain", "kimijax-everything"])
def test_latents_near_epsilon(name, case, make_case, assert_parity):
    """Only latents of about 0.001 show whether their norms use 1e-6."""
    weights = {
        path: weight * np.float32(1e-3 if path.endswith(("kv_down", "q_down")) else 1)
        for path, weight in case(name).weights.items()
    }
    assert_parity(make_case(case(name).config, weights))


@pytest.mark.parametrize("name", ["deepseek_v3-plain", "kimi_linear-plain", "kimijax-everything"])
def test_bfloat16_keeps_the_router_bias(name, case, pytorch, tmp_path):
    bias = np.float32([7.0, 7.01] * 3)
    weights = {
        path: np.broadcast_to(bias, weight.shape) if path.endswith("ffn.bias") else weight
        for path, weight in case(name).weights.items()
    }
    zoo.save_run(tmp_path / "run", case(name).config, weights)
    export_model(tmp_path / "run", tmp_path / "out", dtype="bfloat16", verified=False)

    kept = pytorch("float32_in_bfloat16", tmp_path / "out")
    assert kept["model.layers.1.mlp.gate.e_score_correction_bias"] == bias.tolist()
    if name.startswith("kimijax"):
        assert {"model.layers.0.self_attn.A_log", "model.layers.0.self_attn.dt_bias"} <= kept.keys()
    exact = ("ffn.bias", "a_log", "dt_bias")
    rounded = {
        path: weight if path.endswith(exact) else weight.astype("bfloat16").astype("float32")
        for path, weight in weights.items()
    }
    zoo.assert_same_weights(kimijax.load(tmp_path / "out"), rounded)
