"""Each check passes what is sound, and names the fault in what is not."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import optax
import pytest

from kimijax import layers, params, sharding, testing
from kimijax.config.optimizer import MuonClipConfig
from kimijax.testing.models import small_model


class Unlisted:
    """Stands in for a config, so that no faulty kind is registered."""

    lr = 1e-3

    def __init__(self, build):
        self.build = build


def mixer_of(function):
    class Gated(layers.Mixer):
        def __init__(self, width, norm_eps, init):
            self.gate = params.parameter((width,), params.Role("gain"), params.zeros)

        def __call__(self, x, context, cache=None):
            return self.gate[...] * function(x, context), cache, {}

    return Unlisted(Gated)


def residual_of(write):
    class Stream(layers.Residual):
        def start(self, x):
            return x

        def read(self, carry, index):
            return carry, {}

        def write(self, carry, y, index):
            return write(carry, y, index)

    return Unlisted(lambda *_: Stream())


def optimizer_of(update):
    return Unlisted(
        lambda lr, *_: optax.stateless_with_tree_map(lambda grad, weight: update(grad, lr))
    )


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, _: x[:, 1:], "turns shape"),
        (lambda x, _: jnp.sqrt(x * 0), "not finite"),
        (lambda x, _: jnp.roll(x, -1, 1), "sees later tokens"),
        (lambda x, _: jnp.cumsum(x, 1), "one packed document"),
    ],
)
def test_a_mixers_fault_is_found_behind_a_gate_that_starts_at_zero(function, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_mixer(mixer_of(function))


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
        testing.check_mixer(Unlisted(lambda *_: Delayed()))


def test_a_feed_forward_may_not_pool_over_time():
    class Centred(layers.FeedForward):
        def __call__(self, x, context):
            return x - x.mean(1, keepdims=True), {}

    testing.check_feed_forward(layers.MLPConfig(hidden=8))
    with pytest.raises(AssertionError, match="feed-forward sees later tokens"):
        testing.check_feed_forward(Unlisted(lambda *_: Centred()))


def test_attention_residuals_keep_the_contract():
    testing.check_residual(layers.BlockAttnResConfig(block_size=3))


@pytest.mark.parametrize(
    ("write", "fault"),
    [
        (lambda x, y, index: x + y if index % 2 else x, "fails in a scan"),
        (lambda x, y, index: x + y * isinstance(index, int), "changes inside a scan"),
    ],
)
def test_a_residual_scheme_has_to_work_with_a_traced_index(write, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_residual(residual_of(write))


@pytest.mark.parametrize(
    ("update", "fault"),
    [
        (lambda grad, lr: -float(lr) * grad, "fails in a step"),
        (lambda grad, lr: -lr * grad.mean(), "not shaped like"),
        (lambda grad, lr: -lr * grad / jnp.abs(grad), "not finite"),
        (lambda grad, lr: -1e-3 * grad, "rate of 0"),
        (lambda grad, lr: lr * grad, "downhill"),
    ],
)
def test_an_optimizers_fault_is_named(update, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_optimizer(optimizer_of(update))


def test_muon_clip_keeps_the_contract():
    testing.check_optimizer(MuonClipConfig())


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

    with pytest.raises(AssertionError, match=r"changes with mesh\.context=2"):
        testing.check_mixer(mixer_of(sum_within_a_piece))
    with (
        pytest.warns(UserWarning, match=r"not checked with mesh\.tensor=2"),
        pytest.raises(AssertionError, match=r"changes with mesh\.expert=2"),
    ):
        testing.check_mixer(mixer_of(no_gradient_across_experts))
    with pytest.raises(AssertionError, match=r"changes with mesh\.fsdp=2"):
        testing.check_optimizer(optimizer_of(lambda g, lr: -lr * g / sharding.shard_count("embed")))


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
