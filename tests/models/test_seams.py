"""Plugins for the embedding, the norm, the head and the loss, and the settings built into them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from kimijax import layers, params
from kimijax.config.base import merge, validate
from kimijax.config.mesh import MeshConfig
from kimijax.data import Batch
from kimijax.decode import Engine, Request
from kimijax.errors import UserError
from kimijax.layers.loss import token_losses
from kimijax.models import LanguageModel, ModelConfig, cache_size, create_layer
from kimijax.plan.counts import count_parameters, plan
from kimijax.plan.declared import count_declared
from kimijax.runs.stages import stages_of
from kimijax.sharding import on_shards
from kimijax.testing import check_mixer
from kimijax.train import RunConfig, load_run_config
from kimijax.train.step import TrainStep
from tests.models import every_seam

TOKENS, TARGETS = np.random.default_rng(0).integers(260, size=(2, 4, 12), dtype=np.int32)
SEGMENTS = np.broadcast_to(np.arange(12, dtype=np.int32) // 7, (4, 12))
WEIGHTS = np.random.default_rng(1).random((4, 12), np.float32)
PLAIN = {"vocab_size": 260, "width": 16, "layers": 1, "pattern": ["gqa"], "mlp": {"hidden": 8}}
PLAIN |= {"mixers": {"gqa": {"heads": 2, "head_dim": 4}}, "init_std": 0.5}


def plain(**changes):
    return validate(ModelConfig, merge(PLAIN, changes))


@jax.jit
@jax.value_and_grad
def objective(model):
    summed, stats = model.training_loss(model(TOKENS, SEGMENTS), TARGETS, WEIGHTS)
    return summed + stats["loss.ahead"].value


def assert_same(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * max(np.abs(other).max(), 1))


@pytest.mark.parametrize("remat", ["none", "period"])
def test_shared_values_and_depth_are_the_same_in_a_scan(remat):
    scanned = LanguageModel.create(every_seam.config(scan=True, remat=remat))
    unrolled = LanguageModel.create(every_seam.config(scan=False, remat="none"))
    assert "scan[" in str(jax.make_jaxpr(lambda: scanned(TOKENS).hidden)())
    assert_same(objective(scanned), objective(unrolled))
    stats = scanned(TOKENS).stats
    assert stats["spans.0.layers.0.mixer_norm_layer.depth"].value.tolist() == [0, 1, 2, 3]
    assert (stats["spans.0.layers.0.mixer.gap"].value > 0).tolist() == [False, True, True, True]
    assert stats["final_norm_layer.depth"].value == 4


@pytest.mark.slow
@pytest.mark.four_devices
@pytest.mark.parametrize("axes", [{"fsdp": 2, "tensor": 2}, {"context": 2, "expert": 2}])
def test_every_seam_works_on_a_mesh(axes):
    config, mesh = every_seam.config(), MeshConfig(data=1, **axes).build()
    expected = objective(LanguageModel.create(config))
    with jax.set_mesh(mesh):
        assert_same(objective(LanguageModel.create(config, mesh=mesh)), expected)


def test_every_seam_decodes_with_its_own_cache():
    model = LanguageModel.create(every_seam.config(layers=2))
    prompt = TOKENS[0].tolist()
    engine = Engine(model, max_length=32, slots=2, chunk=8)
    [found] = engine.generate([Request(prompt, max_tokens=5, temperature=0)])
    logits = model(np.array([prompt + found.tokens])).logits[0, 11:-1]
    assert found.tokens == logits.argmax(-1).tolist()
    np.testing.assert_allclose(found.logprobs, jax.nn.log_softmax(logits).max(-1), atol=1e-4)
    assert cache_size(model.config, "float32") == (2 * 16 * 4, (6 + 2 * 16) * 4)


@pytest.mark.parametrize(
    "fault",
    [
        {"mixers.seam_sharing.forgets_cache": True},
        {"mlp.has_cache": False},
        {"embedding.caches_padding": True},
    ],
)
def test_a_plugin_that_would_decode_wrongly_is_refused(fault):
    with pytest.raises(UserError, match="ignores its cache"):
        Engine(LanguageModel.create(every_seam.config(layers=1, **fault)), max_length=16)


def test_a_layer_that_reads_tokens_refuses_embeddings():
    with pytest.raises(UserError, match="reads token ids"):
        LanguageModel.create(every_seam.config(layers=1))(embeddings=np.ones((1, 2, 6), "f"))


def test_shift_stays_inside_documents():
    context, x = layers.Context(np.array([[1, 1, 1, 2, 2]]), None), jnp.arange(1, 6)[None]
    with jax.set_mesh(MeshConfig(data=1).build()):
        assert layers.shift(x, 1, context).tolist() == [[2, 3, 0, 5, 0]]
        assert layers.shift(x, -2, context).tolist() == [[0, 0, 1, 0, 0]]
        assert not layers.shift(x, 5, context).any()


def test_the_soft_cap_is_in_the_logits_and_comes_before_the_temperature():
    raw = LanguageModel.create(plain())(TOKENS).logits
    output = LanguageModel.create(plain(head={"soft_cap": 2}))(TOKENS)
    np.testing.assert_allclose(output.logits, 2 * np.tanh(raw / 2), atol=1e-5)
    expected = optax.softmax_cross_entropy_with_integer_labels(output.logits / 0.5, TARGETS)
    found = token_losses(output, TARGETS, np.full(TARGETS.shape, 0.5, "f"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_z_loss_joins_the_gradient_but_not_the_logged_loss(microbatches):
    config = validate(RunConfig, {"model": plain(loss={"z_loss": 0.1}).to_raw()})
    model = LanguageModel.create(config.model)

    def terms(weights):
        logits = params.with_arrays(model, weights)(TOKENS, SEGMENTS).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS)
        both = jnp.stack([losses, 0.1 * jax.nn.logsumexp(logits, -1) ** 2])
        both = (both * WEIGHTS).sum((1, 2)) / WEIGHTS.sum()
        return both.sum(), both

    gradients, expected = jax.jit(jax.grad(terms, has_aux=True))(params.arrays(model))
    batch = Batch(
        tokens=TOKENS, targets=TARGETS, segment_ids=SEGMENTS, weights=WEIGHTS, positions=TOKENS
    )
    batch = jax.tree.map(lambda x: x.reshape(microbatches, -1, 12), batch)
    with jax.set_mesh(MeshConfig(data=1).build()):
        step = TrainStep(config, model)
        _, metrics = step.jitted(step.initial_state(params.arrays(model)), batch, 0.0)
    assert_same([metrics.loss, metrics.stats["loss.z_loss"].value], list(expected))
    assert_same(metrics.grad_squares["head"], (gradients["head"] ** 2).sum(1))


SIZES = {"gqa": {"head_dim": 4}, "mla": {"kv_rank": 6, "content_dim": 4, "shared_dim": 2}}


@pytest.mark.parametrize("kind", SIZES)
def test_qk_norm_makes_attention_blind_to_the_size_of_queries(kind):
    mixer = {"kind": kind, "heads": 2, "qk_norm": True, **SIZES[kind]}
    config = plain(pattern=[kind], **{f"mixers.{kind}": mixer})
    model, path = LanguageModel.create(config), "spans.0.layers.0.mixer.q"
    larger = params.with_arrays(model, {path: 50 * params.arrays(model)[path]})
    np.testing.assert_allclose(larger(TOKENS).logits, model(TOKENS).logits, atol=2e-3)
    assert not any(role.clip for role in params.roles(model).values())
    assert count_parameters(config) == count_declared(config)
    check_mixer(config.mixers[kind], width=16, length=13)


def test_a_loss_counts_its_flops_at_the_runs_length(monkeypatch):
    config = every_seam.config()
    before = config.flops_per_token(12)
    monkeypatch.setattr(every_seam.AheadConfig, "flops_per_token", lambda *sizes: sizes[-1])
    assert config.flops_per_token(12) == before + 3 * 12


def test_the_new_settings_leave_the_names_of_stored_runs_alone():
    assert not plain().to_raw().keys() & {"embedding", "norm", "head", "loss"}
    assert plain().override({"head.soft_cap": 3}).to_raw()["head"]["soft_cap"] == 3


class MemoryConfig(every_seam.Free, layers.FeedForwardConfig):
    kind: str = "seam_memory"

    def build(self, width, norm_eps, init):
        return Memory(width, init)


class Memory(layers.FeedForward):
    def __init__(self, width, init):
        self.slots = init.normal((1000, width), params.Role("embedding"))

    def __call__(self, x, context):
        return x + self.slots[...][0], {}

    def idle_parameters(self):
        return 999 * 16


def test_a_table_of_memories_is_left_out_of_the_active_parameters_only_once():
    counted = plan(validate(RunConfig, {"model": plain(mlp="seam_memory").to_raw()}))
    assert counted.params_active_without_embeddings == 4 * 16 * 8 + 3 * 16 + 16


def test_a_table_that_is_not_of_tokens_needs_no_vocabulary():
    layer = create_layer(MemoryConfig(), 16, rngs=nnx.Rngs(0))
    assert [x.shape for x in params.arrays(layer).values()] == [(1000, 16)]


def test_rl_freezes_the_weights_of_a_loss_that_it_never_runs():
    config = load_run_config("post-train", {"model.loss": "seam_ahead", "model.vocab_size": 300})
    paths = params.roles(LanguageModel(config.model))
    assert [stage.frozen(paths, paths) for stage in stages_of(config)] == [set(), {"loss.project"}]


def test_a_key_that_is_left_from_the_presets_kind_is_explained():
    with pytest.raises(UserError, match="bare name seam_memory"):
        load_run_config("tiny", {"model.moe.kind": "seam_memory"})
    assert load_run_config("tiny", {"model.moe": "seam_memory"}).model.moe == MemoryConfig()


@pytest.mark.slow
@pytest.mark.four_devices
def test_on_shards_takes_a_pytree():
    state = {"fast": (np.ones((4, 2, 3), "f"), np.ones((4, 2), "f")), "unused": None}

    def local(state):
        assert [x.shape for x in state["fast"]] == [(2, 1, 3), (2, 1)]
        return state["fast"][0].sum(-1) + state["fast"][1]

    with jax.set_mesh(MeshConfig(fsdp=2, tensor=2).build()):
        found = jax.jit(lambda x: on_shards(local, (x, "batch heads"), out="batch heads"))(state)
    assert found.tolist() == [[4, 4]] * 4


@pytest.mark.parametrize("length", [1, 4, 7])
def test_a_chunked_running_sum_is_the_cumulative_sum_in_float32(length):
    def step(total, chunks):
        x, counts = chunks
        assert (x.dtype, counts.dtype) == (jnp.float32, jnp.int32)
        sums = total[:, None] + jnp.cumsum(x * counts, 1)
        return sums[:, -1], sums

    x, counts = WEIGHTS[:, :length].astype(jnp.bfloat16), TOKENS[:, :length]
    total, sums = layers.chunked(step, 4)(jnp.ones(4), x, counts)
    expected = 1 + np.cumsum(x.astype(np.float64) * counts, 1)
    np.testing.assert_allclose(sums, expected, rtol=1e-6)
    np.testing.assert_allclose(total, expected[:, -1], rtol=1e-6)
