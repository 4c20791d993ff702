"""What a PyTorch user does with an export, above all with our own model file."""

import re

import numpy as np
import pytest

import kimijax
from tests.export import zoo


@pytest.fixture
def shipped(case):
    return case("kimijax-everything").folder


@pytest.mark.parametrize("name", ["kimijax-everything", "kimi_linear-rank-groups-unshared"])
def test_generate_with_a_cache(name, case, pytorch):
    assert pytorch("generation", case(name).folder)


def test_prompt_lookup_and_tuple_outputs(shipped, pytorch):
    assert pytorch("other_ways_to_call", shipped)


def test_padding_packing_and_continuing_change_nothing(shipped, pytorch):
    assert all(error < 1e-4 for error in pytorch("padding_and_packing", shipped))


def test_offloaded_layers_generate_the_same(shipped, pytorch, tmp_path):
    in_memory, offloaded = pytorch("greedy_with_offloading", shipped, tmp_path)
    assert offloaded == in_memory


def test_it_runs_in_float64(shipped, pytorch):
    assert pytorch("float64_error", shipped) < 1e-4


def test_fine_tune_save_and_come_back(shipped, case, pytorch, tmp_path):
    assert pytorch("checkpointing", shipped)
    before, after, reloaded = pytorch("fine_tuning", shipped, tmp_path)
    assert after < before - 1
    assert reloaded == pytest.approx(after, abs=1e-6)
    original = case("kimijax-everything").config
    assert kimijax.load(tmp_path).config.layer_specs() == original.layer_specs()


@pytest.mark.parametrize("name", ["kimijax-everything", "kimijax-k3"])
def test_a_model_without_weights_initializes_every_tensor(name, case, pytorch):
    excess, means = pytorch("from_config", case(name).folder)
    assert abs(excess) < 0.2
    assert np.isfinite(list(means.values())).all()
    assert {mean for key, mean in means.items() if key.endswith("norm.weight")} == {1}


@pytest.mark.parametrize("decay", [0, -5, -1e4, -3e38])
def test_delta_rule_is_right_for_any_decay(decay, shipped, pytorch):
    assert pytorch("delta_rule_error", shipped, decay) < 1e-5


@pytest.mark.parametrize("name", ["kimi_linear-plain", "deepseek_v3-plain", "llama-plain"])
def test_tokenizer_pads_and_adds_nothing(name, case, pytorch):
    folder = case(name).folder
    assert pytorch("tokenize", folder, ["é!", "a"]) == {
        "input_ids": [[0xC3, 0xA9, 0x21], [256, 256, 0x61]],
        "attention_mask": [[1, 1, 1], [0, 0, 1]],
        "bos": 256,
    }
    assert set(zoo.read_json(folder / "generation_config.json").values()) == {256}


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("kimijax-everything", "KimijaxForCausalLM"), ("kimi_linear-plain", "KimiLinearForCausalLM")],
)
def test_the_model_cards_example_runs(name, architecture, case, pytorch):
    assert pytorch("run_card", case(name).folder) == architecture


def test_a_nan_stays_in_its_document_in_jax_and_in_pytorch(case, pytorch):
    source, wanted = case("kimijax-everything"), [not 25 <= time < 40 for time in range(60)]
    assert pytorch("finite_around_a_nan", source.folder) == wanted
    x = source.weights["embedding"][None, :60].copy()
    x[0, 25] = np.nan
    logits = source.model(embeddings=x, segment_ids=np.arange(60)[None] // 20).logits
    assert np.isfinite(logits[0]).all(-1).tolist() == wanted


@pytest.mark.parametrize("top_k", [1, 2])
def test_routers_have_finite_gradients_that_are_not_noise(top_k, make_case, pytorch):
    folder = make_case(zoo.model_config({"moe.kind": "situ_moe", "moe.top_k": top_k})).folder
    assert pytorch("router_gradients", folder, 0) > 0.1
    assert all(np.isfinite(pytorch("router_gradients", folder, x)) for x in (-46, -60, -100))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kimi_linear-rank-groups-unshared", "q_lora_rank"),
        ("kimi_linear-plain", "vLLM.* 0.01 "),
        ("llama-plain", "llama.cpp.*tokenizer"),
        ("kimijax-k3", "vLLM, SGLang and llama.cpp"),
    ],
)
def test_the_model_card_says_what_will_not_load_it(name, words, case):
    assert re.search(words, (case(name).folder / "README.md").read_text())
