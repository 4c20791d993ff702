"""`kimijax eval`."""

import json
import math

import hypothesis
import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import strategies as st

from kimijax.data import DataConfig, Source, open_corpus, prepare_corpus
from kimijax.errors import UserError
from kimijax.evaluate.windows import pack_windows, rolling_windows
from kimijax.export import export_model, score_model
from kimijax.train import load_run_config, train
from tests.export import zoo

TEXTS = ["naïve café 中文", "def f(x):\n    return x\n" * 9, "a", "say <|endoftext|> aloud"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


@hypothesis.given(st.integers(0, 40), st.integers(1, 12))
def test_windows_are_those_of_the_harness(length, seq_len):
    from lm_eval.utils import get_rolling_token_windows

    windows = rolling_windows(np.arange(length + 1), seq_len)
    ours = [(tokens[:-1].tolist(), tokens[-scored:].tolist()) for tokens, scored in windows]
    assert ours == list(get_rolling_token_windows(list(range(1, length + 1)), 0, seq_len, 1))


@hypothesis.given(st.lists(st.integers(1, 20), min_size=1), st.integers(1, 3), st.integers(1, 9))
def test_packing_keeps_windows_apart_and_scores_each_token_once(lengths, rows, seq_len):
    documents = np.split(
        np.arange(1, 1 + sum(lengths) + len(lengths)), np.cumsum(np.add(lengths, 1))
    )
    windows = [window for tokens in documents for window in rolling_windows(tokens, seq_len)]
    segments, scored = [], []
    for batch in pack_windows(windows, rows, seq_len):
        scored += batch.targets[batch.weights > 0].tolist()
        for tokens, ids in zip(batch.tokens, batch.segment_ids, strict=True):
            segments += [tokens[ids == number].tolist() for number in range(1, ids.max() + 1)]
    assert segments == [window.tokens[:-1].tolist() for window in windows]
    assert scored == [token for tokens in documents for token in tokens[1:]]


def test_scores_all_of_the_text_in_either_format(case, text_file):
    source = case("llama-plain")
    nats = 0.0
    for text in TEXTS:
        for tokens, scored in rolling_windows(np.array([256, *text.encode()]), 96):
            logits = source.model(np.pad(tokens[:-1], (0, 97 - len(tokens)))[None]).logits
            log_probabilities = np.asarray(jax.nn.log_softmax(logits[0]))
            nats -= log_probabilities[np.arange(len(tokens) - 1), tokens[1:]][-scored:].sum()
    size = len("".join(TEXTS).encode())
    score = score_model(source.run, [Source(path=str(text_file))])
    assert (score.tokens, score.bytes, score.seq_len) == (size, size, 96)
    assert score.loss == pytest.approx(nats / size, rel=1e-5)
    assert score.perplexity == pytest.approx(math.exp(nats / size), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(nats / size / math.log(2), rel=1e-5)
    assert score_model(source.folder, [Source(path=str(text_file))]) == score


def test_bad_requests(case, text_file, tmp_path):
    source = case("llama-plain")
    with pytest.raises(UserError, match=r"exported .*--data"):
        score_model(source.folder)
    with pytest.raises(UserError, match=r"absent\.txt"):
        score_model(source.run, [Source(path=str(tmp_path / "absent.txt"))])
    prepare_corpus(DataConfig(sources=[str(text_file)]), tmp_path / "prepared")
    with pytest.raises(UserError, match=f"^{tmp_path / 'prepared'} "):
        score_model(source.run, [Source(path=str(tmp_path / "prepared"))])
    zoo.save_run(tmp_path / "small", source.config.override({"vocab_size": 200}))
    with pytest.raises(UserError, match=r"id 2.* 200 "):
        score_model(tmp_path / "small", [Source(path=str(text_file))])


@pytest.mark.slow
def test_the_harness_agrees_on_a_trained_model(cli, pytorch, text_file, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(TEXTS) * 100)
    changes = {
        "model": {"layers": 2, "pattern": ["kda", "mla"]},
        "optimizer": {"kind": "adamw", "schedule.warmup_steps": 2},
        "data": {"sources": [str(corpus)], "tokenizer": "bpe:270"},
        "train": {"steps": 25, "batch_size": 4, "seq_len": 40},
    }
    record = train(load_run_config("tiny", changes), tmp_path / "run")
    assert score_model(tmp_path / "run").loss == pytest.approx(record.loss, rel=1e-6)

    assert export_model(tmp_path / "run", tmp_path / "out", verified=False).remote_code
    ours = json.loads(cli("eval", tmp_path / "run", "--data", text_file, "--json").stdout)
    assert ours["loss"] < math.log(270) / 2 and ours["tokens"] < ours["bytes"]
    theirs = pytorch("harness", tmp_path / "out", text_file, tmp_path / "cache")
    assert ours["bits_per_byte"] == pytest.approx(theirs, rel=1e-5)


def test_bytes_are_counted_from_the_text_itself(tmp_path):
    """This vocabulary has no ▁, and so spells each space in that character's three bytes."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.save(str(tokenizer := tmp_path / "tokenizer.json"))
    text = np.random.default_rng(0).bytes(20_000).hex(" ")
    (file := tmp_path / "text.txt").write_text(text)
    zoo.save_run(tmp_path / "run", zoo.model_config(), tokenizer=tokenizer)
    score = score_model(tmp_path / "run", [Source(path=str(file))])
    assert score.bytes == len(text) < 0.7 * score.tokens
    assert score.bits_per_byte == pytest.approx(score.loss * score.tokens / np.log(2) / len(text))

    corpus = open_corpus(DataConfig(sources=file, tokenizer=str(tokenizer), held_out=0.5))
    rows = corpus.eval_batches(batch_size=1, seq_len=1000, max_tokens=10**6)
    size = sum(np.sum(row.weights * corpus.token_bytes[row.targets]) for row in rows)
    assert size == pytest.approx(len(text) / 2, rel=1e-3)


def test_a_folder_is_scored_whole(case, tmp_path):
    for name in ("a.train.txt", "a.valid.txt"):
        (tmp_path / name).write_text("Ten bytes.")
    assert score_model(case("llama-plain").run, [Source(path=str(tmp_path))]).bytes == 20
