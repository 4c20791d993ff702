import jax
import numpy as np
import pytest

import pallas_kernels
from kimijax import params, sharding
from kimijax.data import Batch
from kimijax.models import LanguageModel
from kimijax.train import load_run_config
from kimijax.train.feed import to_devices
from kimijax.train.step import Stepper
from pallas_kernels import targets
from tests.kernels import suite

EVERY_OP = {
    "model": {"vocab_size": 20, "width": 32, "layers": 2, "pattern": ["kda", "mla"]},
    "model.mixers.kda.heads": 1,
    "model.remat": "layer",
    "optimizer.threshold": 0.05,  # so that the largest logits steer the weights
}


@pytest.mark.slow
def test_a_model_trains_on_the_tpu_kernels_as_on_xla():
    config = load_run_config("tiny", EVERY_OP)
    tokens = np.random.default_rng(0).integers(0, 20, (2, 81), np.int32)
    documents = np.int32(np.arange(80) >= np.array([[30], [70]]))
    positions = np.int32(np.arange(80) - documents * np.array([[30], [70]]))
    batch = Batch(tokens[:, :-1], tokens[:, 1:], documents, positions, np.ones((2, 80), "f"))

    def train(kernels):
        state, losses = stepper.start(jax.tree.map(np.array, params.arrays(model))), []
        arguments = to_devices(batch, 1), np.float32(0.01)
        text = str(stepper.step.trace(state, *arguments).jaxpr)
        assert [op for op in pallas_kernels.backends.OPS if f"{op}_forward" in text] == kernels
        for _ in range(4):
            state, report = stepper.step(state, *arguments)
            losses.append(report.loss)
        return jax.device_get((losses, report.grad_squares))

    with jax.set_mesh(sharding.single_device()):
        model = LanguageModel.create(config.model)
        stepper = Stepper(config, model)
        expected_losses, expected_squares = train([])
        with pallas_kernels.use("tpu", interpret=True):
            losses, squares = train(["kda", "attention", "grouped_matmul"])
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    for name, expected in expected_squares.items():
        np.testing.assert_allclose(squares[name], expected, rtol=1e-2, atol=1e-12, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["v6e-1", "h100-1"])
def test_on_one_device_a_model_takes_every_kernel(hardware):
    """With one device the layers use no shard_map, so the kernels meet the explicit mesh."""
    suite.require_backend(targets.chip(hardware).platform)
    suite.require_compiler(hardware)
    config = load_run_config("tiny", EVERY_OP)
    mesh = jax.make_mesh((1,), ("data",), devices=targets.devices(hardware))
    with jax.set_mesh(sharding.single_device()):
        model = LanguageModel.outline(config.model)
    whole = jax.NamedSharding(mesh, jax.P())
    weights, tokens = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole),
        (params.arrays(model), np.zeros((2, 80), np.int32)),
    )

    def loss(weights, tokens):
        return params.with_arrays(model, weights)(tokens, tokens).logits.sum()

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(jax.grad(loss)).lower(weights, tokens).as_text()
    assert all(f"{op}_forward" in text for op in pallas_kernels.backends.OPS)
