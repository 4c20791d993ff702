"""Each idea passes the checks of kimijax.testing, as its author would run them."""

import pytest

from kimijax import testing
from tests.ideas import zoo

CHECKS = {
    "multi_token_prediction": lambda run: testing.check_loss(run.model.loss),
    "hyper_connections": lambda run: testing.check_residual(run.model.residual),
    "softmax_moe": lambda run: testing.check_feed_forward(run.model.moe),
    "dynamic_tanh": lambda run: (
        testing.check_norm(run.model.norm),
        testing.check_embedding(run.model.embedding),
    ),
    "normuon": lambda run: testing.check_optimizer(run.optimizer),
}
pytestmark = pytest.mark.filterwarnings("error:The ")  # such as of an axis that was left out


def check(name):
    run = zoo.run_config(name)
    if name in CHECKS:
        CHECKS[name](run)
    else:
        testing.check_mixer(run.model.mixers[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.OVERRIDES)
def test_on_one_device(name):
    check(name)


@pytest.mark.exhaustive
@pytest.mark.four_devices
@pytest.mark.parametrize("name", zoo.OVERRIDES)
def test_along_every_mesh_axis(name):
    check(name)
