"""Batches: what they hold and the order they come in."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.data import Batch, DataConfig, load_tokenizer, open_corpus, prepare_corpus
from kimijax.data.corpus import Corpus, Part, pack
from kimijax.data.shards import StreamRecord

EOS = 256


@pytest.fixture(scope="module")
def corpus(jsonl, tmp_path_factory):
    return prepare_corpus(DataConfig(sources=jsonl, held_out=0.1), tmp_path_factory.mktemp("out"))


def joined(batches, count=None):
    return Batch(*map(np.concatenate, zip(*itertools.islice(batches, count), strict=True)))


def texts_of(batch, tokenizer):
    """The documents that a batch's scored targets spell, in order."""
    return tokenizer.decode(batch.targets[batch.weights > 0]).split("<|endoftext|>")[:-1]


class Counting:
    """A stream in which each token is its own position, so that a row tells where it came from."""

    record = StreamRecord("<u4", 1)

    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def read(self, start, count):
        return self.first + np.arange(start, start + count, dtype=np.int32) % self.length


def counting_corpus(*parts):
    return Corpus(
        load_tokenizer("bytes"), [Part(stream, stream, weight) for stream, weight in parts]
    )


def order(length, seed=0, epoch=0):
    corpus = counting_corpus((Counting(length), 1))
    batches = corpus.train_batches(seed=seed, batch_size=length, seq_len=1, start_step=epoch)
    return next(batches).tokens[:, 0]


@given(st.lists(st.sampled_from([1, 2, EOS]), min_size=2, max_size=20))
def test_packing_agrees_with_a_loop(window):
    segment_ids, positions = [1], [0]
    for token in window[1:-1]:
        segment_ids.append(segment_ids[-1] + (token == EOS))
        positions.append(0 if token == EOS else positions[-1] + 1)
    batch = pack(np.array([window], np.int32), EOS)
    expected = [window[:-1], window[1:], segment_ids, positions, [1] * len(positions)]
    assert [array[0].tolist() for array in batch] == expected
    assert [array.dtype for array in batch] == [np.int32] * 4 + [np.float32]


def test_every_token_is_scored_once_on_one_side(corpus, documents):
    held_out = joined(corpus.eval_batches(batch_size=7, seq_len=50, max_tokens=10**9))
    assert held_out.weights.sum() == corpus.held_out_tokens
    assert len(held_out.tokens) % 7 == 0
    one_row = next(corpus.train_batches(seed=0, batch_size=1, seq_len=corpus.train_tokens))
    assert one_row.tokens[0, 0] == held_out.tokens[0, 0] == EOS
    texts = texts_of(held_out, corpus.tokenizer) + texts_of(one_row, corpus.tokenizer)
    assert sorted(texts) == sorted(documents)


def test_sequences_do_not_depend_on_batch_size_or_on_where_a_run_starts(corpus):
    rows = joined(corpus.train_batches(seed=3, batch_size=4, seq_len=32), 12)
    wider = joined(corpus.train_batches(seed=3, batch_size=6, seq_len=32), 8)
    resumed = joined(corpus.train_batches(seed=3, batch_size=4, seq_len=32, start_step=5), 7)
    for ours, same, tail in zip(rows, wider, resumed, strict=True):
        np.testing.assert_array_equal(ours, same)
        np.testing.assert_array_equal(ours[20:], tail)


@pytest.mark.parametrize("step", [3, 10**12])
def test_the_global_batch_is_the_same_for_any_number_of_processes(corpus, step):
    """A run saved by two processes resumes on one or four."""

    indices = np.arange(8)

    def global_batch(count, start):
        settings = {"seed": 0, "batch_size": 8, "seq_len": 16, "start_step": start}
        shares = indices.reshape(count, -1).tolist()
        loaders = [corpus.train_batches(**settings, rows=own) for own in shares]
        return joined(next(itertools.islice(rows, step - start, None)) for rows in loaders).tokens

    uninterrupted = global_batch(2, start=step - 3)
    assert uninterrupted.shape == (8, 16)
    np.testing.assert_array_equal(global_batch(1, start=step), uninterrupted)
    np.testing.assert_array_equal(global_batch(4, start=step), uninterrupted)


def test_the_shuffle_is_no_linear_map():
    """A random permutation has n (1 - 1/e) distinct steps, give or take 80."""
    steps = np.diff(order(65536)) % 65536
    assert len(set(steps)) == pytest.approx(41_427, abs=400)


@pytest.mark.parametrize("length", [1, 2, 3, 17, 256, 257, 1025, 65537])
def test_an_epoch_visits_every_window_once(length):
    np.testing.assert_array_equal(np.sort(order(length, epoch=1)), np.arange(length))


def test_no_two_seeds_or_epochs_share_an_order():
    orders = {tuple(order(50, seed, epoch)) for seed in (-1, 0, 1, 2**40) for epoch in range(3)}
    assert len(orders) == 12


def test_a_mixture_follows_its_weights():
    corpus = counting_corpus((Counting(1000), 3), (Counting(8000, first=10_000), 1))
    rows = next(corpus.train_batches(seed=0, batch_size=400, seq_len=10)).tokens[:, 0]
    assert np.sum(rows < 1000) == 300
    assert np.bincount(rows[rows < 1000]).max() == corpus.epochs(4000) == 3
    assert np.sum(rows[:40] < 1000) == 30
    held_out = joined(corpus.eval_batches(batch_size=4, seq_len=10, max_tokens=400)).tokens[:, 0]
    assert (np.sum(held_out < 1000), len(held_out)) == (30, 40)


def test_held_out_windows_span_the_set_whatever_the_batch_size():
    corpus = counting_corpus((Counting(10_000), 1))
    for batch_size in (1, 3, 64):
        batch = joined(corpus.eval_batches(batch_size=batch_size, seq_len=10, max_tokens=109))
        assert batch.tokens[batch.weights[:, 0] > 0, 0].tolist() == list(range(500, 10_000, 1000))


def test_text_shorter_than_a_sequence_still_gives_batches(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("abcd")
    corpus = open_corpus(DataConfig(sources=tmp_path / "a.txt"))
    assert "a.txt" in caplog.text and "data.held_out" in caplog.text
    train = next(corpus.train_batches(seed=0, batch_size=2, seq_len=8))
    assert train.tokens.tolist() == [[EOS, *b"abc"] * 2] * 2
    assert corpus.epochs(16) == 4
    (held_out,) = corpus.eval_batches(batch_size=2, seq_len=8, max_tokens=1)
    assert held_out.targets[held_out.weights > 0].tolist() == [*b"d", EOS]


@pytest.mark.slow
def test_grain_is_silent_and_leaves_no_threads(jsonl, tmp_path, write_jsonl):
    other = write_jsonl(tmp_path / "other.jsonl", map(str, range(1000)))
    script = (
        "import sys, threading, kimijax.data as data;"
        "sources = [{'path': sys.argv[1], 'weight': 1}, sys.argv[2]];"
        "corpus = data.open_corpus(data.DataConfig(sources=sources));"
        "batches = corpus.train_batches(seed=0, batch_size=2, seq_len=8); next(batches);"
        "print(sum(thread.name != 'cache' for thread in threading.enumerate()))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, jsonl, other], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
