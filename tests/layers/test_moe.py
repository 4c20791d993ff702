import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimijax import params
from kimijax.config.base import merge, validate
from kimijax.errors import UserError
from kimijax.layers import FeedForwardConfig, MoEConfig
from kimijax.layers.stats import Stat

CONFIG = MoEConfig(experts=8, top_k=3, hidden=12, groups=4, top_groups=2, scale=2.5, balance_loss=1)


def one_token_at_a_time(w, x):
    """DeepSeek-V3's equations 12 to 16, written out."""

    def swiglu(gate, up, down):
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    scores = jax.nn.sigmoid(x @ w["router"])
    biased = scores + w["bias"]
    group_rank = jnp.argsort(jnp.argsort(-biased.reshape(4, 2).sum(-1)))
    chosen = jnp.argsort(-jnp.where(jnp.repeat(group_rank < 2, 2), biased, -jnp.inf))[:3]
    outputs = jax.vmap(swiglu)(w["experts.gate"], w["experts.up"], w["experts.down"])
    routed = 2.5 * scores[chosen] @ outputs[chosen] / (scores[chosen].sum() + 1e-20)
    return routed + swiglu(w["shared.gate"], w["shared.up"], w["shared.down"])


def test_values_and_gradients_match_the_equations_even_when_one_expert_takes_everything(build):
    moe, rng = build(CONFIG), np.random.default_rng(0)
    x = rng.standard_normal((2, 21, 16), np.float32)

    @jax.jit
    def both(weights):
        fast = jax.vjp(lambda w, x: params.with_arrays(moe, w)(x, None)[0], weights, x)
        slow = jax.vjp(jax.vmap(jax.vmap(one_token_at_a_time, (None, 0)), (None, 0)), weights, x)
        return [jax.tree.leaves((y, pull_back(jnp.cos(y)))) for y, pull_back in (fast, slow)]

    for bias in (0.2 * rng.standard_normal(8, np.float32), 9 * np.eye(8, dtype=np.float32)[5]):
        for found, expected in zip(*both(params.arrays(moe) | {"bias": bias}), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def test_loads_and_the_balance_loss(build):
    moe = build(CONFIG)
    x = np.random.default_rng(0).standard_normal((2, 21, 16), np.float32)
    reported = jax.jit(lambda: moe(x, None)[1])()
    load = reported["expert_load"].value
    assert load.dtype == jnp.int32
    assert (
        load.tolist() == np.bincount(reported["expert_choices"].value.ravel(), minlength=8).tolist()
    )

    by_row = []
    for scores in 1 / (1 + np.exp(-x @ np.asarray(moe.router[...]))):
        counts = np.bincount(np.argsort(-scores)[:, :3].ravel(), minlength=8)
        by_row.append(8 / (3 * 21) * counts @ (scores / scores.sum(-1, keepdims=True)).mean(0))
    assert reported["aux_loss"].value == pytest.approx(np.mean(by_row), rel=1e-5)


def after_loads(moe, loads):
    return moe.updated_buffers({"expert_load": Stat(jnp.array(loads), "sum")})["bias"]


@pytest.mark.parametrize(
    ("loads", "steps"),
    [
        ([3, 1], [-1, 1]),
        ([40_900, 41_020], [1, -1]),
        ([2**25, 2**25 + 1], [1, -1]),
        ([5, 5], [0, 0]),
        ([9, 1, 1, 1], [-1.5, 0.5, 0.5, 0.5]),
    ],
)
def test_the_bias_moves_against_the_load(loads, steps, build):
    moe = build(MoEConfig(experts=len(loads), top_k=1, hidden=4))
    np.testing.assert_allclose(after_loads(moe, loads), 1e-3 * np.array(steps), rtol=1e-6)


def test_small_bias_steps_add_up(build):
    moe = params.with_arrays(build(MoEConfig(experts=2, top_k=1, hidden=4)), {"bias": jnp.ones(2)})
    for _ in range(100):
        moe = params.with_arrays(moe, {"bias": after_loads(moe, [1, 3])})
    np.testing.assert_allclose(moe.bias[...], [1.1, 0.9], rtol=1e-4)


def test_flops_count_only_the_active_experts():
    assert MoEConfig(experts=16, top_k=2, hidden=4, shared=1).flops_per_token(8, 1) == 832


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 5}, "top_k to at most 4"),
        ({"groups": 3}, "evenly"),
        ({"top_groups": 5}, "top_groups"),
    ],
)
def test_impossible_routing_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        validate(MoEConfig, CONFIG.to_raw() | change)


def with_logits_near(moe, logit):
    """The mixture, and inputs whose first channel carries that logit to every expert."""
    x = np.random.default_rng(0).standard_normal((1, 9, 16), np.float32)
    x[..., 0] = 1
    return params.with_arrays(moe, {"router": moe.router[...].at[0].set(logit)}), x


@jax.jit
def gradients(moe, x):
    def loss(moe):
        y, reported = moe(x, None)
        return jnp.sum(y**2) + (reported["aux_loss"].value if moe.config.balance_loss else 0)

    return params.arrays(jax.grad(loss)(moe))


@pytest.mark.parametrize(
    "changes",
    [{}, {"top_k": 1}, {"kind": "latent_moe", "latent": 8}],
    ids=str,
)
def test_gradients_are_finite_however_low_the_logits(changes, build):
    moe = build(validate(FeedForwardConfig, merge(CONFIG.to_raw(), changes)))
    for logit in (-30, -46, -60, -100, -1e4):
        for name, gradient in gradients(*with_logits_near(moe, logit)).items():
            assert np.isfinite(gradient).all(), (logit, name)


@pytest.mark.parametrize("logit", [0, -46, -60])
def test_low_logits_give_the_gradients_of_the_equations_in_float64(logit, build):
    moe, x = with_logits_near(build(CONFIG.override({"balance_loss": 0})), logit)
    # Without a bias, scores this small would be ranked by their rounding.
    moe = params.with_arrays(moe, {"bias": jnp.arange(8.0)})
    found, weights = gradients(moe, x)["router"], jax.device_get(params.arrays(moe))

    def loss(router):
        return jnp.sum(jax.vmap(one_token_at_a_time, (None, 0))(wide | router, x[0]) ** 2)

    with jax.enable_x64():
        wide = jax.tree.map(np.float64, weights)
        expected = np.asarray(jax.jit(jax.grad(loss))({"router": wide["router"]})["router"])
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kind", [{"kind": "moe"}, {"kind": "latent_moe", "latent": 16}], ids=str)
def test_a_router_that_takes_one_expert_has_a_true_gradient(kind, build):
    sizes = {"experts": 4, "top_k": 1, "hidden": 12, "shared": 0}
    moe, x = with_logits_near(build(validate(FeedForwardConfig, kind | sizes)), 0)

    def loss(shift):  # which changes no choice
        return float(jnp.sum(with_logits_near(moe, shift)[0](x, None)[0] ** 2))

    slope = float(gradients(moe, x)["router"][0].sum())
    assert slope > 0.1 * loss(0)
    assert slope == pytest.approx((loss(0.05) - loss(-0.05)) / 0.1, rel=1e-2)


def test_a_lone_expert_with_the_whole_weight_gives_its_router_no_noise(build):
    config = MoEConfig(experts=4, top_k=1, hidden=12, shared=0, scale=2.5, normalize=True)
    moe, x = with_logits_near(build(config), 0)
    y, reported = jax.jit(lambda: moe(x, None))()
    choices = reported["expert_choices"].value
    np.testing.assert_allclose(y, moe.experts(x, choices, jnp.full((1, 9, 1), 2.5)), atol=1e-6)
    assert not gradients(moe, x)["router"].any()
