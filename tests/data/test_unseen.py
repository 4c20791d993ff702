"""No held-out text is trained on, as a plain search of the tokens shows."""

import random

import numpy as np
import pytest

from kimijax.data import DataConfig, open_corpus, prepare_corpus
from kimijax.data.splits.mixture import TrainedEarlierError


def texts(count, words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.randbytes(3).hex() for _ in range(words)) for _ in range(count)]


def sides(corpus):
    """All the documents that are trained on, and all that are scored."""

    def documents(stream):
        batches = stream.documents(corpus.tokenizer.eos_id)
        return [text for batch in batches for text in corpus.tokenizer.decode_batch(batch)]

    train = [text for part in corpus.parts for text in documents(part.train)]
    return train, [text for part in corpus.parts for text in documents(part.held_out)]


def assert_apart(corpus, least):
    train, held_out = sides(corpus)
    joined = "\n".join(train)
    windows = (text[at : at + 40] for text in held_out for at in range(0, len(text), 20))
    assert not [window for window in windows if len(window) > 20 and window in joined]
    assert sum(map(len, held_out)) >= least * len(joined)


@pytest.mark.parametrize("words", [5, 40, 200])
@pytest.mark.parametrize("shuffled", [False, True])
def test_documents_that_are_all_there_twice(tmp_path, write_jsonl, words, shuffled):
    documents = texts(350, words) * 2
    if shuffled:
        random.Random(0).shuffle(documents)
    corpus = open_corpus(DataConfig(sources=write_jsonl(tmp_path / "a.jsonl", documents)))
    assert_apart(corpus, least=0.01)


def test_a_file_that_holds_its_text_twice(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(texts(1000, 20)) * 2)
    assert_apart(open_corpus(DataConfig(sources=tmp_path)), least=0.01)


def test_copies_under_another_heading(tmp_path, write_jsonl):
    documents = [f"{site}: {text}" for text in texts(600, 60) for site in ("news", "mirror")]
    corpus = open_corpus(DataConfig(sources=write_jsonl(tmp_path / "a.jsonl", documents)))
    assert_apart(corpus, least=0.01)


def test_boilerplate_is_trained_on_and_not_scored(tmp_path, write_jsonl):
    (licence,) = texts(1, 50, seed=1)
    documents = [f"{licence} {text}" for text in texts(1500, 150)]
    corpus = open_corpus(DataConfig(sources=write_jsonl(tmp_path / "a.jsonl", documents)))
    assert_apart(corpus, least=0.005)
    assert set(sides(corpus)[0]) < set(documents)


@pytest.mark.parametrize("prepared", ["neither", "large", "together"])
def test_a_source_that_is_part_of_another(tmp_path, write_jsonl, prepared):
    documents = texts(1000, 60)
    large, book = write_jsonl(tmp_path / "a.jsonl", documents), tmp_path / "book.txt"
    book.write_text("\n".join(documents[:300]))
    if prepared == "large":
        prepare_corpus(DataConfig(sources=large), large := tmp_path / "shards")
    config = DataConfig(sources=[{"path": str(large), "weight": 2}, book])
    if prepared == "together":
        together = prepare_corpus(config, tmp_path / "shards")
        assert together.fingerprint == open_corpus(config).fingerprint
        config = DataConfig(sources=tmp_path / "shards")
    assert_apart(open_corpus(config), least=0.005)


def test_prepared_folders_that_hold_out_different_shares(tmp_path, write_jsonl):
    path = write_jsonl(tmp_path / "a.jsonl", texts(1000, 8))
    for share in (0.02, 0.2):
        prepare_corpus(DataConfig(sources=path, held_out=share), tmp_path / str(share))
    assert_apart(open_corpus(DataConfig(sources=[tmp_path / "0.02", tmp_path / "0.2"])), 0.01)


def test_text_that_only_repeats_itself(tmp_path, jsonl, caplog):
    (path := tmp_path / "a.txt").write_text("the cat sat on the mat. " * 5000)
    alone = open_corpus(DataConfig(sources=path))
    assert alone.train_tokens > 100_000 and alone.held_out_tokens > 2000
    assert [record.levelname for record in caplog.records if "a.txt" in record.message] == [
        "WARNING"
    ]
    caplog.clear()

    def scored(*sources):
        corpus = open_corpus(DataConfig(sources=sources))
        return next(corpus.eval_batches(batch_size=8, seq_len=64, max_tokens=512)).tokens

    np.testing.assert_array_equal(scored({"path": str(path), "weight": 3}, jsonl), scored(jsonl))
    assert any("a.txt" in record.message for record in caplog.records)


def test_text_without_copies_is_split_as_in_the_first_version(tmp_path, write_jsonl):
    many, one = write_jsonl(tmp_path / "a.jsonl", texts(1000, 30)), tmp_path / "b.txt"
    one.write_text(texts(1, 50_000)[0])
    for path in (many, one):
        old, new = (open_corpus(DataConfig(sources=path, split_version=v)) for v in (1, 2))
        assert old.fingerprint == new.fingerprint


def test_nothing_is_scored_that_an_earlier_stage_trained_on(tmp_path, write_jsonl):
    documents = texts(1000, 120)
    later = DataConfig(sources=write_jsonl(tmp_path / "b.jsonl", documents), held_out=0.1)
    quoting = [f"As they say: {text}" for text in documents[::2]]
    earlier = DataConfig(sources=write_jsonl(tmp_path / "a.jsonl", quoting)).text
    trained = "\n".join(sides(open_corpus(DataConfig(sources=earlier.sources)))[0])
    assert any(text in trained for text in sides(open_corpus(later))[1])
    scored = sides(open_corpus(later, [earlier]))[1]
    assert len(scored) > 30 and not any(text in trained for text in scored)

    everything = later.override({"held_out": 0.5, "sources": [str(tmp_path / "c.txt")]})
    (tmp_path / "c.txt").write_text(trained.split("\n")[3])
    with pytest.raises(TrainedEarlierError, match=r"c\.txt"):
        open_corpus(everything, [earlier])
