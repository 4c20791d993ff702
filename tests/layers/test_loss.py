import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kimijax.layers.head import Output
from kimijax.layers.loss import summed_loss, token_losses


def from_tokens(output, targets, weights):
    return jnp.sum(weights * token_losses(output, targets))


def from_logits(output, targets, weights):
    return jnp.sum(
        weights * optax.softmax_cross_entropy_with_integer_labels(output.logits, targets)
    )


@pytest.mark.parametrize("largest", [30.0, 41.0, 43.0, 87.0, 89.0, 1e4, -30.0])
def test_a_loss_of_any_size_and_its_gradient_are_exact(largest):
    """One token's loss is about `largest`, or 0 if that is negative. The other's is log 3."""
    hidden, head = np.float32([[[1, 0], [0, 0]]]), np.float32([[0, largest, -40], [1, 2, 6]])
    output, targets = Output(hidden, head, {}), np.zeros((1, 2), int)
    loss, gradient = jax.value_and_grad(summed_loss)(output, targets, np.ones((1, 2), "f"))
    logits = np.float64(hidden[0] @ head)
    losses = np.logaddexp.reduce(logits, -1, keepdims=True)
    d_logits = np.exp(logits - losses)
    d_logits[:, 0] = -d_logits[:, 1:].sum(-1)
    np.testing.assert_allclose(loss, losses.sum(), rtol=1e-6)
    np.testing.assert_allclose(gradient.hidden[0], d_logits @ head.T, rtol=1e-5)
    np.testing.assert_allclose(gradient.head, hidden[0].T @ d_logits, rtol=1e-5, atol=1e-30)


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
