"""Files of conversations as packed batches."""

import collections
import itertools
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.data import DataConfig, open_corpus
from kimijax.data.chat.corpus import best_fit
from kimijax.errors import DamagedError, UserError


def conversation(number, **reply):
    answer = {"role": "assistant", "content": "é" * (number % 9), **reply}
    return {"messages": [{"role": "user", "content": str(number)}, answer]}


def opened(path, records, **settings):
    path.write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    defaults = {"format": "chat", "tokenizer": "bytes+chat", "held_out": 0.2, "sources": path}
    return open_corpus(DataConfig(**defaults | settings))


def scored_examples(batch):
    for tokens, targets, segments, positions, weights in zip(*batch, strict=True):
        for segment in np.unique(segments[weights > 0]):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum()))
            assert (tokens[own][1:] == targets[own][:-1]).all()
            yield (tokens[own][0], *targets[own]), (False, *weights[own].astype(bool))


def test_every_example_comes_whole_once_an_epoch_or_is_held_out(chat, tmp_path):
    records = [conversation(number) for number in range(50)] + [conversation(0, content="x")]
    corpus = opened(tmp_path / "chats.jsonl", records)
    expected = [tuple(map(tuple, e)) for r in records for e in chat.examples(r["messages"])]
    batches = corpus.eval_batches(batch_size=4, seq_len=100, max_tokens=10**6)
    held_out = [example for batch in batches for example in scored_examples(batch)]
    assert 0 < len(held_out) < 25 and (expected[0] in held_out) == (expected[-1] in held_out)
    batches = corpus.train_batches(seed=1, batch_size=1, seq_len=100)
    trained = (example for batch in batches for example in scored_examples(batch))
    epochs = [list(itertools.islice(trained, len(expected) - len(held_out))) for _ in range(2)]
    assert sorted(epochs[0] + held_out) == sorted(epochs[1] + held_out) == sorted(expected)
    assert epochs[0] != epochs[1]

    whole = next(corpus.train_batches(seed=1, batch_size=12, seq_len=100))
    late = next(corpus.train_batches(seed=1, batch_size=4, seq_len=100, start_step=2))
    np.testing.assert_equal(tuple(late), tuple(x[8:] for x in whole))


def test_tools_reasoning_and_a_trained_bpe(tmp_path):
    call = {"id": "call_1", "function": {"name": "add", "arguments": "{}"}}
    more = {"tools": [{"type": "function", "function": {"name": "add"}}]}
    records = [
        conversation(9 * n, reasoning_content="hm hm", tool_calls=[call]) | more for n in range(9)
    ]
    for record in records:
        record["messages"].append({"role": "tool", "tool_call_id": "call_1", "content": "7"})
        record["messages"].append({"role": "assistant", "content": "Seven"})
    corpus = opened(tmp_path / "chats.jsonl", records, tokenizer="bpe:265+chat")
    batch = next(corpus.train_batches(seed=0, batch_size=1, seq_len=256))
    assert corpus.tokenizer.vocab_size == 265 + 16
    assert "type add = " in corpus.tokenizer.decode(batch.tokens[0])
    assert corpus.tokenizer.decode(batch.targets[batch.weights > 0]) == (
        "hm hm</think><|tool_calls_section_begin|><|tool_call_begin|>functions.add:0"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|><|im_end|>"
        "</think>Seven<|im_end|>"
    )


def test_sources_mix_by_their_weights(tmp_path):
    for letter in "ab":
        opened(
            tmp_path / f"{letter}.jsonl", [conversation(n, content=letter) for n in range(10, 40)]
        )
    sources = [{"path": str(tmp_path / "a.jsonl"), "weight": 3}, str(tmp_path / "b.jsonl")]
    corpus = open_corpus(DataConfig(sources=sources, format="chat", tokenizer="bytes+chat"))
    batch = next(corpus.train_batches(seed=0, batch_size=40, seq_len=30))
    counts = collections.Counter(batch.targets[batch.weights > 0].tolist())
    assert (counts[ord("a")], counts[ord("b")]) == (30, 10)


def test_a_few_long_examples_are_left_out_and_many_are_refused(tmp_path, caplog):
    records = [
        conversation(n, content="x" * (1 if n % 40 else 80) + "</think>") for n in range(10, 99)
    ]
    corpus = opened(tmp_path / "chats.jsonl", records)
    assert re.search("line 1: .*</think>.*reasoning_content", caplog.text)
    batch = next(corpus.train_batches(seed=0, batch_size=90, seq_len=60))
    assert batch.weights.sum(1).tolist() == [10] * 90
    records += [conversation(n, content="x" * 80) for n in range(100, 120)]
    with pytest.raises(UserError, match=r" 60 .*train\.seq_len=110"):
        opened(tmp_path / "chats.jsonl", records).check_training_length(60)


@pytest.mark.parametrize("file", ["tokens.bin", "tokens.sums", "tables.npz"])
def test_damage_to_the_cache_is_mended_or_refused(tmp_path, monkeypatch, file):
    monkeypatch.setenv("KIMIJAX_CACHE", str(tmp_path / "cache"))
    corpus = opened(tmp_path / "chats.jsonl", map(conversation, range(50)))
    config, expected = corpus._config, next(corpus.train_batches(seed=0, batch_size=20, seq_len=99))
    [path] = tmp_path.rglob(file)
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    if file.startswith("tokens"):
        with pytest.raises(DamagedError, match=f"tokens.bin.* {path.parent}, "):
            next(open_corpus(config).train_batches(seed=0, batch_size=20, seq_len=99))
        shutil.rmtree(path.parent)
    found = next(open_corpus(config).train_batches(seed=0, batch_size=20, seq_len=99))
    np.testing.assert_equal(tuple(found), tuple(expected))


PICTURE = {"role": "user", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([conversation(1), {"mesages": []}], "line 3: .*'messages'.*'mesages'"),
        ([conversation(1, role="bot")], "line 1: messages.1.role"),
        ([{"messages": conversation(1)["messages"][1:]}], "line 1: messages.0: "),
        ([{"messages": [PICTURE]}], 'line 1: .*"images"'),
        ([conversation(1, weight=0)], "assistant"),
        ([conversation(1)] * 3, '"weight": 0'),
    ],
)
def test_a_bad_file_is_named(tmp_path, records, message):
    with pytest.raises(UserError, match=rf"chats\.jsonl.*{message}"):
        opened(tmp_path / "chats.jsonl", records)


def test_the_setting_leaves_runs_on_text_as_they_were():
    assert "format" not in DataConfig().to_raw()


@given(st.lists(st.integers(1, 10)))
def test_packing_equals_a_search_of_all_rows(sizes):
    slow = []
    for size in sizes:
        if fitting := [row for row, used in enumerate(slow) if used + size <= 10]:
            slow[max(fitting, key=slow.__getitem__)] += size
        else:
            slow.append(size)
    rows = best_fit(np.array(sizes), range(len(sizes)), 10)
    assert sorted(sum(sizes[item] for item in row) for row in rows) == sorted(slow)
    assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
