"""Kills, full disks and damage: each gives the right result or one message, and loses nothing."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kimijax
from kimijax import params
from kimijax.data import DataConfig, open_corpus
from kimijax.errors import UserError
from kimijax.export import open_model
from kimijax.train import RunFolder, load_run_config, train
from tests.sweeps.conftest import Lab, study_file  # noqa: F401 (a fixture)
from tests.train.interrupted import train_until

pytestmark = pytest.mark.slow

RUN = """
extends: tiny
model: {width: 16, layers: 1, pattern: [mla], moe: null, residual: plain, remat: none}
optimizer: adamw
data.sources: [shards]
train: {steps: 6, batch_size: 2, seq_len: 16, eval_tokens: 64, log_every: 1, checkpoint_every: 2}
"""
COMMANDS = {
    "shards": "prepare text.jsonl --tokenizer bpe:260 --out shards",
    "run": "train run.yaml --out run",
    "export": "export run --no-verify --out export",
    "import": "import export --out import",
}


def write_inputs(folder):
    rng = random.Random(0)
    for name in ("text.jsonl", "more.jsonl"):
        texts = ("".join(rng.choices("abcdefg ", k=300)) for _ in range(500))
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "run.yaml").write_text(RUN)


def under_fault(folder, fault, number):
    """Whatever is left to do. Only `train` may be repeated once its folder is there."""
    left = [line for out, line in COMMANDS.items() if out == "run" or not (folder / out).exists()]
    script = Path(__file__).with_name("under_fault.py")
    return subprocess.run(
        [sys.executable, "-P", script, fault, str(number), *left],
        cwd=folder,
        env=os.environ | {"KIMIJAX_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
    )


def tokens(*sources):
    corpus = open_corpus(DataConfig(sources=sources, tokenizer="bpe:260"))
    rows = corpus.train_batches(seed=0, batch_size=2 * corpus.train_tokens // 999, seq_len=999)
    scored = corpus.eval_batches(batch_size=1, seq_len=999, max_tokens=10**6)
    batches = [batch.tokens.tobytes() for batch in (next(rows), *scored)]
    return corpus.fingerprint, corpus.token_bytes.tolist(), batches


def model(folder):
    weights = {path: x.tobytes() for path, x in params.arrays(kimijax.load(folder)).items()}
    saved = open_model(folder)
    return weights, saved.config, saved.tokenizer().fingerprint, saved.start_token


def trained(folder):
    record = train(load_run_config("run.yaml"), folder)
    losses = [(row["step"], row.get("loss")) for row in RunFolder(folder).metrics()]
    return record.loss, losses, model(folder)


READERS = {
    "shards": lambda: tokens("shards", "more.jsonl"),
    "cache": lambda: tokens("more.jsonl"),
    "stopped": lambda: trained("stopped"),
    "run": lambda: trained("run"),
    "export": lambda: model("export"),
    "import": lambda: model("import"),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A folder with one of everything, and what is read from each."""
    write_inputs(folder := tmp_path_factory.mktemp("sound"))
    assert not under_fault(folder, "kill", 0).returncode
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("KIMIJAX_CACHE", str(folder / "cache"))
        train_until(5, load_run_config("run.yaml"), "stopped")
        results = {name: read() for name, read in READERS.items()}
    assert results["stopped"] == results["run"]
    return folder, results


@pytest.mark.parametrize("fault", ["kill", pytest.param("full", marks=pytest.mark.exhaustive)])
def test_work_that_is_cut_off_at_random_ends_as_if_it_was_not(fault, sound, tmp_path, monkeypatch):
    write_inputs(tmp_path)
    rng, faults = random.Random(fault), 0
    while (ended := under_fault(tmp_path, fault, rng.randint(1, 40 + 10 * faults))).returncode:
        faults += 1
        if fault == "kill":
            assert ended.returncode == -signal.SIGKILL, ended.stderr
        else:
            assert ended.stderr.count("error: ") == 1 and "space" in ended.stderr
            assert "Traceback" not in ended.stderr, ended.stderr
    assert faults > 3
    monkeypatch.chdir(tmp_path)
    for name in COMMANDS:
        assert READERS[name]() == sound[1][name], name


def truncated(content, rng):
    return content[: rng.randrange(len(content))]


def zeroed(content, rng):
    start = rng.randrange(len(content) // 2 + 1)
    return (
        content[:start].ljust(start + (len(content) + 1) // 2, b"\0")
        + content[start + (len(content) + 1) // 2 :]
    )


def flipped(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def damage_each_kind(folder, read, right, caplog):
    """One file of each kind, in each way. After a refusal, that file alone has to be restored."""
    original, rng = shutil.copytree(folder, folder.with_name("original")), random.Random(0)
    files = sorted(f.relative_to(original) for f in original.rglob("*") if f.is_file())
    kinds = {
        re.sub(r"[0-9a-f]{12,}|\d+|(?<=weights/)[^/]+(?=/(zarr|\d))", "*", str(file)): file
        for file in files
        if (original / file).stat().st_size
    }
    assert len(kinds) > 4
    for file in kinds.values():
        for damage in (truncated, zeroed, flipped):
            shutil.rmtree(folder)
            shutil.copytree(original, folder)
            (folder / file).write_bytes(damage(content := (original / file).read_bytes(), rng))
            caplog.clear()
            try:
                found = read()
            except UserError as error:
                assert folder.name in str(error), (file, damage)
                (folder / file).write_bytes(content)
                found = read()
            # An export's settings are its user's to edit, so a change is announced and taken.
            assert found == right or f"{file} has been edited" in caplog.text, (file, damage)


@pytest.mark.parametrize("name", READERS)
def test_damage_to_any_file(name, sound, tmp_path, monkeypatch, caplog):
    shutil.copytree(sound[0], tmp_path / "all", ignore=shutil.ignore_patterns("cache"))
    monkeypatch.chdir(tmp_path / "all")
    monkeypatch.setenv("KIMIJAX_CACHE", str(tmp_path / "all/cache"))
    assert READERS[name]() == sound[1][name]
    damage_each_kind(Path(name).absolute(), READERS[name], sound[1][name], caplog)


def test_damage_to_any_file_of_a_study(study_file, tmp_path, caplog):  # noqa: F811
    def table():
        if failures := lab.run(rungs=[16, 32]).failures:
            raise UserError(failures[0])
        return lab.table()

    lab = Lab(study_file, tmp_path / "study")
    damage_each_kind(lab.out, table, table(), caplog)
