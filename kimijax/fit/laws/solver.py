"""A batched Levenberg-Marquardt solver for a sum of power laws.

A law is fitted from many starts and then to 500 resamples. Solving them all in one batch is several
times faster than calling `scipy.optimize.least_squares` on each.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Parameters = Float[np.ndarray, "batch parameters"]
Rows = Float[np.ndarray, "batch rows"]

_MOST_STEPS = 500


@dataclass(frozen=True)
class Terms:
    """The terms of a law: loss = floor + sum over terms of exp(design @ parameters).

    The floor is the last parameter, in multiples of `unit`, unless it is `pinned`.
    """

    design: Float[np.ndarray, "terms rows parameters"]
    pinned: float | None
    unit: float

    def _each(self, parameters: Parameters) -> Float[np.ndarray, "terms batch rows"]:
        return np.exp(np.clip(parameters @ self.design.transpose(0, 2, 1), -100, 100))

    def loss(self, parameters: Parameters) -> Rows:
        floor = self.unit * parameters[:, -1:] if self.pinned is None else self.pinned
        return floor + self._each(parameters).sum(axis=0)

    def jacobian(self, parameters: Parameters) -> Float[np.ndarray, "batch rows parameters"]:
        by_row = self._each(parameters).transpose(2, 1, 0) @ self.design.transpose(1, 0, 2)
        if self.pinned is None:
            by_row[..., -1] = self.unit
        return by_row.transpose(1, 0, 2)


@dataclass(frozen=True)
class HuberOnLogs:
    """The objective of Hoffmann et al. (2022), which a few bad runs barely move."""

    delta: float = 1e-3

    def cost(self, predicted: Rows, observed: Rows) -> Rows:
        residual = np.abs(np.log(predicted / observed))
        capped = np.minimum(residual, self.delta)
        return capped * (residual - capped / 2)

    def derivatives(self, predicted: Rows, observed: Rows) -> tuple[Rows, Rows, Rows]:
        """Return the slope and curvature in the prediction, and a safe, larger curvature."""
        residual = np.log(predicted / observed)
        slope = np.clip(residual, -self.delta, self.delta) / predicted
        safe = self.delta / np.maximum(np.abs(residual), self.delta) / predicted**2
        return slope, safe * (np.abs(residual) <= self.delta), safe


class Squares:
    """Plain least squares on the loss."""

    def cost(self, predicted: Rows, observed: Rows) -> Rows:
        return (predicted - observed) ** 2

    def derivatives(self, predicted: Rows, observed: Rows) -> tuple[Rows, Rows, Rows]:
        curvature = np.full_like(predicted, 2.0)
        return 2 * (predicted - observed), curvature, curvature


Objective = HuberOnLogs | Squares


def minimise(
    terms: Terms, objective: Objective, starts: Parameters, observed: Rows, weights: Rows
) -> tuple[Parameters, Float[np.ndarray, " batch"]]:
    """Return each problem's optimum and cost. Any of the three arrays may have a batch of one."""
    batch = max(len(starts), len(observed), len(weights))
    parameters, observed, weights = (
        np.broadcast_to(array, (batch, array.shape[1])).copy()
        for array in (starts, observed, weights)
    )
    costs = (weights * objective.cost(terms.loss(parameters), observed)).sum(axis=1)
    damping = np.ones(batch)
    active = np.arange(batch)
    for _ in range(_MOST_STEPS):
        now, seen, counted = parameters[active], observed[active], weights[active]
        step, promised = _newton_step(terms, objective, now, seen, counted, damping[active])
        tried = (counted * objective.cost(terms.loss(now + step), seen)).sum(axis=1)
        improved = tried < costs[active]
        parameters[active[improved]] += step[improved]
        costs[active[improved]] = tried[improved]
        damping[active] = np.maximum(damping[active] * np.where(improved, 0.3, 5.0), 1e-9)
        active = active[promised > 1e-12 * costs[active] + 1e-30]
        if not len(active):
            break
    return parameters, costs


def _newton_step(
    terms: Terms,
    objective: Objective,
    parameters: Parameters,
    observed: Rows,
    weights: Rows,
    damping: Float[np.ndarray, " batch"],
) -> tuple[Parameters, Float[np.ndarray, " batch"]]:
    """Return a damped Gauss-Newton step that keeps E at 0 or more, and its predicted decrease."""
    predicted, jacobian = terms.loss(parameters), terms.jacobian(parameters)
    slope, curvature, safe = objective.derivatives(predicted, observed)
    transposed = jacobian.transpose(0, 2, 1)
    weighted = transposed * (weights * (curvature + damping[:, None] * safe))[:, None]
    gradient = _times(transposed, weights * slope)
    hessian = weighted @ jacobian
    # A term that fades to nothing leaves its parameters free; this keeps their steps finite.
    ridge = (1e-14 + 1e-8 * damping) * np.trace(hessian, axis1=1, axis2=2) + 1e-200
    inverse = np.linalg.inv(hessian + ridge[:, None, None] * np.eye(parameters.shape[1]))

    def bounded(step: Parameters) -> Parameters:
        if terms.pinned is None:
            short = np.minimum(parameters[:, -1:] + step[:, -1:], 0)
            step = step - short * inverse[:, -1] / inverse[:, -1, -1:]
            step[:, -1] = np.maximum(step[:, -1], -parameters[:, -1])  # against rounding
        return step / np.maximum(1, np.abs(step).max(axis=1, keepdims=True))

    step = bounded(-_times(inverse, gradient))
    promised = -(step * gradient).sum(axis=1)
    # The floor trades against the exponents along a narrow, curved valley, which a straight step
    # soon leaves. Geodesic acceleration, a second-order correction, follows the bend.
    bend = terms.loss(parameters + step) - predicted - _times(jacobian, step)
    return bounded(step - _times(inverse, _times(weighted, bend))), promised


def _times(
    matrices: Float[np.ndarray, "batch m n"], vectors: Float[np.ndarray, "batch n"]
) -> Float[np.ndarray, "batch m"]:
    return (matrices @ vectors[..., None])[..., 0]
