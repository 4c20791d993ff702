"""From a scripted policy to batches."""

import asyncio
import collections
import json

import numpy as np
import pytest

from kimijax.config.base import validate
from kimijax.data import DataConfig, open_corpus
from kimijax.data.corpus import pack
from kimijax.errors import UserError
from kimijax.rl.batch import episode_metrics, rl_batch
from kimijax.rl.collector import Collector
from kimijax.rl.config import Curriculum, RlConfig
from kimijax.rl.tasks import task_pools
from kimijax.rollouts import Environment
from kimijax.rollouts.policies.tokens import TokenPolicy
from tests.rollouts.conftest import CHAT


class Evens(Environment):
    """Even numbers are always solved, and odd ones by an answer of odd length."""

    kind: str = "evens"
    thinking: bool = False
    count: int = 20
    crash_at: int | None = None

    def tasks(self):
        return ({"prompt": str(number)} for number in range(self.count))

    async def score(self, episode):
        assert self.crash_at is None or episode.tokens % self.crash_at
        return int(episode.task["prompt"]) % 2 == 0 or len(episode.answer) % 2


class Babbler(TokenPolicy):
    """Stops after each token with a chance of a quarter."""

    async def sample(self, dialogue, sampling):
        length = np.random.default_rng(sampling.seed).geometric(0.25)
        ids = ([ord("a")] * (length - 1) + [CHAT.stop_ids[0]])[: sampling.max_tokens]
        return ids, [-0.5] * len(ids)


def settings(environment=None, **more):
    environments = {"evens": {"kind": "evens", **(environment or {})}}
    return validate(RlConfig, {"environments": environments, "group": 4, **more})


def collector(config, seed=0):
    pools, _ = task_pools(config.environments, 0.2)
    return Collector(config, pools, seed=seed, steps=6, episodes=8)


def step(source, room=100):
    if source.needs_policy:
        asyncio.run(source.sample(Babbler(CHAT, room)))
    return source.take()


def plain(experiences):
    return [(e.task, list(e.dialogue.ids), e.temperature, a) for _, e, a in experiences]


def test_a_restored_collector_goes_on_as_if_it_had_never_stopped():
    config = settings(
        updates=2,
        pause_after=3,
        shaping="toggle",
        survey=5,
        prioritised=True,
        final_temperature=0.5,
    )
    unbroken, state, paused = collector(config), None, 0
    for _ in range(6):
        again = collector(config)
        if state:
            again.restore(json.loads(json.dumps(state, allow_nan=False)))
        assert len(expected := plain(step(unbroken))) == 8
        assert plain(step(again)) == expected
        state = again.state()
        paused += sum(not group["finished"] for group in state["groups"])
    assert paused and state == unbroken.state()
    assert plain(step(collector(config, seed=1))) != plain(step(collector(config)))
    with pytest.raises(UserError, match=r"rl\.environments\.evens: .*init"):
        collector(settings({"count": 21})).restore(state)


def test_the_temperature_falls_from_the_first_iteration_to_the_last():
    source = collector(settings(updates=2, temperature=1.5, final_temperature=0.5))
    assert [step(source)[0].episode.temperature for _ in range(6)] == [1.5, 1.5, 1, 1, 0.5, 0.5]


def test_toggles_budgets_are_measured_once_and_decide_the_advantages():
    source = collector(settings(shaping={"kind": "toggle", "period": None, "threshold": 0}))
    experiences = step(source)
    budgets, tasks = source.state()["budgets"]["evens"], source.pools["evens"].training
    limits = {tasks[index]["prompt"]: budget for index, budget in budgets}
    assert len(set(limits.values())) > 1
    episodes = [e.episode for e in experiences]
    earned = [e.reward * (e.tokens <= limits.get(e.task["prompt"], np.inf)) for e in episodes]
    assert earned != [episode.reward for episode in episodes]
    earned = np.reshape(earned, (2, 4))
    expected = earned - earned.mean(1, keepdims=True)
    assert [e.advantage for e in experiences] == expected.ravel().tolist()
    step(source)
    assert source.state()["budgets"]["evens"] == budgets


def test_probabilities_follow_failure_and_the_curriculum():
    pool = task_pools({"evens": Evens(count=5)}, 1e-9)[0]["evens"]
    for index, success in (0, 1.0), (1, 1.0), (1, 0.0), (2, 0.25):
        pool.observe(index, success)
    hard = Curriculum(after=3, below=0.5)
    assert pool.probabilities(2, False, hard).tolist() == [0.25] * 4
    assert pool.probabilities(3, False, hard).tolist() == [0, 0, 0.5, 0.5]
    assert pool.probabilities(0, True, None) == pytest.approx(np.array([0, 0.5, 0.75, 1]) / 2.25)
    pool.success[:] = 1
    assert pool.probabilities(3, True, hard).tolist() == [0.25] * 4


def test_the_curriculum_drops_what_the_survey_found_easy():
    source = collector(settings(curriculum={"after": 0, "below": 1}))
    assert all(int(e.episode.task["prompt"]) % 2 for _ in range(6) for e in step(source))


def test_environments_mix_by_their_shares_and_are_reported_apart():
    environments = {"a": {"kind": "evens", "share": 4}, "b": "evens"}
    config = validate(RlConfig, {"environments": environments, "group": 2, "updates": 100})
    source, by_environment = collector(config), collections.defaultdict(list)
    for name, episode, _ in (experience for _ in range(100) for experience in step(source)):
        by_environment[name].append(episode)
    assert len(by_environment["a"]) / 800 == pytest.approx(0.8, abs=0.08)  # four standard errors
    metrics = episode_metrics(by_environment, config)
    assert metrics["reward_b"] == np.mean([episode.reward for episode in by_environment["b"]])
    assert metrics["entropy"] == 0.5
    for episode in by_environment["b"]:
        episode.status = "error"
    metrics = episode_metrics(by_environment, config)
    assert (metrics["failed_a"], metrics["failed_b"]) == (0, 1)
    assert metrics["failed"] == len(by_environment["b"]) / 800
    assert metrics["reward"] == metrics["reward_a"] and "reward_b" not in metrics
    assert metrics["accuracy"] == sum(episode.reward for episode in by_environment["a"]) / 800


class Flaky(Evens):
    kind: str = "flaky"

    async def reset(self, episode):
        ATTEMPTS[prompt := episode.task["prompt"]] += 1
        assert ATTEMPTS[prompt] > 1
        return await super().reset(episode)


ATTEMPTS = collections.Counter()


def test_an_evaluation_plays_a_failed_episode_again():
    plain, flaky = (
        asyncio.run(collector(settings({"kind": kind})).evaluate(Babbler(CHAT, 100)))["evens"]
        for kind in ("evens", "flaky")
    )
    assert [(e.status, e.reward) for e in flaky] == [(e.status, e.reward) for e in plain]
    assert set(ATTEMPTS.values()) == {2}


def test_an_episode_with_no_rival_gets_no_reward_from_a_rubric():
    source = collector(config := settings({"judges": ["rubric"]}))
    metrics = episode_metrics(asyncio.run(source.evaluate(Babbler(CHAT, 100))), config, alone=True)
    assert "length" in metrics and metrics.keys().isdisjoint({"reward", "accuracy"})


def test_sft_and_rl_hold_out_the_same_prompts(tmp_path):
    reply = {"role": "assistant", "content": "!"}
    lines = ({"messages": [{"role": "user", "content": str(n)}, reply]} for n in range(20))
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    corpus = open_corpus(
        DataConfig(sources=path, format="chat", tokenizer="bytes+chat", held_out=0.2)
    )
    (batch,) = corpus.eval_batches(batch_size=1, seq_len=600, max_tokens=600)
    text = corpus.tokenizer.decode(batch.tokens[0])
    source = collector(settings())
    evaluated = asyncio.run(source.evaluate(Babbler(CHAT, 100)))["evens"]
    held_out = {episode.task["prompt"] for episode in evaluated}
    assert held_out == {str(n) for n in range(20) if f">{n}<" in text}
    assert held_out.isdisjoint(task["prompt"] for task in source.pools["evens"].training)


@pytest.mark.parametrize("loss", ["token_clip", "mirror_descent"])
def test_a_batch_scores_sampled_ids_alone_and_nothing_of_a_failed_episode(loss):
    config = settings({"crash_at": 3}, loss=loss, temperature=0.5, ptx={"rows": 2, "weight": 0.25})
    experiences = step(collector(config))
    batch = rl_batch(experiences, config, 100, pack(np.full((2, 101), 5, np.int32), 256))
    failed = [e.episode.failed for e in experiences]
    assert any(failed) and not all(failed)
    for row, (_, episode, advantage) in enumerate(experiences):
        reply = [] if episode.failed else list(episode.dialogue.ids[-episode.tokens :])
        assert batch.targets[row, batch.sampled[row]].tolist() == reply
        assert batch.old_logprobs[row, batch.sampled[row]].tolist() == [-0.5] * len(reply)
        assert batch.advantages[row, 0] == np.float32(0 if episode.failed else advantage)
    assert batch.advantages.sum() == pytest.approx(0, abs=1e-4)
    count = batch.sampled.sum() if loss == "token_clip" else failed.count(False)
    assert batch.weights.sum() == pytest.approx(count)
    assert batch.supervised[8:].sum() == pytest.approx(0.25 * count)
    assert not batch.supervised[:8].any() and not batch.sampled[8:].any()
    assert batch.temperatures[:, 0].tolist() == [0.5] * 8 + [1] * 2


def test_an_iteration_with_nothing_to_learn_from_ends_the_run():
    with pytest.raises(UserError, match="AssertionError"):
        step(collector(settings({"crash_at": 1})))
    with pytest.raises(UserError, match=r"train\.seq_len"):
        step(collector(settings()), room=5)
    with pytest.raises(UserError, match=r"environments\.evens.*prompts"):
        collector(settings({"count": 0}))


def test_a_collectors_state_keeps_its_stored_keys():
    step(source := collector(settings(updates=2)))
    assert source.state().keys() == {
        *("format_version", "iteration", "rounds", "tasks", "success", "budgets", "waiting"),
        *("environments", "images", "groups"),
    }


def test_an_environment_with_no_share_is_neither_surveyed_nor_trained_on():
    environments = {"evens": {"kind": "evens"}, "aside": {"kind": "evens", "share": 0}}
    source = collector(settings(environments=environments, shaping="toggle"))
    assert {experience.name for experience in step(source)} == {"evens"}
    assert source.state()["success"]["evens"] and not source.state()["success"]["aside"]
    with pytest.raises(UserError, match="share"):
        settings({"share": 0})
