"""The shared-exponent fit: every arm follows one curve, shifted along the log-compute axis.

An arm's shift is the log of its compute multiplier. With a drift, the shift is linear in log
compute, which gives the multiplier's trend with scale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy import optimize

from kimijax.errors import UserError
from kimijax.fit.curves import Curve, Values, Vector
from kimijax.fit.layout import Row, levels
from kimijax.fit.noise import Noise, Regression, Sources
from kimijax.fit.results import Estimate
from kimijax.fit.sources import (
    ARM_LUCK,
    ARM_LUCK_EVIDENCE,
    BUDGET,
    POINT,
    SOURCES,
    Groups,
    distinct_groups,
)


@dataclass(frozen=True)
class Model:
    """The parameters are the curve's, then a shift per variant, then a drift per drifting arm."""

    curve: Curve
    variants: list[str]
    drifting: list[str]
    centre: float

    @cached_property
    def own(self) -> int:
        """How many parameters belong to the curve."""
        return len(self.curve.prior()[0])

    @property
    def size(self) -> int:
        return self.own + len(self.variants) + len(self.drifting)

    def shifts(self, arms: Sequence[str], compute: Vector) -> Float[np.ndarray, "n parameters"]:
        """The matrix that turns parameters into log multipliers."""
        names = np.array(arms)[:, None]
        constant = names == np.array(self.variants, dtype=str)
        drift = (names == np.array(self.drifting, dtype=str)) * compute[:, None]
        return np.hstack([np.zeros((len(arms), self.own)), constant, drift])

    def at(self, parameters: Vector, shifts: Float[np.ndarray, "n p"], compute: Vector) -> Values:
        values = self.curve.at(parameters[: self.own], compute + shifts @ parameters)
        by_parameter = shifts * values.by_compute[:, None]
        by_parameter[:, : self.own] = values.by_parameter
        return Values(values.loss, values.by_compute, by_parameter)

    def scale(self, parameters: Vector, compute: Vector) -> Vector:
        """Noise is taken to shrink as the curve flattens, so each rung counts equally.

        Equal weights keep the error honest even where noise shrinks at some other rate.
        """
        return np.exp(-np.clip(self.curve.exponent(parameters[: self.own]), 0, 0.3) * compute)


@dataclass(frozen=True)
class SharedFit:
    model: Model
    rows: list[Row]
    compute: Vector
    parameters: Vector
    regression: Regression

    def combination(self, weights: Vector) -> Estimate:
        return self.regression.estimate(weights @ self.parameters, weights)

    def shift_weights(self, arm: str, compute: float = 0.0) -> Vector:
        return self.model.shifts([arm], np.array([compute]))[0]

    def gain(self, arm: str) -> Estimate:
        """The log multiplier, at the centre if it drifts."""
        return self.combination(self.shift_weights(arm))

    def drift(self, arm: str) -> Estimate:
        """The change in the log multiplier per tenfold compute."""
        return self.combination(self.shift_weights(arm, np.log(10)) - self.shift_weights(arm))

    def gains_by_size(self, arm: str) -> Mapping[int, Estimate]:
        """The log multiplier that each size shows by itself, to first order about the fit."""
        shifts = self.model.shifts([row.result.arm for row in self.rows], self.compute)
        slopes = self.model.at(self.parameters, shifts, self.compute).by_compute
        size_of = np.array([row.size if row.result.arm == arm else -1 for row in self.rows])
        sizes = np.unique(size_of[size_of >= 0])
        local = (size_of[:, None] == sizes) * slopes[:, None]
        others = self.shift_weights(arm, 1.0) == 0
        freed = replace(
            self.regression,
            design=np.hstack([local, self.regression.design[:, others]]),
            ridge=np.concatenate([np.zeros(len(sizes)), self.regression.ridge[others]]),
        )
        corrections = freed.targets @ freed.influence
        fitted = shifts @ self.parameters
        return {
            int(size): freed.estimate(fitted[size_of == size].mean() + correction, unit)
            for size, correction, unit in zip(
                sizes, corrections, np.eye(len(corrections)), strict=False
            )
        }

    def law(self, arm: str, costs: Vector) -> list[Estimate]:
        """The arm's fitted loss at each cost."""
        values = self._at(arm, costs)
        return list(map(self.regression.estimate, values.loss, values.by_parameter))

    def predict(self, arm: str, cost: float, seeds: int, branch: int | None) -> Estimate:
        """The mean loss of `seeds` new runs of a new size, their own noise included."""
        regression, noise = self.regression, self.regression.noise
        values = self._at(arm, np.array([cost]))
        scale = self.model.scale(self.parameters, np.log([cost]) - self.model.centre)[0]
        draws = [1 if kind in (POINT, BUDGET) else seeds for kind in noise.sources.kinds]
        fresh = noise.variances * scale**2 / draws

        # A token budget that the smaller sizes have too is expected to repeat their misfit.
        shared = np.zeros(len(self.rows))
        is_budget = np.array([kind is BUDGET for kind in noise.sources.kinds])
        if is_budget.any():
            same = np.array([row.branch == branch for row in self.rows])
            shared = noise.variances[is_budget] * scale * noise.sources.scale * same
        borrowed = regression.projector @ shared
        weights = regression.influence @ values.by_parameter[0] + borrowed
        parts = regression.parts(weights) + fresh - is_budget * 2 * (weights @ shared)
        unexplained = values.by_parameter[0] - weights @ regression.design
        held = regression.ridge > 0
        variance = parts.sum() + np.sum(unexplained[held] ** 2 / regression.ridge[held])
        return noise.estimate(values.loss[0] + borrowed @ regression.targets, variance, parts)

    def _at(self, arm: str, costs: Vector) -> Values:
        compute = np.log(costs) - self.model.centre
        shifts = self.model.shifts([arm] * len(compute), compute)
        return self.model.at(self.parameters, shifts, compute)


def fit_shared(
    rows: list[Row],
    costs: Sequence[float],
    baseline: str,
    curve: Curve,
    drifting: Sequence[str] = (),
) -> SharedFit:
    """Fit loss against a cost, FLOPs or seconds, or say why these rows cannot support it."""
    arms = [row.result.arm for row in rows]
    variants = sorted(set(arms) - {baseline})
    model = Model(curve, variants, list(drifting), centre=float(np.log(costs).mean()))
    points = sum(
        len(levels(cost for cost, name in zip(costs, arms, strict=True) if name == arm))
        for arm in set(arms)
    )
    if points <= model.size:
        raise UserError(
            f"{points} distinct points cannot support a fit of {model.size} parameters. Add a rung."
        )
    try:
        compute = np.log(costs) - model.centre
        fit = _alternate(model, rows, compute, distinct_groups(rows, SOURCES))
        groups = distinct_groups(rows, [*SOURCES, ARM_LUCK])
        if ARM_LUCK in groups and _excess(fit, groups[ARM_LUCK]) > ARM_LUCK_EVIDENCE:
            fit = _alternate(model, rows, compute, groups)
        slope = fit.combination(np.eye(model.size)[1])
    except np.linalg.LinAlgError:
        slope = None
    if slope is None or not slope.value > 2 * slope.error:
        raise UserError(
            "Loss does not clearly fall as compute grows, so a difference in loss cannot be turned "
            "into compute. Train for longer, or spread the rungs over a wider range."
        )
    return fit


def _excess(fit: SharedFit, group: Sequence[int]) -> float:
    """How much these groups' residuals vary, over what the fitted noise would give."""
    members = np.equal.outer(np.unique(group), group) * fit.regression.noise.sources.scale
    projected = members @ fit.regression.projector
    return float(np.sum((projected @ fit.regression.targets) ** 2) / np.sum(projected * members))


def _alternate(model: Model, rows: list[Row], compute: Vector, groups: Groups) -> SharedFit:
    """Fit the curve given the noise, and the noise given the curve, in turn."""
    losses = np.array([row.result.loss for row in rows])
    shifts = model.shifts([row.result.arm for row in rows], compute)
    prior_mean, ridge = (np.pad(part, (0, model.size - model.own)) for part in model.curve.prior())

    def fit_curve(start: Vector, noise: Noise) -> Vector:
        def residuals(parameters: Vector) -> Vector:
            misses = model.at(parameters, shifts, compute).loss - losses
            return np.append(noise.whitener @ misses, np.sqrt(ridge) * (parameters - prior_mean))

        def jacobian(parameters: Vector) -> Float[np.ndarray, "residuals parameters"]:
            design = model.at(parameters, shifts, compute).by_parameter
            return np.vstack([noise.whitener @ design, np.diag(np.sqrt(ridge))])

        return optimize.leastsq(residuals, start, Dfun=jacobian, full_output=True)[0]

    def linearise(parameters: Vector, noise: Noise) -> Regression:
        values = model.at(parameters, shifts, compute)
        from_prior = np.where(ridge > 0, parameters - prior_mean, 0.0)
        targets = losses - values.loss + values.by_parameter @ from_prior
        return Regression(values.by_parameter, targets, ridge, noise)

    parameters = _straight_start(model, shifts, compute, losses)
    noise = Noise.guess(Sources.of(groups, model.scale(parameters, compute)), 2e-3 * losses.mean())
    for tolerance in (0.1, 0.002):
        parameters = fit_curve(parameters, noise)
        noise = replace(noise, sources=Sources.of(groups, model.scale(parameters, compute)))
        noise = linearise(parameters, noise).with_fitted_noise(tolerance).noise
    parameters = fit_curve(parameters, noise)
    return SharedFit(model, rows, compute, parameters, linearise(parameters, noise))


def _straight_start(
    model: Model, shifts: Float[np.ndarray, "n p"], compute: Vector, losses: Vector
) -> Vector:
    """Start from parallel straight lines, which least squares gives outright."""
    offsets = shifts[:, model.own : model.own + len(model.variants)]
    design = np.column_stack([np.ones_like(compute), -compute, -offsets])
    height, slope, *drops = np.linalg.lstsq(design, losses)[0]
    gains = np.clip(np.divide(drops, max(slope, 1e-9)), -3, 3)
    own = model.curve.start(max(height, losses.min()), slope)
    return np.concatenate([own, gains, np.zeros(len(model.drifting))])
