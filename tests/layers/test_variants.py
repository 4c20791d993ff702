"""Each published variant against its equations, its count of FLOPs, and itself on a mesh."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels
from kimijax import params, sharding
from kimijax.config.base import validate
from kimijax.config.mesh import MeshConfig
from kimijax.layers import (
    Context,
    FeedForwardConfig,
    GatedMLAConfig,
    K3KDAConfig,
    KDAConfig,
    MixerConfig,
    MLAConfig,
)
from kimijax.layers.ffn.mlp import GLU
from kimijax.models import materialize
from kimijax.optim import muon
from kimijax.testing.decoding import check_decoding
from kimijax.train import load_run_config, plan

QUICK = {"xla_backend_optimization_level": 0}
DELTA_RULES = [
    *("gdn", "kda_no_conv", "kda_no_gate", "kda_silu_gate"),
    *("kda_full_gate", "kda_bounded", "kda_k3"),
]
MLA = {"heads": 2, "q_rank": 8, "kv_rank": 8, "content_dim": 8, "shared_dim": 4, "value_dim": 6}
MOE = {"experts": 8, "top_k": 3, "hidden": 12, "shared": 2, "scale": 2.5}
FEED_FORWARDS = {
    "situ_mlp": {"hidden": 12},
    "situ_moe": MOE,
    "quantile_moe": MOE,
    "latent_moe": MOE | {"latent": 6},
    "stable_latent_moe": MOE | {"latent": 6, "gate_cap": 0.7, "up_cap": 1.5},
}
X = np.random.default_rng(0).standard_normal((4, 12, 16), np.float32)
SEGMENTS = np.tile([0] * 5 + [1] * 7, (4, 1))


def delta_rule(kind):
    return validate(MixerConfig, {"kind": kind, "heads": 2, "head_dim": 8})


def feed_forward(kind):
    return validate(FeedForwardConfig, {"kind": kind, **FEED_FORWARDS[kind]})


def call(module, x):
    return module(sharding.place(x, "batch time _"), Context.of(SEGMENTS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DELTA_RULES)
def test_a_delta_rule_decodes_what_it_computes_whole(kind):
    check_decoding(delta_rule(kind).build(16, 1e-5, params.Init(0.25)), 16, 21)


def shaken(module):
    """Its weights, with none left at a value that would hide a mistake."""
    rng = np.random.default_rng(1)
    return {
        name: np.asarray(w) + 0.2 * rng.standard_normal(w.shape, np.float32)
        for name, w in params.arrays(module).items()
    }


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def one_step_at_a_time(kind, w, x):
    """One document, in float64."""

    def feature(name):
        z = x @ w[name]
        if kind != "kda_no_conv":
            padded = np.pad(z, ((3, 0), (0, 0)))
            z = sum(tap * padded[j : j + len(x)] for j, tap in enumerate(w[f"{name}_conv"]))
        return (z * sigmoid(z)).reshape(len(x), 2, 8)

    q, k, v = map(feature, "qkv")
    q, k = (z / np.sqrt(np.sum(z**2, -1, keepdims=True) + 1e-6) for z in (q, k))
    z = x @ (w["decay"] if kind == "gdn" else w["decay_down"] @ w["decay_up"]) + w["dt_bias"]
    z, rate = z.reshape(len(x), 2, -1), np.exp(w["a_log"])[:, None]
    g = -5 * sigmoid(rate * z) if kind in ("kda_bounded", "kda_k3") else -rate * np.logaddexp(0, z)
    beta, state, o = sigmoid(x @ w["beta"]), np.zeros((2, 8, 8)), np.zeros_like(v)
    for t, h in np.ndindex(len(x), 2):
        state[h] *= np.exp(g[t, h])[:, None]
        state[h] += beta[t, h] * np.outer(k[t, h], v[t, h] - k[t, h] @ state[h])
        o[t, h] = q[t, h] @ state[h] / 8**0.5
    y = (w["out_norm"] * o / np.sqrt(np.mean(o**2, -1, keepdims=True) + 1e-5)).reshape(len(x), -1)
    if kind in ("kda_full_gate", "kda_k3"):
        y *= sigmoid(x @ w["gate"])
    elif kind != "kda_no_gate":
        gate = x @ w["gate_down"] @ w["gate_up"]
        y *= gate * sigmoid(gate) if kind == "kda_silu_gate" else sigmoid(gate)
    return y @ w["out"]


@pytest.mark.parametrize("kind", DELTA_RULES)
def test_a_delta_rule_follows_its_recurrence_in_each_packed_document(kind, build):
    mixer = build(delta_rule(kind))
    weights = shaken(mixer)
    found = jax.jit(call, compiler_options=QUICK)(params.with_arrays(mixer, weights), X)[0]
    documents = np.split(X[0].astype(np.float64), [5])
    expected = np.concatenate([one_step_at_a_time(kind, weights, x) for x in documents])
    np.testing.assert_allclose(np.asarray(found)[0], expected, atol=1e-4)


def test_a_variant_starts_from_kdas_values_except_for_the_bounded_rate(build):
    kda = params.arrays(build(delta_rule("kda")))
    for kind in ("kda_no_conv", "kda_no_gate", "kda_k3"):
        own = params.arrays(build(delta_rule(kind)))
        assert all(np.array_equal(own[n], kda[n]) for n in (own.keys() & kda.keys()) - {"a_log"})
    assert not np.any(own["a_log"])


def test_the_kernel_is_told_the_bound(build, monkeypatch):
    told = []
    monkeypatch.setattr(
        pallas_kernels, "kda", lambda q, k, v, *_, g_min, **gate: (told.append(g_min), (v, None))[1]
    )
    for config in (KDAConfig(heads=2, head_dim=8), K3KDAConfig(heads=2, head_dim=8, g_min=-3)):
        jax.eval_shape(call, build(config), X)
    assert told == [None, -3]


def test_gated_mla_gates_each_channel_before_the_projection(build):
    plain, gated = build(MLAConfig(**MLA)), build(GatedMLAConfig(**MLA))
    plain = params.with_arrays(plain, {"out": np.eye(12, dtype=np.float32)})
    run = jax.jit(lambda: [call(mixer, X)[0] for mixer in (plain, gated)], compiler_options=QUICK)
    heads, found = map(np.asarray, run())
    w = jax.device_get(params.arrays(gated))
    np.testing.assert_allclose(found, (sigmoid(X @ w["gate"]) * heads) @ w["out"], atol=1e-5)


def test_situ_is_swiglu_near_zero_and_never_passes_100():
    situ, small = GLU((4, 25)), np.float32([-0.1, 0.05, 0.1])
    np.testing.assert_allclose(situ(small, small), small**2 * sigmoid(small), rtol=1e-3)
    huge = jnp.bfloat16([1e30, 1e30, -1e30]), jnp.bfloat16([1e30, -1e30, 1e30])
    assert situ(*huge).dtype == jnp.bfloat16
    assert situ(*huge).tolist() == [100, -100, 0]


def one_token_at_a_time(w, x):
    """Kimi K3's equations 11 and 12."""

    def situ(x, gate, up, down):
        a, u = x @ gate, x @ up
        return (0.7 * jnp.tanh(a / 0.7) * jax.nn.sigmoid(a) * 1.5 * jnp.tanh(u / 1.5)) @ down

    scores = jax.nn.sigmoid(x @ w["router"])
    chosen = jnp.argsort(-scores - w["bias"])[:3]
    experts = (w[f"experts.{name}"][chosen] for name in ("gate", "up", "down"))
    outputs = jax.vmap(situ, (None, 0, 0, 0))(x @ w["experts.latent_down"], *experts)
    y = 2.5 * scores[chosen] @ outputs / scores[chosen].sum()
    y = w["experts.latent_norm"] * y / jnp.sqrt(jnp.mean(y**2) + 1e-5)
    return y @ w["experts.latent_up"] + situ(x, w["shared.gate"], w["shared.up"], w["shared.down"])


def test_stable_latent_moe_follows_its_equations_in_values_and_gradients(build):
    moe = build(feed_forward("stable_latent_moe"))

    def both(weights):
        fast = jax.vjp(lambda w, x: params.with_arrays(moe, w)(x, None)[0], weights, X)
        slow = jax.vjp(jax.vmap(jax.vmap(one_token_at_a_time, (None, 0)), (None, 0)), weights, X)
        return [jax.tree.leaves((y, pull_back(jnp.cos(y)))) for y, pull_back in (fast, slow)]

    for found, expected in zip(*jax.jit(both, compiler_options=QUICK)(shaken(moe)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def multiplied(config):
    """How many weights a token is multiplied by."""
    module = config.build(16, 1e-5, params.Init(1))
    roles, blanks = params.roles(module), params.arrays(module)
    sizes = (math.prod(blanks[n].shape) for n in roles if roles[n].kind in ("matrix", "filter"))
    return sum(sizes) - (module.idle_parameters() if hasattr(module, "idle_parameters") else 0)


def test_flops_follow_the_weights_in_use():
    def other_flops(config):
        return config.flops_per_token(16, 9) - 2 * multiplied(config)

    assert {other_flops(delta_rule(kind)) for kind in DELTA_RULES} == {6 * 2 * 8 * 8}
    assert {other_flops(feed_forward(kind)) for kind in FEED_FORWARDS} == {0}
    assert other_flops(GatedMLAConfig(**MLA)) == other_flops(MLAConfig(**MLA))
    assert feed_forward("latent_moe").dispatched_dim(16) == 3 * 6


def test_a_change_of_kind_keeps_the_sizes_and_drops_what_no_longer_applies():
    changes = {"mixers.kda.kind": "kda_no_conv", "moe": {"kind": "stable_latent_moe", "latent": 32}}
    model = load_run_config("tiny").model.override(changes).resized(128)
    assert model.mixers["kda"].to_raw() == {"kind": "kda_no_conv", "heads": 8, "head_dim": 16}
    assert (model.moe.latent, model.moe.hidden, model.moe.bias_step) == (64, 96, 1)


def test_kimi_k3_has_the_released_count():
    size = plan(load_run_config("kimi-k3"))
    assert (size.params_total, size.params_active) == (2_779_484_393_568, 105_363_935_328)


def on_a_mesh(config, mesh):
    """The output, the gradients, a step of per-head Muon, and the next bias."""

    def step(module):
        weights = params.arrays(module, nnx.Param)

        def loss(weights):
            y, *_, stats = call(params.with_arrays(module, weights), X)
            return jnp.sin(y).sum(), (y, stats)

        grads, (y, stats) = jax.grad(loss, has_aux=True)(weights)
        heads = {name: role for name, role in params.roles(module).items() if role.per_head}
        optimizer, some = muon(1.0, heads, per_head=True), {name: weights[name] for name in heads}
        updates, _ = optimizer.update(some, optimizer.init(some), some)
        return y, grads, updates, module.updated_buffers(stats)

    with jax.set_mesh(mesh):
        module = materialize.initialize(config.build(16, 1e-5, params.Init(0.25)), 0, mesh)
        return jax.device_get(jax.jit(step, compiler_options=QUICK)(module))


@pytest.mark.slow
@pytest.mark.four_devices
def test_four_devices_agree_with_one():
    for config, sizes in [
        (delta_rule("gdn"), {"tensor": 2, "context": 2}),
        (GatedMLAConfig(**MLA), {"fsdp": 2, "tensor": 2}),
        (feed_forward("stable_latent_moe"), {"expert": 2, "context": 2}),
    ]:
        found = on_a_mesh(config, MeshConfig(**sizes).build())
        expected = on_a_mesh(config, sharding.single_device())
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max(), equal_nan=False)
