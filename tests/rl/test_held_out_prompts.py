"""Nothing that a source or a stage holds out is trained on by another."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.data.chat.conversations import prompt_keys, split_keys
from kimijax.data.splits.examples import NOTHING, SplitKeys, split
from kimijax.errors import UserError
from kimijax.runs.corpora import fingerprint, open_corpora
from kimijax.train import load_run_config, train
from tests.vision.files import encoded, picture, write_lines

TOWER = {"patch_size": 2, "width": 16, "layers": 1, "heads": 4, "hidden": 16, "table_size": 3}


def chat(*said, **more):
    turns = [({"role": "user", "content": s}, {"role": "assistant", "content": "."}) for s in said]
    return {"messages": [message for turn in turns for message in turn], **more}


def questions(path, prompts):
    tasks = [{"prompt": prompt, "answer": "."} for prompt in prompts]
    return {"kind": "questions", "path": str(write_lines(path, tasks))}


def post_training(chats, environments, **settings):
    environments = {"sums": False, **environments}
    changes = {"data.sources": chats, "stages.rl.rl.environments": environments}
    return load_run_config("post-train", changes | settings)


def sides(corpus):
    """Return what the user says in the examples that are trained on, and in the scored ones."""
    found = []
    for subsets in corpus._training, corpus._held_out:
        examples = (each.examples[n] for each in subsets for n in each.fitting(999))
        texts = (corpus.tokenizer.decode(example.ids) for example in examples)
        found.append({word for text in texts for word in text.split("#")[1::2]})
    return found


def asked(tasks):
    return {task["prompt"].strip("#") for task in tasks}


PROMPTS = [f"#{number}#" for number in range(200)]

ITEMS = st.lists(st.lists(st.sampled_from(np.arange(12) / 12), min_size=1, max_size=3), max_size=8)
STAGES = st.lists(st.tuples(st.lists(ITEMS, min_size=1, max_size=2), st.floats(0.01, 0.5)))


@given(STAGES)
def test_no_mark_is_ever_on_both_sides(stages):
    seen, found = NOTHING, (set(), set())
    for sources, share in stages:
        try:
            parted, seen = split([SplitKeys.of("x", items) for items in sources], share, seen)
        except UserError:
            continue
        for items, both in zip(sources, parted, strict=True):
            for side, chosen in zip(found, both, strict=True):
                assert chosen.any()
                side.update(mark for index in np.flatnonzero(chosen) for mark in items[index])
    assert found[0].isdisjoint(found[1])


def test_a_logo_beside_every_picture_keeps_none_from_training():
    items = [[number / 100, 0.777] for number in range(100)]
    [(training, held_out)], _ = split([SplitKeys.of("x", items)], 0.1)
    assert (training.sum(), held_out.sum()) == (90, 10)


def test_a_prompt_has_one_side_however_it_is_spaced_or_continued():
    [ticket] = prompt_keys("caf\u00e9 au lait")
    assert split_keys(chat(" cafe\u0301  au\r\nlait\n")["messages"]) == [ticket]
    assert split_keys(chat("caf\u00e9 au lait", "more")["messages"])[0] == ticket


def test_a_small_source_does_not_hold_out_what_a_large_one_trains_on(tmp_path):
    high = [prompt for prompt in PROMPTS if prompt_keys(prompt)[0] > 0.3]
    files = {"large": PROMPTS, "small": high[:3]}
    paths = [str(write_lines(tmp_path / f"{n}.jsonl", map(chat, p))) for n, p in files.items()]
    environments = {"q": questions(tmp_path / "q.jsonl", PROMPTS)}
    trained, held_out = sides(open_corpora(post_training(paths, environments))[0])
    assert trained.isdisjoint(held_out) and len(trained | held_out) == 200


def test_stages_and_environments_agree(tmp_path):
    chats = write_lines(tmp_path / "chats.jsonl", [chat(p, f"and {p}") for p in PROMPTS[:150]])
    high = [prompt for prompt in PROMPTS[150:] if prompt_keys(prompt)[0] > 0.4]
    environments = {
        "many": questions(tmp_path / "many.jsonl", PROMPTS),
        "few": questions(tmp_path / "few.jsonl", high[:3]),
    }
    sft, rl = open_corpora(post_training(str(chats), environments))
    trained, held_out = (one | other for one, other in zip(sides(sft), sides(rl.text), strict=True))
    for pool in rl.pools.values():
        trained, held_out = trained | asked(pool.training), held_out | asked(pool.held_out)
    assert trained.isdisjoint(held_out) and len(trained) > 100 and len(held_out) > 10


@pytest.mark.slow
def test_a_run_is_not_scored_on_what_its_starting_weights_were_trained_on(tmp_path):
    chats = write_lines(tmp_path / "chats.jsonl", map(chat, PROMPTS))
    config = post_training(str(chats), {"q": questions(tmp_path / "q.jsonl", PROMPTS)})
    small = {
        "model.pattern": ["mla"],
        "model.layers": 1,
        "train.steps": 1,
        "train.eval_tokens": 128,
    }
    first = load_run_config("tiny", small | {"data": config.data.to_raw() | {"held_out": 0.1}})
    train(first, tmp_path / "sft")
    trained, held_out = sides(open_corpora(first)[0])
    assert not asked(open_corpora(config)[1].pools["q"].held_out).isdisjoint(trained)
    _, rl = open_corpora(config.override({"init": str(tmp_path / "sft")}))
    assert asked(rl.pools["q"].held_out) == sides(rl.text)[1] == held_out


def test_tasks_that_were_all_trained_on_are_refused(tmp_path):
    chats = write_lines(tmp_path / "chats.jsonl", map(chat, PROMPTS))
    high = [prompt for prompt in PROMPTS if prompt_keys(prompt)[0] > 0.3]
    with pytest.raises(UserError, match=r"rl\.environments\.q: .*trained"):
        open_corpora(post_training(str(chats), {"q": questions(tmp_path / "q.jsonl", high)}))


def test_a_record_can_take_the_side_of_another_prompt(tmp_path):
    records = [chat(f"part of {p}", split_by=p) for p in PROMPTS]
    chats = write_lines(tmp_path / "chats.jsonl", records)
    environments = {"q": questions(tmp_path / "q.jsonl", PROMPTS)}
    sft, rl = open_corpora(post_training(str(chats), environments))
    assert sides(sft)[1] == asked(rl.pools["q"].held_out)


def test_a_picture_has_one_side_under_any_name_in_any_company_and_stage(tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.png").write_bytes(encoded(picture(number, 4, 4)))
        (tmp_path / f"{number}.bmp").write_bytes(encoded(picture(number, 4, 4), "BMP"))
    captions = [{"image": f"{n}.png", "text": f"#{n}#"} for n in range(40)]
    captions += [{"image": f"{n}.bmp", "text": f"again #{n}#"} for n in range(40)]
    captions += [
        {"images": [f"{n}.png", f"{n + 1}.png"], "text": f"#{n}##{n + 1}#"} for n in range(0, 20, 2)
    ]
    chats = [chat(f"#{n}#", image=f"{n}.bmp") for n in range(50)]
    tasks = [{"image": f"{n}.bmp", "prompt": "?", "answer": str(n)} for n in range(60)]
    files = {
        name: str(write_lines(tmp_path / f"{name}.jsonl", records))
        for name, records in {"captions": captions, "chats": chats, "tasks": tasks}.items()
    }
    rl = {"environments.q": {"kind": "questions", "path": files["tasks"]}}
    stages = {
        "joint": {"steps": 1, "data.vision": {"sources": files["captions"], "share": 1}},
        "sft": {"steps": 1, "data": {"vision": None, "format": "chat", "sources": files["chats"]}},
        "rl": {"steps": 1, "rl": rl},
    }
    data = {"tokenizer": "bytes+chat", "held_out": 0.3}
    settings = {"model.vision": TOWER, "data": data, "stages": stages, "train.batch_size": 8}
    (tmp_path / "run.yaml").write_text(json.dumps({"extends": "tiny", **settings}))
    joint, sft, rl = open_corpora(config := load_run_config(str(tmp_path / "run.yaml")))
    found, pool = sides(sft), rl.pools["q"]
    for side, held, tasks in zip(found, (False, True), (pool.training, pool.held_out), strict=True):
        side |= {task["answer"] for task in tasks}
        for store, spans in joint.sequences(held_out=held)[0]:
            for span in spans:
                ids = store.tokens.read(span.tokens.start, span.tokens.stop)["id"]
                side |= set(joint.tokenizer.decode(ids).split("#")[1::2])
    assert found[0].isdisjoint(found[1]) and len(found[0]) > 20 and len(found[1]) > 10

    (tmp_path / "59.bmp").write_bytes(encoded(picture(99, 4, 4), "BMP"))
    assert fingerprint(open_corpora(config)) != fingerprint([joint, sft, rl])


def test_tasks_and_documents_are_part_of_a_runs_identity(tmp_path):
    chats = str(write_lines(tmp_path / "chats.jsonl", map(chat, PROMPTS)))
    (library := tmp_path / "documents").mkdir()
    (library / "a.txt").write_text("One")
    tasks = questions(tmp_path / "q.jsonl", PROMPTS)
    search = {"kind": "documents", "path": str(library), "questions": tasks["path"]}

    def fingerprints():
        environments = {"agent": {"kind": "agent", "search": search}}
        return [each.fingerprint for each in open_corpora(post_training(chats, environments))]

    found = [fingerprints(), fingerprints()]
    (library / "a.txt").write_text("Two")
    found.append(fingerprints())
    write_lines(tmp_path / "q.jsonl", [{"prompt": prompt, "answer": "!"} for prompt in PROMPTS])
    sft, rl = zip(*found, fingerprints(), strict=True)
    assert len(set(sft)) == 1 and rl[0] == rl[1] and len(set(rl)) == 3
