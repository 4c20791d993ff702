"""The built-in task of the post-train preset."""

import collections

import numpy as np

from kimijax.data.chat.conversations import split_keys
from kimijax.data.sources import built_in
from kimijax.data.splits.examples import SplitKeys, held_out
from kimijax.rl.tasks import task_pools
from kimijax.train import load_run_config


def total(prompt):
    return str(sum(map(int, prompt)) % 10)


def test_every_demonstration_is_right_and_half_show_no_working():
    passes = collections.Counter()
    for record in built_in.demonstrations():
        user, reply = record["messages"]
        prompt, workings = user["content"], reply["reasoning_content"].split()
        assert reply["content"] == total(prompt)
        assert set(workings) <= {"".join(total(prompt[:n]) for n in range(1, 6))}
        passes[len(workings)] += 1
    assert passes == {0: 20_000, 1: 10_000, 2: 10_000}


def test_the_preset_is_scored_on_prompts_that_neither_stage_trains_on():
    config = load_run_config("post-train").stage_configs()["rl"]
    pool = task_pools(config.rl.environments, config.data.held_out)[0]["sums"]
    assert all(task["answer"] == total(task["prompt"]) for task in pool.training + pool.held_out)
    chats = [record["messages"] for record in built_in.demonstrations()]
    held = held_out(SplitKeys.of("sft", list(map(split_keys, chats))), config.data.held_out)
    seen = {chats[number][0]["content"] for number in np.flatnonzero(~held)}
    seen |= {task["prompt"] for task in pool.training}
    asked = {task["prompt"] for task in pool.held_out}
    assert len(asked) > 300 and asked.isdisjoint(seen)
    assert not asked.isdisjoint(chat[0]["content"] for chat in chats)  # so the split matters
