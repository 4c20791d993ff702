"""Each idea trains alike on a mesh and on one device, scanned and unrolled, and in bfloat16."""

import jax
import numpy as np
import pytest

from kimijax import params
from kimijax.config.mesh import MeshConfig
from kimijax.data import Batch
from kimijax.train.step import TrainStep
from tests.ideas import zoo

TEXT = np.random.default_rng(0).integers(260, size=(1, 4, 25), dtype=np.int32)
STEPS = np.broadcast_to(np.arange(24, dtype=np.int32), (1, 4, 24))
BATCH = Batch(
    tokens=TEXT[..., :-1],
    targets=TEXT[..., 1:],
    segment_ids=(STEPS >= 7).astype(np.int32),
    positions=np.where(STEPS >= 7, STEPS - 7, STEPS),
    weights=np.ones((1, 4, 24), np.float32),
)
THRESHOLD = 2.0  # so low that QK-Clip acts


def trained(name, axes=None, **changes):
    """Return the losses of three steps, and the size of each weight's first gradient."""
    config = zoo.run_config(name, {"model": changes, "optimizer.threshold": THRESHOLD})
    mesh = MeshConfig(**{"data": 1, **(axes or {})}).build()
    with jax.set_mesh(mesh):
        step = TrainStep(config, model := zoo.model(name, mesh, **changes))
        state, history = step.initial_state(params.arrays(model)), []
        for _ in range(3):
            state, metrics = step.jitted(state, BATCH, 0.01)
            history.append(jax.device_get(metrics))
    sizes = np.concatenate([np.sqrt(x) for x in history[0].grad_squares.values()])
    return np.array([metrics.loss for metrics in history]), sizes


def check_meshes(names, *meshes):
    for name in names:
        losses, gradients = trained(name, scan=False)
        assert losses[2] < losses[0], name
        for axes in meshes:
            found = trained(name, axes, scan=True)
            np.testing.assert_allclose(found[0], losses, 1e-4, err_msg=f"{name} on {axes}")
            np.testing.assert_allclose(found[1], gradients, 1e-3, err_msg=f"{name} on {axes}")


@pytest.mark.slow
@pytest.mark.four_devices
def test_a_mesh_trains_as_one_device_does():
    check_meshes(["value_residual", "multi_token_prediction"], {"tensor": 2, "context": 2})
    check_meshes(["normuon"], {"fsdp": 2, "tensor": 2})


@pytest.mark.exhaustive
@pytest.mark.four_devices
@pytest.mark.parametrize("name", zoo.OVERRIDES)
def test_every_idea_trains_on_every_axis(name):
    check_meshes([name], {"fsdp": 2, "tensor": 2}, {"context": 2, "expert": 2})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", zoo.OVERRIDES)
def test_bfloat16_trains_nearly_as_float32_does(name):
    exact, rounded = (trained(name, scan=False, dtype=dtype)[0] for dtype in ("auto", "bfloat16"))
    assert (rounded != exact).any()
    np.testing.assert_allclose(rounded, exact, 1e-2)
