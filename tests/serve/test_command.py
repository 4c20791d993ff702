"""`kimijax serve` itself, on one dense layer and a vision tower of random weights."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest

from kimijax import params
from kimijax.models import LanguageModel
from kimijax.rl.batch import rl_batch
from kimijax.rl.collector import Experience
from kimijax.rl.config import RlConfig
from kimijax.rollouts import load_groups
from kimijax.train.objectives.rl import policy_loss
from tests.export import zoo
from tests.vision.files import encoded

VISION = {"patch_size": 2, "width": 16, "layers": 1, "heads": 2, "hidden": 16, "table_size": 3}
MODEL = {"pattern": ["mla"], "layers": 1, "moe": None, "vocab_size": 273, "vision": VISION}


def say(client, *contents, **options):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    answer = client.chat.completions.create(model="any", messages=messages, **options)
    return answer.choices[0].message.content


def drive(client):
    def greedy(number):
        return say(client, str(number % 8) * (1 + number % 8) ** 2, temperature=0, max_tokens=8)

    alone = [*map(greedy, range(8))]
    assert len(set(alone)) > 1
    with ThreadPoolExecutor(64) as clients:
        assert [*clients.map(greedy, range(64))] == alone * 8

    def seen(shade):
        data = base64.b64encode(encoded(np.full((4, 4, 3), shade, np.uint8))).decode()
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]
        messages = [{"role": "user", "content": parts}]
        answer = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=1, logprobs=True
        )
        return answer.choices[0].logprobs.content[0].logprob

    assert seen(0) == seen(0) != seen(255)
    agent = client.with_options(base_url=client.base_url.join("/episodes/one/v1"))
    digit = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2, 3]}}}
    first = say(agent, "Pick", response_format=digit, temperature=0.7)
    assert json.loads(first) in (1, 2, 3)
    say(agent, "Pick", first, "Why?", max_tokens=5, temperature=0.7)
    agent.post("finish", body={"reward": 1}, cast_to=object)


@pytest.mark.slow
def test_many_clients_get_one_answer_and_an_agent_leaves_a_trainable_episode(tmp_path):
    config, rng = zoo.model_config(MODEL), np.random.default_rng(0)
    blanks = params.arrays(LanguageModel(config))
    weights = {path: rng.standard_normal(x.shape, np.float32) / 2 for path, x in blanks.items()}
    model = zoo.save_run(tmp_path / "run", config, weights, tokenizer="bytes+chat")
    flags = "--port 0 --slots 4 --max-length 128 --no-thinking --record episodes --json"
    command = [sys.executable, "-m", "kimijax", "serve", "run", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                drive(client)
        finally:
            server.terminate()
    assert server.returncode == 0

    [episode] = load_groups(tmp_path / "episodes" / "one.json")[0].episodes
    rl = RlConfig(environments={"outside": episode.environment})
    batch = rl_batch([Experience("outside", episode, episode.reward)], rl, 96)
    loss, stats = jax.jit(lambda model: policy_loss(rl.loss, model, batch))(model)
    assert episode.turns == 2 and stats["rl.tokens"].value == episode.tokens
    assert stats["rl.gap"].value / episode.tokens < 1e-4 and loss != 0
