import math
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import kimijax
from kimijax import params
from kimijax.data import open_corpus
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import evaluate
from kimijax.storage.files import exclusive
from kimijax.train import RunFolder, load_run_config, train
from pallas_kernels.hardware import chips


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_run_learns_and_keeps_its_record(finished):
    record, rows = finished.record(), finished.metrics()
    steps = [row for row in rows if "loss" in row]
    assert (record.status, record.step, record.tokens) == ("finished", 40, 40 * 4 * 32)
    assert steps[0]["loss"] == pytest.approx(math.log(257), rel=0.02)
    assert record.loss < 2.5
    assert [row["step"] for row in steps] == list(range(1, 41))
    assert [row["step"] for row in rows if "eval_loss" in row] == [10, 20, 30, 40]
    for key in ("tokens_per_second", "flops_per_second", "grad_norm", "expert_load", "aux_loss"):
        assert steps[-1][key] > 0
    assert finished.checkpoint_steps() == [16, 40]
    sublayers = finished.diagnostics()["sublayers"]
    assert [part["kind"] for part in sublayers] == ["kda", "mlp", "mla", "moe"]
    assert sum(sublayers[-1]["source_weights"]) == pytest.approx(1)


def test_qk_clip_holds_the_logits_near_its_threshold(finished):
    steps = [row for row in finished.metrics() if "loss" in row]
    assert sum(row["clipped_heads"] for row in steps) > 20
    assert steps[-1]["max_logit"] < 2 * finished.config().optimizer.threshold


def test_the_loaded_model_is_the_one_that_was_scored(finished, config):
    model, corpus = kimijax.load(finished.path), open_corpus(config.data)
    batches = corpus.eval_batches(batch_size=4, seq_len=32, max_tokens=256)
    assert evaluate(model, batches, corpus.tokenizer.token_bytes).loss == finished.record().loss
    bias = np.asarray(params.arrays(model)["spans.0.layers.1.ffn.bias"])
    assert np.abs(bias).max() > 1e-3 and abs(bias.sum()) < 1e-6


def test_partial_characters_count_as_one_byte_each(finished):
    from kimijax.data.corpus import pack

    model, tokenizer = finished.model(), finished.tokenizer()
    uniform = params.with_arrays(model, {"head": 0 * model.head[...]})
    row = [tokenizer.eos_id, *"é".encode() * 15, tokenizer.eos_id, 0xC3]
    score = evaluate(
        uniform, [pack(np.array([row] * 4, np.int32), tokenizer.eos_id)], tokenizer.token_bytes
    )
    assert (score.tokens, score.bytes) == (128, 124)
    assert score.bits_per_byte == pytest.approx(math.log2(257))


def test_a_finished_run_is_left_alone_even_at_another_cadence(finished, config):
    before = contents(finished.path)
    assert train(config.override({"train.log_every": 7}), finished.path) == finished.record()
    assert contents(finished.path) == before


def test_nothing_else_writes_into_a_run(finished, config, config_file, tmp_path):
    before = contents(finished.path)
    with pytest.raises(UserError, match=r"optimizer\.lr .*0\.01.*0\.02"):
        train(config.override({"optimizer.lr": 0.02}), finished.path)
    with pytest.raises(UserError, match="its text"):
        train(config.override({"data.sources": str(config_file.parent / "1*.txt")}), finished.path)
    with exclusive(finished.path), pytest.raises(UserError, match="in use by another process"):
        train(config, finished.path)
    assert contents(finished.path) == before
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="not a run folder"):
        train(config, tmp_path)


def test_a_fork_is_the_run_it_would_have_been_from_scratch(finished, config, history, tmp_path):
    short = config.override({"train.steps": 20})
    fork = {"train.fork": {"run": str(finished.path), "step": 16}}
    train(short, tmp_path / "scratch")
    train(short.override(fork), tmp_path / "fork")
    assert history(tmp_path / "fork") == history(tmp_path / "scratch")
    for change, message in [
        ({"seed": 1}, "seed .*0.*1"),
        ({"train.steps": 17}, r"train\.fork: .* 16\b"),
    ]:
        with pytest.raises(UserError, match=message):
            train(short.override(fork | change), tmp_path / "refused")


def test_init_starts_from_another_runs_weights(finished, config, tmp_path):
    changes = {"init": str(finished.path), "train.steps": 1, "optimizer.lr": 1e-12}
    train(config.override(changes), tmp_path)
    before, after = (params.arrays(f.model(), nnx.Param) for f in (finished, RunFolder(tmp_path)))
    for name, weight in before.items():
        np.testing.assert_allclose(after[name], weight, atol=1e-7, err_msg=name)


def test_a_diverged_run_is_recorded_and_keeps_a_good_checkpoint(config, tmp_path):
    wild = {
        "optimizer.lr": 200.0,
        "optimizer.schedule.warmup_steps": 400,
        "train.checkpoint_every": 1,
    }
    record, folder = train(config.override(wild), tmp_path), RunFolder(tmp_path)
    assert record.status == "diverged" and "limit" in record.reason and record.loss is None
    # The weights after step - 1 gave the bad loss; those after step - 2 gave the last good one.
    assert folder.checkpoint_steps() == [record.step - 2]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(folder.model()))
    assert train(config.override(wild), tmp_path) == record


def test_repeating_data_is_announced_and_trackers_get_the_metrics(config, tmp_path, caplog):
    pytest.importorskip("tensorboardX")
    (tmp_path / "short.txt").write_text("A short text, soon used up.\n" * 20)
    changes = {"data.sources": str(tmp_path / "short.txt"), "train.steps": 6}
    record = train(config.override(changes | {"train.trackers": ["tensorboard"]}), tmp_path / "run")
    assert record.epochs > 1 and f"{record.epochs:.3g}" in caplog.text
    assert b"eval_loss" in next(tmp_path.glob("run/tensorboard/events*")).read_bytes()


def test_a_known_chip_gives_mfu_and_a_profile_changes_nothing(
    finished, config, history, tmp_path, monkeypatch
):
    assert "mfu" not in finished.metrics()[0]
    monkeypatch.setitem(chips.CHIPS, "cpu", chips.Chip("cpu", "cpu", 1e12, 2**40, 1.0, ("cpu",)))
    train(config.override({"train.profile": {"start": 9, "steps": 2}}), tmp_path)
    row = RunFolder(tmp_path).metrics()[0]
    assert row["mfu"] == pytest.approx(row["flops_per_second"] / 1e12)
    assert len(list(tmp_path.glob("profile/plugins/profile/*/*.xplane.pb"))) == 1
    assert history(tmp_path) == history(finished.path)


def test_a_run_that_ends_before_its_profile_is_profiled_all_the_same(config, tmp_path):
    train(config.override({"train.steps": 2, "train.profile": {"start": 10}}), tmp_path)
    assert len(list(tmp_path.glob("profile/plugins/profile/*/*.xplane.pb"))) == 1


def test_a_damaged_checkpoint_is_a_clear_error(finished, tmp_path):
    shutil.copytree(finished.path, tmp_path / "run")
    for file in tmp_path.glob("run/checkpoints/40/weights/**/d/*"):
        file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(UserError, match="damaged"):
        kimijax.load(tmp_path / "run")


def test_a_checkpoint_runs_its_plugins_only_when_trusted(finished, config_file, tmp_path):
    shutil.copytree(finished.path, tmp_path / "run")
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = load_run_config(config_file, {"model.vocab_size": 257})
    RunFolder(tmp_path / "run").write_setup(
        config.override({"plugins": [str(tmp_path / "plugin.py")]}), None
    )
    with pytest.raises(UserError, match="trust"):
        kimijax.load(tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    kimijax.load(tmp_path / "run", trust_plugins=True)
    assert (tmp_path / "ran").exists()
