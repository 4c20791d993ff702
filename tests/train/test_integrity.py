"""Damage to a run folder, file by file. tests/test_faults.py does it at random."""

import errno
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kimijax
from kimijax import checkpoint
from kimijax.errors import DamagedError, UserError
from kimijax.export import export_model, import_model
from kimijax.runs.long_context import ContextScores
from kimijax.storage.integrity import reading
from kimijax.train import RunFolder, load_run_config, pipeline, train
from tests.train.interrupted import train_until

# A read that was abandoned would print a traceback beside the message.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

SHORT = {"train.steps": 12, "train.checkpoint_every": 4}


def flip_in_largest(folder):
    """One bit in the middle of the file that holds the most."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".txt")
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.fixture(scope="module")
def short(small_file):
    return load_run_config(small_file, SHORT)


@pytest.fixture(scope="module")
def originals(short, tmp_path_factory):
    """A finished run, and the same one stopped with checkpoints at steps 4 and 8."""
    train(short, (root := tmp_path_factory.mktemp("runs")) / "whole")
    train_until(10, short, root / "stopped")
    return root


@pytest.fixture
def whole(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "whole")


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "stopped")


@pytest.mark.parametrize("item", ["weights", "optimizer", "progress"])
def test_a_run_goes_on_from_its_newest_sound_checkpoint(
    short, whole, stopped, history, item, caplog
):
    flip_in_largest(stopped / "checkpoints/8" / item)
    train(short, stopped)
    assert "checkpoints/8" in caplog.text
    assert history(stopped) == history(whole)


def test_with_no_sound_checkpoint_nothing_is_removed(short, stopped):
    for step in "48":
        flip_in_largest(stopped / "checkpoints" / step / "optimizer")
    with pytest.raises(DamagedError, match="4/optimizer"):
        train(short, stopped)
    assert RunFolder(stopped).checkpoint_steps() == [4, 8]


def test_damaged_text_is_not_blamed_on_a_checkpoint(short, stopped, monkeypatch):
    def compile_on_damaged_text(_, step):
        raise DamagedError(f"a shard, at step {step}")

    monkeypatch.setattr(pipeline.Pipeline, "_compile", compile_on_damaged_text)
    with pytest.raises(DamagedError, match="at step 8"):
        train(short, stopped)


def test_an_outage_is_not_taken_for_damage(tmp_path):
    with pytest.raises(UserError, match="try again") as caught, reading(tmp_path):
        raise Exception("while reading") from ValueError("UNAVAILABLE: no route to the store")
    assert not isinstance(caught.value, DamagedError)


def test_changed_weights_are_neither_loaded_nor_exported(whole, tmp_path):
    export_model(whole, tmp_path / "export", verified=False)
    import_model(tmp_path / "export", tmp_path / "imported")
    for run, folder in ((whole, "12/weights"), (tmp_path / "imported", "0/weights/head")):
        flip_in_largest(run / "checkpoints" / folder)
        with pytest.raises(DamagedError, match="/weights"):
            kimijax.load(run)
        with pytest.raises(DamagedError, match="/weights"):
            export_model(run, tmp_path / "again", verified=False)


def test_init_from_another_shape_names_the_tensors(short, whole, tmp_path):
    wider = short.override({"init": str(whole), "model.width": 32})
    with pytest.raises(UserError, match=r"head .*\(16, 257\).*\(32, 257\)") as error:
        train(wider, tmp_path / "wider")
    assert not isinstance(error.value, DamagedError)


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "config.yaml"])
def test_a_lost_record_costs_no_checkpoint(short, whole, stopped, history, name, caplog):
    (stopped / name).write_bytes(b"")
    with caplog.at_level("INFO"):
        train(short, stopped)
    assert str(stopped / "checkpoints/8") in caplog.text
    assert history(stopped) == history(whole)


def test_metrics_stay_plain_and_a_changed_one_is_noticed(whole, caplog):
    rows = RunFolder(whole).metrics()
    assert rows == [json.loads(line) for line in (whole / "metrics.jsonl").open()]
    replace_in(whole / "metrics.jsonl", '"loss": 5', '"loss": 4')
    assert RunFolder(whole).metrics() == rows and "spare/metrics.txt" in caplog.text


def test_an_edited_config_starts_new_runs_and_leaves_its_own_as_it_was(whole, tmp_path, caplog):
    replace_in(whole / "config.yaml", "steps: 12", "steps: 13")
    edited = load_run_config(whole / "config.yaml", {"init": str(whole)})
    assert train(edited, tmp_path / "new").steps == 13
    assert RunFolder(whole).config().train.steps == 12 and "config.original.yaml" in caplog.text
    (whole / "checksums.json").unlink()
    assert RunFolder(whole).config().train.steps == 13


def test_changed_copies_are_refused_and_a_changed_plugin_is_not_run(short, whole, tmp_path):
    folder, plugin = RunFolder(whole), tmp_path / "harmless.py"
    plugin.write_text("WIDTH = 16\n")
    folder.write_setup(folder.config().override({"plugins": [str(plugin)]}), None)
    flip_in_largest(whole / "tokenizer")
    with pytest.raises(DamagedError, match=r"tokenizer\.json"):
        folder.tokenizer()
    next(whole.glob("plugins/**/*.py")).write_text("raise SystemExit")
    with pytest.raises(DamagedError, match="plugins"):
        folder.config(trust_plugins=True)


def test_a_full_disk_is_one_message_and_keeps_the_last_checkpoint(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    weights = {"head": jnp.asarray(np.random.default_rng(0).random((256, 256), np.float32))}
    writer, limits = checkpoint.Writer(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.save(1, {}, weights=weights)
    writer.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        with pytest.raises(UserError, match=os.strerror(errno.EFBIG)):
            writer.save(2, {}, weights=weights)
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.close()
    assert [path.name for path in tmp_path.iterdir()] == ["1"] and "Traceback" not in caplog.text
    restored = checkpoint.restore(tmp_path / "1", "weights", weights)
    np.testing.assert_array_equal(restored["head"], weights["head"])


def test_an_optimizer_may_hold_scalars_and_random_keys(tmp_path):
    state = {"count": jnp.int32(7), "key": jax.random.key(3), "moment": jnp.ones(4, jnp.bfloat16)}
    writer = checkpoint.Writer(tmp_path)
    writer.save(1, {}, optimizer=state)
    writer.close()
    restored = checkpoint.restore(tmp_path / "1", "optimizer", state)
    assert all((restored[name] == state[name]).all() for name in state)


def test_a_slow_save_has_days(tmp_path):
    writer = checkpoint.Writer(tmp_path)
    assert writer._orbax._async_manager._timeout_secs > 24 * 3600
    writer.close()


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["step", "scores"]), inner),
)
RECORDS = st.dictionaries(st.sampled_from(["step", "scores", "recall"]), JSON).map(
    lambda rest: {"format_version": 1} | rest
)


@given(
    st.binary()
    | (JSON | RECORDS).map(lambda value: json.dumps(value).encode() + b"\n")
    | st.just(b"[" * 10**5 + b"\n")
)
def test_any_bytes_give_a_result_or_a_message(tmp_path_factory, content):
    folder = RunFolder(tmp_path_factory.getbasetemp() / "any-bytes")
    (folder.path / "spare").mkdir(parents=True, exist_ok=True)
    records = ["run.json", "scores.json", "long_context.json"]
    for name in (*records, "metrics.jsonl", "spare/metrics.txt"):
        (folder.path / name).write_bytes(content)
    assert all(isinstance(row["step"], int) for row in folder.metrics())
    assert isinstance(folder.scores(), dict)
    for read in (folder.record, lambda: ContextScores.of_run(folder.path)):
        with pytest.raises(UserError):
            read()
