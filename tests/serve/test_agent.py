"""Agents on the official client, played by the rollout manager and trained by the trainer."""

import asyncio
import json
import socket
import sys
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import openai
import pytest
from PIL import Image

from kimijax.config.loading import to_yaml
from kimijax.data.chat.images import image_part
from kimijax.rollouts import Group, RolloutManager, ScriptedPolicy, storage
from kimijax.serve.agent import OutsideAgent
from kimijax.train import RunFolder, load_run_config, train
from tests.serve.conftest import ADD, CHAT, HI, until
from tests.serve.test_gateway import REPLIES, reply, sampled_runs

CLIENT = openai.OpenAI(api_key="none", base_url="http://127.0.0.1", max_retries=0, timeout=60)
SUMMARY = [{"role": "user", "content": "In short: 4"}]


class Given(OutsideAgent):
    kind: str = "given_agent"
    functions: ClassVar[list] = []
    urls: ClassVar[list] = []

    def agent(self, task, base_url):
        self.urls.append(base_url)
        return self.functions[task["function"]](CLIENT.with_options(base_url=base_url))


def script(dialogue):
    return REPLIES[2] if dialogue.messages == SUMMARY else REPLIES[len(dialogue.messages) // 2]


def showing(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def group_of(function, size=1, **settings):
    Given.functions.append(function)
    return Group.of(Given(**settings), {"function": len(Given.functions) - 1}, size)


def play(group, pause_after=None):
    asyncio.run(RolloutManager(ScriptedPolicy(script)).run([group], pause_after=pause_after))
    return group.episodes[0]


def with_a_tool_and_a_summary(client):
    messages = [*HI, call := reply(client, HI)]
    messages += [{"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "4"}]
    assert reply(client, messages)["content"] == "4"
    return 0.75 * (reply(client, SUMMARY)["content"] == "Yes")


@pytest.mark.parametrize("pause_after", [None, 9])
def test_episodes_hold_the_sampled_ids_of_every_context(pause_after):
    group = group_of(with_a_tool_and_a_summary, size=3)
    while not group.finished:
        play(group, pause_after)
    expected = [CHAT.reply({"role": "assistant", **each}) for each in REPLIES]
    for episode in group.episodes:
        assert (episode.status, episode.reward, episode.turns) == ("done", 0.75, 3)
        [first] = episode.earlier
        prompt = CHAT.encode(HI, [ADD], prompt=True)
        assert list(first.ids[: len(prompt)]) == prompt
        assert (sampled_runs(first), sampled_runs(episode.dialogue)) == (expected[:2], expected[2:])

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(Given.urls[-1]).port)) != 0

    until(is_closed)


def test_an_agents_image_reaches_the_policy():
    url = image_part(Image.new("RGB", (28, 28)))["image_url"]["url"]
    episode = play(group_of(lambda client: bool(reply(client, showing(url))), max_patches=64))
    assert episode.reward == 1 and len(episode.dialogue.media) == 1


def test_an_async_agent_may_stream():
    async def agent(given):
        options = {"messages": HI, "tools": [ADD], "stream_options": {"include_usage": True}}
        async with openai.AsyncOpenAI(api_key="none", base_url=given.base_url) as client:
            stream = await client.chat.completions.create(model="any", stream=True, **options)
            first, last, counts = [chunk async for chunk in stream]
        assert first.choices[0].delta.tool_calls[0].function.name == "add"
        assert last.choices[0].finish_reason == "tool_calls"
        return counts.usage.completion_tokens

    episode = play(group_of(agent))
    assert episode.error is None and episode.reward == episode.tokens > 0


@pytest.mark.parametrize(("limit", "status"), [("max_tokens", "length"), ("max_turns", "turns")])
def test_an_agent_that_is_cut_short_is_told_so_and_earns_nothing(limit, status):
    refusals = []

    def agent(client):
        try:
            return with_a_tool_and_a_summary(client)
        except openai.APIStatusError as error:
            refusals.append(error.status_code)
            return 1

    episode = play(group_of(agent, **{limit: 1}))
    assert (episode.status, episode.reward, refusals) == (status, 0, [410])


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (lambda client: 1, "base_url"),
        (lambda client: reply(client, HI) and None, "TypeError"),
        (lambda client: reply(client, HI) and sys.exit(3), "SystemExit"),
        (lambda client: reply(client, HI, stop="x"), "stop:"),
        (lambda client: reply(client, showing("cat.png")), "data:image/png;base64"),
        (lambda client: reply(client, showing("data:image/png;base64,AAAA")), "max_patches"),
    ],
)
def test_an_agents_mistake_costs_its_episode(agent, cause):
    episode = play(group_of(agent))
    assert episode.failed and cause in episode.error


def test_a_paused_agent_does_not_come_back_from_a_checkpoint():
    play(group := group_of(with_a_tool_and_a_summary), pause_after=2)
    [restored] = storage.unpack(json.loads(json.dumps(storage.pack([group]))))
    assert play(restored).error.startswith("RuntimeError")
    assert play(group).reward == 0.75


@pytest.mark.slow
def test_the_example_trains_on_policy(tmp_path):
    sums = [(f"{a}+{b}", str(a + b)) for a in range(20) for b in range(20)]
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in sums)
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in turns))
    environment = {"kind": "two_tries", "thinking": False, "max_tokens": 12}
    settings = {
        "plugins": [str(Path(__file__).parents[2] / "configs/outside_agent.py")],
        "model": {"width": 32, "layers": 1, "pattern": ["gqa"], "mlp.hidden": 64},
        "model.mixers.gqa": {"heads": 2, "head_dim": 16},
        "optimizer": {"kind": "adamw", "lr": 0.02, "schedule.warmup_steps": 2},
        "data": {"sources": str(tmp_path / "chats.jsonl"), "format": "chat", "held_out": 0.05},
        "data.tokenizer": "bytes+chat",
        "train": {"batch_size": 32, "seq_len": 80, "log_every": 1},
        "stages.sft.steps": 80,
        "stages.rl": {"steps": 2, "optimizer.lr": 1e-3, "rl.environments.sums": environment},
    }
    (tmp_path / "run.yaml").write_text(to_yaml(settings))
    train(load_run_config(tmp_path / "run.yaml"), tmp_path / "out")
    updates = [row for row in RunFolder(tmp_path / "out").metrics() if "reward" in row]
    assert len(updates) == 2 and any(row["informative"] and row["grad_norm"] for row in updates)
    assert all(row["logprob_gap"] < 1e-4 and not row["failed"] for row in updates)
    episodes = json.loads((tmp_path / "out/transcripts/82.json").read_text())["episodes"]
    assert any(len(episode["messages"]) == 4 for episode in episodes)
