"""Each check passes what is sound, and names the fault in what is not."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kimijax import layers, optim, params, sharding, testing
from kimijax.config.optimizer import CosineConfig, MuonClipConfig, WSDConfig
from kimijax.errors import UserError
from kimijax.layers import Stat, shift, summed_loss
from kimijax.testing.models import small_model
from tests.models import every_seam

# A warning that no test expects is a false alarm.
pytestmark = pytest.mark.filterwarnings("error:The ", "ignore:The mixer has no init_cache")


def unlisted(family, build, **methods):
    """A config whose kind is not registered."""
    members = {"build": lambda _, *sizes: build(*sizes), "flops_per_token": lambda *_: 0}
    return type(family)("Unlisted", (family,), members | methods)(kind="unlisted")


def mixer_of(function, stats=lambda x: {}):
    class Gated(layers.Mixer):
        def __init__(self, width, norm_eps, init):
            self.gate = params.parameter((width,), params.Role("gain"), params.zeros)

        def __call__(self, x, context, cache=None):
            return self.gate[...] * function(x, context), cache, stats(x)

    return unlisted(layers.MixerConfig, Gated)


def layer_of(base, family, call, **methods):
    members = {"__call__": lambda _, *inputs: call(*inputs)} | methods
    return unlisted(family, lambda *_: type(base)("Layer", (base,), members)())


feed_forward_of = functools.partial(layer_of, layers.FeedForward, layers.FeedForwardConfig)
embedding_of = functools.partial(layer_of, layers.Embedding, layers.EmbeddingConfig)
norm_of = functools.partial(layer_of, layers.Norm, layers.NormConfig)
head_of = functools.partial(layer_of, layers.Head, layers.HeadConfig)
loss_of = functools.partial(layer_of, layers.Loss, layers.LossConfig)


def sharing(value):
    def function(x, context):
        context.shared["value"] = value(x)
        return x

    return function


def reading_tokens(move):
    return lambda x, context: x * move(context.tokens)[..., None]


def leaking_once_shared(x, context):
    return jnp.roll(x, -1, 1) if "value" in context.shared else sharing(jnp.sin)(x, context)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, _: x[:, 1:], "turns shape"),
        (lambda x, _: jnp.sqrt(x * 0), "not finite"),
        (lambda x, _: jnp.roll(x, -1, 1), "sees later tokens"),
        (lambda x, _: x - x.mean(0), "one sequence of the batch"),
        (lambda x, _: jnp.cumsum(x, 1), "one packed document"),
        (reading_tokens(lambda ids: jnp.roll(ids, -1, 1)), "sees later tokens"),
        (reading_tokens(lambda ids: jnp.cumsum(ids, 1)), "one packed document"),
        (lambda x, c: x if c.depth else -x, "context.depth. Choose with jnp.where"),
        (lambda x, c: jnp.where(c.depth == 2, jnp.roll(x, -1, 1), x), "sees later tokens"),
        (sharing(lambda x: jnp.roll(x, -1, 1)), "later tokens.* in shared.value"),
        (sharing(lambda x: jnp.cumsum(x, 1)), "packed document.* in shared.value"),
        (sharing(lambda x: "text"), "a scan carries only arrays"),
        (leaking_once_shared, "sees later tokens"),
        (lambda x, c: x + c.shared["of_another_kind"], "with check_model"),
        (lambda x, _: jax.lax.mul(x, jnp.ones(x.shape)), "fails in bfloat16"),
        (lambda x, _: x / (x + 500 - 500), "not finite in bfloat16"),
        (lambda x, _: x + 5000 - 5000, "loses its precision"),
    ],
)
def test_a_mixers_fault_is_found_behind_a_gate_that_starts_at_zero(function, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_mixer(mixer_of(function))


@pytest.mark.parametrize(
    ("stats", "fault"),
    [
        (lambda x: None, "as a dict"),
        (lambda x: {"size": x.sum()}, "without a reduction"),
        (lambda x: {"size": Stat(x.sum() / 0, "mean")}, "not finite"),
        (lambda x: {"size": Stat(x.sum(-1), "mean")}, "follows the batch's"),
        (lambda x: {"term": Stat(jnp.mean(x**2), "loss")}, "no sum over tokens"),
        (lambda x: {"aux_loss": Stat(jnp.sqrt(0 * x).mean(), "mean")}, "not finite"),
    ],
)
def test_stats_must_be_well_formed(stats, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_mixer(mixer_of(lambda x, _: x, stats))


def test_sound_stats_pass_and_a_shared_value_without_tokens_is_pointed_out():
    def stats(x):
        sums = {"term": Stat(jnp.sum(x**2), "loss"), "by_channel": Stat(x.sum((0, 1)), "sum")}
        return sums | {"detail": Stat(x, "none")}

    with pytest.warns(UserWarning, match="no entry for each token"):
        testing.check_mixer(mixer_of(sharing(jnp.mean), stats), width=8, length=9)


def test_a_layer_that_reads_its_depth_is_run_in_a_real_stack():
    def varying(x, context):
        count = len(context.shared)
        context.shared[f"value_{count}"] = x
        return x, {"size": Stat(jnp.ones(1 + count), "mean")}

    with pytest.raises(AssertionError, match="feed-forward fails in a stack"):
        testing.check_feed_forward(feed_forward_of(varying), width=8, length=9)


@pytest.mark.parametrize("heeds_padding", [True, False])
def test_a_cache_must_give_what_the_whole_pass_gives(heeds_padding):
    class Delayed(layers.Mixer):
        """Adds the document's first token, and the one before this."""

        def __call__(self, x, context, cache=None):
            index = jnp.arange(x.shape[1])
            if cache is None:
                before = jnp.roll(x, 1, 1)
                first = jnp.take_along_axis(x, (index - context.positions)[..., None], 1)
            else:
                joined, tail = layers.carry_over(cache[0], x, context)
                history = cache[1].extended(x[:, :, None], context)
                before, first = joined[:, :-1], history.read(context)[:, 0, :1]
                cache = [tail if heeds_padding else x[:, -1:], history]
            return first + jnp.where(context.positions[..., None] > 0, before, 0), cache, {}

        def init_cache(self, rows, length, dtype):
            return [jnp.zeros((rows, 1, 32)), layers.History.empty(rows, length, 1, 32, dtype)]

    fault = pytest.raises(AssertionError, match="decodes differently")
    with contextlib.nullcontext() if heeds_padding else fault:
        testing.check_mixer(unlisted(layers.MixerConfig, lambda *_: Delayed()))


TOKEN_WISE = pytest.mark.parametrize(
    ("check", "config_of"),
    [(testing.check_feed_forward, feed_forward_of), (testing.check_embedding, embedding_of)],
)


@TOKEN_WISE
def test_a_token_wise_layer_may_look_back_but_then_needs_a_cache_to_decode(check, config_of):
    with pytest.raises(AssertionError, match="sees later tokens"):
        check(config_of(lambda x, _: (x - x.mean(1, keepdims=True), {})))
    with pytest.warns(UserWarning, match="can train but not decode"):
        check(config_of(lambda x, context: (x + shift(x, -1, context), {})))
    ignoring = config_of(
        lambda x, context, cache: (x + shift(x, -1, context), cache, {}),
        init_cache=lambda _, rows, length, dtype: jnp.zeros((rows, 1), dtype),
    )
    with pytest.raises(AssertionError, match="decodes differently"):
        check(ignoring)


def test_decoding_must_work_in_bfloat16():
    config = feed_forward_of(
        lambda x, _, cache: (x if cache is None else jax.lax.add(x, cache), cache, {}),
        init_cache=lambda _, rows, length, dtype: jnp.zeros((rows, 1, 32)),
    )
    with pytest.raises(AssertionError, match="fails to decode in bfloat16"):
        testing.check_feed_forward(config)


def test_an_embedding_must_turn_its_rows_into_the_width():
    unchanged = embedding_of(lambda x, _: (x, {})).build
    with pytest.raises(AssertionError, match=r"turns shape \(2, 37, 6\)"):
        testing.check_embedding(
            unlisted(layers.EmbeddingConfig, unchanged, table_width=lambda *_: 6)
        )


@pytest.mark.parametrize(
    ("check", "config", "fault"),
    [
        (testing.check_norm, norm_of(lambda x, g, c: (x - shift(x, -1, c), {})), "each alone"),
        (testing.check_norm, norm_of(lambda x, g, c: (x - x.mean(0), {})), "of the batch"),
        (testing.check_norm, norm_of(lambda x, g, c: g * x), "must return a tuple"),
        (testing.check_head, head_of(lambda x, w: jnp.cumsum(x, 1) @ w), "each alone"),
        (testing.check_head, head_of(lambda x, w: x @ w[:, 1:]), "turns shape"),
        (testing.check_head, head_of(lambda x, w: jnp.log(x @ w)), "not finite"),
    ],
)
def test_a_fault_in_a_norm_or_a_head_is_named(check, config, fault):
    with pytest.raises((AssertionError, UserError), match=fault):
        check(config)


def with_term(term):
    def call(output, targets, weights, table):
        further = Stat(term(output, targets, weights), "loss")
        return summed_loss(output, targets, weights), {"term": further}

    return loss_of(call)


def squares(output):
    return jnp.sum(output.hidden.astype(jnp.float32) ** 2, -1)


def ahead(x):
    return jnp.roll(x, -1, 1)


@pytest.mark.parametrize(
    ("term", "fault"),
    [
        (lambda o, t, w: summed_loss(o, t, w) / w.sum(), "microbatches would not add up"),
        (lambda o, t, w: (w * squares(o)).mean(1).sum(), "length of the sequence"),
        (lambda o, t, w: squares(o).sum(), "counts tokens of weight 0 in 'term'"),
        (lambda o, t, w: summed_loss(o, t, w) / w.sum() * w.sum(), "when all weights are 0"),
        (lambda o, t, w: summed_loss(o, ahead(t), ahead(w)), "across packed documents"),
        (lambda o, t, w: summed_loss(o, shift(t, 1, o.context), w), "targets of weight 0"),
        (lambda o, t, w: summed_loss(o, shift(t, -1, o.context), w), "targets of weight 0"),
        (lambda o, t, w: jnp.sum(w * jnp.sqrt(0 * squares(o))), "gradients that are not finite"),
        (lambda o, t, w: jax.lax.mul(w, o.hidden[..., 0]).sum(), "fails in bfloat16"),
        (lambda o, t, w: jnp.sum(w * (o.hidden[..., 0] ** 2 + 5000 - 5000)), "its precision"),
        (lambda o, t, w: o.context.shared["of_another_kind"], "with check_model"),
    ],
)
def test_a_fault_in_a_term_of_the_loss_is_named(term, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_loss(with_term(term), width=8)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda o, t, w, _: (w * squares(o)).sum(), "must return a tuple"),
        (lambda o, t, w, _: (w * squares(o), {}), "one number"),
        (lambda o, t, w, _: (w.sum(), {"size": Stat(w, "mean")}), "follows the batch's"),
    ],
)
def test_a_loss_must_return_a_number_and_stats(call, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_loss(loss_of(call), width=8)


def test_a_loss_may_read_a_prompt_but_should_not_bypass_the_head():
    def call(output, targets, weights, table):
        logits = (output.hidden + layers.lookup(table, targets)) @ output.head
        targets, weights = (shift(x, 1, output.context) for x in (targets, weights))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return jnp.sum(weights * losses), {}

    with pytest.warns(UserWarning, match="bypasses the model's head"):
        testing.check_loss(loss_of(call), width=8)


@pytest.mark.parametrize(
    ("check", "config"),
    [
        (testing.check_feed_forward, layers.MLPConfig(hidden=8)),
        pytest.param(
            testing.check_residual, layers.BlockAttnResConfig(block_size=3), marks=pytest.mark.slow
        ),
        (testing.check_embedding, layers.LookupConfig()),
        (testing.check_embedding, every_seam.SmearConfig()),
        (testing.check_norm, layers.RMSNormConfig()),
        (testing.check_head, layers.LinearHeadConfig()),
        (testing.check_loss, layers.CrossEntropyConfig(z_loss=0.1)),
        (testing.check_optimizer, MuonClipConfig()),
        (testing.check_schedule, CosineConfig()),
        (testing.check_schedule, WSDConfig(cooldown=0, warmup_steps=0)),
    ],
)
def test_what_is_sound_passes(check, config):
    check(config)


@pytest.mark.exhaustive
def test_a_model_of_kinds_that_need_each_other_passes():
    testing.check_model(every_seam.config(layers=3, vocab_size=None), length=13)


def model_with(feed_forward, **parts):
    """Its embedding shares the mean of each whole sequence."""
    embedding = embedding_of(lambda x, c: (sharing(lambda x: x.mean(1, keepdims=True))(x, c), {}))
    config = small_model(feed_forward_of(feed_forward), width=8)
    mixers = {"gqa": mixer_of(lambda x, _: x)}
    return config.model_copy(update={"embedding": embedding, "mixers": mixers, **parts})


def test_a_whole_models_faults_are_named():
    with pytest.raises(AssertionError, match="model sees later tokens"):
        testing.check_model(model_with(lambda x, c: (x + c.shared["value"], {})), length=9)
    calls = itertools.count()
    with pytest.raises(AssertionError, match="model changes inside a scan"):
        testing.check_model(model_with(lambda x, _: (x * next(calls), {})), length=9)
    with pytest.raises(UserError, match="takes a ModelConfig"):
        testing.check_model(layers.GQAConfig())


@pytest.mark.slow
def test_a_whole_models_loss_and_decoding_are_checked():
    unweighted = with_term(lambda output, *_: output.context.tokens.sum() * 1.0)
    with pytest.raises(AssertionError, match="weight 0"):
        testing.check_model(model_with(lambda x, _: (x, {}), loss=unweighted), length=9)
    with pytest.warns(UserWarning, match="Gated has no init_cache"):
        testing.check_model(model_with(lambda x, _: (x, {})), length=9)
    looking_back = feed_forward_of(lambda x, context: (shift(x, -1, context), {}))
    with pytest.raises(AssertionError, match="model decodes differently"):
        testing.check_model(small_model(looking_back, 8).model_copy(update={"layers": 1}), 9)


def residual_of(**methods):
    plain = {
        "start": lambda _, x: x,
        "read": lambda _, carry, index: (carry, {}),
        "write": lambda _, carry, y, index: carry + y,
    }
    return layer_of(layers.Residual, layers.ResidualConfig, None, **plain | methods)


@pytest.mark.parametrize(
    ("methods", "fault"),
    [
        ({"write": lambda _, x, y, index: x + y if index % 2 else x}, "fails in a scan"),
        ({"write": lambda _, x, y, i: x + y * isinstance(i, int)}, "changes inside a scan"),
        ({"write": lambda _, x, y, index: x + y * jnp.ones(1)}, "fails in bfloat16"),
        ({"read": lambda _, x, index: (x, {"size": 1.0})}, "without a reduction"),
        ({"pre_norm": lambda _, x, *rest: (x, x, {})}, "not the RMSNorm of what `read` gives"),
    ],
)
def test_a_residual_connections_fault_is_named(methods, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_residual(residual_of(**methods), width=8)


def test_a_residual_connection_should_not_widen_bfloat16():
    with pytest.warns(UserWarning, match="compute in float32"):
        testing.check_residual(residual_of(start=lambda _, x: x.astype(jnp.float32)), width=8)


def optimizer_of(update):
    def build(lr, roles, dtype):
        return optax.stateless_with_tree_map(lambda grad, weight: update(grad, lr, dtype))

    return unlisted(optim.OptimizerConfig, build)


@pytest.mark.parametrize(
    ("update", "fault"),
    [
        (lambda grad, lr, _: -float(lr) * grad, "fails in a step"),
        (lambda grad, lr, _: -lr * grad.mean(), "not shaped like"),
        (lambda grad, lr, _: -lr * grad / jnp.abs(grad), "not finite"),
        (lambda grad, lr, _: -1e-3 * grad, "rate of 0"),
        (lambda grad, lr, _: lr * grad, "downhill"),
        (lambda g, lr, dtype: -lr * jax.lax.add(g, g.astype(dtype)), "model in bfloat16"),
    ],
)
def test_an_optimizers_fault_is_named(update, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_optimizer(optimizer_of(update))


CALLS = itertools.count(1)


@pytest.mark.parametrize(
    ("remaining", "fault"),
    [
        (lambda c, step, steps: 1 - step / (steps - 1), "fails in a run of 1 steps"),
        (lambda c, step, steps: 1 - step / 500, "from 0 to 1"),
        (lambda c, step, steps: np.nan, "from 0 to 1"),
        (lambda c, step, steps: 1 / next(CALLS), "earlier calls"),
        (lambda c, step, steps: 0.0, "always 0"),
        (lambda c, step, steps: step / steps, "cools_down"),
    ],
)
def test_a_schedules_fault_is_named(remaining, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_schedule(unlisted(optim.ScheduleConfig, None, remaining=remaining))


@pytest.mark.slow
@pytest.mark.four_devices
def test_every_mesh_axis_is_checked():
    def sum_within_a_piece(x, context):
        def local(x, documents):
            return jnp.tril(documents[:, :, None] == documents[:, None]).astype(x.dtype) @ x

        inputs = (x, "batch time _"), (context.segment_ids, "batch time")
        return sharding.on_shards(local, *inputs, out="batch time _")

    def no_gradient_across_experts(x, _):
        sharding.check_divisible("heads", [1], "heads")
        return jax.lax.stop_gradient(x) if sharding.shard_count("experts") > 1 else x

    def one_devices_sum(x):
        return sharding.on_shards(jnp.sum, (x**2, "batch time _"), out="")

    with pytest.raises(AssertionError, match=r"changes with mesh\.context=2"):
        testing.check_mixer(mixer_of(sum_within_a_piece))
    with (
        pytest.warns(UserWarning, match=r"not checked with mesh\.tensor=2"),
        pytest.raises(AssertionError, match=r"changes with mesh\.expert=2"),
    ):
        testing.check_mixer(mixer_of(no_gradient_across_experts))
    with pytest.raises(AssertionError, match=r"mesh\.fsdp=2.* in stats\.size"):
        testing.check_mixer(
            mixer_of(lambda x, _: x, lambda x: {"size": Stat(one_devices_sum(x), "sum")})
        )
    with pytest.raises(AssertionError, match="channels that are split"):
        testing.check_mixer(mixer_of(lambda x, _: sharding.place(x, "batch time hidden")))
    with pytest.raises(AssertionError, match=r"loss changes with mesh\.fsdp=2"):
        testing.check_loss(with_term(lambda o, t, w: one_devices_sum(w[..., None])), width=8)
    with pytest.raises(AssertionError, match=r"changes with mesh\.fsdp=2"):
        testing.check_optimizer(
            optimizer_of(lambda g, lr, _: -lr * g / sharding.shard_count("embed"))
        )


@pytest.mark.parametrize(
    ("part", "path"),
    [
        (layers.KDAConfig(heads=2), "mixers.kda"),
        (layers.RoPEConfig(theta=7), "mixers.gqa.rope"),
        (layers.MoEConfig(hidden=4, experts=2, top_k=1), "mlp"),
        (layers.FullAttnResConfig(), "residual"),
        (layers.LinearHeadConfig(soft_cap=3), "head"),
        (layers.CrossEntropyConfig(z_loss=1), "loss"),
    ],
)
def test_a_small_model_has_the_part_in_its_place(part, path):
    raw = small_model(part).override({}).to_raw()
    assert functools.reduce(dict.get, path.split("."), raw) == part.to_raw()
