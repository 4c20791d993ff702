"""What each release stored opens whole. write.py makes the archives."""

import csv
import json
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pytest

import kimijax
from kimijax.data import DataConfig, Source, open_corpus
from kimijax.data.sources.files import read_sources
from kimijax.export import export_model, score_model
from kimijax.fit import compare, read_table
from kimijax.report import write_report
from kimijax.sweeps import load_study, next_commands, run_study
from kimijax.train import RunFolder, load_run_config, train

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def expected(request, tmp_path, monkeypatch):
    """Works in a copy of an archive, and gives what that release read back from it."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return dict(np.load("expected.npz"))


def losses(run):
    return {row["step"]: row["loss"] for row in RunFolder(run).metrics() if "loss" in row}


def assert_same_logits(folder, wanted, tokens):
    found = kimijax.load(folder)(tokens).logits
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_shards_give_the_same_batches(expected):
    corpus = open_corpus(DataConfig(sources=["shards"]))
    batch = next(corpus.train_batches(seed=0, batch_size=2, seq_len=32))
    assert corpus.fingerprint == expected["fingerprint"]
    np.testing.assert_array_equal(batch.tokens, expected["tokens"])


def test_a_stopped_run_goes_on_as_the_release_did(expected):
    before, stop = losses("stopped"), RunFolder("stopped").record().step
    record = train(load_run_config("run.yaml"), "stopped")
    found, wanted = losses("stopped"), losses("finished")
    assert (record.status, list(found)) == ("finished", list(wanted))
    assert 0 < stop < record.step and before.items() <= found.items()
    # These depend on the optimizer's state. Later, another CPU's rounding may change a routing.
    for step in range(stop + 1, stop + 5):
        assert found[step] == pytest.approx(wanted[step], rel=1e-5)
    assert write_report(Path("stopped")).stat().st_size


def test_a_study_is_refitted_without_training(expected):
    def stored():
        runs = {file: file.read_bytes() for file in Path("study/runs").rglob("*.json*")}
        with Path("study/results.csv").open(newline="") as file:
            return runs, [[row[name] for name in columns] for row in csv.DictReader(file)]

    columns = Path("study/results.csv").read_text().partition("\n")[0].split(",")
    before, old = stored(), json.loads(Path("study/verdict.json").read_text())["verdicts"]["kimi"]
    Path("study/report.html").unlink()
    page = write_report(Path("study")).read_text()
    assert f"{old['low']:.2f} to {old['high']:.2f}" in page

    of_old_table = compare(read_table("study").results(), "mla_adamw").verdicts["kimi"]
    Path("study/verdict.json").unlink()
    new = run_study(load_study("study.yaml"), Path("study")).to_raw()["verdicts"]["kimi"]
    assert stored() == before
    for key in ("multiplier", "low", "high"):
        assert new[key] == pytest.approx(getattr(of_old_table, key), rel=1e-4)
    # The interval now allows for the luck of its one seed as well.
    assert new["low"] < old["low"] < old["high"] < new["high"]


@pytest.mark.parametrize(
    "folder", ["finished", "imported", "export-with-code", "export-deepseek-v3"]
)
def test_a_model_gives_the_same_logits(expected, folder):
    assert_same_logits(folder, expected[folder], expected["tokens"])


@pytest.mark.parametrize("left_out", [(), ("use_ocdbt",)], ids=["as-stored", "orbax-0.11.30"])
def test_a_run_is_exported(expected, left_out):
    file = RunFolder("finished").latest_checkpoint() / "weights/_METADATA"
    metadata = json.loads(file.read_text())
    file.write_text(json.dumps({key: metadata[key] for key in metadata if key not in left_out}))
    export_model("finished", "exported", verified=False)
    assert_same_logits("exported", expected["finished"], expected["tokens"])


@pytest.fixture
def with_splits(tmp_path):
    """Settings for a folder whose validation file the first release trained on."""
    rng = np.random.default_rng(0)
    (tmp_path / "wiki").mkdir()
    for split in ("train", "valid"):
        (tmp_path / f"wiki/wiki.{split}.txt").write_text(rng.bytes(20_000).hex(" ", 3))
    return {"data.sources": [str(tmp_path / "wiki")]}


def as_first_released(run):
    settings = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(re.sub(r".*(split_version|normalize): .*\n", "", settings))
    (run / "checksums.json").unlink()
    assert "split_version" not in (run / "config.yaml").read_text()


def test_a_run_and_its_forks_keep_the_first_split(expected, with_splits):
    config = load_run_config("run.yaml", with_splits | {"train.keep_steps": [5]})
    config = config.override({"model.moe.top_k": 1})
    old = train(config.override({"data.split_version": 1}), "old")
    as_first_released(Path("old"))
    assert train(config, "old") == old
    assert score_model("old").loss == pytest.approx(old.loss, rel=1e-5)
    assert (
        train(config.override({"train.fork": {"run": "old", "step": 5}}), "fork").loss == old.loss
    )
    assert train(config.override({"init": "old"}), "new").data_fingerprint != old.data_fingerprint
    assert RunFolder("new").config().model.moe.normalizes and not config.model.moe.normalizes


def test_a_study_keeps_the_first_split_until_it_gets_other_text(expected, with_splits):
    def waiting():
        commands, _ = next_commands(load_study("study.yaml", with_splits), Path("old"))
        configs = [load_run_config(shlex.split(line)[-3]) for line in commands]
        return {config.data.split_version for config in configs}, commands

    first = with_splits | {"data.split_version": 1}
    [command, *others], _ = next_commands(load_study("study.yaml", first), Path("old"))
    run = Path(shlex.split(command)[-1])
    train(load_run_config(run.with_suffix(".yaml")), run)
    as_first_released(run)
    assert waiting() == ({1}, others)
    with Path("wiki/wiki.train.txt").open("a") as file:
        file.write("More.")
    assert waiting()[0] == {2}


def test_the_first_split_decodes_as_its_release_did(tmp_path):
    content = "naïve ".encode() + "Það er “gott”".encode("cp1252")
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + content)
    (tmp_path / "b.jsonl").write_bytes(b'{"text": "%s"}' % content)
    (tmp_path / "c.json").write_text('[{"text": "no line of its own"}]')
    assert list(read_sources([Source(path=str(tmp_path))], 1)) == ["naïve Það er “gott”"] * 2
