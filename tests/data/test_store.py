"""The cache, prepared folders and the `prepare` subcommand."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from kimijax.cli.train import prepare
from kimijax.config.base import validate
from kimijax.data import DataConfig, open_corpus, prepare_corpus, shards
from kimijax.errors import DamagedError, UserError
from kimijax.storage.files import cache_dir, exclusive


def corpus_of(*sources, **settings):
    return open_corpus(DataConfig(sources=sources, **settings))


def first_batch(corpus):
    return next(corpus.train_batches(seed=0, batch_size=64, seq_len=100)).tokens


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_a_second_opening_reads_no_text(jsonl, monkeypatch, tokenizer):
    first = corpus_of(jsonl, tokenizer=tokenizer)
    monkeypatch.delattr("kimijax.data.sources.files.read_file")
    assert corpus_of(jsonl, tokenizer=tokenizer).fingerprint == first.fingerprint


def test_an_edit_is_noticed_even_with_size_and_date_kept(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a" * 100)
    before, status = corpus_of(tmp_path).fingerprint, path.stat()
    path.write_text("b" * 100)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited = corpus_of(tmp_path).fingerprint
    (tmp_path / "b.txt").write_text("c")
    assert len({before, edited, corpus_of(tmp_path).fingerprint}) == 3


def test_the_fingerprint_follows_content_and_not_paths(tmp_path, jsonl, write_jsonl):
    other = write_jsonl(tmp_path / "other.jsonl", map(str, range(1000)))
    copy = shutil.copy(jsonl, tmp_path / "copy.jsonl")

    def mixture(weight, other_weight):
        weights = {str(jsonl): weight, str(other): other_weight}
        return corpus_of(*({"path": path, "weight": w} for path, w in weights.items()))

    assert corpus_of(copy).fingerprint == corpus_of(jsonl).fingerprint
    assert mixture(2, None).fingerprint == mixture(0.6, 0.3).fingerprint
    different = [
        corpus_of(jsonl),
        corpus_of(jsonl, other),
        corpus_of(jsonl, held_out=0.1),
        corpus_of(jsonl, tokenizer="bpe:300"),
        mixture(1, 1),
        mixture(2, 1),
    ]
    assert len({corpus.fingerprint for corpus in different}) == len(different)


def test_a_prepared_folder_stands_alone_and_equals_the_raw_text(tmp_path, jsonl, write_jsonl):
    other = write_jsonl(tmp_path / "other.jsonl", map(str, range(1000)))
    sources = [{"path": str(jsonl), "weight": 2}, other]
    raw = corpus_of(*sources, tokenizer="bpe:300")
    prepare_corpus(DataConfig(sources=sources, tokenizer="bpe:300"), tmp_path / "out")
    other.unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    for spec in ("bytes", "bpe:300", str(moved)):
        prepared = corpus_of(moved, tokenizer=spec)
        assert (prepared.fingerprint, prepared.tokenizer.vocab_size) == (raw.fingerprint, 300)
        np.testing.assert_array_equal(first_batch(prepared), first_batch(raw))
    with pytest.raises(UserError, match=r"data\.tokenizer .*bpe:400.*bpe:300"):
        corpus_of(moved, tokenizer="bpe:400")


def test_prepared_and_raw_text_mix_by_size(tmp_path, jsonl):
    prepare_corpus(DataConfig(sources=jsonl, tokenizer="bpe:300"), tmp_path / "bpe")
    (tmp_path / "a.txt").write_text("raw text " * 1000)
    mixed = corpus_of(tmp_path / "bpe", tmp_path / "a.txt")
    assert mixed.tokenizer.vocab_size == 300
    assert mixed.epochs(mixed.train_tokens) == pytest.approx(1)
    prepare_corpus(DataConfig(sources=jsonl), tmp_path / "bytes")
    with pytest.raises(UserError, match=f"--tokenizer {tmp_path / 'bpe'}"):
        corpus_of(tmp_path / "bpe", tmp_path / "bytes")


def test_shard_boundaries_change_nothing(tmp_path, jsonl, monkeypatch):
    whole = corpus_of(jsonl)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 999)
    prepare_corpus(DataConfig(sources=jsonl), tmp_path / "out")
    monkeypatch.undo()
    assert len(list(tmp_path.glob("out/part-0/train-*.bin"))) == -(-whole.train_tokens // 999)
    assert corpus_of(tmp_path / "out").fingerprint == whole.fingerprint
    np.testing.assert_array_equal(first_batch(corpus_of(tmp_path / "out")), first_batch(whole))


def test_damaged_and_newer_folders_are_refused(tmp_path, jsonl):
    prepare_corpus(DataConfig(sources=jsonl), out := tmp_path / "out")
    os.truncate(out / "part-0/train-00000.bin", 10)
    with pytest.raises(DamagedError, match=r"train-00000\.bin"):
        corpus_of(out)
    (out / "kimijax-corpus.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r"kimijax-corpus\.json .*version 2"):
        corpus_of(out)


def test_prepare_overwrites_nothing_and_leaves_nothing_when_it_fails(tmp_path, jsonl):
    bad = tmp_path / "bad.jsonl"
    bad.write_text(jsonl.read_text() + "{")
    with pytest.raises(UserError, match="line 1001"):
        prepare_corpus(DataConfig(sources=bad), tmp_path / "out")
    with pytest.raises(UserError, match=f"{tmp_path} .*--out"):
        prepare_corpus(DataConfig(sources=jsonl), tmp_path)
    assert list(tmp_path.iterdir()) == [bad]


def test_a_killed_prepare_leaves_no_folder_and_the_next_tidies_up(tmp_path, jsonl):
    script = (
        "import os, pathlib, sys, kimijax.data as data;"
        "data.shards.CorpusRecord.write = lambda *args, **kwargs: os._exit(9);"
        "data.prepare_corpus(data.DataConfig(sources=sys.argv[1]), pathlib.Path(sys.argv[2]))"
    )
    assert subprocess.call([sys.executable, "-c", script, jsonl, tmp_path / "out"]) == 9
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".")
    with exclusive(in_progress := tmp_path / ".out.12345678.partial"):
        prepare_corpus(DataConfig(sources=jsonl), tmp_path / "out")
    assert set(tmp_path.iterdir()) == {in_progress, tmp_path / "out"}


def test_processes_that_start_together_tokenize_once(jsonl):
    script = (
        "import logging, sys, kimijax.data as data; logging.basicConfig(level='INFO');"
        "config = data.DataConfig(sources=sys.argv[1], tokenizer='bpe:300');"
        "print(data.open_corpus(config).fingerprint)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", script, jsonl], **pipes) for _ in range(3)]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert "".join(logs).count("Tokenizing") == "".join(logs).count("Training") == 1
    shutil.rmtree(cache_dir())  # Another process also trains the same BPE.
    assert set(outputs) == {corpus_of(jsonl, tokenizer="bpe:300").fingerprint + "\n"}


@pytest.mark.parametrize(
    ("name", "line", "lines"),
    [
        ("a.txt", "no line breaks {} ", 30_000),
        pytest.param("a.jsonl", '{{"text": "{}"}}\n', 5_000, marks=pytest.mark.slow),
    ],
)
def test_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch, name, line, lines):
    """Python's and NumPy's allocations. experiments/prepare_memory measures the whole process."""
    # Smaller buffers, so that a text of modest size already fills them many times over.
    monkeypatch.setattr("kimijax.data.sources.readers.MAX_DOCUMENT", 2**14)
    monkeypatch.setattr(shards, "_BATCH_CHARACTERS", 2**14)
    peaks = []
    for scale in (1, 1, 10):  # The first run pays for imports.
        (tmp_path / name).write_text("".join(map(line.format, range(lines * scale))))
        tracemalloc.start()
        prepare_corpus(DataConfig(sources=tmp_path / name), tmp_path / f"out-{len(peaks)}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_the_subcommand(tmp_path, documents, write_jsonl, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", documents, field="body")
    settings = ["text_field=body", "data.held_out=0.25"]
    prepare([str(path)], tmp_path / "out", "bpe:280", settings, as_json=True)
    result = json.loads(capsys.readouterr().out)
    source = {"path": str(path), "text_field": "body"}
    expected = corpus_of(source, tokenizer="bpe:280", held_out=0.25)
    assert result == {
        "out": str(tmp_path / "out"),
        "train_tokens": expected.train_tokens,
        "held_out_tokens": expected.held_out_tokens,
        "vocab_size": 280,
        "fingerprint": expected.fingerprint,
        "left_out": [],
    }
    with pytest.raises(UserError, match=f"{tmp_path / 'out'} .*--data"):
        prepare([str(tmp_path / "out")], tmp_path / "again")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"sources": []}, "sources: .*'python'"),
        ({"sources": [{"path": "a", "weight": 0}]}, "sources.0.weight"),
        ({"sources": [{"path": "a", "wieght": 1}]}, "sources.0.wieght: .*'weight'"),
        ({"tokenizer": "bpe:100"}, "tokenizer: 'bpe:100'.*257"),
        ({"tokenizer": "bpe"}, "tokenizer: 'bpe'"),
        ({"held_out": 0}, "held_out"),
    ],
)
def test_bad_settings_are_named(raw, message):
    with pytest.raises(UserError, match=message):
        validate(DataConfig, raw)
