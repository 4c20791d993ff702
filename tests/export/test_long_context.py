"""`kimijax eval --by-position --recall`."""

import json
import re

import hypothesis
import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import strategies as st

from kimijax.cli.evaluate import evaluate
from kimijax.data import DataConfig, Source, Tokenizer, load_tokenizer, open_corpus
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import score_windows
from kimijax.evaluate.recall import FILLER, NeedlePrompts, measure_recall
from kimijax.evaluate.windows import Window, WindowScore
from kimijax.export import score_context, scoring
from kimijax.export.scoring import ScoringSetup
from kimijax.runs.long_context import ContextScores
from tests.export import zoo

BYTES = load_tokenizer("bytes")
PROMPTS = NeedlePrompts(BYTES, BYTES.eos_id, np.array(BYTES.encode(FILLER)))


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Each has one letter in both cases, and half of them are too short for any window here."""
    path = tmp_path_factory.mktemp("text") / "documents.jsonl"
    rng, lengths = np.random.default_rng(0), [20 if n % 2 else 300 + n for n in range(200)]
    texts = [rng.choice([65 + n % 26, 97 + n % 26], size) for n, size in enumerate(lengths)]
    texts = ["".join(map(chr, text)) for text in texts]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def scripted(reach, pattern):
    """Answers with the first code that fits `pattern` among the last `reach` characters."""

    def mark(windows):
        for tokens, scored in windows:
            seen, answer = BYTES.decode(tokens[1:-scored])[-reach:], BYTES.decode(tokens[-scored:])
            key = re.search(r"the (\w+) is $", seen)[1]
            found = re.search(pattern.format(key=key) + r" is (\d+)\.", seen)
            right = np.array(list(answer)) == list(found[1] if found else "??????")
            yield WindowScore(1.0 - right, right)

    return mark


def test_a_reader_with_a_short_memory_recalls_only_late_facts():
    recall = measure_recall(scripted(620, "{key}"), PROMPTS, [512, 1024, 2048], trials=3)
    expected = [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]
    assert recall["needle"].accuracy == expected
    assert recall["needle"].loss == (6 - 6 * np.array(expected)).tolist()
    assert recall["multi_key"].accuracy[0] == [1] * 5


def test_a_reader_that_ignores_the_key_fails_only_with_several():
    recall = measure_recall(scripted(512, ""), PROMPTS, [512], trials=20)
    assert recall["needle"].accuracy == [[1] * 5]
    by_depth = recall["multi_key"].accuracy[0]
    assert by_depth[0] == 1 and 0.1 < by_depth[1] < 0.8 and by_depth[-1] < 0.1


@hypothesis.given(
    st.sampled_from([1, 4]), st.integers(200, 900), st.floats(0, 1), st.integers(0, 99)
)
def test_a_prompt_has_its_length_and_states_its_answer_once(facts, length, depth, trial):
    tokens, scored = PROMPTS.draw(facts, length, depth, trial)
    text, _, question = BYTES.decode(tokens[1:]).rpartition("\n")
    assert (len(tokens), tokens[0], scored) == (length + 1, BYTES.eos_id, 6)
    assert text.count(f"\n{question}.\n") == text.count(question[:-6]) == 1
    assert len(re.findall(r"\d{6}", text)) == facts


def test_an_answer_takes_in_a_space_that_the_tokenizer_joins_to_it(tmp_path):
    BYTES.save(tmp_path)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.add_tokens([f" {digit}" for digit in range(10)])
    tokenizer = Tokenizer(pipeline)
    tokens, scored = NeedlePrompts(tokenizer, tokenizer.eos_id, PROMPTS.haystack).draw(
        1, 200, 0.5, 0
    )
    assert re.fullmatch(r" \d{6}", tokenizer.decode(tokens[-scored:]))


@hypothesis.given(st.integers(1, 4), st.integers(1, 300))
def test_bands_cover_each_position_once(windows, length):
    losses = np.arange(1, length + 1) + np.arange(windows)[:, None] - (windows - 1) / 2
    found = scoring.in_bands(losses)
    assert [n for b in found.bands for n in range(b.first, b.last + 1)] == [*range(1, length + 1)]
    for first, last in [*found.octaves(), (1, length)]:
        assert found.mean(first, last) == pytest.approx((first + last) / 2)
    assert found.mean(1, length + 1) is None


def test_held_out_windows_lie_inside_one_document(documents):
    corpus = open_corpus(DataConfig(sources=documents, held_out=0.3))
    windows = scoring._held_out_windows(corpus, 128, 20)
    assert len(windows) >= 20 and all(len(set(tokens[1:-1] % 32)) == 1 for tokens in windows)
    assert scoring._held_out_windows(corpus, 600, 20) == []


def test_marks_are_those_of_each_window_alone(case):
    source = case("llama-plain")
    rng = np.random.default_rng(0)
    windows, expected = [], []
    for length, scored in [(30, 3), (50, 1), (96, 96), (20, 2)]:
        tokens = rng.integers(0, 256, 97)
        tokens[length] = np.argmax(source.model(tokens[None, :96]).logits[0, length - 1])
        logits = source.model(tokens[None, :96]).logits[0, length - scored : length]
        targets = tokens[length + 1 - scored : length + 1]
        losses = -jax.nn.log_softmax(logits)[np.arange(scored), targets]
        windows.append(Window(tokens[: length + 1], scored))
        expected.append((losses, logits.argmax(-1) == targets))
    setup = ScoringSetup(source.run, None, False, None)
    found = score_windows(source.model, setup.batch_size, setup.seq_len, windows)
    for (losses, right), (own_losses, own_right) in zip(found, expected, strict=True):
        np.testing.assert_allclose(losses, own_losses, atol=1e-4)
        assert right[-1] and right.tolist() == own_right.tolist()


def test_the_command_prints_and_draws_its_results(case, documents, tmp_path, capsys):
    source, out = case("llama-plain"), tmp_path / "out"
    options = {"seq_len": 384, "by_position": True, "recall": True, "samples": 2}
    evaluate(str(source.folder), [str(documents)], out=out, as_json=True, **options)
    printed = json.loads(capsys.readouterr().out)
    assert printed.pop("report") == str(out / "report.html")
    assert printed == ContextScores.of_run(out).model_dump()
    assert printed["recall"]["needle"]["lengths"] == [192, 384]
    assert printed["by_position"]["bands"][-1]["last"] == 384
    assert printed["cache_bytes_per_token"] > 0
    figures = {path.stem for path in out.glob("report/*.svg")}
    assert figures == {"loss_by_position", "needle_map", "multi_key_map"}


def test_what_cannot_be_measured_is_refused_at_once(case, documents, tmp_path):
    source, text = case("llama-plain"), [Source(path=str(documents))]
    with pytest.raises(UserError, match=r"--by-position: .* 900 "):
        score_context(source.run, text, seq_len=900)
    with pytest.raises(UserError, match=r"\b96\b.*--seq-len"):
        score_context(source.folder, by_position=False)
    with pytest.raises(UserError, match=r"exported .*--data"):
        score_context(source.folder)
    zoo.save_run(tmp_path / "task", source.config, data={"task": "stack"})
    with pytest.raises(UserError, match=f"^{tmp_path / 'task'} .*eval"):
        score_context(tmp_path / "task")
    with pytest.raises(UserError, match=f"{tmp_path / 'task'}.*--out"):
        evaluate(str(source.run), recall=True, out=tmp_path / "task")
    with pytest.raises(UserError, match=r"--out .*--by-position"):
        evaluate(str(source.run), out=tmp_path)
