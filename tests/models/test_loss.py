import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kimijax.models.language_model import Output
from kimijax.models.loss import summed_loss, token_losses


def from_tokens(output, targets, weights):
    return jnp.sum(weights * token_losses(output, targets))


def from_logits(output, targets, weights):
    return jnp.sum(
        weights * optax.softmax_cross_entropy_with_integer_labels(output.logits, targets)
    )


@pytest.mark.parametrize("loss", [summed_loss, from_tokens])
def test_pieces_match_the_whole(loss):
    rng = np.random.default_rng(0)
    hidden, head = (rng.standard_normal(shape, np.float32) for shape in [(3, 201, 8), (8, 31)])
    inputs = Output(hidden, head, {}), rng.integers(0, 31, (3, 201)), rng.random((3, 201))
    fast, slow = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(lambda *x, f=f: f(*x) / 7))(*inputs))
        for f in (loss, from_logits)
    )
    for found, expected in zip(fast, slow, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("loss", [summed_loss, from_tokens])
def test_all_the_logits_never_exist_at_once(loss):
    tokens, vocabulary = (4, 4096), 32_768
    output = Output(
        *(jax.ShapeDtypeStruct(s, "float32") for s in [(*tokens, 16), (16, vocabulary)]), {}
    )
    targets, weights = (jax.ShapeDtypeStruct(tokens, dtype) for dtype in ("int32", "float32"))
    compiled = jax.jit(jax.grad(loss)).lower(output, targets, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(tokens) * vocabulary / 10
