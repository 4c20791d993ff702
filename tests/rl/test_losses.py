"""Both objectives and their gradients, on cases worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimijax.rl.losses import MirrorDescent, TokenClip

# Episodes of three tokens around a tool's result, of two tokens, and one that failed.
SAMPLED = np.array([[1, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)
RATIOS = np.array([[1, 9, 1.5, 4], [0.8, 0.25, 9, 9], [9, 9, 9, 9]])
ADVANTAGES = np.array([0.5, -0.5, 7], np.float32)
OLD = np.where(SAMPLED, -3, np.nan).astype(np.float32)
NEW = (np.log(RATIOS) - 3).astype(np.float32)


def value_and_gradient(loss, new=NEW, advantages=ADVANTAGES):
    def mean(logprobs, advantages, sampled):
        log_ratios = jnp.where(sampled, logprobs - OLD, 0)
        return loss.summed(log_ratios, advantages, sampled) / loss.weights(sampled).sum()

    return jax.jit(jax.value_and_grad(mean))(new, advantages, SAMPLED)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_token_objective_masks_gradients_whatever_the_advantages_sign(sign):
    loss = TokenClip(low=0.5, high=2, tau=0.1)
    value, gradient = value_and_gradient(loss, advantages=sign * ADVANTAGES)
    a, b, c, d = map(math.log, (1.5, 4, 0.8, 0.25))
    gain = sign * (0.5 * (1 + 1.5 + 2) - 0.5 * (0.8 + 0.5))
    assert value == pytest.approx(-(gain - 0.1 * (a * a + b * b + c * c + d * d)) / 5, rel=1e-5)
    ascent = [
        [sign * 0.5, 0, sign * 0.75 - 0.2 * a, -0.2 * b],
        [sign * -0.4 - 0.2 * c, -0.2 * d, 0, 0],
        [0, 0, 0, 0],
    ]
    np.testing.assert_allclose(gradient, -np.array(ascent) / 5, rtol=1e-5)
    clipped = loss.clipped(np.where(SAMPLED, NEW - OLD, 0))
    assert np.argwhere(clipped).tolist() == [[0, 3], [1, 1]]


def test_a_ratio_that_overflows_leaves_the_gradient_finite():
    _, gradient = value_and_gradient(TokenClip(tau=0.1), OLD + 200)
    np.testing.assert_allclose(gradient, SAMPLED * 0.2 * 200 / 5, rtol=1e-5)


def test_mirror_descent_sums_over_tokens_and_averages_over_episodes():
    value, gradient = value_and_gradient(MirrorDescent(tau=0.1))
    residuals = np.array([0.5 - 0.1 * math.log(6), -0.5 - 0.1 * math.log(0.2), 0])
    assert value == pytest.approx((residuals[0] ** 2 + residuals[1] ** 2) / 2, rel=1e-5)
    # k1.5 gives the ascent direction, of which this is -2 tau times.
    np.testing.assert_allclose(gradient, -0.2 * SAMPLED * residuals[:, None] / 2, rtol=1e-5)
