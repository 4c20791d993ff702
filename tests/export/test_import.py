"""Reading Hugging Face folders as their makers lay them out, and refusing broken ones."""

import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kimijax
from kimijax import params
from kimijax.data import Source, load_tokenizer
from kimijax.errors import DamagedError, UserError
from kimijax.export import export_model, import_model, open_model, score_model
from kimijax.export.hf import safetensors, weight_map
from kimijax.runs.corpora import open_corpora
from kimijax.train import RunFolder, load_run_config, train
from tests.export import zoo

TRAP = "raise SystemExit('code from the folder ran')\n"
O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture
def copy(case, tmp_path):
    """An export without kimijax's own record, as a stranger's folder would be."""
    skip = shutil.ignore_patterns("kimijax.json")
    return lambda name: shutil.copytree(case(name).folder, tmp_path / "source", ignore=skip)


def rewrite(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("name", zoo.CASES)
def test_our_exports_come_back_unchanged(name, case, tmp_path):
    folder = shutil.copytree(case(name).folder, tmp_path / "source")
    (folder / "modeling_kimijax.py").write_text(TRAP)
    import_model(folder, tmp_path / "run")
    assert RunFolder(tmp_path / "run").record().status == "imported"
    model = kimijax.load(tmp_path / "run")
    assert model.config == case(name).config
    zoo.assert_same_weights(model, case(name).weights)


@pytest.mark.parametrize(
    "name", ["kimi_linear-rank-groups-unshared", "deepseek_v3-rank-groups-yarn-tied", "llama-plain"]
)
def test_what_transformers_saves_is_read(name, case, pytorch, tmp_path):
    pytorch("resave", case(name).folder, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = kimijax.load(tmp_path)
    assert model.config.layer_specs() == case(name).config.layer_specs()
    zoo.assert_same_weights(model, case(name).weights)


def test_an_edited_config_outranks_our_record(case, tmp_path):
    folder = shutil.copytree(case("llama-plain").folder, tmp_path / "source")
    zoo.edit_json(folder / "config.json", {"rope_theta": 77.0})
    assert open_model(folder).config.mixers["gqa"].rope.theta == 77


def test_a_cpu_computes_in_float32(make_case):
    trained = make_case(zoo.model_config({"dtype": "bfloat16"}))
    assert kimijax.load(trained.run).dtype == kimijax.load(trained.folder).dtype == np.float32


def test_config_saved_on_windows(copy, case):
    file = copy("llama-plain") / "config.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_model(file.parent).config.layer_specs() == case("llama-plain").config.layer_specs()


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("Moonlight-16B-A3B", "deepseek_v3-plain"),
        ("Kimi-K2", "deepseek_v3-rank-groups-yarn-tied"),
        ("Kimi-Linear-48B-A3B", "kimi_linear-plain"),
    ],
)
def test_a_small_model_with_a_releases_fields(release, name, published, copy, case):
    folder = copy(name)
    ours, theirs = zoo.read_json(folder / "config.json"), published[release]["config"]
    sizes = {field: ours[field] for field in theirs.keys() & ours.keys() - {"model_type"}}
    (folder / "config.json").write_text(json.dumps(theirs | sizes))
    model = kimijax.load(folder)
    assert model.config.layer_specs() == case(name).config.layer_specs()
    zoo.assert_same_weights(model, case(name).weights)


def test_kimi_k2s_layout_with_partial_fp8_blocks(make_case, monkeypatch, tmp_path):
    source = make_case(zoo.model_config({"width": 136, "mlp.hidden": 260, "mixers.mla.q_rank": 10}))
    folder = shutil.copytree(source.folder, tmp_path / "k2")
    rng = np.random.default_rng(0)
    stored, wanted = {}, load_file(folder / "model.safetensors")
    for name, weight in wanted.items():
        stored[name] = weight.copy()
        if "_proj" in name:
            scales = rng.uniform(0.5, 2, [-(-size // 128) for size in weight.shape]).astype("f4")
            stored[name] = (100 * weight).astype(jnp.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales
            for (i, j), scale in np.ndenumerate(scales):
                block = np.s_[128 * i : 128 * (i + 1), 128 * j : 128 * (j + 1)]
                weight[block] = stored[name][block].astype("f4") * scale
    stored["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, "f4")
    save_file(stored, folder / "model.safetensors")
    (folder / "modeling_deepseek.py").write_text(TRAP)
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    fields = {"model_type": "kimi_k2", "quantization_config": fp8, "auto_map": code}
    zoo.edit_json(folder / "config.json", fields)

    monkeypatch.setattr(weight_map, "BLOCK_ELEMENTS", 10_000)  # row blocks that straddle FP8's
    assert import_model(folder, tmp_path / "run").dtype == "float32"
    assert (
        export_model(tmp_path / "run", tmp_path / "out", verified=False).model_type == "deepseek_v3"
    )
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), wanted)
    assert fields.keys() & zoo.read_json(tmp_path / "out/config.json").keys() == {"model_type"}

    del stored[f"{O_PROJ}_scale_inv"]
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{O_PROJ}_scale_inv: "):
        kimijax.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(O_PROJ), f"source .*{O_PROJ}: "),
        (lambda w: w.update(extra=np.ones(2, "f4")), r"model\.safetensors .*extra\b"),
        (lambda w: w.update({O_PROJ: w[O_PROJ].T.copy()}), rf"{O_PROJ} .*\[32, 24\].*\[24, 32\]"),
        (lambda w: w.update({O_PROJ: w[O_PROJ].astype("i1")}), f"{O_PROJ} .*I8"),
    ],
    ids=["missing", "unmapped", "misshapen", "integer"],
)
def test_wrong_tensors_are_named(change, message, copy, tmp_path):
    rewrite(folder := copy("llama-plain"), change)
    with pytest.raises(UserError, match=message):
        import_model(folder, tmp_path / "run")
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model-00002*", lambda f: f.write_bytes(f.read_bytes()[:-1]), r"00002\S* .*\("),
        ("model-00002*", lambda f: f.write_text("version https://git-lfs"), "git lfs pull"),
        ("model-00002*", lambda f: f.unlink(), r"00002.*index\.json"),
        ("*index.json", lambda f: f.rename(f.with_name("pytorch_model.bin")), r"\.bin"),
        (
            "*index.json",
            lambda f: zoo.edit_json(f, {"weight_map.a": "../b"}),
            "index.json: weight_map",
        ),
        ("config.json", lambda f: f.write_text("{"), r"config\.json .*JSON"),
        ("config.json", lambda f: f.unlink(), "run.json .*config.json"),
        (
            "config.json",
            lambda f: zoo.edit_json(f, {"quantization_config.quant_method": "gptq"}),
            "quantization_config.quant_method",
        ),
    ],
)
def test_damaged_folders_are_explained(file, damage, message, case, monkeypatch, tmp_path):
    monkeypatch.setattr(safetensors, "SHARD_BYTES", 30_000)
    export_model(case("llama-plain").folder, tmp_path / "out", verified=False)
    damage(next((tmp_path / "out").glob(file)))
    with pytest.raises(UserError, match=message):
        kimijax.load(tmp_path / "out")


@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(offset, copy):
    folder = copy("llama-grouped-yarn-tied")
    rewrite(folder, lambda w: w.update({weight_map.HEAD: w[weight_map.EMBEDDING] + offset}))
    assert kimijax.load(folder).config.tie_embeddings == (offset == 0)


def test_bfloat16_and_usage_settings_survive_the_round_trip(case, tmp_path):
    source, run, back = (tmp_path / name for name in ("source", "run", "back"))
    export_model(case("kimi_linear-plain").run, source, dtype="bfloat16", verified=False)
    zoo.edit_json(source / "generation_config.json", {"eos_token_id": [3, 4], "top_p": 0.9})
    zoo.edit_json(source / "config.json", {"bos_token_id": 7, "max_position_embeddings": 9999})
    assert import_model(source, run).dtype == "bfloat16"
    zoo.assert_same_weights(kimijax.load(run), params.arrays(kimijax.load(source)))
    export_model(run, back, verified=False)
    assert zoo.raw_tensors(back) == zoo.raw_tensors(source)
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert zoo.read_json(back / file) == zoo.read_json(source / file)


def test_a_folder_without_a_tokenizer(copy, case, tmp_path):
    folder = copy("llama-plain")
    (folder / "tokenizer.json").unlink()
    assert not import_model(folder, tmp_path / "run").has_tokenizer
    export_model(tmp_path / "run", tmp_path / "out", verified=False)
    zoo.assert_same_weights(kimijax.load(tmp_path / "out"), case("llama-plain").weights)
    with pytest.raises(UserError, match=r"tokenizer\.json .*run/tokenizer"):
        score_model(tmp_path / "run")


def test_token_ids_follow_a_tokenizer_that_training_brought(copy, tmp_path):
    folder = copy("llama-plain")
    (folder / "tokenizer.json").unlink()
    zoo.edit_json(folder / "config.json", {"eos_token_id": 2})
    import_model(folder, tmp_path / "imported")
    shutil.copytree(
        tmp_path / "imported", tmp_path / "run", ignore=shutil.ignore_patterns("origin*")
    )
    run = RunFolder(tmp_path / "run")
    run.write_setup(RunFolder(tmp_path / "imported").config(), load_tokenizer("bytes"))
    export_model(run.path, tmp_path / "out", verified=False)
    assert zoo.read_json(tmp_path / "out/config.json")["eos_token_id"] == 256


def test_a_prediction_layer_is_skipped_and_listed(copy, case, caplog):
    def add_layer(weights):
        last = {k: x for k, x in weights.items() if k.startswith("model.layers.2.")}
        weights |= {name.replace("layers.2.", "layers.3."): x for name, x in last.items()}
        weights["model.layers.3.eh_proj.weight"] = np.ones((24, 48), "f4")

    rewrite(folder := copy("deepseek_v3-plain"), add_layer)
    zoo.edit_json(folder / "config.json", {"num_nextn_predict_layers": 1})
    zoo.assert_same_weights(kimijax.load(folder), case("deepseek_v3-plain").weights)
    assert all(name in caplog.text for name in ("layers.3.", "eh_proj", "experts.N.up_proj"))


def test_absent_fields_mean_what_they_do_to_transformers(make_case, assert_parity):
    moe = {"experts": 16, "top_k": 8, "groups": 8, "top_groups": 4, "scale": 2.5}
    source = make_case(zoo.model_config({"layers": 4, "dense_layers": 3, "moe": moe}))
    settings = zoo.read_json(file := source.folder / "config.json")
    absent = ["num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"]
    absent += ["first_k_dense_replace", "n_shared_experts", "norm_topk_prob", "rope_interleave"]
    file.write_text(json.dumps({key: x for key, x in settings.items() if key not in absent}))
    assert open_model(source.folder).config == source.config
    assert_parity(source)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused_by_name(value, copy, case, tmp_path):
    rewrite(folder := copy("llama-plain"), lambda w: w[O_PROJ].put(5, value))
    weights = {path: x.copy() for path, x in case("llama-plain").weights.items()}
    weights["head"][1, 2] = value
    zoo.save_run(run := tmp_path / "run", case("llama-plain").config, weights)
    for path, name in ((folder, O_PROJ), (run, "head")):
        with pytest.raises(UserError, match=f"{name}.* NaN"):
            kimijax.load(path)
        with pytest.raises(UserError, match=f"{name}.* NaN"):
            (import_model if path is folder else export_model)(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_page_of_an_export_is_checked(case, monkeypatch, tmp_path):
    monkeypatch.setattr(safetensors, "_PAGE", 1000)
    export_model(case("llama-plain").run, tmp_path / "out", verified=False)
    sound = (file := tmp_path / "out/model.safetensors").read_bytes()
    for place in range(len(sound) - 1, 8 + int.from_bytes(sound[:8], "little"), -9001):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(DamagedError, match=r"model\.safetensors"):
            kimijax.load(tmp_path / "out")
    rewrite(tmp_path / "out", lambda weights: weights[O_PROJ].fill(1))  # as fine-tuning does
    assert (
        params.arrays(kimijax.load(tmp_path / "out"))["spans.0.layers.0.mixer.out"][1] == 1
    ).all()


def test_further_training_begins_documents_with_the_models_bos(copy, tmp_path):
    zoo.edit_json((folder := copy("llama-plain")) / "config.json", {"bos_token_id": 7})
    import_model(folder, tmp_path / "imported")
    words = np.random.default_rng(0).integers(10**6, size=(400, 5))
    (text := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{row}"}}\n' for row in words))
    (other := tmp_path / "other.txt").write_text("Some other text.")
    changes = {"data": {"sources": str(text), "eval.other": str(other)}, "train.steps": 1}
    config = load_run_config(tmp_path / "imported/config.yaml", changes)
    batch = next(open_corpora(config)[0].train_batches(seed=0, batch_size=2, seq_len=96))
    assert 256 not in batch.tokens and 7 not in batch.targets
    np.testing.assert_array_equal(batch.tokens[:, 1:] == 7, batch.targets[:, :-1] == 256)

    record = train(config, run := tmp_path / "run")
    shutil.rmtree(tmp_path / "imported")
    [scores] = RunFolder(run).scores().values()
    assert score_model(run).loss == pytest.approx(record.loss, rel=1e-5)
    assert score_model(run, [Source(path=str(other))]).loss == pytest.approx(scores["loss"], 1e-5)
    export_model(run, tmp_path / "out", verified=False)
    assert zoo.read_json(tmp_path / "out/config.json")["bos_token_id"] == 7


def test_hub_names(copy, monkeypatch, tmp_path):
    folder, asked = copy("llama-plain"), []

    def snapshot_download(name, allow_patterns):
        asked.append(allow_patterns)
        if name != "owner/model":
            raise OSError("404")
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    assert open_model("owner/model").origin.name == "owner/model"
    with pytest.raises(UserError, match=r"owner/other .*404"):
        open_model("owner/other")
    asked.clear()
    with pytest.raises(UserError, match=r"source/typo .*OWNER/NAME"):
        open_model("source/typo")
    zoo.edit_json(folder / "config.json", {"hidden_act": "gelu"})
    with pytest.raises(UserError, match="hidden_act"):
        open_model("owner/model")
    assert asked == [["config.json", "plugins/*"]]


@pytest.mark.slow
def test_an_imported_model_trains_further(case, tmp_path):
    source, text = case("llama-grouped-yarn-tied"), tmp_path / "text.txt"
    export_model(source.run, tmp_path / "source", dtype="bfloat16", verified=False)
    zoo.edit_json(tmp_path / "source/generation_config.json", {"top_p": 0.9})
    import_model(tmp_path / "source", tmp_path / "imported")
    text.write_text("the quick brown fox. " * 500)
    changes = {"data.sources": [str(text)], "train.steps": 3, "train.batch_size": 2}
    record = train(load_run_config(tmp_path / "imported/config.yaml", changes), tmp_path / "new")
    assert record.status == "finished"

    before, after = (params.arrays(kimijax.load(tmp_path / run)) for run in ("imported", "new"))
    assert all(0 < np.abs(after[path] - before[path]).max() < 1e-3 for path in before)
    assert export_model(tmp_path / "new", tmp_path / "out", verified=False).dtype == "float32"
    assert zoo.read_json(tmp_path / "out/generation_config.json")["top_p"] == 0.9


@pytest.mark.slow
def test_real_weights(pytorch, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = open_model(name).folder
    import_model(name, tmp_path / "run")
    text = "The capital of France is Paris. In 1889 it got a tower of wrought iron, 330 m tall."
    tokens = [RunFolder(tmp_path / "run").tokenizer().encode(text)]
    assert tokens == pytorch("tokenize", original, [text])["input_ids"]
    pytorch("logits", original, tokens, tmp_path / "logits.npy")
    theirs, ours = np.load(tmp_path / "logits.npy"), kimijax.load(tmp_path / "run")(tokens).logits
    assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()

    exported = export_model(tmp_path / "run", tmp_path / "back")
    assert exported.verification.status == "verified"
    assert zoo.raw_tensors(tmp_path / "back") == zoo.raw_tensors(original)
    assert pytorch("tokenize", tmp_path / "back", [text]) == pytorch("tokenize", original, [text])


@pytest.mark.parametrize("normalize", [None, True])
@pytest.mark.parametrize("kind", [{"kind": "moe"}, {"kind": "latent_moe", "latent": 14}], ids=str)
def test_a_lone_experts_weight_survives_both_ways(kind, normalize, make_case, assert_parity):
    source = make_case(zoo.model_config({"moe": kind | {"top_k": 1, "normalize": normalize}}))
    assert_parity(source)
    (source.folder / "kimijax.json").unlink()
    assert open_model(source.folder).config.moe.normalize == normalize
