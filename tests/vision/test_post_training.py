"""Images in conversations and in episodes."""

import json
from unittest import mock

import jax
import numpy as np
import pytest

from kimijax.config.vision import PatchConfig
from kimijax.data import DataConfig, open_corpus
from kimijax.data.chat.conversations import split_keys
from kimijax.data.chat.images import PAD, abridged, images_of
from kimijax.data.media.decode import pixels_of, to_item
from kimijax.errors import UserError
from kimijax.rl.batch import ImageCapacity, rl_batch
from kimijax.rl.collector import Experience
from kimijax.rl.config import RlConfig
from kimijax.rollouts import (
    Environment,
    Group,
    ScriptedPolicy,
    image_part,
    load_groups,
    save_groups,
)
from kimijax.rollouts.built_in import Questions
from kimijax.train import RunFolder, train
from kimijax.train.objectives import rl as rl_objective
from tests.rollouts.conftest import CHAT, calling, play
from tests.vision.files import encoded, picture, write_lines

VISION = PatchConfig(patch_size=2)


def text(words):
    return {"type": "text", "text": words}


def asking(*parts):
    return {"role": "user", "content": list(parts)}


def saying(words):
    return {"role": "assistant", "content": words}


def opened(path):
    config = DataConfig(format="chat", tokenizer="bytes+chat", held_out=0.3, sources=path)
    return open_corpus(config)


def shown(batch, row):
    """The patches of each image of a row, by the position of its first placeholder."""
    pixels, _, _, firsts, places, _ = (x[row] for x in batch.media)
    tokens = [first for first in np.unique(firsts) if first < len(places)]
    return {int(places[first]): pixels[firsts == first] for first in tokens}


def patches(image):
    return to_item([image], 2).pixels.reshape(-1, 12)


def test_each_example_comes_with_its_own_images_however_they_are_named(tmp_path):
    images, records = [picture(n, 4 + n % 3 * 2, 4) for n in range(24)], []
    (tmp_path / "in").mkdir()
    for n, image in enumerate(images):
        (tmp_path / f"in/{n}.png").write_bytes(encoded(image))
        parts = [image_part(f"in/{n}.png"), image_part(image), {"type": "image"}]
        turns = [asking(parts[n % 3], text(chr(65 + n))), saying("")]
        if n % 2:  # Two examples, since a round's reasoning is dropped. The second has two images.
            turns[1]["reasoning_content"] = "r"
            turns += [{"role": "tool", "content": [image_part(255 - image)]}, saying("")]
        records.append({"messages": turns, "images": [f"in/{n}.png"]})
    corpus = opened(write_lines(tmp_path / "chats.jsonl", records)).with_vision(VISION)
    training = corpus.train_batches(seed=0, batch_size=8, seq_len=128)
    batches = [next(training) for _ in range(4)]
    assert len({batch.media.pixels.shape for batch in batches}) == 1
    batches += corpus.eval_batches(batch_size=4, seq_len=128, max_tokens=10**6)
    pad, found = CHAT.tokenizer.control_ids[PAD], set()
    for batch in batches:
        assert not batch.weights[batch.targets == pad].any()
        for row, (tokens, segments) in enumerate(zip(batch.tokens, batch.segment_ids, strict=True)):
            for segment in np.unique(segments[batch.weights[row] > 0]):
                own = [x for at, x in shown(batch, row).items() if segments[at] == segment]
                ids, places = tokens[segments == segment], batch.media.places[row]
                n = ids[(ids >= 65) & (ids < 91)][0] - 65
                for seen, image in zip(own, (images[n], 255 - images[n]), strict=False):
                    np.testing.assert_array_equal(seen, patches(image))
                pads = np.flatnonzero((tokens == pad) & (segments == segment))
                assert set(pads) <= set(places) and 4 * len(pads) == sum(map(len, own))
                found.add((n, len(own)))
    assert found == {(n, count) for n in range(24) for count in {1, 1 + n % 2}}
    (tmp_path / "in/0.png").write_bytes(encoded(picture(99)))
    assert opened(tmp_path / "chats.jsonl").with_vision(VISION).fingerprint != corpus.fingerprint
    with pytest.raises(UserError, match=r"chats\.jsonl .*model\.vision"):
        corpus.with_vision(None)


@pytest.mark.parametrize("read", [opened, lambda path: list(Questions(path=str(path)).tasks())])
@pytest.mark.parametrize(
    ("part", "message"),
    [
        (image_part("absent.png"), r"absent\.png: .*/absent\.png"),
        (image_part("A" * 5000), "A{200}: .*/A{99}"),
        (image_part("bad.jsonl"), r"content\.0: bad\.jsonl .*image \("),
        (image_part("data:image/png;base64,AAAA"), r"content\.0 .*image \("),
        (image_part("https://example.invalid/a.png"), "https://example.invalid"),
        ({"type": "image"}, '"images"'),
    ],
)
def test_a_bad_image_is_named(read, part, message, tmp_path):
    record = {"messages": [asking(part), saying("a")], "answer": "a"}
    with pytest.raises(UserError, match=rf"bad\.jsonl, line 1: .*{message}"):
        read(write_lines(tmp_path / "bad.jsonl", [record]))


def test_a_picture_is_held_out_with_all_its_questions_wherever_it_lies(tmp_path):
    (tmp_path / "a.png").write_bytes(content := encoded(picture(0)))
    record = {"prompt": "Why?", "image": "a.png", "answer": 1}
    (task,) = Questions(path=str(write_lines(tmp_path / "tasks.jsonl", [record]))).tasks()
    assert task == {"messages": [asking(image_part(tmp_path / "a.png"), text("Why?"))], "answer": 1}
    same, other = (asking(text("How?"), image_part(x)) for x in (content, picture(1)))
    assert split_keys(task["messages"]) == split_keys([same]) != split_keys([other])


def test_a_transcript_keeps_only_small_images():
    small, large = (asking(image_part(picture(0, side, side))) for side in (8, 400))
    kept, cut = abridged([small, large])
    assert kept == small and len(json.dumps(cut)) < 200


class Looking(Environment):
    kind: str = "looking"
    image_tools: tuple[str, ...] = ("crop", "count")


def dots():
    """Two shapes on the left, one of them joined at a corner, and three on the right."""
    image = np.full((8, 16, 3), 200, np.uint8)
    for y, x in (1, 1), (2, 2), (5, 4), (1, 9), (3, 12), (6, 14):
        image[y, x] = (200, 200, 90)
    image[4, 6] = 190  # too faint
    return image


def looking(**settings):
    return Group.of(Looking(**settings), {"messages": [asking(image_part(dots()))]}, 2)


def scripted(*calls):
    def script(dialogue):
        turn = sum(message["role"] == "assistant" for message in dialogue.messages)
        return calling(calls[turn]) if turn < len(calls) else "Done"

    return ScriptedPolicy(script, CHAT, vision=VISION)


CROP = "crop", {"box": [0.5, 0, 1, 1]}


def test_crop_and_count():
    calls = [("count", {}), CROP, ("count", {}), ("crop", {"box": [0, 0, 0.5, 1], "image": 0})]
    calls += [("count", {}), ("count", {"image": 3}), ("crop", {"box": [0, 0, 8, 8]})]
    episode, _ = play([looking()], scripted(*calls, ("crop", {"box": [0.99, 0.99, 1, 1]})))
    results = [m["content"] for m in episode.messages if m["role"] == "tool"]
    assert results[:5:2] == ["5", "3", "2"]
    assert "no image 3" in results[5] and "0 <= left < right <= 1" in results[6]
    expected = dots(), dots()[:, 8:], dots()[:, :8], dots()[7:, 7:8]
    for image, wanted in zip(images_of(episode.messages), expected, strict=True):
        np.testing.assert_array_equal(pixels_of(image), wanted)


def test_a_paused_episode_keeps_its_images_and_its_sequence_holds_them(tmp_path):
    groups, (whole, _) = [looking()], play([looking()], scripted(CROP))
    while not groups[0].finished:
        play(groups, scripted(CROP), pause_after=20)
        save_groups(tmp_path / "groups.json", groups)
        groups = load_groups(tmp_path / "groups.json")
    episode, other = groups[0].episodes
    assert episode.dialogue.ids == whole.dialogue.ids
    assert episode.dialogue.media[0][1] is other.dialogue.media[0][1]
    experiences, config = [Experience("a", episode, 1)], RlConfig(environments={"a": Looking()})
    batch = rl_batch(experiences, config, 1024, capacity=ImageCapacity(VISION, 64))
    pads = np.flatnonzero(np.array(episode.dialogue.ids) == CHAT.tokenizer.control_ids[PAD])
    assert batch.media.places[0, :12].tolist() == pads.tolist()
    for seen, image in zip(shown(batch, 0).values(), (dots(), dots()[:, 8:]), strict=True):
        np.testing.assert_array_equal(seen, patches(image))
    with pytest.raises(UserError, match=r"environments\.a: .*max_patches"):
        rl_batch(experiences, config, 1024)


def test_earlier_contexts_follow_in_the_sequence_while_they_fit(tmp_path):
    group = Group.of(Looking(image_tools=()), {"messages": [asking(image_part(dots()))]}, 3)
    episode, first, second = play([group], scripted())
    episode.earlier = [first.dialogue, second.dialogue]
    second.dialogue.logprobs[-1] = -3
    save_groups(tmp_path / "groups.json", [group])
    experiences = [Experience("a", load_groups(tmp_path / "groups.json")[0].episodes[0], 1)]
    config, length = RlConfig(environments={"a": Looking()}), len(episode.dialogue.ids) - 1
    for tokens, room in (3 * length - 1, 96), (3 * length, 92):
        batch = rl_batch(experiences, config, tokens, capacity=ImageCapacity(VISION, room))
        assert batch.sampled.sum() == 2 * episode.tokens
        assert batch.old_logprobs[0, 2 * length - 1] == -3
        assert np.diff(list(shown(batch, 0))).tolist() == [length]


def test_limits_and_bad_images_cost_an_episode_and_a_blind_model_the_run():
    episode, _ = play([looking(max_patches=47)], scripted(CROP))
    assert (episode.status, episode.dialogue.patches) == ("length", 32)
    (lost,) = play([Group.of(Looking(), {"messages": [asking(image_part("no.png"))]})], scripted())
    assert lost.status == "error" and "no.png" in lost.error
    (blind := scripted()).vision = None
    with pytest.raises(UserError, match=r"model\.vision"):
        play([looking()], blind)


class Showing(Questions):
    """Whatever the model says, it is shown another picture."""

    kind: str = "showing"

    async def step(self, episode, reply):
        return [{"role": "tool", "content": [image_part(picture(episode.seed, 4, 4))]}]

    async def score(self, episode):
        return episode.seed % 2


@pytest.fixture(scope="module")
def post(config, tmp_path_factory):
    """SFT on images, then RL on text and on images, with pauses and with images in its PTX."""
    folder = tmp_path_factory.mktemp("seeing-post")
    images = [image_part(picture(n, 4, 4 + n % 2 * 4)) for n in range(20)]
    chats = [{"messages": [asking(x), saying(reply)]} for x in images for reply in ("", "a")]
    tasks = [{"messages": chat["messages"][:1], "answer": "a"} for chat in chats]
    words = [{"prompt": str(n), "answer": "a"} for n in range(20)]
    chats, tasks, words = (
        str(write_lines(folder / f"{n}.jsonl", x)) for n, x in enumerate([chats, tasks, words])
    )
    limits = {"thinking": False, "max_tokens": 5, "max_turns": 2}
    environments = {
        "seen": {"kind": "showing", "path": tasks, "max_patches": 12, **limits},
        "read": {"kind": "questions", "path": words, "share": 0.5, **limits},
        "scored": {"kind": "questions", "path": words, "share": 0, **limits},
    }
    rl = {"environments": environments, "group": 2, "slots": 4, "updates": 2, "ptx.rows": 4}
    stages = {"sft.steps": 12, "rl": {"steps": 3, "rl": rl | {"pause_after": 1}}}
    data = {"format": "chat", "vision": None, "sources": chats}
    settings = {"batch_size": 12, "seq_len": 96, "log_every": 1, "keep_steps": [13]}
    return config.override(
        {"data": data, "train": settings, "stages": stages, "optimizer.lr": 0.05}
    )


@pytest.mark.slow
def test_the_trainer_sees_what_the_sampler_saw_and_resumes_with_it(post, tmp_path):
    with mock.patch.object(rl_objective, "rl_batch", wraps=rl_objective.rl_batch) as batches:
        train(post, (whole := RunFolder(tmp_path / "whole")).path)
    played = [(s, len(e.dialogue.media)) for c in batches.mock_calls for s, e, _ in c.args[0]]
    assert {("seen", 2), ("read", 0)} <= set(played) and ("scored", 0) not in played
    first, second, _ = (row for row in whole.metrics() if "reward" in row)
    assert first["logprob_gap"] < 1e-4 < second["logprob_gap"]
    assert "eval_accuracy_scored" in whole.metrics()[-1]
    train(post.override({"train.fork": {"run": str(whole.path), "step": 13}}), tmp_path / "again")
    weights = (jax.tree.leaves(f.model()) for f in (whole, RunFolder(tmp_path / "again")))
    jax.tree.map(np.testing.assert_array_equal, *weights)


@pytest.mark.exhaustive
@pytest.mark.four_devices
def test_images_reach_their_sequences_on_a_mesh_in_microbatches(post, tmp_path):
    changes = {"stages.sft.steps": 1, "stages.rl.steps": 1, "mesh": {"fsdp": 2, "tensor": 2}}
    train(post.override(changes | {"train.microbatches": 2, "train.keep_steps": []}), tmp_path)
    (row,) = (row for row in RunFolder(tmp_path).metrics() if "reward" in row)
    assert row["logprob_gap"] < 1e-4
