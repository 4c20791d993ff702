"""Damaged shards, interrupted tokenizing and the size of the cache."""

import os
import time

import numpy as np
import pytest

from kimijax.data import DataConfig, open_corpus, prepare_corpus, shards
from kimijax.data.cache import cached
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import DamagedError
from kimijax.storage import eviction
from kimijax.storage.files import cache_dir


def one_epoch(path, **keys):
    corpus = open_corpus(DataConfig(sources=path, **keys))
    count = corpus.train_tokens // 500 + 1
    return next(corpus.train_batches(seed=0, batch_size=count, seq_len=500)).tokens


@pytest.mark.parametrize("has_sums", [True, False])
@pytest.mark.parametrize("damage", ["zero half", "flip a bit"])
def test_a_damaged_shard_is_refused_by_name(tmp_path, jsonl, has_sums, damage):
    prepare_corpus(DataConfig(sources=jsonl), out := tmp_path / "out")
    for file in () if has_sums else out.glob("part-0/*.sums"):
        file.unlink()
    np.testing.assert_array_equal(one_epoch(out), one_epoch(jsonl))
    content = np.fromfile(shard := out / "part-0/train-00000.bin", np.uint8)
    if damage == "zero half":
        content[len(content) // 2 :] = 0
    else:
        content[-2] ^= 1
    content.tofile(shard)
    with pytest.raises(DamagedError, match=r"train-00000\.bin"):
        one_epoch(out)


def test_a_damaged_entry_of_the_cache_is_built_again(jsonl):
    before = one_epoch(jsonl, tokenizer="bpe:300")
    for file in cache_dir().rglob("*.json"):
        if file.name != "checksums.json":
            file.write_bytes(file.read_bytes().replace(b"1", b"3"))
    np.testing.assert_array_equal(one_epoch(jsonl, tokenizer="bpe:300"), before)


@pytest.mark.parametrize("entry_point", ["prepare", "open"])
@pytest.mark.parametrize("is_lost", [False, True], ids=["kept", "lost-in-a-crash"])
def test_interrupted_tokenizing_goes_on(tmp_path, jsonl, monkeypatch, entry_point, is_lost):
    config, encode, encoded = (
        DataConfig(sources=jsonl, tokenizer="bpe:300"),
        Tokenizer.encode_batch,
        [],
    )
    wanted = prepare_corpus(config, tmp_path / "whole").fingerprint
    monkeypatch.setattr(shards, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(shards, "_BATCH_DOCUMENTS", 100)

    def interrupted_once(self, texts):
        encoded.extend(texts)
        if len(encoded) == 700:
            raise KeyboardInterrupt
        return encode(self, texts)

    def run():
        return (
            prepare_corpus(config, tmp_path / "out")
            if entry_point == "prepare"
            else open_corpus(config)
        )

    monkeypatch.setattr(Tokenizer, "encode_batch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run()
    (shard,) = (tmp_path if entry_point == "prepare" else cache_dir()).glob(
        "**/.*.partial/**/train-0*.bin"
    )
    shard.write_bytes((b"" if is_lost else shard.read_bytes()) + b"unrecorded")
    assert run().fingerprint == wanted
    assert (len(encoded) > 1600) if is_lost else (len(encoded) < 1150)


def test_the_cache_keeps_to_its_size_and_to_its_own_files(monkeypatch):
    monkeypatch.setenv("KIMIJAX_CACHE_GB", "0.0025")

    def aged(path, hours):
        for each in (*path.glob("*"), path):
            os.utime(each, (time.time() - 3600 * hours,) * 2)
        return path

    def entry(number):
        return cached("kind", number, lambda out: (out / "data").write_bytes(bytes(10**6)))

    for name in ("mine/notes.txt", "compiled/jit_step-cache"):
        (cache_dir() / name).parent.mkdir()
        (cache_dir() / name).write_bytes(bytes(10**6))
        aged(cache_dir() / name, 100)
    entries = [aged(entry(number), 10 - number) for number in range(4)]
    entry(0)
    eviction.trim()
    assert [each.exists() for each in entries] == [True, False, False, True]
    assert (cache_dir() / "mine/notes.txt").exists() and not any(cache_dir().glob("compiled/*"))

    monkeypatch.setenv("KIMIJAX_CACHE_GB", "0")
    eviction.trim()
    assert [each.exists() for each in entries] == [True, False, False, False]
