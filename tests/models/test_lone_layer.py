"""Layers as Flax modules in a user's own model, under Flax's and JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from kimijax import layers, params
from kimijax.errors import UserError
from kimijax.models import LanguageModel, MeshConfig, added_loss, create_layer, update
from kimijax.optim import muon_clip
from tests.models import every_seam

WIDTH = 16
X = np.random.default_rng(0).standard_normal((2, 8, WIDTH), np.float32)
TOKENS = np.random.default_rng(0).integers(0, 260, (2, 8))
PACKED = np.array([[1] * 3 + [2] * 5] * 2)
GQA = layers.GQAConfig(heads=2, head_dim=4)
KDA = layers.KDAConfig(heads=2, head_dim=4)
MLA = layers.MLAConfig(heads=2, kv_rank=8, content_dim=4, shared_dim=4, value_dim=4)
MOE = layers.MoEConfig(experts=4, top_k=2, hidden=8, balance_loss=0.1, bias_rate=0.01)
LATENT = layers.StableLatentMoEConfig(experts=4, top_k=2, hidden=8, latent=8, bins=16)


def create(config, seed=0, **options):
    return create_layer(config, WIDTH, rngs=nnx.Rngs(seed), init_std=0.3, **options)


def assert_same(found, expected):
    found, expected = jax.device_get((jax.tree.leaves(found), jax.tree.leaves(expected)))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4 * np.abs(other).max())


class Block(nnx.Module):
    def __init__(self, rngs, mixer=GQA, ffn=MOE):
        self.before = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.mixer = create_layer(mixer, WIDTH, rngs=rngs, init_std=0.3)
        self.ffn = create_layer(ffn, WIDTH, rngs=rngs, init_std=0.3)

    def __call__(self, x):
        y, of_mixer = self.mixer(self.before(x), PACKED)
        z, of_ffn = self.ffn(x + y)
        return x + y + z, {"mixer": of_mixer, "ffn": of_ffn}


def loss_of(block, x):
    y, stats = block(x)
    return jnp.mean(y**2) + added_loss(stats, 16), stats


def test_lone_layers_of_every_family_add_up_to_the_model():
    config = every_seam.config(layers=2, residual="block_attnres", scan=False)
    model = LanguageModel.create(config)
    weights = jax.device_get(params.arrays(model))

    def lone(kind, built, index=(), **held):
        layer = create(kind, vocab_size=260, sublayers=4)
        names = {name: held.get(name, built + name[5:]) for name in params.arrays(layer)}
        return params.with_arrays(layer, {k: weights[path][index] for k, path in names.items()})

    residual, shared = create(config.residual, sublayers=4), {}
    x, _ = lone(config.embedding, "embedding_layer", table="embedding")(
        TOKENS, PACKED, shared=shared
    )
    carry = residual.start(x)
    for number in range(4):
        depth, name = number // 2, ("mixer", "ffn")[number % 2]
        path, kind = f"spans.0.layers.0.{name}", config.layer_specs()[depth][number % 2]
        norm = lone(config.norm, f"{path}_norm_layer", depth, gain=f"{path}_norm")
        x, _ = norm(residual.read(carry, number)[0], depth=depth)
        y, _ = lone(kind, path, depth)(x, PACKED, tokens=TOKENS, depth=depth, shared=shared)
        carry = residual.write(carry, y, number)
    x, _ = lone(config.norm, "final_norm_layer", gain="final_norm")(
        residual.read(carry, 4)[0], depth=2
    )
    logits, _ = lone(config.head, "head_layer", matrix="head")(x)
    assert_same(logits, model(TOKENS, PACKED).logits)


def test_the_plain_kinds_are_a_lookup_a_norm_and_a_product():
    embedding = create(layers.LookupConfig(), vocab_size=260)
    head = create(layers.LinearHeadConfig(), vocab_size=260)
    assert_same(embedding(TOKENS)[0], np.asarray(embedding.table[...])[TOKENS])
    assert_same(head(X)[0], X @ np.asarray(head.matrix[...]))
    rms = np.sqrt(np.mean(X**2, -1, keepdims=True) + 1e-5)
    assert_same(create(layers.RMSNormConfig())(X)[0], X / rms)


def test_a_block_is_the_same_eagerly_under_jit_and_after_a_split():
    block = Block(nnx.Rngs(0))
    expected = block(X)
    graph, state = nnx.split(block)
    assert_same(jax.jit(lambda state: nnx.merge(graph, state)(X))(state), expected)
    assert_same(nnx.jit(Block.__call__)(block, X), expected)
    assert block.mixer(jnp.bfloat16(X))[0].dtype == jnp.bfloat16


def test_each_layer_draws_its_own_weights_even_under_a_transform():
    rngs = nnx.Rngs(0)
    one, other = (create_layer(GQA, WIDTH, rngs=rngs).layer.q[...] for _ in range(2))
    assert not np.array_equal(one, other)
    keys = jax.random.split(jax.random.key(0), 2)
    stack = nnx.vmap(lambda key: create(GQA, key))(keys)
    assert_same(jax.tree.map(lambda x: x[1], stack), create(GQA, keys[1]))
    assert nnx.eval_shape(lambda: create(GQA)).layer.q.shape == (WIDTH, 8)


def test_a_step_clips_the_logits_and_balances_the_router():
    block = Block(nnx.Rngs(0))
    still = muon_clip(0.0, params.roles(block), threshold=0.5)
    optimizer = nnx.Optimizer(block, still, wrt=nnx.Param)

    @nnx.jit
    def step(block, optimizer):
        grads, stats = nnx.grad(loss_of, has_aux=True)(block, X)
        update(block, optimizer, grads, stats)
        return stats

    first = step(block, optimizer)
    load, bias = first["ffn"]["layer.expert_load"].value, block.ffn.layer.bias[...]
    assert bias[load.argmax()] < 0 < bias[load.argmin()]
    assert first["mixer"]["layer.max_logit"].value.min() > 0.5
    assert_same(step(block, optimizer)["mixer"]["layer.max_logit"].value, np.full(2, 0.5))
    assert_same(added_loss(first, 16), first["ffn"]["layer.aux_loss"].value)
    with pytest.raises(UserError, match=r"no ffn\.layer\.expert_load"):
        update(block, optimizer, None, {"mixer": first["mixer"]})


def test_muon_clip_takes_flax_variables_as_it_takes_arrays():
    block = Block(nnx.Rngs(0), ffn=layers.MLPConfig(hidden=8))
    optimizer = muon_clip(0.1, params.roles(block), per_head=True)
    logits = {"mixer.layer": jnp.array([400.0, 1.0])}

    @jax.jit
    def stepped(tree):
        steps, _ = optimizer.update(tree, optimizer.init(tree), tree, max_logits=logits)
        return optax.apply_updates(tree, steps)

    expected = stepped(params.arrays(block))
    nnx.update(block, stepped(nnx.state(block, nnx.Param)))
    assert_same(params.arrays(block), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: create("kda"), "KDAConfig"),
        (lambda: create(layers.LookupConfig()), "vocab_size"),
        (lambda: create(every_seam.SharingConfig()), "vocab_size"),
        (lambda: create(layers.BlockAttnResConfig()), "sublayers"),
        (lambda: create(GQA)(X[0]), r"\[batch, time, 16\].*\[8, 16\]"),
        (lambda: create(GQA)(X, PACKED[:1]), r"\[2, 8\]"),
        (lambda: create(layers.LookupConfig(), vocab_size=9)(X), "token ids"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def mesh(names, axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), names, (axis_type,) * 2)


@pytest.mark.four_devices
@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param((GQA, MOE), marks=pytest.mark.slow),
        pytest.param((KDA, LATENT), marks=pytest.mark.exhaustive),
        pytest.param((MLA, layers.MLPConfig(hidden=8)), marks=pytest.mark.exhaustive),
    ],
)
def test_a_mesh_of_the_users_own_changes_no_gradient(kinds):
    def outcome(x):
        return nnx.jit(nnx.value_and_grad(loss_of, has_aux=True))(Block(nnx.Rngs(0), *kinds), x)

    expected = outcome(X)
    with jax.set_mesh(mesh(("x", "y"))):
        assert_same(outcome(jax.device_put(X, jax.P("x", "y"))), expected)
    with jax.set_mesh(mesh(("data", "expert"), AxisType.Auto)):
        assert_same(outcome(jax.device_put(X, jax.P("data"))), expected)


@pytest.mark.exhaustive
@pytest.mark.four_devices
def test_a_layer_runs_on_our_mesh_and_in_a_shard_map_or_says_why_not():
    expected = create(GQA)(X)
    with jax.set_mesh(MeshConfig(fsdp=2, tensor=2).build()):
        layer = create(GQA)
        assert layer.layer.q[...].sharding.spec == jax.P("fsdp", "tensor")
        assert_same(layer(X), expected)
    with jax.set_mesh(mesh(("x", "y"))):
        layer, x = nnx.jit(lambda: create(GQA))(), jax.device_put(X, jax.P("x"))
        by_rows = functools.partial(jax.shard_map, lambda f, x: f(x)[0], out_specs=jax.P("x"))
        assert_same(jax.jit(by_rows(check_vma=False))(layer, x), expected[0])
        with pytest.raises(UserError, match="check_vma"):
            by_rows()(layer, x)
    with jax.set_mesh(mesh(("x", "context"))):
        with pytest.raises(UserError, match="'context'"):
            create(GQA)(X)
        with pytest.raises(UserError, match="`mesh`"):
            LanguageModel.create(every_seam.config())
