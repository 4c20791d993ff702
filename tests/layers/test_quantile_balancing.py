import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax import params, sharding
from kimijax.config.base import validate
from kimijax.errors import UserError
from kimijax.layers import QuantileMoEConfig, stats
from kimijax.models import materialize

CONFIG = QuantileMoEConfig(experts=8, top_k=2, hidden=2, shared=0)


@jax.jit
def step(moe, microbatches):
    """The next bias, and the load under this one."""
    reported = jax.lax.map(lambda x: stats.combinable(moe(x, None)[1], probes=False), microbatches)
    reported = stats.combine(reported)
    return moe.updated_buffers(reported)["bias"], reported["expert_load"].value


def balanced(logits, bias):
    """`step` for a router that passes its input on, with four microbatches of 512 tokens."""
    with jax.set_mesh(mesh := sharding.single_device()):
        moe = materialize.initialize(CONFIG.build(8, 1e-5, params.Init(1)), 0, mesh)
        moe = params.with_arrays(moe, {"router": np.eye(8, dtype="f4"), "bias": np.float32(bias)})
        return jax.device_get(step(moe, np.float32(logits).reshape(4, 2, 256, 8)))


def exact_bounds(logits, bias):
    """Equation 14 before its centring. Any value between two neighbouring tokens is a quantile."""
    scores = 1 / (1 + np.exp(-logits))
    cut = np.sort(scores + bias)[:, -3, None]
    return -np.sort(scores - cut, axis=0)[[1536, 1535]]


def skewed(seed, skew):
    """Later tokens favour other experts, so no one microbatch speaks for the batch."""
    rng = np.random.default_rng(seed)
    tastes = skew * (rng.standard_normal(8) + rng.standard_normal((4, 8)) / 2)
    return rng.standard_normal((2048, 8)) + np.repeat(tastes, 512, axis=0)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.floats(0, 3), st.floats(0, 2))
def test_the_histogram_gives_the_whole_batchs_quantile_to_within_a_bin(seed, skew, spread):
    logits, bias = skewed(seed, skew), spread * np.random.default_rng([seed, 1]).standard_normal(8)
    found, (low, high) = balanced(logits, bias)[0], exact_bounds(logits, bias)
    bin_width = (np.ptp(bias) + 2) / 1000 + 1e-5
    assert abs(found.mean()) < 1e-5
    # Some one shift, which undoes the centring, puts every expert within its bounds.
    assert np.max(low - bin_width - found) <= np.min(high + bin_width - found)


def test_a_few_steps_even_out_the_load():
    logits, bias, peaks = skewed(0, 1.5), np.zeros(8), []
    for _ in range(8):
        bias, load = balanced(logits, bias)
        peaks.append(load.max() / load.mean())
    assert peaks[0] > 2 and peaks[-1] < 1.1


def test_the_histogram_stays_out_of_the_logs(build):
    reported = jax.eval_shape(lambda moe: moe(jnp.ones((1, 4, 16)), None)[1], build(CONFIG))
    assert reported.keys() - stats.for_logs(reported).keys() == {"bias_histogram"}


def test_a_step_of_0_freezes_the_bias(build):
    moe = build(CONFIG.override({"bias_step": 0}))
    moe = params.with_arrays(moe, {"bias": jnp.arange(8.0)})
    counts = {"bias_histogram": stats.Stat(jnp.eye(8, 1000, dtype=int), "sum")}
    assert jax.jit(lambda: moe.updated_buffers(counts))()["bias"].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("change", "message"), [({"top_k": 8}, "top_k below"), ({"groups": 2}, "groups to 1")]
)
def test_routing_without_a_cut_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        validate(QuantileMoEConfig, CONFIG.to_raw() | change)
