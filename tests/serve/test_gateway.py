import itertools

import numpy as np
import openai
import pytest

from kimijax.rollouts import load_groups
from tests.serve.conftest import ADD, CHAT, HI, ScriptedEngine, serving

REPLIES = [
    {"reasoning_content": "Hm", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]},
    {"reasoning_content": "So", "content": "4"},
    {"content": "Yes"},
]


def within(client, name):
    return client.with_options(base_url=client.base_url.join(f"/episodes/{name}/v1"))


def reply(agent, messages, **options):
    """As an agent that sends no reasoning back."""
    answer = agent.chat.completions.create(model="any", messages=messages, tools=[ADD], **options)
    return answer.choices[0].message.model_dump(exclude={"reasoning_content"})


def sampled_runs(dialogue):
    pairs = zip(dialogue.ids, dialogue.sampled, strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return [[token for token, _ in run] for is_sampled, run in runs if is_sampled]


def test_an_episode_holds_the_very_ids_that_were_read_and_sampled(tmp_path):
    engine = ScriptedEngine()
    engine.says(*REPLIES, REPLIES[2], REPLIES[2])
    with serving(engine, record=tmp_path) as client:
        agent = within(client, "one")
        messages = [*HI, call := reply(agent, HI)]
        messages += [{"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "4"}]
        messages += [reply(agent, messages), {"role": "user", "content": "Sure?"}]
        reply(agent, messages)
        reply(agent, summary := [{"role": "user", "content": "In short: 4"}])
        reply(within(client, "never-scored"), HI, temperature=0.5)
        assert agent.post("finish", body={"reward": 0.75}, cast_to=object)["contexts"] == 2
        with pytest.raises(openai.ConflictError):
            reply(agent, HI)
        with pytest.raises(openai.NotFoundError):
            within(client, "two").post("finish", body={"reward": 1}, cast_to=object)
        with pytest.raises(openai.BadRequestError, match="128"):
            reply(within(client, ".hidden"), HI)

    first, second = load_groups(tmp_path / "one.json")[0].episodes
    expected = [CHAT.reply({"role": "assistant", **each}) for each in REPLIES]
    assert (
        sampled_runs(first.dialogue) == expected and sampled_runs(second.dialogue) == expected[2:]
    )
    ids = np.array(first.dialogue.ids)
    assert all(ids[: len(r.prompt)].tolist() == r.prompt for r in engine.requests[:3])
    assert np.array_equal(first.dialogue.logprobs, -ids / 256 * np.array(first.dialogue.sampled))
    assert (first.reward, first.turns, first.answer, second.reward) == (0.75, 3, "Yes", 0.75)
    assert second.messages[: second.given] == summary
    [unscored] = load_groups(tmp_path / "never-scored.json")[0].episodes
    assert (unscored.status, unscored.temperature) == ("cancelled", 0.5)
