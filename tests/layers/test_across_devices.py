"""Expert and context parallelism, and Muon's share of work, each against one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import pallas_kernels
from kimijax import sharding
from kimijax.config.mesh import MeshConfig
from kimijax.layers import Context, fused, short_conv
from kimijax.layers.ffn import expert_parallel
from kimijax.layers.ffn.experts import Experts
from kimijax.layers.mixers.attention import attend
from kimijax.layers.mixers.delta_rule import delta_rule
from kimijax.models import materialize
from kimijax.optim.newton_schulz import orthogonalize
from kimijax.params import Init
from kimijax.plan.hlo_collectives import in_program

RNG = np.random.default_rng(0)
QUICK = {"xla_backend_optimization_level": 0}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def both_passes(function):
    def run(inputs, *fixed):
        out, pull_back = jax.vjp(lambda inputs: function(*inputs, *fixed), inputs)
        return out, pull_back(jax.tree.map(jnp.cos, out))

    return jax.jit(run, compiler_options=QUICK)


def assert_same(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5 * np.abs(y).max(), equal_nan=False)


@given(arrays(np.int32, (3, 6), elements=st.integers(0, 9)), st.sampled_from([1, 7, 200]))
def test_rounds_deliver_each_row_once_and_sorted_by_expert(counts, room):
    held = [
        [(e, a, i) for e, n in enumerate(row) for i in range(n)] for a, row in enumerate(counts)
    ]
    received = [[], [], []]
    transfers_of_round = jax.jit(expert_parallel.transfers_of_round)
    for number in range(-(-counts.reshape(3, 3, 2).sum((0, 2)).max() // room)):
        source, target, size = jax.device_get(transfers_of_round(counts, number, room))
        for b in range(3):
            buffer = {
                target[a, b, i] + j: held[a][source[a, b, i] + j]
                for a, i in np.ndindex(3, 2)
                for j in range(size[a, b, i])
            }
            assert len(buffer) == size[:, b].sum() <= room
            received[b] += [buffer[place] for place in range(len(buffer))]
    owed = [sorted(row for rows in held for row in rows if row[0] // 2 == b) for b in range(3)]
    assert received == owed


def literal_ragged_all_to_all(rows, into, source, size, target, receive_size, *, axis_name):
    """What JAX documents that collective to do."""
    me, devices = jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name)
    rows = jax.lax.all_gather(rows, axis_name)
    source, size, target = (
        jax.lax.all_gather(x.reshape(devices, -1), axis_name)[:, me] for x in (source, size, target)
    )
    for sender, run in np.ndindex(size.shape):
        offset = jnp.arange(len(into)) - target[sender, run]
        inside = (offset >= 0) & (offset < size[sender, run])
        into = jnp.where(inside[:, None], rows[sender, source[sender, run] + offset], into)
    return jnp.where(jnp.all(size.ravel() == receive_size), into, jnp.nan)


def check_experts_however_uneven_the_routing(monkeypatch):
    x, weights = normal(4, 16, 8), normal(4, 16, 2)
    spread = np.argsort(normal(4, 16, 8))[..., :2]
    routings = [spread, spread % 3, 0 * spread + [6, 7]]  # the last takes three rounds

    def run(mesh):
        with jax.set_mesh(mesh):
            experts = materialize.initialize(Experts(8, 8, 4, Init(0.5)), 0, mesh)
            step = both_passes(lambda experts, x, weights, choices: experts(x, choices, weights))
            step = step.lower((experts, x, weights), spread).compile()
            return [step((experts, x, weights), choices) for choices in routings], step.as_text()

    expected, _ = run(sharding.single_device())
    found, program = run(MeshConfig(expert=4).build())
    assert_same(found, expected)
    sent = in_program(program, 4)
    assert "all-to-all" in sent
    assert sent["all-gather"].bytes_sent < x.nbytes + 2 * weights.nbytes + 256  # no expert moves

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", literal_ragged_all_to_all)
    monkeypatch.setattr(expert_parallel, "padded_all_to_all", expert_parallel.ragged_all_to_all)
    jax.clear_caches()
    assert_same(run(MeshConfig(expert=4).build())[0], expected)


def check_time_split_finer_than_the_convolution_and_the_heads(*backend):
    """Shards of 2 tokens, 4 taps, 3 query heads; documents begin on, and between, the cuts."""
    segment_ids = np.array([[0] * 8, [0, 0, 1, 1, 1, 2, 2, 2]])
    inputs = normal(2, 8, 12), normal(4, 12), normal(2, 8, 3, 4), normal(2, 8, 3)

    def mixers(x, taps, g, beta, segment_ids):
        context = Context.of(segment_ids)
        y = short_conv(sharding.place(x, "batch time _"), taps, context.positions)
        y = 0.2 * y.reshape(2, 8, 3, 4)
        attended, stats = attend(y, y[:, :, :1], y[:, :, 1:2], context, 1.0)
        recurred = delta_rule(y, y, y[..., :3], -0.1 * g**2, jax.nn.sigmoid(beta), context)
        return recurred, attended, stats["max_logit"].value

    def run(mesh):
        with jax.set_mesh(mesh):
            return both_passes(mixers)(inputs, segment_ids)

    with pallas_kernels.use(*backend):
        found = run(MeshConfig(context=4).build())
    assert_same(found, run(sharding.single_device()))


def check_a_nan_stays_in_its_document_across_shards():
    segment_ids = np.array([[0, 0, 0, 1, 1, 1, 1, 2]] * 2)
    x = normal(2, 8, 3, 4)
    x[0, 1] = x[1, 3] = np.nan

    @jax.jit
    def mixers(x):
        context = Context.of(segment_ids)
        y = sharding.place(x.reshape(2, 8, 12), "batch time _")
        y = 0.2 * short_conv(y, jnp.ones((4, 12)), context.positions).reshape(x.shape)
        recurred = delta_rule(y, y, y, -(y**2), jax.nn.sigmoid(y[..., 0]), context)
        return recurred.reshape(2, 8, 12), attend(y, y, y, context, 1.0)[0].reshape(2, 8, 12)

    with jax.set_mesh(MeshConfig(context=4).build()):
        for y in mixers(x):
            is_finite = np.isfinite(y).all(-1)
            assert is_finite[0, 3:].all() and is_finite[1, [0, 1, 2, 7]].all()
            assert not is_finite[0, 1:3].any() and not is_finite[1, 3:7].any()


def check_fused_splits_its_other_arguments_as_the_tokens_are():
    inputs = normal(2, 8, 2, 4), normal(2, 1), normal(8, 1, 4)

    def layer(layout, x, by_head, by_position):
        return fused(
            lambda x, a, b: a * x / (x * b).var(), sharding.place(x, layout), by_head, by_position
        )

    def run(mesh, layout):
        with jax.set_mesh(mesh):
            return both_passes(functools.partial(layer, layout))(inputs)

    expected = run(sharding.single_device(), "_ _ _ _")
    for layout in ("batch time heads _", "batch time _ _"):
        assert_same(run(MeshConfig(tensor=2, context=2).build(), layout), expected)
    with pytest.raises(ValueError, match="short_conv"):
        fused(sum, inputs[0], window=2)


def check_muon_does_not_repeat_work():
    stack = normal(8, 32, 64)
    run = jax.jit(lambda x: orthogonalize([x])[0])
    whole = run.lower(stack).compile()
    for sizes, layout in [({"data": 4}, "_ _ _"), ({"fsdp": 2, "tensor": 2}, "_ embed heads")]:
        with jax.set_mesh(MeshConfig(**sizes).build()):
            split = jax.device_put(stack, sharding.spec(layout))
            shared = run.lower(split).compile()
            assert_same(shared(split), whole(stack))
        assert shared.cost_analysis()["flops"] < 0.27 * whole.cost_analysis()["flops"]


@pytest.mark.four_devices
def test_four_devices_agree_with_one(monkeypatch):
    check_time_split_finer_than_the_convolution_and_the_heads("xla")
    check_a_nan_stays_in_its_document_across_shards()
    check_fused_splits_its_other_arguments_as_the_tokens_are()
    check_muon_does_not_repeat_work()
    check_experts_however_uneven_the_routing(monkeypatch)


@pytest.mark.slow
@pytest.mark.four_devices
def test_pallas_kernels_run_on_shards():
    check_time_split_finer_than_the_convolution_and_the_heads("tpu", True)
