"""Run folders at gs://, through the real clients, against a store that the tests serve."""

import os
import re
import sys
import threading

import jax
import numpy as np
import pytest
from orbax.checkpoint._src.path import gcs_utils
from typer.testing import CliRunner

import kimijax
from kimijax import params
from kimijax.cli import app
from kimijax.errors import DamagedError, UserError
from kimijax.export import export_model, import_model, score_model
from kimijax.storage import files, gcs, integrity
from kimijax.train import RunFolder, load_run_config, train
from tests.train import fake_gcs
from tests.train.interrupted import train_until

ROOT = f"gs://{fake_gcs.BUCKET}"
SHORT = {"train.steps": 12, "train.checkpoint_every": 4, "train.keep_steps": [4]}


@pytest.fixture(scope="module", autouse=True)
def store():
    pytest.importorskip("google.auth")
    with pytest.MonkeyPatch.context() as patch, fake_gcs.serving(patch) as store:
        yield store


@pytest.fixture(scope="module")
def short(small_file):
    return load_run_config(small_file, SHORT)


@pytest.fixture(scope="module")
def local(short, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("local"))
    train(short, folder.path)
    return folder


@pytest.fixture(scope="module")
def remote(short, store):
    """A run that was interrupted, as if while it wrote the checkpoint of step 8, and resumed."""
    folder = RunFolder(f"{ROOT}/runs/a")
    store.put("runs/a/", b"")  # as the console makes a folder
    train_until(10, short, folder.path)
    assert folder.checkpoint_steps() == [4, 8] and len(folder.metrics()) == 10
    del store.objects["runs/a/checkpoints/8/commit_success.txt"]
    assert folder.checkpoint_steps() == [4]
    train(short, f"{ROOT}/runs/a")
    return folder


def same_weights(*paths):
    weights = [params.arrays(kimijax.load(path)) for path in paths]
    return jax.tree.all(jax.tree.map(np.array_equal, *weights))


def test_a_resumed_run_in_a_bucket_is_the_local_one(remote, local, history, store):
    assert history(remote.path) == history(local.path)
    assert remote.diagnostics() == local.diagnostics() and remote.config() == local.config()
    assert same_weights(f"{ROOT}/runs/a", local.path)
    steps = {name.split("/")[3] for name in store.objects if name.startswith("runs/a/checkpoints/")}
    assert steps == {"4", "12"} and "runs/a/.lock" not in store.objects
    assert score_model(f"{ROOT}/runs/a").loss == pytest.approx(remote.record().loss)


def test_the_command_line_keeps_the_url(remote, small_file):
    settings = [f"--set={key}={value}" for key, value in SHORT.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kimijax.runtime.process.reuse_cpu_memory", lambda: None)
        result = CliRunner().invoke(
            app, ["train", str(small_file), f"--out={ROOT}/runs/a", *settings]
        )
    assert f"{ROOT}/runs/a: finished at step 12" in result.stdout
    for verb in (["export", "run"], ["ladder", "smoke"], ["prepare", "text"]):
        refusal = CliRunner().invoke(app, [*verb, "--out", f"{ROOT}/out"]).exception
        assert isinstance(refusal, UserError) and "gs://" in str(refusal)


def test_fork_and_init_read_a_bucket(remote, local, short, history, tmp_path):
    train(short.override({"train.fork": {"run": f"{ROOT}/runs/a", "step": 4}}), tmp_path / "fork")
    assert history(tmp_path / "fork") == history(local.path)
    train(short.override({"init": f"{ROOT}/runs/a", "train.steps": 1}), tmp_path / "init")
    started = RunFolder(tmp_path / "init")
    assert started.config().init == f"{ROOT}/runs/a"
    assert started.metrics()[0]["loss"] < local.metrics()[0]["loss"] - 0.1


def test_export_reads_a_bucket_and_import_writes_one(remote, local, tmp_path):
    export_model(f"{ROOT}/runs/a", tmp_path, verified=False)
    import_model(tmp_path, f"{ROOT}/imported")
    assert same_weights(f"{ROOT}/imported", tmp_path) and same_weights(tmp_path, local.path)
    assert load_run_config(f"{ROOT}/imported/config.yaml").init == f"{ROOT}/imported"
    with pytest.raises(UserError, match="not empty"):
        import_model(tmp_path, f"{ROOT}/runs/a")


def test_a_model_is_saved_into_a_bucket(remote):
    kimijax.save(kimijax.load(remote.path), f"{ROOT}/saved", like=remote.path)
    assert same_weights(f"{ROOT}/saved", remote.path)


def test_plugins_in_a_bucket_run_only_when_trusted(local, tmp_path):
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    folder = RunFolder(f"{ROOT}/with-plugin")
    folder.write_record(local.record())
    folder.write_setup(local.config().override({"plugins": [str(tmp_path / "plugin.py")]}), None)
    with pytest.raises(UserError, match="--trust-plugins"):
        folder.config()
    assert not (tmp_path / "ran").exists()
    folder.config(trust_plugins=True)
    assert (tmp_path / "ran").exists()


def test_a_damaged_object_is_noticed(remote, store):
    chunks = [
        name for name in store.objects if re.match(r"runs/a/checkpoints/4/weights/.*d/", name)
    ]
    largest = max(chunks, key=lambda name: len(store.objects[name][1]))
    sound = store.objects[largest][1]
    store.put(largest, sound[:999] + bytes([sound[999] ^ 1]) + sound[1000:])
    with pytest.raises(DamagedError):
        kimijax.load(f"{ROOT}/runs/a/checkpoints/4")
    store.put(largest, sound)
    assert {"config.yaml", "tokenizer/tokenizer.json"} <= integrity.sealed(remote.path).keys()
    assert "weights/_METADATA" in integrity.sealed(remote.latest_checkpoint())


def test_a_zonal_bucket_gets_the_driver_that_orbax_writes_with(monkeypatch):
    monkeypatch.setattr(gcs_utils, "is_zonal_bucket", lambda name: name == "zonal")
    monkeypatch.delenv("TENSORSTORE_GCS_BACKEND")
    for bucket, driver in (("zonal", "gcs_grpc"), ("regional", "gcs")):
        found = gcs.kvstore(files.as_path(f"gs://{bucket}/runs/a"))
        assert found == {"driver": driver, "bucket": bucket, "path": "runs/a/"}


def test_a_live_lock_refuses_and_a_dead_one_lapses(store, monkeypatch):
    folder = files.as_path(f"{ROOT}/locked")
    monkeypatch.setattr(gcs, "RENEW_SECONDS", 0.02)
    with gcs.exclusive(folder), pytest.raises(UserError, match="in use"):
        gcs.exclusive(folder).__enter__()
    store.put("locked/.lock", b"a process that was killed")
    monkeypatch.setattr(gcs, "LEASE_SECONDS", 0.1)
    ended = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda code: ended.set())
    with gcs.exclusive(folder):
        assert not ended.is_set()
        store.put("locked/.lock", b"one that took over")
        assert ended.wait(60)
    assert store.objects["locked/.lock"][1] == b"one that took over"


def test_growing_files_arrive_between_checkpoints(store, monkeypatch):
    monkeypatch.setattr(gcs, "UPLOAD_SECONDS", 0.01)
    arrived, upload = threading.Event(), gcs.upload
    monkeypatch.setattr(gcs, "upload", lambda *paths: (upload(*paths), arrived.set()))
    with gcs.upload_mirror(files.as_path(f"{ROOT}/growing")) as (place, _):
        files.write_atomic(place / "tensorboard/events", "one")
        assert arrived.wait(60) and store.objects["growing/tensorboard/events"][1] == b"one"
        (place / "tensorboard/events").write_text("one, two")
    assert store.objects["growing/tensorboard/events"][1] == b"one, two"


def test_mistakes_are_explained(short, store, monkeypatch):
    store.put("mine/thesis.tex", b"precious")
    for out, message in [
        (f"{ROOT}/mine", "not a run folder"),
        ("gs://absent/run", "bucket exists"),
        ("s3://bucket/run", "gs://BUCKET"),
    ]:
        with pytest.raises(UserError, match=message):
            train(short, out)
    with pytest.raises(UserError, match="must be on a file system"):
        train(short.override({"data.sources": f"{ROOT}/text"}), f"{ROOT}/run")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match=r"\.\[gcs\]"):
        RunFolder(f"{ROOT}/run")


def test_a_config_in_a_bucket_names_files_beside_it():
    folder = files.as_path(f"{ROOT}/configs")
    files.write_atomic(folder / "base.yaml", "extends: tiny\nseed: 7\n")
    files.write_atomic(folder / "run.yaml", "extends: base.yaml\ninit: first\n")
    config = load_run_config(f"{ROOT}/configs/run.yaml")
    assert (config.seed, config.model.width, config.init) == (7, 64, f"{ROOT}/configs/first")
