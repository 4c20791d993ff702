"""Each rule of translation against JAX, in values and gradients, at sizes that were not traced."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from kimijax import sharding
from kimijax.export.translate import shipped
from kimijax.export.translate.methods import Tracing
from kimijax.export.translate.parts import Sizes
from tests.export import operations


@pytest.mark.parametrize("function", operations.GROUPS, ids=lambda function: function.__name__)
def test_pytorch_computes_what_jax_does(function, pytorch, tmp_path):
    size, constants = Sizes(), []
    inputs = size.activations("x", 6), size.context({}).positions
    with jax.set_mesh(sharding.single_device()):
        method = Tracing(nnx.Module(), constants).method(
            "forward(self, x, context)", lambda *xs: ([function(*xs)], None), inputs, size.symbols
        )
    assert not method.error, [*map(str, method.error.args)]
    shutil.copytree(shipped.FOLDER, folder := tmp_path / f"of_{function.__name__}")
    imports = [f"from .{module} import {name}" for name, module in shipped.FUNCTIONS.items()]
    lines = "import torch", "import torch.nn.functional as F", *imports, "class Layer:"
    source = "\n".join([*lines, method.source, f"CONSTANTS = [{', '.join(constants)}]"])
    (folder / "translated.py").write_text(source)

    rng = np.random.default_rng(0)
    x, n = rng.standard_normal((3, 7, 6), np.float32), rng.integers(8, size=(3, 7), dtype="i4")

    def sines(x):
        return jnp.stack([jnp.sin(y.astype("f")).sum() for y in function(x, n)])

    # One backward pass serves all, and the gradient is compared for the sum.
    values, gradient = jax.jit(lambda x: (function(x, n), jax.grad(lambda x: sines(x).sum())(x)))(x)
    found, found_gradient = pytorch("translated", folder, x, n)
    for number, (one, other) in enumerate(zip(found, values, strict=True)):
        assert np.shape(one) == np.shape(other.tolist()), number
        np.testing.assert_allclose(
            one, other.tolist(), rtol=1e-4, atol=1e-5, err_msg=f"result {number}"
        )
    np.testing.assert_allclose(found_gradient, gradient, atol=1e-4 * np.abs(gradient).max())
