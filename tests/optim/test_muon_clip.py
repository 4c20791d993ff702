import doctest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax import params
from kimijax.config.optimizer import CosineConfig, WSDConfig
from kimijax.models import LanguageModel
from kimijax.optim import Clip, Role, muon, muon_clip, optimizers, qk_clip
from kimijax.optim.newton_schulz import orthogonalize
from kimijax.train import load_run_config


def moonlight_direction(x):
    """Algorithm 1 of Kimi K2 for one matrix, in float64."""
    y = x / (np.linalg.norm(x) + 1e-7)
    for _ in range(5):
        gram = y @ y.T
        y = 3.4445 * y + (-4.7750 * gram + 2.0315 * gram @ gram) @ y
    return 0.2 * np.sqrt(max(x.shape)) * y


def test_a_plain_dict_follows_the_paper_and_optax_adamw():
    rng = np.random.default_rng(0)
    shapes = {"tall": (9, 4), "twin": (9, 4), "experts": (3, 4, 9), "embed": (9, 4), "gain": (4,)}

    def draw():
        return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    ours, adamw = (
        muon_clip(0.1, {"embed": Role("embedding")}),
        optax.adamw(0.1, b2=0.95, weight_decay=0.1),
    )
    weights = draw()
    state, adam_state = ours.init(weights), adamw.init(weights)
    momentum = dict.fromkeys(["tall", "twin", "experts"], 0.0)
    update, adam_update = jax.jit(ours.update), jax.jit(adamw.update)
    for _ in range(3):
        grads = draw()
        updates, state = update(grads, state, weights)
        expected, adam_state = adam_update(grads, adam_state, weights)
        for name in momentum:
            momentum[name] = 0.95 * momentum[name] + grads[name].astype(np.float64)
            ahead = grads[name] + 0.95 * momentum[name]
            direction = np.vectorize(moonlight_direction, signature="(m,n)->(m,n)")(ahead)
            expected[name] = -0.1 * (direction + 0.1 * weights[name])
        for name in shapes:
            np.testing.assert_allclose(updates[name], expected[name], atol=2e-6)
        weights = jax.tree.map(np.add, weights, updates)


def test_the_documented_example():
    assert doctest.testmod(optimizers) == (0, 9)


def test_each_expert_is_its_own_matrix():
    (result,) = orthogonalize([jnp.stack([jnp.eye(2), 100 * jnp.eye(2)])])
    np.testing.assert_allclose(result, [1.108 * np.eye(2)] * 2, atol=1e-3)


@pytest.mark.parametrize("scan", [True, False])
def test_only_true_matrices_go_to_muon_and_the_router_bias_to_no_optimizer(scan):
    config = load_run_config("tiny", {"model.vocab_size": 9, "model.layers": 9, "model.scan": scan})
    model = LanguageModel.outline(config.model)
    roles = params.roles(model)
    weights = {name: params.arrays(model)[name] for name in roles}
    adam = optax.tree.get(jax.eval_shape(muon(1.0, roles).init, weights), "mu")
    names = {name.rpartition(".")[2] for name, x in adam.items() if hasattr(x, "shape")}
    assert names == {
        *("embedding", "head", "q_conv", "k_conv", "v_conv", "a_log", "dt_bias", "query"),
        *("mixer_norm", "ffn_norm", "final_norm", "kv_norm", "out_norm", "key_norm"),
    }
    assert {name.rpartition(".")[2] for name in params.arrays(model).keys() - roles} == {"bias"}


def test_decay_spares_only_the_other_role():
    weights = {"gain": jnp.ones(2), "a_log": jnp.ones(2)}
    optimizer = muon(1.0, {"a_log": Role("other")})
    updates, _ = optimizer.update(optax.tree.zeros_like(weights), optimizer.init(weights), weights)
    assert (updates["gain"][0], updates["a_log"][0]) == (pytest.approx(-0.1), 0)


MLA = {
    "q": Role("matrix", clip=Clip(((1, 0.5), (1, 1.0)))),
    "kv": Role("matrix", clip=Clip(((1, 0.5), (1, 0.0)))),
}


def clipped(max_logits):
    """Two heads whose weights are 1 after the step."""
    weights = {"attention": dict.fromkeys(MLA, jnp.full((1, 4), 3.0))}
    clip = qk_clip({"attention": MLA})
    step = jax.tree.map(lambda x: 1 - x, weights)
    updates, _ = clip.update(step, clip.init(weights), weights, max_logits=max_logits)
    return jax.tree.map(lambda x: x[0].tolist(), optax.apply_updates(weights, updates)["attention"])


def test_the_mla_split():
    expected = {"q": [0.5, 0.25, 1, 1], "kv": [0.5, 1, 1, 1]}
    assert clipped({"attention": jnp.array([400.0, 50.0])}) == expected


def test_a_negative_or_zero_maximum_clips_nothing():
    assert clipped({"attention": jnp.array([-1.0, 0.0])}) == {"q": [1] * 4, "kv": [1] * 4}


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="max_logits"):
        clipped(None)
    with pytest.raises(ValueError, match=r"max_logits\['attention'\]"):
        clipped({"attn": jnp.ones(2)})
    with pytest.raises(ValueError, match="4 columns"):
        clipped({"attention": jnp.ones(3)})
    with pytest.raises(ValueError, match="'embed'"):
        muon(1.0, {"embd": Role("embedding")}).init({"embed": jnp.ones((2, 2))})


@given(st.integers(20, 500), st.integers(0, 500), st.integers(0, 10))
def test_a_longer_wsd_run_shares_its_trunk_with_a_shorter_one(steps, more, warmup):
    schedule = WSDConfig(warmup_steps=warmup)
    short, long = ([schedule.factor(i, n) for i in range(steps)] for n in (steps, steps + more))
    start = schedule.cooldown_start(steps)
    assert short[:start] == long[:start]
    assert short[start - 1] == 1
    assert all(a > b > 0 for a, b in zip(short[start:], short[start + 1 :], strict=False))


def test_cosine_runs_from_the_peak_to_its_floor():
    factors = [CosineConfig(warmup_steps=10).factor(step, 110) for step in (0, 9, 60, 110)]
    assert factors == pytest.approx([0.1, 1, 0.55, 0.1])
