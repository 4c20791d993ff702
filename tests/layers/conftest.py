import jax
import pytest

from kimijax import sharding
from kimijax.models import materialize
from kimijax.params import Init


@pytest.fixture
def build():
    """Makes a config's module, with the one-device mesh current for the whole test."""
    mesh = sharding.single_device()

    def make(config, width=16, seed=0):
        return materialize.initialize(config.build(width, 1e-5, Init(width**-0.5)), seed, mesh)

    with jax.set_mesh(mesh):
        yield make
