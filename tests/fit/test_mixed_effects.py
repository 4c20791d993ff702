"""The mixed model against its textbook forms."""

import numpy as np
import pytest
from scipy import stats

from kimijax.fit.comparison import mixed_effects
from kimijax.fit.comparison.curves import FreeFloor, PinnedFloor
from kimijax.fit.comparison.mixed_effects import (
    EffectDesign,
    MixedModel,
    RandomEffect,
    VarianceComponents,
)

OWN, PAIR = RandomEffect("own", lambda row: row), RandomEffect("pair", lambda row: row // 2)


def paired(pairs, variances):
    rng = np.random.default_rng(0)
    design = np.tile([[1.0, 0.0], [1.0, 1.0]], (pairs, 1))
    targets = rng.normal(size=2 * pairs) + np.repeat(10 * rng.normal(size=pairs), 2)
    given = VarianceComponents(
        EffectDesign(range(2 * pairs), [OWN, PAIR], np.ones(2 * pairs)),
        np.array(variances),
        np.eye(2),
    )
    return MixedModel(design, targets, np.zeros(2), given)


def restricted_likelihood(model, variances):
    pairs = len(model.targets) // 2
    covariance = np.kron(np.eye(pairs), variances[0] * np.eye(2) + variances[1])
    contrasts = np.linalg.svd(model.design)[0][:, 2:]
    density = stats.multivariate_normal(cov=contrasts.T @ covariance @ contrasts)
    return density.logpdf(model.targets @ contrasts)


@pytest.mark.parametrize("pairs", [6, 90])
def test_score_is_the_gradient_of_the_restricted_likelihood(pairs):
    variances = np.array([0.7, 30.0])
    model = paired(pairs, variances)
    up, down = (
        np.array([restricted_likelihood(model, variances * np.exp(step)) for step in steps])
        for steps in (1e-5 * np.eye(2), -1e-5 * np.eye(2))
    )
    assert model.score()[0] == pytest.approx((up - down) / 2e-5, rel=1e-5)


def test_a_large_table_gets_what_the_dense_matrices_give(monkeypatch):
    fast = paired(400, [1.0, 1.0])
    monkeypatch.setattr(mixed_effects, "_SPARSE_ABOVE_ROWS", 1000)
    slow = paired(400, [1.0, 1.0])
    assert fast.components.z.is_large and not slow.components.z.is_large
    assert fast.project(fast.targets) == pytest.approx(slow.project(slow.targets))
    # Its probes are random, but their error is small beside that of the variances themselves.
    found, wanted = (each.fit_reml().components for each in (fast, slow))
    errors = np.sqrt(wanted.log_covariance.diagonal())
    assert np.all(np.abs(np.log(found.variances / wanted.variances)) < errors / 2)
    assert np.sqrt(found.log_covariance.diagonal()) == pytest.approx(errors, rel=0.1)


def test_large_pair_offsets_give_the_paired_t_test():
    model = paired(90, [1.0, 1.0]).fit_reml()
    effect = (model.targets @ model.influence)[1]
    estimate = model.estimate(effect, np.array([0.0, 1.0]))
    test = stats.ttest_rel(model.targets[1::2], model.targets[::2])
    low, high = test.confidence_interval()
    assert estimate.value == pytest.approx((low + high) / 2)
    # The priors weigh about as much as one of the 90 pairs.
    assert estimate.interval().high - estimate.value == pytest.approx((high - low) / 2, rel=1 / 90)
    assert estimate.dof == pytest.approx(test.df, abs=1)


@pytest.mark.parametrize(
    ("curve", "parameters"),
    [(FreeFloor(), [3, 0.2, exponent]) for exponent in (-0.3, 0.0, 0.4)]
    + [(PinnedFloor(1.5), [0.4, 0.1])],
)
def test_curve_derivatives(curve, parameters):
    parameters, compute, step = np.array(parameters), np.linspace(-3, 3, 7), 1e-6
    values = curve.at(parameters, compute)
    nudged = [curve.at(parameters + step * unit, compute).loss for unit in np.eye(len(parameters))]
    assert pytest.approx((nudged - values.loss) / step, abs=1e-4) == values.by_parameter.T
    further = curve.at(parameters, compute + step).loss
    assert values.by_compute == pytest.approx((further - values.loss) / step, abs=1e-4)
