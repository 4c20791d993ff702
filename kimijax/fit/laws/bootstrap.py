"""The resamples from which a law's standard errors and intervals are bootstrapped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from kimijax.fit.comparison import mixed_effects
from kimijax.fit.comparison.mixed_effects import MixedModel, VarianceComponents, number_groups
from kimijax.fit.grouping import Row
from kimijax.fit.intervals import CONFIDENCE, Estimate, Vector
from kimijax.fit.laws.form import Sizes
from kimijax.fit.laws.solver import Rows
from kimijax.fit.observations import grouped, levels

Jacobian = Float[np.ndarray, "rows parameters"]

_RESAMPLES = 500
_ENOUGH_TRUNKS = 30
_MOST_ROWS = 300
_MOST_POINTS, _MOST_BRANCHES, _MOST_SEEDS = 48, 6, 3


class Resamples(NamedTuple):
    """The resampled residuals in log loss, and the weights, of the rows at `indices`.

    `scatter` is the distance from the true law, in log loss, that 95% of runs stay within.
    """

    indices: Int[np.ndarray, " rows"]
    residuals: Rows
    weights: Rows
    method: str
    scatter: float


def resample(rows: Sequence[Row], residuals: Vector, jacobian: Jacobian) -> Resamples:
    """Use a cluster bootstrap over trunks if they are many and independent, else a parametric one.

    Drawing rows from a short ladder mostly gives tables with too few distinct rungs to fit. A large
    table is binned first, which bounds the cost. `residuals` and `jacobian` are of the log loss.
    """
    rng = np.random.default_rng(0)
    scatter = float(np.quantile(np.abs(residuals), CONFIDENCE))
    if len(rows) > _MOST_ROWS:
        bins = _pool(rows)
        middles = np.array([members[len(members) // 2] for members in bins.values()])
        medians = np.array([np.median(residuals[members]) for members in bins.values()])
        pooled = [
            Row(replace(rows[middle].result, arm="", seed=seed, trunk=None), size, branch)
            for middle, (size, branch, seed) in zip(middles.tolist(), bins, strict=True)
        ]
        draws, _ = _parametric(pooled, medians, jacobian[middles], rng)
        return Resamples(middles, draws, np.ones((1, len(bins))), "pooled noise", scatter)

    every = np.arange(len(rows))
    trunks = np.array(number_groups([row.result.trunk or id(row) for row in rows]))
    total = trunks.max() + 1
    if total >= _ENOUGH_TRUNKS and len({row.result.seed for row in rows}) == 1:
        weights = rng.multinomial(total, np.full(total, 1 / total), _RESAMPLES)[:, trunks]
        method = "runs" if total == len(rows) else "trunks"
        return Resamples(every, residuals[None], weights, method, scatter)

    draws, scatter = _parametric(rows, residuals, jacobian, rng)
    return Resamples(every, draws, np.ones((1, len(rows))), "noise", scatter)


def _parametric(
    rows: Sequence[Row], residuals: Vector, jacobian: Jacobian, rng: np.random.Generator
) -> tuple[Rows, float]:
    """Return draws from the random effects fitted to these rows, and one row's 95% margin."""
    effects = mixed_effects.identifiable(rows, mixed_effects.WITHIN_ARM)
    z = mixed_effects.EffectDesign(rows, effects, np.ones(len(rows)))
    # The law is linear only near its optimum, so a prior keeps the parameters within about 1 of it.
    ridge = np.ones(jacobian.shape[1])
    mixed = MixedModel(jacobian, residuals, ridge, VarianceComponents.guess(z, 1e-3))
    components = mixed.fit_reml().components
    root = np.linalg.cholesky(z.covariance(components.variances))
    # The variances are themselves uncertain, which turns the normal draws into Student's t.
    own = components.estimate(0.0, components.variances.sum(), components.variances)
    dof = min(own.dof, max(len(rows) - len(ridge), 1))
    stretch = np.sqrt(dof / rng.chisquare(dof, (_RESAMPLES, 1)))
    draws = np.clip(stretch * (rng.normal(size=(_RESAMPLES, len(rows))) @ root.T), -1, 1)
    return draws, Estimate(0.0, own.error, dof).interval().high


def _pool(rows: Sequence[Row]) -> dict[tuple[int, int, int], list[int]]:
    """Group the rows' indices into bins of neighbouring sizes, token budgets, and seeds."""
    sizes = Sizes([row.result for row in rows])
    size, branch = np.array([(row.size, row.branch) for row in rows]).T
    scale, budget = sizes.flops, np.log1p(branch)
    if sizes.shapes is not None:
        scale, budget = sizes.shapes[:, 0], sizes.shapes[:, 1] - sizes.shapes[:, 0]
    branches = _bin_numbers(budget, _MOST_BRANCHES)
    # Every branch takes its size's mean scale, which keeps a trunk within one bin.
    scale = np.bincount(size, scale)[size] / np.bincount(size)[size]
    rungs = _bin_numbers(scale, _MOST_POINTS // (branches.max() + 1))
    seeds = np.array(number_groups([row.result.seed for row in rows])) % _MOST_SEEDS
    places = list(zip(rungs.tolist(), branches.tolist(), seeds.tolist(), strict=True))
    return grouped(range(len(rows)), places.__getitem__)


def _bin_numbers(logs: Vector, most: int) -> Int[np.ndarray, " rows"]:
    """Number the logs from the smallest up, with as many distinct ones in each bin."""
    distinct = np.array(levels(np.exp(logs)))
    ranks = np.searchsorted(distinct - 1e-9, logs) - 1
    return ranks * min(most, len(distinct)) // len(distinct)
