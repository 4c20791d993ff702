"""Scripted orchestrators, whose subagents take as many steps as their prompt says."""

import asyncio
import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from kimijax.config.base import validate
from kimijax.errors import UserError
from kimijax.rl.advantages import Outcomes
from kimijax.rl.batch import rl_batch
from kimijax.rl.collector import Experience
from kimijax.rl.config import RlConfig
from kimijax.rollouts import Group, RolloutManager, ScriptedPolicy, load_groups, save_groups
from kimijax.swarm import Ledger
from kimijax.swarm.agent import LAST_STEP, Swarm
from kimijax.swarm.ledger import Parl, history
from tests.rollouts.conftest import CHAT, calling, play
from tests.swarm.conftest import Doubles

CREATE = "create_subagent", {"name": "w", "system_prompt": "Work."}


def swarm(**changes):
    settings = {"search": Doubles().kind, "subagents": {"model": None}, "terse": True}
    return validate(Swarm, settings).override(changes)


def assign(*prompts):
    return [("assign_task", {"agent": "w", "prompt": str(prompt)}) for prompt in prompts]


def scripted(*steps):
    async def script(dialogue):
        messages = dialogue.messages
        taken = sum(message["role"] == "assistant" for message in messages)
        if not messages[0]["content"].startswith("Work."):
            return calling(*steps[taken]) if taken < len(steps) else "done"
        if (prompt := messages[1]["content"]) == "hang":
            await asyncio.Event().wait()
        x = -1 if prompt == "break" else taken
        return "secret" if prompt == str(taken + 1) else calling(("double", {"x": x}))

    return script


def played(environment, *steps):
    return play([Group.of(environment, *environment.tasks())], scripted(*steps))[0]


def results(episode):
    return [message["content"] for message in history(episode) if message["role"] == "tool"]


def test_the_ledgers_of_a_known_episode(tmp_path):
    episode = played(swarm(), [CREATE, *assign(4, 2, 3)], assign(2, 2))
    ledger = Ledger.of(episode)
    assert (ledger.critical_steps, ledger.total_steps, episode.reward) == (9, 16, 1)
    assert (ledger.subagents, ledger.tool_calls, ledger.repeated_calls) == (5, 14, 7)
    assert results(episode) == ["Created.", *["secret"] * 5]
    assert ledger.tokens == sum(sum(e.dialogue.sampled) for e in [episode, *episode.children])
    save_groups(tmp_path / "groups.json", [Group([episode])])
    assert Ledger.of(load_groups(tmp_path / "groups.json")[0].episodes[0]) == ledger


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), max_size=3), st.integers(1, 12)
)
def test_an_episode_succeeds_only_within_its_budget(stages, budget):
    episode = played(swarm(critical_steps=budget), [CREATE], *(assign(*each) for each in stages))
    ledger, needed = Ledger.of(episode), 2 + sum(1 + max(each) for each in stages)
    assert ledger.critical_steps <= budget
    assert (episode.reward == 1 and not ledger.failed_calls) == (needed <= budget)
    if needed <= budget:
        assert ledger.critical_steps == needed
        assert ledger.total_steps == 2 + sum(1 + sum(each) for each in stages)


def test_whatever_goes_wrong_with_a_subagent_is_an_observation():
    limits = {"subagents": {"steps": 3, "concurrency": 3, "count": 4}}
    unknown = "assign_task", {"agent": "v", "prompt": "1"}
    episode = played(
        swarm(**limits), [CREATE, CREATE, unknown, *assign("break", 9, 1, 1)], assign(1, 1)
    )
    causes = [
        "Created",
        "taken",
        "Create it first",
        "the disk is gone",
        "ran out of steps",
        "secret",
    ]
    causes += ["a step takes 3 tasks", "secret", "an episode takes 4 tasks"]
    assert all(cause in seen for cause, seen in zip(causes, results(episode), strict=True))
    ledger = Ledger.of(episode)
    assert (episode.reward, ledger.failed_subagents, ledger.failed_steps) == (1, 2, 4)


@pytest.mark.parametrize("limit", ["subagents.seconds", "seconds"])
def test_a_subagent_that_hangs_is_given_up(limit):
    episode = played(swarm(**{limit: 0.3}), [CREATE, *assign("hang", "hang")])
    assert episode.reward == 1 and results(episode)[-1].startswith("Error: ")
    assert results(episode)[-1].endswith(LAST_STEP) == (limit == "seconds")
    assert all(child.status == "error" for child in episode.children)


def test_cancelling_an_episode_leaves_nothing_running():
    group = Group.of(swarm(), {"prompt": "Go"})
    manager = RolloutManager(ScriptedPolicy(scripted([CREATE, *assign("hang", "hang")]), CHAT))

    async def main():
        run = asyncio.create_task(manager.run([group]))
        while len(group.episodes[0].children) < 2:
            await asyncio.sleep(0)
        run.cancel()
        await asyncio.wait([run])
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert {e.status for e in [*group.episodes, *group.episodes[0].children]} == {"cancelled"}


def test_a_single_agent_has_the_same_calls_and_context_and_may_discard_it():
    environment, doubles = swarm(calls=2, context=84), [("double", {"x": x}) for x in range(3)]
    episode = played(environment.alone(), doubles, assign(1), doubles)
    assert results(episode)[:3] == ["0", "2", "Error: a step takes 2 calls."]
    assert "no tool 'assign_task'" in results(episode)[3] and LAST_STEP in results(episode)[3]
    assert (episode.status, episode.reward) == ("turns", 0)

    seen = []

    def script(dialogue):
        seen.append(len(dialogue.messages))
        return calling(*doubles) if len(seen) < 5 else "done"

    [episode] = play([Group.of(environment.alone(discard=True), episode.task)], script)
    assert (seen, episode.reward, Ledger.of(episode).tool_calls) == ([2, 6, 6, 6, 6], 1, 12)
    batch = rl_batch([Experience("", episode, 1.0)], RlConfig(environments={"s": swarm()}), 5000)
    assert episode.earlier and (batch.weights > 0).sum() == episode.tokens


def test_only_the_orchestrators_own_tokens_get_a_loss():
    episode = played(swarm(), [CREATE, *assign(2, 3)])
    batch = rl_batch([Experience("", episode, 1.0)], RlConfig(environments={"s": swarm()}), 600)
    replies = [message for message in episode.messages if message["role"] == "assistant"]
    assert batch.targets[batch.weights > 0].tolist() == [t for r in replies for t in CHAT.reply(r)]
    assert "secret" in CHAT.tokenizer.decode(batch.targets[batch.weights == 0])


def test_parls_terms_fall_to_nothing():
    plans = [], assign(1), assign(1, 1, 1, "break")
    episodes = [played(swarm(), [CREATE, *plan]) for plan in plans]

    def bonus(progress, **settings):
        group = Outcomes(*np.ones((4, 3)), progress=progress, episodes=episodes)
        return Parl(parallel=0.4, finish=0.2, enough=2, **settings).apply(np.ones(3), group) - 1

    whole = np.array([0, 0.2 + 0.2, 0.4 + 0.15])
    np.testing.assert_allclose([bonus(0), bonus(1, until=None)], [whole, whole])
    np.testing.assert_allclose(bonus(0.25, until=0.5), whole / 2)
    assert not bonus(1).any() and not bonus(0.6, until=0.5).any()


def test_a_wrong_subagent_is_refused_before_any_episode(tmp_path):
    with pytest.raises(UserError, match=re.escape(str(tmp_path / "none"))):
        swarm(**{"subagents.model": str(tmp_path / "none")}).prepare()
    with pytest.raises(UserError, match=r"subagents\.model\.model:"):
        swarm(**{"subagents.model": {"url": "http://127.0.0.1:1/v1"}})
    with pytest.raises(UserError, match="timeout"):
        swarm(timeout=5)
