"""Episodes through the decoding engine, with a very small model of random weights."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import scipy.special

from kimijax.decode import Engine, Request
from kimijax.errors import UserError
from kimijax.rollouts import EnginePolicy, Environment, Group, RolloutManager
from tests.decode.conftest import random_model
from tests.rollouts.conftest import CHAT, play

LENGTH = 256


class Again(Environment):
    kind: str = "again"
    max_tokens: int = 100

    async def step(self, episode, reply):
        return [{"role": "user", "content": "More"}]


@pytest.fixture(scope="module")
def model():
    return random_model({"pattern": ["mla"], "layers": 1, "moe": None, "vocab_size": 273})


@pytest.fixture
def policy(model):
    return EnginePolicy(Engine(model, max_length=LENGTH, slots=4, chunk=LENGTH), CHAT)


def group():
    return Group.of(Again(), {"prompt": "Go"}, 8, seed=3, temperature=1.5)


def test_ids_and_logprobs_are_the_models_across_turns_and_pauses(model, policy):
    groups = [group()]
    while not groups[0].finished:
        episodes = play(groups, policy, pause_after=30)
    assert {episode.status for episode in episodes} == {"length"}
    assert any(episode.turns for episode in episodes)
    assert len({tuple(episode.dialogue.ids) for episode in episodes}) == 8
    rows = np.array([np.pad(e.dialogue.ids, (0, LENGTH - len(e.dialogue.ids))) for e in episodes])
    logprobs = scipy.special.log_softmax(np.asarray(model(rows).logits) / 1.5, -1)
    for episode, row, expected in zip(episodes, rows, logprobs, strict=True):
        at = np.flatnonzero(episode.dialogue.sampled)
        found = np.array(episode.dialogue.logprobs)[at]
        np.testing.assert_allclose(found, expected[at - 1, row[at]], atol=1e-4, rtol=0)


def test_an_episode_does_not_depend_on_what_runs_beside_it(policy):
    together, alone = play([group()], policy), play([group()], policy, concurrency=1)
    assert [e.dialogue.ids for e in together] == [e.dialogue.ids for e in alone]


def test_cancelling_empties_the_engine_and_spares_other_requests(policy):
    lengths = []

    def note(completion):
        lengths.append(len(completion.tokens))

    async def main():
        other = asyncio.create_task(policy.async_engine.complete(Request([1], max_tokens=40), note))
        run = asyncio.create_task(RolloutManager(policy).run([group()]))
        while not policy.engine.busy:
            await asyncio.sleep(0)
        run.cancel()
        with pytest.raises(UserError, match="prompt"):
            await policy.async_engine.complete(Request([]))
        with pytest.raises(ZeroDivisionError):
            await policy.async_engine.complete(Request([1]), lambda _: 1 / 0)
        await asyncio.wait([run])
        assert run.cancelled() and len((await other).tokens) == 40
        assert not policy.engine.busy and len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert lengths == list(range(1, 41))


def test_a_step_that_fails_leaves_no_one_waiting(policy):
    with mock.patch.object(policy.engine, "step", side_effect=MemoryError("full")):
        assert {episode.error for episode in play([group()], policy)} == {"MemoryError: full"}
    assert not policy.engine.busy
