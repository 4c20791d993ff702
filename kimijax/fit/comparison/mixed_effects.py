"""The random-effects model of a ladder: a linear mixed model, fitted by REML.

    y = X b + sum_k Z_k u_k,    u_k ~ N(0, s_k^2 I),    V = cov(y) = sum_k s_k^2 Z_k Z_k^T

y holds the losses, and X b is the scaling curve, linearised in its parameters b (the fixed
effects). The random effects, such as the seed or the trunk, are numbered by k. Each draws one
offset in u_k for each group of runs, and Z_k hands every run its group's offset. The first random
effect is the residual.

The variance components s_k^2 maximise the restricted likelihood (REML) times a weak prior, and b
follows by generalised least squares. Intervals use Student's t, with Satterthwaite's degrees of
freedom and the Kenward-Roger correction. A large table uses sparse solves and Hutchinson's random
probes, so that the cost is linear in its rows.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy
from jaxtyping import Float

from kimijax.fit.grouping import Row
from kimijax.fit.intervals import Estimate

ByRow = Float[np.ndarray, " rows"]
ByEffect = Float[np.ndarray, " effects"]
ByCoefficient = Float[np.ndarray, " coefficients"]
Columns = Float[np.ndarray, "rows ..."]

# Effects that are really absent still take a little variance from the residual. This slope of the
# prior on the residual's log variance gives that back.
_RESIDUAL_TILT = 0.25
_LARGEST_LOG_RATIO = 20.0
_SMALLEST_LOG_VARIANCE = 2 * np.log(1e-7)
_SPARSE_ABOVE_ROWS = 300
_PROBES = 24


@dataclass(frozen=True)
class RandomEffect:
    """A random effect draws one offset for all the rows that have the same `group`.

    Attributes:
        prior_mean, prior_sd: the normal prior on the log of its variance over the residual's.
        may_dominate: the prior never holds its variance down, which would narrow the intervals.
        persistent: more seeds do not average it away.
        known: its variance is given, not fitted. Such effects are listed last.
    """

    name: str
    group: Callable[[Any], Hashable]
    prior_mean: float = -2.0
    prior_sd: float = 4.0
    may_dominate: bool = False
    persistent: bool = False
    known: bool = False


RUN = RandomEffect("run", id)
TRUNK = RandomEffect("trunk", lambda row: row.trunk, may_dominate=True)
# This is the curve's lack of fit. It cancels between arms, and only makes the slope less certain.
POINT = RandomEffect("point", lambda row: (row.size, row.branch), 0.0, 2.0, persistent=True)
BUDGET = RandomEffect("budget", lambda row: row.branch, persistent=True)
WITHIN_ARM = (
    RUN,
    POINT,
    BUDGET,
    RandomEffect("seed", lambda row: row.result.seed),
    RandomEffect("seed at a size", lambda row: (row.result.seed, row.size)),
    RandomEffect("seed at a point", lambda row: (row.result.seed, row.size, row.branch)),
    TRUNK,
)
# These two interactions do not cancel between arms. The first arises if a learning rate suits one
# size badly, and the second if a seed favours one arm on every rung.
ARM_BY_SIZE = RandomEffect(
    "arm at a size", lambda row: (row.result.arm, row.size), may_dominate=True, persistent=True
)
SEED_BY_ARM = RandomEffect(
    "seed in an arm", lambda row: (row.result.seed, row.result.arm), 0.0, 2.0, may_dominate=True
)
BETWEEN_ARMS = (*(each for each in WITHIN_ARM if each is not BUDGET), ARM_BY_SIZE, SEED_BY_ARM)
# Imperfect tuning costs partly through one error in an arm's rule, and partly rung by rung.
TUNING_ERRORS = (
    RandomEffect("tuning of an arm", lambda row: row.result.arm, persistent=True, known=True),
    RandomEffect("tuning at a size", ARM_BY_SIZE.group, persistent=True, known=True),
)


class EffectDesign:
    """The design matrix Z = [Z_1 ... Z_K] of the random effects. The first is the residual."""

    def __init__(
        self, rows: Sequence[Row], effects: list[RandomEffect], scale: ByRow, known: Any = None
    ) -> None:
        """Build Z from each row's groups, and its relative `scale` or `known` error size."""
        self.effects, self.scale = effects, scale
        numbers = np.array([number_groups(map(effect.group, rows)) for effect in effects])
        self.counts = numbers.max(axis=1) + 1
        self._starts = self.counts.cumsum() - self.counts
        columns = (numbers + self._starts[:, None]).ravel()
        indices = np.tile(np.arange(len(rows)), len(effects))
        sizes = np.ravel([known if effect.known else scale for effect in effects])
        loadings = scipy.sparse.coo_array((sizes, (indices, columns)))
        self.is_large = len(scale) > _SPARSE_ABOVE_ROWS
        self.loadings = loadings.tocsc() if self.is_large else loadings.toarray()  # [rows, offsets]

    @cached_property
    def blocks(self) -> list[Any]:
        """The matrix Z_k of each effect."""
        return [self.loadings[:, a : a + n] for a, n in zip(self._starts, self.counts, strict=True)]

    def totals(self, values: Float[np.ndarray, " offsets"]) -> ByEffect:
        """Sum the values over each effect's offsets."""
        return np.add.reduceat(values, self._starts)

    def covariance(self, variances: ByEffect) -> Float[np.ndarray, "rows rows"]:
        product = (self.loadings * np.repeat(variances, self.counts)) @ self.loadings.T
        return product.toarray() if scipy.sparse.issparse(product) else product


def number_groups(labels: Iterable[Hashable]) -> tuple[int, ...]:
    """Number the labels in order of appearance, so that equal groupings compare equal."""
    seen: dict[Hashable, int] = {}
    return tuple(seen.setdefault(label, len(seen)) for label in labels)


@dataclass(frozen=True)
class VarianceComponents:
    """The variance s_k^2 of each random effect, and the covariance of their estimated logs."""

    z: EffectDesign
    variances: ByEffect
    log_covariance: Float[np.ndarray, "effects effects"]

    @classmethod
    def guess(cls, z: EffectDesign, deviation: float) -> Self:
        variances = np.array([1.0 if effect.known else deviation**2 for effect in z.effects])
        return cls(z, variances, np.eye(len(variances)))

    def deviations(self) -> dict[str, float]:
        """Return each fitted effect's standard deviation, where the rows' scale is 1."""
        pairs = zip(self.z.effects, self.variances, strict=True)
        return {effect.name: math.sqrt(variance) for effect, variance in pairs if not effect.known}

    @cached_property
    def solve(self) -> Callable[[Columns], Columns]:
        """The function that multiplies by V^-1."""
        z = self.z
        if not z.is_large:
            whitener = scipy.linalg.lapack.dtrtri(self.probes, lower=True)[0]
            return lambda columns: whitener.T @ (whitener @ columns)
        # Woodbury's identity leaves a sparse system in the shared offsets alone.
        own = scipy.sparse.diags_array(1 / (self.variances[0] * z.scale**2))
        shared = self._root[:, z.counts[0] :]
        if not shared.shape[1]:
            return lambda columns: own @ columns
        weighted = own @ shared
        system = (shared.T @ weighted + scipy.sparse.eye_array(shared.shape[1])).tocsc()
        factors = scipy.sparse.linalg.splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        return lambda columns: own @ columns - weighted @ factors.solve(weighted.T @ columns)

    @cached_property
    def probes(self) -> Float[np.ndarray, "rows probes"]:
        """A square root of V, which is exact for a small table and stochastic for a large one."""
        if not self.z.is_large:
            return np.linalg.cholesky(self.z.covariance(self.variances))
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (self._root.shape[1], _PROBES))
        return self._root @ signs / math.sqrt(_PROBES)

    @cached_property
    def _root(self) -> Any:
        deviations = np.repeat(np.sqrt(self.variances), self.z.counts)
        return self.z.loadings @ scipy.sparse.diags_array(deviations)

    def estimate(self, value: float, variance: float, parts: ByEffect) -> Estimate:
        """Add Satterthwaite's degrees of freedom to a `variance` that has `parts` by effect."""
        dof = 2 * variance**2 / max(parts @ self.log_covariance @ parts, 1e-100)
        return Estimate(float(value), float(np.sqrt(max(variance, 0))), float(np.clip(dof, 1, 1e6)))


@dataclass(frozen=True)
class MixedModel:
    """A mixed model has `design` X and `targets` y. `ridge` is the precision of a prior b = 0."""

    design: Float[np.ndarray, "rows coefficients"]
    targets: ByRow
    ridge: ByCoefficient
    components: VarianceComponents

    @cached_property
    def _weighted(self) -> Float[np.ndarray, "rows coefficients"]:
        return self.components.solve(self.design)

    @cached_property
    def _covariance(self) -> Float[np.ndarray, "coefficients coefficients"]:
        return np.linalg.inv(self.design.T @ self._weighted + np.diag(self.ridge))

    def coefficients(self, columns: Columns) -> Float[np.ndarray, "coefficients ..."]:
        """Return the generalised least-squares estimate of b, with these columns as y."""
        return self._covariance @ (self._weighted.T @ columns)

    @cached_property
    def influence(self) -> Float[np.ndarray, "rows coefficients"]:
        """The derivative of each coefficient by each target."""
        return (self._covariance @ self._weighted.T).T

    def weights(self, gradient: ByCoefficient) -> ByRow:
        """Return the derivative of `gradient @ b` by each target. The gradient may be sparse."""
        used = np.flatnonzero(gradient)
        return self.influence[:, used] @ gradient[used]

    def project(self, columns: Columns) -> Columns:
        """Multiply by REML's projection P = V^-1 - V^-1 X (X^T V^-1 X + ridge)^-1 X^T V^-1."""
        return self.components.solve(columns) - self._weighted @ self.coefficients(columns)

    def parts(self, weights: ByRow) -> ByEffect:
        """Return each effect's part in the variance of `weights @ targets`."""
        z = self.components.z
        return self.components.variances * z.totals((z.loadings.T @ weights) ** 2)

    def estimate(
        self,
        value: float,
        gradient: ByCoefficient,
        weights: ByRow | None = None,
        fresh: ByEffect | float = 0.0,
    ) -> Estimate:
        """Estimate a value that has this gradient in the coefficients, by the delta method.

        Args:
            weights: how it depends on the targets, if not through the coefficients alone.
            fresh: further variance from each effect, as a new run has.
        """
        weights = self.weights(gradient) if weights is None else weights
        parts, held = self.parts(weights) + fresh, self.ridge > 0
        unexplained = gradient[held] - weights @ self.design[:, held]
        variance = parts.sum() + np.sum(unexplained**2 / self.ridge[held])
        plain = self.components.estimate(value, variance, parts)
        # Satterthwaite's rule overstates the error of a variance that only its prior holds.
        dof = max(plain.dof, min(len(weights) - len(gradient), 2))
        return Estimate(plain.value, math.sqrt(plain.error**2 + self._kenward_roger(weights)), dof)

    def _kenward_roger(self, weights: ByRow) -> float:
        """Return the variance added by weighting with an estimated V (Kenward and Roger, 1997)."""
        if (fitted := self.components).z.is_large:
            return 0.0  # It vanishes as rows are added.
        shifts = np.column_stack([z @ (weights @ z) for z in fitted.z.blocks]) * fitted.variances
        return 2 * max(float(np.sum(fitted.log_covariance * (shifts.T @ self.project(shifts)))), 0)

    def fit_reml(self, tolerance: float = 1e-4) -> "MixedModel":
        """Maximise the restricted likelihood, times the prior, by Fisher scoring."""
        shared = [effect for effect in self.components.z.effects[1:] if not effect.known]
        count, known = len(shared) + 1, self.components.variances[len(shared) + 1 :]
        ratios = np.eye(count)[1:] - np.eye(count)[0]
        prior_means = np.array([effect.prior_mean for effect in shared])
        precisions = np.array([effect.prior_sd**-2 for effect in shared])
        caps = np.array([0 if effect.may_dominate else np.inf for effect in shared])
        prior = (ratios.T * precisions) @ ratios + 1e-9 * np.eye(count)
        current = self
        for iteration in range(40):
            logs = np.log(current.components.variances[:count])
            score, information = current.score()
            score, information = score[:count], information[:count, :count]
            # A variance that is heading for zero has this extra curvature in its log.
            curvature = information + prior + np.diag(np.maximum(-score, 0))
            score -= ratios.T @ (precisions * np.minimum(ratios @ logs - prior_means, caps))
            score[0] += _RESIDUAL_TILT
            step = np.linalg.solve(curvature, score)
            # Full steps can cycle when the data are few, so the longest step allowed shrinks.
            step /= max(1.0, np.abs(step).max() / (4.0 * 0.9**iteration))
            own = max(logs[0] + step[0], _SMALLEST_LOG_VARIANCE)
            moved = own + np.clip(ratios @ (logs + step), -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
            moved = np.append(own, moved)
            if abs(score @ (moved - logs)) < tolerance:
                break
            variances = np.append(np.exp(moved), known)
            current = replace(self, components=replace(self.components, variances=variances))
        log_covariance = np.pad(np.linalg.inv(information + prior), (0, len(known)))
        return replace(self, components=replace(current.components, log_covariance=log_covariance))

    def score(self) -> tuple[ByEffect, Float[np.ndarray, "effects effects"]]:
        """Return the restricted likelihood's gradient in the log variances, and its information."""
        z, projected = self.components.z, self.project(self._probes)
        reached = [block.T @ projected for block in z.blocks]
        products = np.array([x.T @ x for x in reached]) * self.components.variances[:, None, None]
        score = self.parts(self.project(self.targets)) - np.trace(products, axis1=1, axis2=2)
        if z.is_large:  # A random probe's product with itself would be biased.
            products *= 1 - np.eye(projected.shape[1])
        return score / 2, np.tensordot(products, products, ([1, 2], [1, 2])) / 2

    @property
    def _probes(self) -> Float[np.ndarray, "rows probes"]:
        """A square root of the covariance of y, including that from the prior on b."""
        held = self.ridge > 0
        return np.hstack([self.components.probes, self.design[:, held] / np.sqrt(self.ridge[held])])

    def standardised(self) -> ByRow:
        """Return each target's leave-one-out residual, in standard deviations."""
        variances = np.sum(self.project(self._probes) ** 2, axis=1)
        return self.project(self.targets) / np.sqrt(np.maximum(variances, 1e-12))


def identifiable(rows: Sequence[Row], effects: Sequence[RandomEffect]) -> list[RandomEffect]:
    """Return those effects that are confounded with no earlier one, nor with the arms."""
    arms = [row.result.arm for row in rows]
    by_grouping: dict[tuple[int, ...], RandomEffect] = {}
    for effect in effects:
        numbers = number_groups(map(effect.group, rows))
        if len(set(zip(arms, numbers, strict=True))) > len(set(arms)):
            by_grouping.setdefault(numbers, effect)
    return list(by_grouping.values())
