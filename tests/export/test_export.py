"""Writing a folder: verification, streaming, and what is left when things go wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kimijax
from kimijax import checkpoint
from kimijax.errors import DamagedError, UserError
from kimijax.export import convert, export_model, import_model, verify
from kimijax.export.expectation import near_ties
from kimijax.export.hf import safetensors, weight_map
from kimijax.export.load import SavedRun
from kimijax.layers import MixerConfig, MoEConfig
from tests.export import zoo

ROOT = Path(__file__).parents[2]


def test_export_verifies_the_weights_as_written(case, tmp_path):
    out = tmp_path / "my model v1.5"
    result = export_model(case("kimijax-everything").run, out, dtype="bfloat16").verification
    assert (result.status, result.positions, result.routings) == ("verified", 166, 332)
    assert result.logit_error < 1e-4
    assert zoo.read_json(out / "kimijax.json")["verification"]["logit_error"] == result.logit_error
    card = (out / "README.md").read_text()
    assert f"{result.logit_error:.1e}" in card and "seq_len: 96" in card
    assert not any(entry.is_dir() for entry in out.iterdir())


@pytest.mark.slow
def test_swapped_norms_fail_loudly_although_they_would_round_trip(make_case, monkeypatch, tmp_path):
    run = make_case(zoo.model_config({"mixers.mla.q_rank": 12, "layers": 1})).run
    monkeypatch.setitem(weight_map._MLA, "q_norm", "kv_a_layernorm.weight")
    monkeypatch.setitem(weight_map._MLA, "kv_norm", "q_a_layernorm.weight")
    with pytest.raises(UserError, match=r"logits .*out-failed-1"):
        export_model(run, tmp_path / "out")
    [kept] = tmp_path.iterdir()
    assert kept.name == "out-failed-1"
    assert zoo.read_json(kept / "kimijax.json")["verification"]["status"] == "failed"


@pytest.mark.parametrize(
    "problem",
    [{"logit_error": 3e-4}, {"logit_error": np.nan}, {"wrong_routings": 1}, {"unloaded": ["a"]}],
    ids=str,
)
def test_each_problem_fails_verification(problem):
    counts = {"routings": 4, "near_ties": 1, "wrong_routings": 0}
    fine = {"logit_error": 1e-4, "unloaded": [], "versions": "", **counts}
    logits = np.full((1, 4, 3), 2.0)
    assert verify.judge(fine, logits).status == "verified"
    assert verify.judge(fine | problem, logits).status == "failed"


def test_near_ties_among_experts_and_among_groups():
    moe = MoEConfig(experts=4, top_k=1, hidden=1, groups=2)
    scores = [[0.9, 0.5, 0.3, 0.3], [0.9, 0.89999, 0, 0], [0.9, 0.1, 0.6, 0.4], [0.9, 0.5, 0.9, 0]]
    assert near_ties(np.array(scores), moe).tolist() == [False, True, True, False]


def test_a_tie_that_falls_the_other_way_is_no_mismatch(case, make_case, pytorch, tmp_path):
    """Routers here score all experts alike, and the export's biases favour the last by a hair."""
    plain = case("deepseek_v3-plain")
    level = {
        k: 0 * v if k.endswith(("router", "ffn.bias")) else v for k, v in plain.weights.items()
    }
    hair = np.arange(6, dtype=np.float32) * np.float32(1e-6)
    tilted = {k: v + hair if k.endswith("ffn.bias") else v for k, v in level.items()}
    expected, folder = (
        make_case(plain.config, level).expected,
        make_case(plain.config, tilted).folder,
    )
    result = pytorch("check", folder, expected)
    assert result["near_ties"] == result["routings"] and result["logit_error"] < 1e-4

    strict = {k: v & False if k.startswith("ties") else v for k, v in np.load(expected).items()}
    np.savez(tmp_path / "strict.npz", **strict)
    assert pytorch("check", folder, tmp_path / "strict.npz")["wrong_routings"] == result["routings"]


@pytest.mark.parametrize(("obstacle", "named"), [("no torch", "'.[torch]'"), ("memory", " GB ")])
def test_says_not_verified(obstacle, named, case, monkeypatch, tmp_path):
    if obstacle == "memory":
        assert 0 < verify.free_memory() < np.inf
        monkeypatch.setattr(verify, "free_memory", lambda: 1e6)
    else:
        monkeypatch.setitem(sys.modules, "torch", None)
    result = export_model(case("llama-plain").run, tmp_path / "out").verification
    assert result.status == "not verified" and named in result.reason
    assert zoo.read_json(tmp_path / "out/kimijax.json")["verification"]["status"] == "not verified"
    assert "not verified" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_a_model_too_large_for_memory_is_verified_by_its_first_layers(case, monkeypatch, tmp_path):
    source = case("kimijax-everything")
    monkeypatch.setattr(verify, "free_memory", lambda: verify._memory_needed(source.config) - 1)
    result = export_model(source.run, tmp_path / "out", dtype="bfloat16").verification
    assert result.status == "partly verified" and result.logit_error < 1e-4 and result.routings
    assert f" {source.config.layers - 1} of {source.config.layers} " in result.summary()


def test_streams_in_row_blocks_chunks_and_shards(case, assert_parity, monkeypatch, tmp_path):
    source = case("kimijax-everything")
    monkeypatch.setattr(weight_map, "BLOCK_ELEMENTS", 250)
    monkeypatch.setattr(safetensors, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(checkpoint, "_CHUNK_BYTES", 4096)
    sizes, read = [], SavedRun.read
    monkeypatch.setattr(
        SavedRun, "read", lambda *a: (block := read(*a), sizes.append(block.size))[0]
    )
    zoo.save_run(tmp_path / "run", source.config, source.weights)
    export_model(tmp_path / "run", tmp_path / "out", verified=False)
    assert max(sizes) < 300
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3
    assert zoo.raw_tensors(tmp_path / "out") == zoo.raw_tensors(source.folder)
    assert_parity(source, tmp_path / "out")
    import_model(tmp_path / "out", tmp_path / "back")
    zoo.assert_same_weights(kimijax.load(tmp_path / "back"), source.weights)


def test_an_interrupted_export_leaves_nothing(case, monkeypatch, tmp_path):
    def interrupt(*arguments):
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "verify", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_model(case("llama-plain").run, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_never_overwrites(case):
    source = case("llama-plain")
    for convert_to, path in ((export_model, source.run), (import_model, source.folder)):
        with pytest.raises(UserError, match=f"{source.folder} .*--out"):
            convert_to(path, source.folder)


def test_a_damaged_checkpoint_is_explained(case, tmp_path):
    import_model(case("llama-plain").folder, tmp_path / "imported")
    (tmp_path / "imported/checkpoints/0/weights/head/0.0").unlink()
    trained = shutil.copytree(case("llama-plain").run, tmp_path / "trained")
    config = trained / "config.yaml"
    config.write_text(config.read_text().replace("hidden: 20", "hidden: 16"))
    (trained / "checksums.json").unlink()
    with pytest.raises(DamagedError, match="imported/checkpoints/0/weights"):
        export_model(tmp_path / "imported", tmp_path / "out", verified=False)
    with pytest.raises(UserError, match=r"\n.*ffn.*\b16\b"):
        export_model(trained, tmp_path / "out", verified=False)


PLUGIN = """
from kimijax.layers import GQAConfig

class UnknownConfig(GQAConfig):
    kind: str = "unknown"
"""


def test_a_plugins_subclass_is_not_taken_for_its_parent(case, monkeypatch, tmp_path):
    monkeypatch.setattr(MixerConfig, "kinds", dict(MixerConfig.kinds))
    run = shutil.copytree(case("llama-plain").run, tmp_path / "run")
    (run / "plugin.py").write_text(PLUGIN)
    settings = (run / "config.yaml").read_text().replace("kind: gqa", "kind: unknown")
    (run / "config.yaml").write_text(settings.replace("plugins: []", "plugins: [plugin.py]"))
    (run / "checksums.json").unlink()
    with pytest.raises(UserError, match="--trust-plugins"):
        export_model(run, tmp_path / "out")
    exported = export_model(run, tmp_path / "out", trust_plugins=True, verified=False)
    assert exported.model_type == "kimijax"


SAVE_ON_FOUR = """
import sys, jax
from kimijax import checkpoint
from kimijax.config.mesh import MeshConfig
from tests.export import zoo

checkpoint._CHUNK_BYTES = 4096
mesh = MeshConfig(fsdp=2, expert=2).build()
with jax.set_mesh(mesh):
    zoo.save_run(sys.argv[1], zoo.model_config(zoo.CASES["deepseek_v3-plain"]), mesh=mesh)
"""


@pytest.mark.slow
def test_a_checkpoint_from_four_devices_exports_on_one(case, cli, tmp_path):
    four, one = (os.environ | {"JAX_NUM_CPU_DEVICES": count} for count in "41")
    subprocess.run(
        [sys.executable, "-c", SAVE_ON_FOUR, tmp_path / "run"], env=four, cwd=ROOT, check=True
    )
    done = cli("export", "run", "--json", cwd=tmp_path, env=one)
    assert json.loads(done.stdout)["verification"]["status"] == "verified", done.stderr
    wanted = zoo.raw_tensors(case("deepseek_v3-plain").folder)
    assert zoo.raw_tensors(tmp_path / "exports/run") == wanted


@pytest.mark.slow
def test_the_subcommands_need_no_pytorch(case, cli, tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/torch.py").write_text("raise ImportError('no torch here')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "blocked")}}
    done = cli("import", case("llama-plain").folder, "--dtype", "bfloat16", "--json", **options)
    assert json.loads(done.stdout)["out"] == "runs/exported"
    assert "WARNING" not in done.stderr
    done = cli("export", "runs/exported", **options)
    assert done.returncode == 0 and all(x in done.stdout for x in ("bfloat16", "not verified"))
    done = cli("eval", "runs/exported", **options)
    assert done.returncode == 1 and "--data" in done.stderr and "Traceback" not in done.stderr
