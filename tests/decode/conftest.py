import functools

import jax
import numpy as np
import pytest
import scipy.special

from kimijax import params
from kimijax.models import LanguageModel
from tests.export import zoo

MODELS = {
    # KDA, MLA with YaRN and grouped-query attention, experts, and blocks that straddle layers.
    "everything": zoo.CASES["kimijax-everything"],
    "stacked": {"layers": 4, "pattern": ["kda", "mla"], "moe": None, "residual": "full_attnres"},
    "attention": {"pattern": ["mla"], "layers": 1, "moe": None},
}


def random_model(changes, seed=0, mesh=None):
    config = zoo.model_config(changes)
    model, weights = LanguageModel.outline(config, mesh), zoo.random_weights(config, seed)
    placed = {k: jax.device_put(weights[k], x.sharding) for k, x in params.arrays(model).items()}
    return params.with_arrays(model, placed)


@functools.cache
def named_model(name, seed=0):
    return random_model(MODELS[name], seed)


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).tolist()


def assert_as_forward(model, completion):
    """Each token's log-probability is the one that a plain forward pass gives."""
    request, row = completion.request, np.zeros((1, 96), np.int32)
    tokens = [*request.prompt, *completion.tokens]
    row[0, : len(tokens)] = tokens
    logits = np.asarray(model(row).logits)[0, len(request.prompt) - 1 : len(tokens) - 1]
    logprobs = scipy.special.log_softmax(logits / (request.temperature or 1), -1)
    expected = logprobs[np.arange(len(logits)), completion.tokens]
    assert completion.tokens
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4, rtol=0)
    if request.temperature == 0:
        assert completion.tokens == logits.argmax(-1).tolist()


@pytest.fixture
def model():
    return named_model("everything")
