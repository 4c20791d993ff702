"""The fixed effects of a comparison: one curve for all arms, shifted in log compute for each.

    loss = f(log C + log m_arm) + random effects,    f(x) = E + A exp(-a x)

C is a run's compute and m_arm its arm's compute multiplier, which is 1 for the baseline. With a
trend, log m_arm is linear in log C. `mixed_effects` defines the random effects and fits their
variances, and this module alternates that with Gauss-Newton steps on the curve.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Float

from kimijax.errors import UserError
from kimijax.fit.comparison import mixed_effects
from kimijax.fit.comparison.curves import Curve, Values
from kimijax.fit.comparison.mixed_effects import EffectDesign, MixedModel, VarianceComponents
from kimijax.fit.grouping import Row, log_token_ratios
from kimijax.fit.intervals import Estimate, Vector
from kimijax.fit.observations import grouped, levels

_MOST_STEPS = 100
_BRANCH_SHARE = 0.1
_POORLY_TUNED = 0.05


class FlatError(UserError):
    """Loss does not clearly fall as the cost grows."""


@dataclass(frozen=True)
class FixedEffects:
    """The parameters: the curve's, a shift for each variant, trends, and terms in the token ratio.

    Some token budgets of a size spend compute better than others, so all arms are also shifted by a
    polynomial of degree `ratio_terms` in the log tokens per parameter.
    """

    curve: Curve
    baseline: str
    variants: list[str]
    trending: list[str]
    centre: float
    ratio_terms: int

    @property
    def curve_size(self) -> int:
        return len(self.curve.prior[0])

    @property
    def size(self) -> int:
        return self.curve_size + len(self.variants) + len(self.trending) + self.ratio_terms

    def shifts(
        self, arms: Sequence[str], compute: Vector, log_ratio: Vector | float = 0.0
    ) -> Float[np.ndarray, "n parameters"]:
        """Return the matrix that maps the parameters to each row's shift in log compute."""
        names, log_ratio = np.array(arms)[:, None], log_ratio + np.zeros(len(arms))
        constant = names == np.array(self.variants, dtype=str)
        trend = (names == np.array(self.trending, dtype=str)) * (compute - log_ratio)[:, None]
        ratio_terms = log_ratio[:, None] ** np.arange(1, self.ratio_terms + 1)
        return np.hstack([np.zeros((len(arms), self.curve_size)), constant, trend, ratio_terms])

    def at(self, parameters: Vector, shifts: Float[np.ndarray, "n p"], compute: Vector) -> Values:
        values = self.curve.at(parameters[: self.curve_size], compute + shifts @ parameters)
        by_parameter = shifts * values.by_compute[:, None]
        by_parameter[:, : self.curve_size] = values.by_parameter
        return Values(values.loss, values.by_compute, by_parameter)

    def scale(self, parameters: Vector, compute: Vector) -> Vector:
        """Return the relative size of the random effects, which shrink as the curve flattens.

        Each rung then counts equally, which keeps the standard errors valid even if the noise
        shrinks in another way.
        """
        exponent = parameters[self.curve_size - 1]
        return np.exp(-np.clip(exponent, 0, 0.3) * compute)


@dataclass(frozen=True)
class SharedFit:
    """A fitted model of all arms. `compute` holds each row's centred log cost."""

    model: FixedEffects
    rows: list[Row]
    compute: Vector
    log_ratio: Vector
    parameters: Vector
    mixed: MixedModel

    def combination(self, weights: Vector) -> Estimate:
        return self.mixed.estimate(weights @ self.parameters, weights)

    @cached_property
    def assumes_interaction(self) -> bool:
        """Whether every arm has one seed, so that the seed-by-arm variance cannot be estimated."""
        places = {(row.result.arm, row.size, row.branch) for row in self.rows}
        seeds = set(map(mixed_effects.SEED_BY_ARM.group, self.rows))
        return len(seeds) == len(self.model.variants) + 1 and len(places) == len(self.rows)

    def shift_weights(self, arm: str, compute: float = 0.0) -> Vector:
        return self.model.shifts([arm], np.array([compute]))[0]

    def log_multiplier(self, arm: str) -> Estimate:
        """Estimate the arm's log multiplier, at the centre if it has a trend."""
        return self.combination(self.shift_weights(arm))

    def trend(self, arm: str) -> Estimate:
        """Estimate the change in the log multiplier per tenfold compute."""
        return self.combination(self.shift_weights(arm, np.log(10)) - self.shift_weights(arm))

    def log_multipliers_by_size(self, arm: str) -> Mapping[int, Estimate]:
        """Estimate the log multiplier at each size alone, to first order about the fit."""
        mixed, estimates = self.mixed, {}
        slopes = mixed.design @ self.shift_weights(arm)
        for size, own in self.by_size[arm].items():
            # The fit is corrected by how far the two arms' residuals differ at this size.
            gap = np.zeros(len(self.rows))
            for rows, sign in ((own, 1), (self.by_size[self.model.baseline].get(size), -1)):
                if rows:
                    gap[rows] = sign / (len(rows) * slopes[own].mean())
            gap -= mixed.weights(gap[gap != 0] @ mixed.design[gap != 0])
            gradient = self.shift_weights(arm, (self.compute - self.log_ratio)[own].mean())
            value = gradient @ self.parameters + gap @ mixed.targets
            estimates[size] = mixed.estimate(value, gradient, mixed.weights(gradient) + gap)
        return estimates

    @cached_property
    def by_size(self) -> dict[str, dict[int, list[int]]]:
        """The indices of the rows, by arm and size."""
        arms = grouped(range(len(self.rows)), lambda index: self.rows[index].result.arm)
        return {arm: grouped(own, lambda index: self.rows[index].size) for arm, own in arms.items()}

    def predict(self, arm: str, cost: float, seeds: int, branch: int | None) -> Estimate:
        """Predict the mean loss of `seeds` new runs of a new size, with their random effects."""
        effects, variances = self.mixed.components.z.effects, self.mixed.components.variances
        alike = self.log_ratio[[row.branch == branch for row in self.rows]]
        values = self.at(arm, np.array([cost]), alike.mean() if len(alike) else 0.0)
        scale = self.model.scale(self.parameters, np.log([cost]) - self.model.centre)[0]
        draws = [1 if effect.persistent else seeds for effect in effects]
        fresh = variances * scale**2 / draws * [not effect.known for effect in effects]
        return self.mixed.estimate(values.loss[0], values.by_parameter[0], fresh=fresh)

    def at(self, arm: str, costs: Vector, log_ratio: float = 0.0) -> Values:
        compute = np.log(costs) - self.model.centre
        shifts = self.model.shifts([arm] * len(compute), compute, log_ratio)
        return self.model.at(self.parameters, shifts, compute)


def fit_shared(
    rows: list[Row],
    baseline: str,
    curve: Curve,
    trending: Sequence[str] = (),
    like: SharedFit | None = None,
    cost: Literal["flops", "seconds"] = "flops",
) -> SharedFit:
    """Fit loss against a cost, FLOPs or seconds, or say why these rows cannot support it.

    The variance components start from those of `like`, another fit of the same rows.
    """
    costs = [getattr(row.result, cost) for row in rows]
    by_arm = grouped((row.result for row in rows), lambda result: result.arm)
    variants = sorted(by_arm.keys() - {baseline})
    log_ratio = log_token_ratios(rows)
    ratio_terms = min(max(row.branch for row in rows), 2) if log_ratio.any() else 0
    centre = float(np.log(costs).mean())
    model = FixedEffects(curve, baseline, variants, list(trending), centre, ratio_terms)
    points = sum(len(levels(getattr(run, cost) for run in own)) for own in by_arm.values())
    if points <= model.size:
        raise UserError(
            f"{points} distinct points cannot support a fit of {model.size} parameters. Add a rung."
        )
    try:
        fit = _alternate(model, rows, np.log(costs) - centre, log_ratio, like)
        slope = fit.combination(np.eye(model.size)[1])
    except np.linalg.LinAlgError:
        slope = None
    if slope is None or not slope.value > 2 * slope.error:
        cause = "Loss does not clearly fall as compute grows"
        fix = "Train for longer, or spread the rungs over a wider range."
        if any(row.result.tuning_error > _POORLY_TUNED for row in rows):
            cause, fix = "The runs' tuning_regret hides how fast loss falls", "Search more widely."
        raise FlatError(f"{cause}, so a difference in loss cannot be turned into compute. {fix}")
    return _with_assumed_interaction(fit) if fit.assumes_interaction else fit


def _with_assumed_interaction(fit: SharedFit) -> SharedFit:
    """Set the variance of the seed-by-arm interaction to that of one run."""
    components = fit.mixed.components
    effects, of_one_run = components.z.effects, (mixed_effects.RUN, mixed_effects.TRUNK)
    own = components.variances * [effect in of_one_run for effect in effects]
    tie = np.vstack([np.eye(len(own)), own / own.sum()])
    effects, known = [*effects, mixed_effects.SEED_BY_ARM], _tuning_errors(fit.rows, fit.compute)
    z = EffectDesign(fit.rows, effects, components.z.scale, known)
    variances = np.append(components.variances, own.sum())
    wider = VarianceComponents(z, variances, tie @ components.log_covariance @ tie.T)
    return replace(fit, mixed=replace(fit.mixed, components=wider))


def _with_residual_bounded(components: VarianceComponents) -> VarianceComponents:
    """Keep the residual variance at or above a share of the trunk's.

    Otherwise branches that agree very well would let the slope within a trunk, which is not the
    curve's, decide the multiplier.
    """
    variances = components.variances.copy()
    trunk = variances @ [effect is mixed_effects.TRUNK for effect in components.z.effects]
    variances[0] = max(variances[0], _BRANCH_SHARE * trunk)
    return replace(components, variances=variances)


def _tuning_errors(rows: list[Row], compute: Vector) -> Vector:
    """Return the standard deviation of each of the tuning effects, which share the error evenly.

    It is relative to a smoothed loss. A row's own loss would let the effect explain its residual.
    """
    logs = np.log([row.result.loss for row in rows])
    smooth = np.exp(np.polynomial.Polynomial.fit(compute, logs, 1)(compute))
    errors = smooth * [row.result.tuning_error for row in rows]
    return errors / np.sqrt(len(mixed_effects.TUNING_ERRORS))


def _alternate(
    model: FixedEffects, rows: list[Row], compute: Vector, log_ratio: Vector, like: SharedFit | None
) -> SharedFit:
    """Fit the curve given the variances, and the variances given the curve, in turn."""
    losses = np.array([row.result.loss for row in rows])
    shifts = model.shifts([row.result.arm for row in rows], compute, log_ratio)
    prior_mean, ridge = np.pad(model.curve.prior, ((0, 0), (0, model.size - model.curve_size)))

    sizes = np.array([row.size for row in rows])
    compute_of_size = (np.bincount(sizes, compute) / np.bincount(sizes))[sizes]
    tuning_error = _tuning_errors(rows, compute)
    effects = mixed_effects.identifiable(rows, mixed_effects.BETWEEN_ARMS)
    if any(row.result.tuning_regret for row in rows):
        effects += mixed_effects.TUNING_ERRORS

    def effect_design(parameters: Vector) -> EffectDesign:
        return EffectDesign(rows, effects, model.scale(parameters, compute_of_size), tuning_error)

    def linearise(parameters: Vector, components: VarianceComponents) -> MixedModel:
        values = model.at(parameters, shifts, compute)
        from_prior = np.where(ridge > 0, parameters - prior_mean, 0.0)
        targets = losses - values.loss + values.by_parameter @ from_prior
        return MixedModel(values.by_parameter, targets, ridge, components)

    def cost(parameters: Vector, components: VarianceComponents) -> float:
        residuals = losses - model.at(parameters, shifts, compute).loss
        return residuals @ components.solve(residuals) + ridge @ (parameters - prior_mean) ** 2

    def fit_curve(parameters: Vector, components: VarianceComponents) -> Vector:
        """Take Gauss-Newton steps, each halved until it lowers the cost."""
        best = cost(parameters, components)
        for _ in range(_MOST_STEPS):
            mixed = linearise(parameters, components)
            step = mixed.coefficients(mixed.targets)
            step -= np.where(ridge > 0, parameters - prior_mean, 0.0)
            step /= max(1.0, np.abs(step).max() / 2)
            while not (lower := cost(parameters + step, components)) < best:
                if not np.abs(step := step / 2).max() > 1e-9:
                    return parameters
            parameters, best, gained = parameters + step, lower, best - lower
            if gained < 1e-8:
                break
        return parameters

    parameters = _straight_start(model, shifts, compute, losses)
    components = VarianceComponents.guess(effect_design(parameters), 2e-3 * losses.mean())
    if like:
        components = replace(components, variances=like.mixed.components.variances[: len(effects)])
    for tolerance in (0.1, 0.002):
        parameters = fit_curve(parameters, components)
        components = replace(components, z=effect_design(parameters))
        components = linearise(parameters, components).fit_reml(tolerance).components
    components = _with_residual_bounded(components)
    parameters = fit_curve(parameters, components)
    return SharedFit(model, rows, compute, log_ratio, parameters, linearise(parameters, components))


def _straight_start(
    model: FixedEffects, shifts: Float[np.ndarray, "n p"], compute: Vector, losses: Vector
) -> Vector:
    """Start from parallel straight lines, which least squares gives outright."""
    offsets = shifts[:, model.curve_size : model.curve_size + len(model.variants)]
    design = np.column_stack([np.ones_like(compute), -compute, -offsets])
    height, slope, *drops = np.linalg.lstsq(design, losses)[0]
    log_multipliers = np.clip(np.divide(drops, max(slope, 1e-9)), -3, 3)
    own = model.curve.start(max(height, losses.min()), slope)
    return np.concatenate([own, log_multipliers, np.zeros(len(model.trending) + model.ratio_terms)])
