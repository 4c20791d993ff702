"""Four-bit experts, to and from the compressed-tensors library, and packed for decoding."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import kimijax
from kimijax import params
from kimijax.cli import app
from kimijax.config.base import merge
from kimijax.config.mesh import MeshConfig
from kimijax.decode import Engine, Request
from kimijax.decode.kv_cache import Decoder
from kimijax.errors import UserError
from kimijax.export import export_model, import_model, open_model, verify
from kimijax.export.expectation import expectation
from kimijax.export.hf import weight_map
from kimijax.export.hf.families import family_for
from kimijax.layers.ffn.quantization import FORMATS
from tests.export import zoo
from tests.export.test_variant_exports import TEXT_CONFIG

SIZES = {"width": 64, "moe.hidden": 64, "moe.experts": 4}
K3 = merge(merge(zoo.CASES["kimijax-k3"], SIZES), {"moe.latent": 64})
MODELS = {
    "deepseek_v3": SIZES | {"layers": 3},
    "kimi_linear": SIZES | {"mixers.mla.rope": None},
    "kimijax": K3,
}
EXPERTS = [r"re:.*\.experts\..*_proj"]
UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def trained(make_case):
    def make(name, format):
        return make_case(zoo.model_config(MODELS[name]).override({"moe.quantize": format}))

    return functools.cache(make)


def experts_in_use(model):
    """The routed experts' matrices as the forward pass rounds them, in PyTorch's layout."""
    weights = params.arrays(model)
    return {
        t.name: np.asarray(FORMATS[t.format].round(np.asarray(weights[t.path])[t.index])).T
        for t in family_for(model.config).tensors(model.config)
        if t.format
    }


@pytest.fixture
def library_reads(pytorch, tmp_path):
    def read(folder):
        pytorch("decompressed", folder, tmp_path / "unpacked.npz")
        return dict(np.load(tmp_path / "unpacked.npz"))

    return read


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_library_unpacks_exactly_the_weights_of_training(
    format, dtype, trained, library_reads, monkeypatch, tmp_path
):
    case = trained("deepseek_v3", format)
    monkeypatch.setattr(weight_map, "BLOCK_ELEMENTS", 2048)
    export_model(case.run, tmp_path / "out", dtype=dtype, verified=False)
    expected = experts_in_use(case.model)
    assert len(expected) == 2 * 4 * 3
    np.testing.assert_equal(library_reads(tmp_path / "out"), expected)
    np.testing.assert_equal(experts_in_use(kimijax.load(tmp_path / "out")), expected)


def test_the_tensors_are_laid_out_as_kimi_k2_thinkings(trained, tmp_path):
    export_model(trained("deepseek_v3", "int4").run, tmp_path, dtype="bfloat16", verified=False)
    stored = zoo.raw_tensors(tmp_path)
    found = {k[len(UP) :]: (x["dtype"], x["shape"]) for k, x in stored.items() if k.startswith(UP)}
    assert found == {
        "_packed": ("I32", [64, 8]),
        "_scale": ("BF16", [64, 2]),
        "_shape": ("I32", [2]),
    }
    assert all(".experts." in name for name in stored if name.endswith("_packed"))


@pytest.mark.parametrize(
    ("name", "format"),
    [("deepseek_v3", "int4"), ("kimi_linear", "int4"), ("kimijax", "int4"), ("kimijax", "mxfp4")],
)
def test_transformers_computes_what_training_did(name, format, trained, assert_parity):
    case = trained(name, format)
    assert (case.exported.model_type, case.exported.quantize) == (name, format)
    assert_parity(case)
    assert open_model(case.folder).config == case.config


def test_a_quantised_hybrid_gets_our_class_since_transformers_cannot_load_it():
    hybrid = zoo.model_config(zoo.HYBRID | SIZES)
    assert family_for(hybrid).model_type == "kimi_linear"
    assert family_for(hybrid.override({"moe.quantize": "int4"})).model_type == "kimijax"


@pytest.fixture(scope="module")
def library_writes(trained, pytorch, tmp_path_factory):
    @functools.cache
    def write(preset, dtype, targets=tuple(EXPERTS), group_size=32):
        out = tmp_path_factory.mktemp("compressed")
        pytorch(
            "compress", trained("kimijax", None).folder, out, preset, dtype, targets, group_size
        )
        return out

    return write


@pytest.mark.parametrize(
    ("preset", "dtype", "group_size"),
    [
        ("W4A16", "bfloat16", 32),
        ("W4A16", "float32", 32),
        ("W4A16", "float16", 64),
        ("MXFP4A16", "bfloat16", 32),
    ],
)
def test_what_the_library_writes_is_read_and_never_changes(
    preset, dtype, group_size, library_writes, library_reads, tmp_path
):
    source = library_writes(preset, dtype, group_size=group_size)
    import_model(source, tmp_path / "run")
    export_model(tmp_path / "run", tmp_path / "back", verified=False)
    expected, first = library_reads(source), experts_in_use(kimijax.load(source))
    # The library rounds each product of a level and a scale to the scale's dtype.
    rounded = {name: x.astype(jnp.dtype(dtype)).astype("f4") for name, x in first.items()}
    np.testing.assert_equal(rounded, expected)
    for folder in ("run", "back"):
        np.testing.assert_equal(experts_in_use(kimijax.load(tmp_path / folder)), first)
    if dtype == "bfloat16":
        np.testing.assert_equal(library_reads(tmp_path / "back"), expected)
    if preset == "W4A16":
        words = load_file(source / "model.safetensors")[f"{UP}_packed"]
        assert (words & 15 == 0).any()  # the level -8


@pytest.mark.parametrize("name", ["deepseek_v3", "kimijax"])
def test_a_model_with_others_scales_is_verified_on_its_way_back(name, trained, pytorch, tmp_path):
    """These use all of bfloat16's bits, so their products with the levels need more."""
    source = tmp_path / "source"
    export_model(trained(name, "int4").run, source, dtype="bfloat16", verified=False)
    stored = load_file(source / "model.safetensors")
    scales = {k: (1.037 * x).astype(x.dtype) for k, x in stored.items() if k.endswith("_scale")}
    save_file(stored | scales, source / "model.safetensors")
    saved = open_model(source)
    assert export_model(source, tmp_path / "back", verified=False).dtype == "bfloat16"
    expected = expectation(verify.as_written(saved, "bfloat16"))
    np.savez(tmp_path / "expected.npz", **expected)
    result = pytorch("check", tmp_path / "back", tmp_path / "expected.npz")
    assert verify.judge(result, expected["logits"]).status == "verified"


def test_scales_are_never_rounded(library_writes, tmp_path):
    with pytest.raises(UserError, match="--dtype float32"):
        export_model(library_writes("W4A16", "float32"), tmp_path / "out", dtype="bfloat16")
    assert not any(tmp_path.iterdir())


def test_other_packed_layers_are_unpacked_for_good(library_writes, library_reads, tmp_path):
    source = library_writes("W4A16", "float32", ("lm_head", r"re:.*experts\.0\.up_proj"))
    assert open_model(source).config.moe.quantize is None
    export_model(source, tmp_path / "out", verified=False)
    found, expected = load_file(tmp_path / "out/model.safetensors"), library_reads(source)
    assert len(expected) == 2
    np.testing.assert_equal({name: found[name] for name in expected}, expected)


def test_kimi_k3s_release_layout(library_writes, published, tmp_path):
    source, weights = library_writes("MXFP4A16", "bfloat16"), {}
    for name, weight in load_file(source / "model.safetensors").items():
        name = name.replace("layers.1.mlp.", "layers.1.block_sparse_moe.")
        for ours, theirs in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            name = name.replace(ours, theirs) if ".experts." in name else name
        weights[f"language_model.{name}"] = weight
    save_file(weights, tmp_path / "model.safetensors")
    sizes = dict.fromkeys(["hidden_size", "moe_intermediate_size", "routed_expert_hidden_size"], 64)
    packing = published["Kimi-K3"]["config"]["text_config"]["quantization_config"]
    text = TEXT_CONFIG | sizes | {"num_experts": 4, "quantization_config": packing}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": text})
    )
    model = kimijax.load(tmp_path)
    assert model.config.moe.quantize == "mxfp4"
    zoo.assert_same_weights(model, params.arrays(kimijax.load(source)))


def test_rounding_after_training_is_one_flag(trained, tmp_path):
    command = ["export", str(trained("kimijax", None).run), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, [*command, "--quantize", "int4", "--no-verify"])
    assert "int4" in result.stdout
    assert zoo.raw_tensors(tmp_path / "out") == zoo.raw_tensors(trained("kimijax", "int4").folder)
    assert "pip install compressed-tensors" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [("llama-plain", "--quantize"), ("kimi_linear-plain", r"moe\.quantize .*32")],
)
def test_what_cannot_be_rounded_is_refused(name, message, case, tmp_path):
    with pytest.raises(UserError, match=message):
        export_model(case(name).run, tmp_path / "out", quantize="int4")


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"format": "nvfp4-pack-quantized"}, {}, 'format is "nvfp4.*mxfp4-pack-quantized'),
        ({"config_groups.group_0.weights.num_bits": 8}, {}, "group_0.weights.num_bits is 8"),
        ({"config_groups.group_0.weights.symmetric": False}, {}, "symmetric is false"),
        ({"config_groups.group_0.weights.group_size": 16}, {}, "group_size is 16.*32"),
        ({"config_groups.group_0.weights.group_size": 128}, {}, " 64 .* 128 "),
        ({"config_groups.group_0.input_activations": {"num_bits": 8}}, {}, "input_activations"),
        ({"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ({}, {"_scale": None}, f"{UP}_scale: "),
        ({}, {"_packed": np.zeros((64, 8), "f4")}, "_packed .*F32"),
        ({}, {"_scale": np.zeros((64, 1), "f4")}, r"_scale .*\[64, 1\].*\[64, 2\]"),
        ({}, {"_g_idx": np.zeros(64, "i4")}, f"{UP}_g_idx"),
    ],
)
def test_other_schemes_and_damage_are_refused(fields, change, message, trained, tmp_path):
    folder = shutil.copytree(trained("deepseek_v3", "int4").folder, tmp_path / "source")
    zoo.edit_json(folder / "config.json", {"quantization_config": fields})
    stored = load_file(folder / "model.safetensors") | {UP + k: x for k, x in change.items()}
    save_file({k: x for k, x in stored.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        open_model(folder)


def expert_bytes(module):
    arrays = params.arrays(module).items()
    return sum(x.nbytes for path, x in arrays if ".experts." in path and "latent" not in path)


@pytest.mark.parametrize(("name", "format"), [("deepseek_v3", "int4"), ("kimijax", "mxfp4")])
def test_every_source_loads_packed(name, format, trained):
    case = trained(name, format)
    with case.model.mesh_context():
        expected = params.arrays(Decoder(case.model))
        for source in (case.run, case.folder):
            model = open_model(source).for_decoding()
            assert expert_bytes(model) == expert_bytes(case.model) * 4.5 / 32
            np.testing.assert_equal(*jax.device_get((params.arrays(Decoder(model)), expected)))


def test_the_engine_decodes_packed_experts_as_training_ran_them(trained):
    case = trained("deepseek_v3", "int4")
    engine = Engine(open_model(case.folder).for_decoding(), max_length=32, slots=1, chunk=8)
    prompt = list(range(5, 16))
    [completion] = engine.generate([Request(prompt, max_tokens=6, seed=0)])
    logprobs = jax.nn.log_softmax(case.model([prompt + completion.tokens[:-1]]).logits[0, -6:])
    expected = np.asarray(logprobs)[np.arange(6), completion.tokens]
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.four_devices
def test_packed_experts_are_read_shard_by_shard(trained, monkeypatch):
    case, tokens = trained("deepseek_v3", "int4"), np.arange(12).reshape(4, 3)
    monkeypatch.setattr(weight_map, "BLOCK_ELEMENTS", 1500)  # row blocks that straddle shards
    expected = case.model(tokens).logits
    for source, sizes in [(case.run, {"fsdp": 4}), (case.folder, {"expert": 2, "tensor": 2})]:
        model = open_model(source).for_decoding(MeshConfig(**sizes).build())
        words = params.arrays(model)["spans.1.layers.0.ffn.experts.down.words"]
        assert words.addressable_shards[0].data.size == words.size / 4
        np.testing.assert_allclose(model(tokens).logits, expected, atol=1e-4)
