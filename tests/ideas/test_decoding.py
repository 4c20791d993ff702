"""Each idea decodes what a whole pass computes."""

import jax
import numpy as np
import pytest

from kimijax.config.mesh import MeshConfig
from kimijax.decode import Engine, Request
from tests.ideas import zoo

IN_CI = ("value_residual", "value_embeddings", "differential_attention", "gla", "softmax_moe")
IDEAS = [
    pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive)
    for name in zoo.OVERRIDES
]
TOKENS = np.random.default_rng(0).integers(256, size=(3, 21)).tolist()
PROMPTS = [TOKENS[0], TOKENS[1][:3], TOKENS[2][:10]]


def check_greedy_text(model):
    """Three prompts take two slots, so one is used again. Each is read in chunks, and padded."""
    engine = Engine(model, max_length=32, slots=2, chunk=8)
    results = engine.generate([Request(p, max_tokens=6, temperature=0) for p in PROMPTS])
    for prompt, found in zip(PROMPTS, results, strict=True):
        row = np.resize(prompt + found.tokens, (2, 32))
        logits = np.asarray(model(row).logits)[0, len(prompt) - 1 :][:6]
        assert found.tokens == logits.argmax(-1).tolist()
        np.testing.assert_allclose(found.logprobs, jax.nn.log_softmax(logits).max(-1), atol=1e-4)


@pytest.mark.parametrize("name", IDEAS)
def test_greedy_text_is_that_of_a_whole_pass(name):
    check_greedy_text(zoo.model(name))


@pytest.mark.exhaustive
@pytest.mark.four_devices
def test_every_idea_decodes_on_a_mesh():
    mesh = MeshConfig(data=1, fsdp=2, tensor=2).build()
    for name in zoo.OVERRIDES:
        check_greedy_text(zoo.model(name, mesh))
