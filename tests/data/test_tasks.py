import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.data import DataConfig, load_tokenizer, open_corpus, prepare_corpus
from kimijax.errors import UserError
from kimijax.train import load_run_config


def solve_palindrome(words):
    middle = words.index("<sep>")
    backwards = words[:middle][::-1]
    assert words[middle + 1 :] == backwards[:-1]
    return {middle + n: backwards[n] for n in range(1, middle)}


def solve_recall(words):
    middle = words.index("<sep>")
    keys, values = words[:middle:2], words[1:middle:2]
    assert len(set(keys)) == len(keys) and not set(values) & set(words[middle:])
    return {at: values[keys.index(words[at])] for at in range(middle + 1, len(words))}


def solve_stack(words):
    """Walk back from each pop to the push that no later pop has undone."""
    answers = {}
    for at in range(0, len(words), 3):
        if words[at] == "<pop>":
            earlier, owed = at, 1
            while owed:
                earlier -= 3
                assert earlier >= 0
                if words[earlier + 1] == words[at + 1]:
                    owed += {"<pop>": 1, "<push>": -1}[words[earlier]]
            answers[at + 1] = words[earlier + 2]
            assert words[at + 2] == answers[at + 1]
    return answers


SOLVERS = {"palindrome": solve_palindrome, "recall": solve_recall, "stack": solve_stack}
SETTINGS = {
    "palindrome": {},
    "recall": {"keys": st.integers(25, 40), "pairs": st.none() | st.integers(1, 7)},
    "stack": {"stacks": st.integers(1, 9)},
}


def corpus_of(kind, **settings):
    return open_corpus(DataConfig(task={"kind": kind, **settings}))


def rows_of(batches):
    return [tuple(row) for batch in batches for row in batch.tokens.tolist()]


@pytest.mark.parametrize("kind", SOLVERS)
@settings(max_examples=30)
@given(data=st.data(), seed=st.integers(0, 2**40), seq_len=st.integers(16, 100))
def test_exactly_the_answers_of_a_plain_solver_are_scored(kind, data, seed, seq_len):
    task = data.draw(st.fixed_dictionaries({"symbols": st.integers(2, 20), **SETTINGS[kind]}))
    corpus = corpus_of(kind, **task)
    decode, shape = corpus.tokenizer.decode, {"batch_size": 2, "seq_len": seq_len}
    trained = next(corpus.train_batches(seed=seed, **shape))
    for batch in (trained, next(corpus.eval_batches(max_tokens=1000, **shape))):
        assert all(array.shape == (2, seq_len) for array in batch)
        for tokens, targets, weights in zip(
            batch.tokens, batch.targets, batch.weights, strict=True
        ):
            words = decode(tokens).replace("<blank>", "").split()
            scored = {at: decode([targets[at]]) for at in np.flatnonzero(weights).tolist()}
            assert scored and scored == SOLVERS[kind](words)
            assert len(words) > seq_len - 3


@pytest.mark.parametrize("kind", SOLVERS)
def test_a_sequence_depends_on_its_seed_and_number_alone(kind):
    def rows(steps, **options):
        batches = corpus_of(kind).train_batches(**{"seed": 1, "seq_len": 48} | options)
        return rows_of(itertools.islice(batches, steps))

    whole = rows(3, batch_size=4)
    assert len(set(whole)) == 12
    assert rows(2, batch_size=6) == whole
    assert rows(1, batch_size=4, start_step=2, rows=[1, 3]) == [whole[9], whole[11]]
    assert rows(2, batch_size=4, rows=[2, 3]) == whole[2:4] + whole[6:8]
    assert not set(rows(3, batch_size=4, seed=2)) & set(whole)


def test_no_seed_trains_on_a_held_out_sequence_even_when_sequences_are_few():
    corpus = corpus_of("palindrome", symbols=2)
    held_out = set(rows_of(corpus.eval_batches(batch_size=100, seq_len=16, max_tokens=8000)))
    batches = (next(corpus.train_batches(seed=s, batch_size=1000, seq_len=16)) for s in range(3))
    trained = set(rows_of(batches))
    assert len(held_out) + len(trained) == len(held_out | trained) == 2**8


def test_the_last_held_out_batch_is_padded_with_unscored_sequences():
    def answers(batch_size):
        batches = corpus_of("stack").eval_batches(batch_size=batch_size, seq_len=60, max_tokens=300)
        return np.concatenate([batch.targets[batch.weights > 0] for batch in batches])

    np.testing.assert_array_equal(answers(3), answers(5))


def test_a_task_has_a_fingerprint_and_a_tokenizer_that_can_be_stored(tmp_path):
    corpus = corpus_of("recall")
    assert corpus.fingerprint != corpus_of("recall", pairs=3).fingerprint
    corpus.tokenizer.save(tmp_path)
    stored = load_tokenizer(tmp_path)
    assert stored.fingerprint == corpus.tokenizer.fingerprint
    assert stored.decode(stored.encode("key1 7 <sep> what")) == "key1 7 <sep> <unknown>"


def test_a_run_on_text_keeps_the_identity_that_it_was_stored_under():
    assert load_run_config("tiny").identity()["data"].keys() == {"sources", "tokenizer", "held_out"}
    on_task = load_run_config("tiny", {"data.task": "stack"})
    assert on_task.identity()["data"]["task"] == {"kind": "stack", "symbols": 64, "stacks": 64}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.task": "palindrom"}, r"data\.task: .*'palindrom'.*'palindrome'"),
        ({"data.task": "stack", "data.sources": "notes"}, r"sources.*data\.task=null"),
        ({"data.task": "stack", "train.seq_len": 8}, r"train\.seq_len: 8 .* 16"),
        ({"data.task": {"kind": "recall", "keys": 8}}, r" 8\..*data\.task\.keys"),
        ({"data.task": {"kind": "recall", "pairs": 64}}, r" 64 [^,]*, [^,]*data\.task\.pairs"),
    ],
)
def test_a_task_that_cannot_be_generated_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        load_run_config("tiny", changes)


def test_a_task_with_nothing_to_hold_out_or_to_prepare_says_so(tmp_path):
    with pytest.raises(UserError, match=r"data\.task: .*data\.task\.symbols"):
        corpus_of("recall", symbols=2, keys=1, pairs=1).train_batches(
            seed=0, batch_size=1, seq_len=16
        )
    with pytest.raises(UserError, match=r"data\.task=KIND"):
        prepare_corpus(DataConfig(task="stack"), tmp_path / "out")
