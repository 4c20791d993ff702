"""Scripted episodes: tools, limits, failures, partial rollouts and sub-rollouts."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from typing import Annotated, Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat
from kimijax.errors import UserError
from kimijax.rollouts import (
    Environment,
    Episode,
    Group,
    Judge,
    RolloutManager,
    ScriptedPolicy,
    ToolError,
    load_groups,
    save_groups,
)
from kimijax.rollouts.storage import pack
from kimijax.rollouts.tools.base import Tool
from tests.rollouts.conftest import CHAT, calling, play

TASK = {"prompt": "Count.", "answer": "3"}
RELEASED = threading.Event()


class Tally(Environment):
    kind: str = "tally"

    def tools(self):
        return [self.add, self.misbehave, self.block, self.delegate]

    async def add(self, episode: Episode, amount: int = 1) -> int:
        """Add to the total."""
        if amount < 0:
            raise ToolError("only upwards")
        episode.state["total"] = episode.state.get("total", 0) + amount
        return episode.state["total"]

    async def misbehave(self, how: str) -> str:
        if how == "hang":
            await asyncio.Event().wait()
        raise {"raise": OSError, "cancel": asyncio.CancelledError, "user": UserError}[how]("oops")

    def block(self, leave: bool = False) -> None:
        sys.exit(1) if leave else RELEASED.wait()

    async def delegate(self, episode: Episode, prompt: str, policy: str = "helper") -> str:
        child = await episode.spawn(self, {"prompt": prompt, "answer": "ok"}, policy=policy)
        return child.answer or child.status

    async def close(self, episode):
        episode.state["closed"] = episode.state.get("closed", 0) + 1


def counting(to):
    def script(dialogue):
        last = dialogue.messages[-1]
        return last["content"] if last["content"] == str(to) else calling(("add", {}))

    return script


def as_prompted(dialogue):
    """The prompt names a tool and its arguments, and the answer repeats the result."""
    if len(dialogue.messages) > 1:
        return dialogue.messages[-1]["content"]
    return calling(*(line.split(" ", 1) for line in dialogue.messages[0]["content"].split("\n")))


def prompted(environment, *prompts):
    return [Group.of(environment, {"prompt": prompt, "answer": "1"}) for prompt in prompts]


def test_an_episode_of_300_tool_calls_runs_through_with_loss_on_replies_alone():
    environment = Tally(max_turns=301, max_tokens=10**5, judges=["exact"])
    (episode,) = play([Group.of(environment, TASK | {"answer": 300})], counting(300))
    assert (episode.status, episode.turns, episode.reward) == ("done", 301, 1)
    assert episode.state == {"total": 300, "closed": 1}
    dialogue = episode.dialogue
    prompt = CHAT.encode(dialogue.messages[:-1], dialogue.tools, prompt=True)
    assert list(dialogue.ids) == prompt + CHAT.reply(dialogue.messages[-1])
    sampled = [
        index for index, chosen in zip(dialogue.ids, dialogue.sampled, strict=True) if chosen
    ]
    assert sampled == [index for reply in dialogue.messages[1::2] for index in CHAT.reply(reply)]
    assert episode.tokens == len(sampled) and len(dialogue.logprobs) == len(dialogue.ids)


def test_sampled_ids_are_kept_where_their_text_would_give_others():
    class Odd(ScriptedPolicy):
        async def sample(self, dialogue, sampling):
            ids, _ = await super().sample(dialogue, sampling)
            return [0xC3, *ids], [-1.5] * (len(ids) + 1)  # half a character

    (episode,) = play([Group.of(Tally(), TASK)], Odd(counting(2), CHAT))
    dialogue = episode.dialogue
    assert episode.messages[1]["reasoning_content"].startswith("\ufffd")
    assert list(dialogue.ids).count(0xC3) == 3 + 2 and 0xEF not in dialogue.ids
    assert list(dialogue.logprobs) == [-1.5 * chosen for chosen in dialogue.sampled]


def test_the_models_mistakes_are_observations_and_parallel_results_keep_their_order():
    prompt = 'ad {}\nadd {"amount": -1}\nadd {"amount": "x"}\nadd {"more": 1}\nadd {\nadd '
    (episode,) = play(prompted(Tally(), prompt), as_prompted)
    expected = ["Did you mean 'add'", "only upwards", "amount: Input", "more: Extra", "JSON", "1"]
    results = episode.messages[2:-1]
    assert all(part in m["content"] for part, m in zip(expected, results, strict=True))
    assert [m["tool_call_id"] for m in results[:2]] == ["functions.ad:0", "functions.add:1"]
    assert episode.status == "done"


def test_a_tool_that_fails_or_hangs_costs_one_episode(caplog):
    faults = {
        'misbehave {"how": "raise"}\nmisbehave {"how": "hang"}': "oops.*misbehave",
        'misbehave {"how": "hang"}': "TimeoutError.*0.2",
        'misbehave {"how": "cancel"}': "CancelledError",
        "block {}": "TimeoutError.*0.2",
        'block {"leave": true}': "SystemExit",
    }
    groups = prompted(Tally(timeout=0.2, judges=["exact"]), *faults, "add {}")
    *failed, sound = play(groups, as_prompted, concurrency=2)
    RELEASED.set()
    for episode, cause in zip(failed, faults.values(), strict=True):
        assert episode.failed and re.search(cause, episode.error) and episode.state["closed"] == 1
    assert (sound.status, sound.reward) == ("done", 1) and all(g.finished for g in groups)
    assert caplog.records[-1].args[:2] == (5, 6)


def test_a_busy_event_loop_times_no_tool_out():
    class Busy(Tally):
        kind: str = "busy"

        async def step(self, episode, reply):
            for _ in range(3):
                time.sleep(0.01)  # as many other episodes would
                await asyncio.sleep(0)
            return []

    (episode,) = play([Group.of(Busy(timeout=0.001), TASK)], lambda _: "3")
    assert episode.status == "done"


def test_a_users_mistake_ends_the_run():
    groups = prompted(Tally(), 'misbehave {"how": "hang"}', 'misbehave {"how": "user"}')
    with pytest.raises(UserError, match="oops"):
        play(groups, as_prompted)
    assert groups[0].episodes[0].status == "cancelled"
    with pytest.raises(UserError, match=r'"prompt".*"messages"'):
        play([Group.of(Tally(), {})], as_prompted)
    with pytest.raises(UserError, match="'helper'"):
        play(prompted(Tally(), 'delegate {"prompt": "x"}'), as_prompted)


def test_a_model_with_its_own_template_is_told_that_it_cannot_call_tools():
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    policy = ScriptedPolicy(lambda _: "3", Chat(load_tokenizer("bytes").extended([], template)))
    with pytest.raises(UserError, match=r"\+chat"):
        play([Group.of(Tally(), TASK)], policy)


@pytest.mark.parametrize(
    ("limits", "room", "status", "turns"),
    [
        ({"max_turns": 2}, 10**4, "turns", 2),
        ({"max_tokens": 40}, 10**4, "length", 1),
        ({}, 500, "length", 2),
        ({}, 10, "length", 0),
    ],
)
def test_a_limit_cuts_an_episode_short_and_it_has_no_answer(limits, room, status, turns):
    environment = Tally(**limits, judges=["exact"])
    (episode,) = play([Group.of(environment, TASK)], ScriptedPolicy(counting(3), CHAT, room))
    assert (episode.status, episode.turns, episode.answer, episode.reward) == (status, turns, "", 0)
    assert episode.tokens <= environment.max_tokens and len(episode.dialogue.ids) <= room


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_pausing_and_reloading_changes_nothing(tmp_path_factory, allowances):
    def fresh():
        environments = Tally(judges=["exact"]), Tally(max_tokens=50, thinking=False)
        return [Group.of(environment, TASK, 2, seed=1) for environment in environments]

    whole, groups, path = fresh(), fresh(), tmp_path_factory.getbasetemp() / "groups.json"
    play(whole, counting(3))
    for allowance in allowances:
        before = [episode.tokens for group in groups for episode in group.episodes]
        after = [episode.tokens for episode in play(groups, counting(3), pause_after=allowance)]
        assert max(new - old for new, old in zip(after, before, strict=True)) <= allowance
        assert groups[0].finished == (groups[0].episodes[1].status != "running")
        save_groups(path, groups)
        groups = load_groups(path)
    play(groups, counting(3))
    assert pack(groups) == pack(whole) and whole[0].episodes[0].reward == 1


def test_dumps_omit_the_image_settings_at_their_defaults_only():
    class Cropping(Tally):
        kind: str = "cropping"
        image_tools: tuple[str, ...] = ("crop",)

    assert Tally().to_raw().keys().isdisjoint({"max_patches", "image_tools"})
    raw = Tally(max_patches=4, image_tools=["count"]).to_raw()
    assert (raw["max_patches"], raw["image_tools"]) == (4, ["count"])
    assert Cropping(image_tools=()).override({}).image_tools == ()


def test_state_that_json_would_change_is_refused(tmp_path):
    group = Group.of(Tally(), TASK)
    group.episodes[0].state["seen"] = {1: 2}
    with pytest.raises(UserError, match=r"tally.*state"):
        save_groups(tmp_path / "groups.json", [group])


def test_sub_rollouts_run_at_once_with_another_policy_and_keep_their_own_tokens(tmp_path):
    barrier = asyncio.Barrier(3)

    async def helper(dialogue):
        await barrier.wait()
        return (
            dialogue.messages[0]["content"] if dialogue.messages[0]["content"] != "die" else 1 / 0
        )

    prompt = "\n".join(f'delegate {{"prompt": "{text}"}}' for text in ("ok", "die", "no"))
    groups, others = prompted(Tally(judges=["exact"]), prompt), {"helper": ScriptedPolicy(helper)}
    (parent,) = play(groups, as_prompted, others=others, concurrency=1)
    assert [m["content"] for m in parent.messages[2:5]] == ["ok", "error", "no"]
    assert [(c.reward, c.parent_turn) for c in parent.children] == [(1, 1), (0, 1), (0, 1)]
    assert len({child.seed for child in parent.children}) == 3
    assert parent.tokens == sum(len(CHAT.reply(parent.messages[index])) for index in (1, 5))
    save_groups(tmp_path / "groups.json", groups)
    assert pack(load_groups(tmp_path / "groups.json")) == pack(groups)


def test_cancelling_leaves_nothing_running_at_any_depth():
    groups = prompted(Tally(), *['delegate {"prompt": "x"}\ndelegate {"prompt": "y"}'] * 3)
    barrier = asyncio.Barrier(5)

    async def helper(dialogue):
        await barrier.wait()
        return calling(("misbehave", {"how": "hang"}), ("misbehave", {"how": "hang"}))

    async def main():
        others = {"helper": ScriptedPolicy(helper, CHAT)}
        manager = RolloutManager(ScriptedPolicy(as_prompted, CHAT), others, concurrency=2)
        run = asyncio.create_task(manager.run(groups))
        await barrier.wait()
        await asyncio.sleep(0.01)
        run.cancel()
        await asyncio.wait([run])
        assert run.cancelled() and len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    *started, waiting = [group.episodes[0] for group in groups]
    ended = [e for parent in started for e in (parent, *parent.children)]
    assert [(e.status, e.state) for e in ended] == [("cancelled", {"closed": 1})] * 6
    assert waiting.status == "running" and not waiting.messages


def test_a_thousand_episodes_are_under_way_at_once():
    class Plain(Environment):
        kind: str = "plain"

    barrier = asyncio.Barrier(1000)

    async def script(dialogue):
        await barrier.wait()
        return "3"

    episodes = play([Group.of(Plain(), TASK, 1000)], script)
    assert {episode.answer for episode in episodes} == {"3"}
    assert len({episode.seed for episode in episodes}) == 1000


def test_scores_and_weighted_judges_add_up_and_a_failing_judge_costs_its_group():
    class Inverse(Judge):
        kind: str = "inverse"

        async def scores(self, episodes, policy):
            return [1 / float(episode.answer) for episode in episodes]

    class Scored(Tally):
        kind: str = "scored"

        async def score(self, episode):
            return 10

    environment = Scored(judges=["exact", {"kind": "inverse", "weight": -0.5}])
    groups = prompted(environment, "1", "2", "0", "nan")
    episodes = play(groups, lambda dialogue: dialogue.messages[0]["content"])
    assert [episode.reward for episode in episodes[:2]] == [10.5, 9.75]
    assert [episode.failed for episode in episodes] == [False, False, True, True]


def test_a_tool_is_declared_from_its_signature():
    def find(name: Annotated[str, Field(description="In full")], schema: list[int], copy=2) -> Any:
        """Find it."""
        return {"found": [name, schema, copy]}

    tool = Tool(find)
    declared = "// Find it.\ntype find = (_: {\n  // In full\n  name: string,\n"
    declared += "  schema: Array<number>,\n  // Default: 2\n  copy?: any\n}) => any;"
    assert declared in CHAT.text([{"role": "user", "content": ""}], [tool.declaration])
    assert asyncio.run(tool('{"name": "é", "schema": [1]}')) == '{"found":["é",[1],2]}'

    def opaque(lock: threading.Event): ...

    with pytest.raises(UserError, match="tool opaque"):
        Tool(opaque)


def test_jax_is_not_imported():
    code = "import sys, kimijax.rollouts; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
