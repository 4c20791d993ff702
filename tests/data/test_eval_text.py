"""Evaluation text is the same for every run, and none of it is trained on."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest

from kimijax.config.base import validate
from kimijax.data import DataConfig, TextSetConfig, common_text, open_corpus, prepare_corpus
from kimijax.data.eval_text import eval_text
from kimijax.errors import UserError

CAP = 8000


def prose(tag, number, words=100):
    """Every word is unique, so that any leak shows, and it begins with its source's tag."""
    rng = random.Random(f"{tag} {number}")
    return "".join(f"{tag}{rng.getrandbits(48):012x}é " for _ in range(words))


def write(path, documents):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    main = [prose("m", number, 30) for number in range(1500)]
    write(folder / "all/main.jsonl", main)
    write(folder / "all/junk.jsonl", [prose("j", number, 30) for number in range(1500)])
    write(folder / "filtered.jsonl", main[::2])
    (folder / "books").mkdir()
    (folder / "books/big.txt").write_text(prose("b", 0, 20_000))
    (folder / "books/a.txt").write_text(prose("s", 0, 3000))
    (folder / "note.txt").write_text(prose("s", 1, 4))
    for name, sources in [("main", "all/main.jsonl"), ("books", "books")]:
        config = DataConfig(sources=folder / sources, tokenizer="bpe:300")
        prepare_corpus(config, folder / f"{name}-shards")
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def data(*sources, **settings):
    return DataConfig(sources=sources, **settings)


def words(documents):
    return [word for text in documents for word in text.split() if len(word) == 14]


@functools.cache
def trained_words(config):
    """From the very tokens that the trainer reads."""
    corpus = open_corpus(config)
    streams = [part.train.read(0, len(part.train)) for part in corpus.parts]
    texts = (corpus.tokenizer.decode(tokens).replace("<|endoftext|>", " ") for tokens in streams)
    return set(words(texts))


def named(raw, *trained, cap=CAP):
    return eval_text(validate(TextSetConfig, raw), [each.text for each in trained], cap)


def test_a_set_that_fits_is_whole_and_a_larger_one_is_sampled_alike_for_every_mixture():
    assert named({"sources": "books/a.txt"}, cap=10**5) == [Path("books/a.txt").read_text()]
    one, other = (named({"sources": "books"}, data(path)) for path in ("all", "filtered.jsonl"))
    assert one == other and 0.9 * CAP < len("".join(one).encode()) <= CAP
    assert len(set(words(one))) == len(words(one)) and {w[0] for w in words(one)} == {"b", "s"}


def test_the_sources_of_a_set_count_by_their_weights():
    sources = [{"path": "all/main.jsonl", "weight": 3}, {"path": "books/big.txt", "weight": 1}]
    tags = [word[0] for word in words(named({"sources": sources, "max_bytes": 40_000}))]
    assert tags.count("m") / len(tags) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("source", "trained"),
    [
        ("all/main.jsonl", "all"),
        ("all/main.jsonl", "filtered.jsonl"),
        ("filtered.jsonl", "main-shards"),
        ("books/big.txt", "books"),
        ("books/big.txt", "books-shards"),
    ],
)
def test_only_what_is_not_trained_on_is_scored(source, trained):
    scored = words(named({"sources": source}, data(trained), cap=10**6))
    assert len(scored) > 200 and trained_words(data(trained)).isdisjoint(scored)


def test_boilerplate_changes_no_set_but_a_long_excerpt_does(tmp_path):
    licence, excerpt, own = prose("l", 0, 40), prose("e", 0, 200), prose("o", 0, 400)
    write(tmp_path / "train.jsonl", [prose("t", n, n % 9) + licence + excerpt for n in range(600)])
    write(tmp_path / "set.jsonl", documents := [licence + own, own[::-1] + excerpt])
    found = named({"sources": tmp_path / "set.jsonl"}, data(tmp_path / "train.jsonl"), cap=10**5)
    assert documents[0] in found and len(found) == 2
    assert set(words(found)).isdisjoint(words([excerpt]))


def test_a_set_that_is_all_trained_on_is_refused(tmp_path):
    (path := tmp_path / "cat.txt").write_text("the cat sat on the mat\n" * 10_000)
    with pytest.raises(UserError, match=r"cat\.txt .*data\.sources"):
        named({"sources": path}, data(path))
    assert named({"sources": path, "decontaminate": False}, data(path))


def test_an_edit_to_a_set_or_to_the_training_text_is_noticed(tmp_path):
    write(own := tmp_path / "set.jsonl", ["one", "two"])
    write(train := tmp_path / "train.jsonl", others := [prose("t", n, 5) for n in range(900)])
    assert sorted(named({"sources": own}, data(train))) == ["one", "two"]
    write(own, ["one", "three"])
    write(train, [*others, "one"])
    assert named({"sources": own}, data(train)) == ["three"]


def mixed(junk):
    main = {"path": "all/main.jsonl", "weight": 1 - junk}
    return data(main, {"path": "all/junk.jsonl", "weight": junk})


MAIN, BIG = data("all/main.jsonl"), data("books/big.txt")
ARMS = {
    "junk or none": ([mixed(0.25), MAIN], "m", False),
    "held-out shares": ([data("all/main.jsonl", held_out=0.2), MAIN], "m", False),
    "nested folder": ([data("all"), MAIN], "m", False),
    "filtered copy": ([MAIN, data("filtered.jsonl")], "m", False),
    "shards": ([data("main-shards"), data("all")], "m", False),
    "tokenizers": ([BIG, data("books/big.txt", tokenizer="bpe:300")], "b", False),
    "stretches a little apart": ([BIG, data("note.txt", "books/big.txt")], "b", False),
    "stretches of two lengths": ([BIG, data("books/big.txt", held_out=0.021)], "b", None),
    "pooled file": ([BIG, data("books/big.txt", "all/junk.jsonl")], "b", True),
    "pooled file in shards": ([BIG, data("books-shards")], "b", None),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", ARMS)
def test_common_text_is_shared_by_all_arms_and_unseen_by_each(case, order):
    datas, tag, is_aligned = ARMS[case]
    found = common_text(datas := datas[::order], max_bytes=CAP)
    config = validate(TextSetConfig, found.config.to_raw())
    texts = [eval_text(config, [each.text], max_bytes=1) for each in found.datas]
    scored = words(texts[0])
    assert texts[0] == texts[1] and len(scored) > 70 and {word[0] for word in scored} == {tag}
    assert all(trained_words(each).isdisjoint(scored) for each in found.datas)
    assert not found.favours_baseline and found == common_text(datas, max_bytes=CAP)
    assert is_aligned in (None, found.datas != datas) and set(found.datas) & set(datas)
    for before, after in zip(*(map(trained_words, x) for x in (datas, found.datas)), strict=True):
        assert after <= before and len(after) > 0.97 * len(before)


@pytest.mark.parametrize("shares", [(0.25, 0.1), (0.1, 0.25)])
def test_a_source_counts_by_its_smallest_share(shares):
    found = common_text(list(map(mixed, shares)), max_bytes=10**6)
    tags = [word[0] for word in words(eval_text(found.config, [], CAP))]
    assert tags.count("j") / len(tags) == pytest.approx(0.1 / 0.85, abs=0.03)


def test_arms_with_nothing_in_common_get_the_baselines_text():
    found = common_text([MAIN, BIG], max_bytes=CAP)
    assert found.favours_baseline and found.config.held_out_of == (MAIN.text,)
    assert {word[0] for word in words(eval_text(found.config, [], CAP))} == {"m"}


def test_earlier_stages_do_not_train_on_it_either():
    pooled = data("books/big.txt", "all/junk.jsonl")
    found = common_text([BIG, BIG], earlier=[[], [pooled]], max_bytes=CAP)
    first_stage = pooled.override({"also_held_out": found.datas[1].also_held_out})
    scored = words(eval_text(found.config, [], CAP))
    assert len(scored) > 200 and not trained_words(pooled).isdisjoint(scored)
    assert trained_words(first_stage).isdisjoint(scored)
    assert open_corpus(found.datas[1]).fingerprint == open_corpus(BIG).fingerprint


def test_there_is_none_without_unseen_text(tmp_path):
    (path := tmp_path / "cat.txt").write_text("the cat sat on the mat\n" * 10_000)
    assert common_text([data(path), data(path, held_out=0.1)], max_bytes=CAP) is None
    assert common_text([DataConfig(task="recall"), DataConfig(task="stack")], max_bytes=CAP) is None


def test_common_conversations_have_prompts_that_no_arm_trains_on(tmp_path):
    def arm(name, numbers, held_out):
        turns = ([("user", f"{n}+1?"), ("assistant", str(n + 1))] for n in numbers)
        rows = ({"messages": [{"role": r, "content": c} for r, c in each]} for each in turns)
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return data(tmp_path / name, format="chat", tokenizer="bytes+chat", held_out=held_out)

    datas = [arm("a.jsonl", range(400), 0.3), arm("b.jsonl", range(200, 600), 0.1)]
    found = common_text(datas, max_bytes=CAP)
    prompts = [
        json.loads(each)["messages"][0]["content"] for each in eval_text(found.config, [], 1)
    ]
    assert len(prompts) > 10 and all(200 <= int(prompt[:-3]) < 400 for prompt in prompts)
    for corpus in map(open_corpus, datas):
        rows = next(corpus.train_batches(seed=0, batch_size=400, seq_len=128)).tokens
        trained = corpus.tokenizer.decode(np.ravel(rows))
        assert "+1?" in trained and not any(prompt in trained for prompt in prompts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval": "wiki.txt"}, "^eval: .*wiki: wiki.txt"),
        ({"eval": {"a/b": "wiki.txt"}}, "^eval: 'a/b'"),
        ({"eval": {"eval": "wiki.txt"}}, "^eval: 'eval'"),
        ({"eval": {"wiki": []}}, "eval.wiki: .*held_out_of"),
        ({"eval": {"wiki": {"sources": "a", "limit": 3}}}, "eval.wiki.limit: "),
        ({"eval": {"quiz": {"task": "a", "limit": 0}}}, "eval.quiz.limit: .*0"),
        ({"eval": {"wiki": "a"}, "task": "recall"}, "task.*eval and also_held_out"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        validate(DataConfig, settings)


def test_sets_survive_a_dump_and_change_no_corpus(tmp_path):
    config = MAIN.override({"eval": {"a": "books", "b": ["x", "y"], "c": {"task": "t"}}})
    assert validate(DataConfig, config.to_raw()) == config and "eval" not in MAIN.to_raw()
    assert list(config.override({"eval.b": None}).eval) == ["a", "c"]
    assert open_corpus(config).fingerprint == open_corpus(MAIN).fingerprint
    with pytest.raises(UserError, match=r"data\.eval"):
        prepare_corpus(config, tmp_path / "out")
