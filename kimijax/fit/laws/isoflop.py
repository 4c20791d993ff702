"""IsoFLOP analysis: the best model size at each budget, and how it grows with compute."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kimijax.display.formatting import with_warnings
from kimijax.errors import UserError
from kimijax.fit.intervals import Estimate
from kimijax.fit.laws import law
from kimijax.fit.laws.form import converged_runs
from kimijax.fit.laws.law import Forecast, Law, check_variables
from kimijax.fit.observations import Result, is_positive, levels
from kimijax.fit.optima import budgets

_ENOUGH_MINIMA = 5


@dataclass(frozen=True)
class Optimum:
    """The minimum of one budget's parabola of loss against log parameters."""

    flops: float
    params: float
    tokens: float
    loss: float


@dataclass(frozen=True)
class Growth:
    """The power law coefficient x flops^exponent, with the exponent's 95% interval."""

    coefficient: float
    exponent: float
    low: float
    high: float

    def at(self, flops: float) -> float:
        return self.coefficient * flops**self.exponent

    def __str__(self) -> str:
        return (
            f"{self.coefficient:.4g} x flops^{self.exponent:.3f} "
            f"(95%: {self.low:.3f} to {self.high:.3f})"
        )


@dataclass(frozen=True)
class IsoFlop:
    optima: list[Optimum]
    params: Growth
    tokens: Growth
    warnings: list[str]
    _runs: list[Result] = field(repr=False, compare=False)
    _scatter: float = field(repr=False, compare=False)

    def predict(
        self,
        *,
        flops: float | None = None,
        params: float | None = None,
        tokens: float | None = None,
    ) -> Forecast:
        """Predict one new run's loss. Given `flops` alone, that run has the best size.

        A power law through the minima gives that loss. Where they are too few, and at any other
        size, the answer comes from a law in params and tokens through all of the runs.
        """
        check_variables(flops, params, tokens)
        if flops and not (params or tokens):
            params, tokens = self.params.at(flops), self.tokens.at(flops)
            if len(self.optima) >= _ENOUGH_MINIMA:
                return replace(self._frontier.predict(flops=flops), params=params, tokens=tokens)
        return self._surface.predict(flops=flops, params=params, tokens=tokens)

    @cached_property
    def _frontier(self) -> Law:
        fitted = law.fit_power_law(Result("best", best.flops, best.loss) for best in self.optima)
        return replace(fitted, scatter=math.hypot(fitted.scatter, self._scatter))

    @cached_property
    def _surface(self) -> Law:
        return law.fit_params_tokens_law(self._runs)

    def to_raw(self) -> dict[str, Any]:
        return {
            "optima": [asdict(best) for best in self.optima],
            "params": asdict(self.params),
            "tokens": asdict(self.tokens),
            "warnings": self.warnings,
        }

    def summary(self) -> str:
        lines = [f"best params = {self.params}", f"best tokens = {self.tokens}"]
        lines += [
            f"  {best.flops:.3g} FLOPs: {best.params:.3g} params, {best.tokens:.3g} tokens, "
            f"loss {best.loss:.4f}"
            for best in self.optima
        ]
        return with_warnings(lines, self.warnings)


def fit_isoflop(results: Iterable[Result]) -> IsoFlop:
    """Fit a parabola to each budget (runs within 20% in FLOPs), and power laws to the minima."""
    usable, warnings = converged_runs(map(_with_tokens, results))
    if not all(is_positive(result.params) for result in usable):
        raise UserError("An IsoFLOP fit needs every run's params. Fill them in.")
    optima, counted = [], []
    refused: dict[str, list[str]] = {}
    for runs in budgets(usable):
        try:
            optima.append(_optimum(runs))
            counted.append(runs)
        except UserError as reason:
            refused.setdefault(str(reason), []).append(f"{runs[0].flops:.3g}")
    warnings += [f"Left out {', '.join(each)} FLOPs, where {why}" for why, each in refused.items()]
    if len(optima) < 3:
        raise UserError(
            f"An IsoFLOP fit needs 3 budgets that each bracket their best size, and has "
            f"{len(optima)}. {' '.join(warnings[:3]) or 'Add a budget.'}"
        )
    flops = [best.flops for best in optima]
    params = _growth(flops, [best.params for best in optima])
    tokens = _growth(flops, [best.tokens for best in optima])
    if params.high - params.low > 0.3:
        warnings.append("The exponents are unstable. Add budgets, or sizes near each minimum.")
    return IsoFlop(optima, params, tokens, warnings, usable, _scatter(counted))


def _with_tokens(run: Result) -> Result:
    if run.tokens or not run.params:
        return run
    return replace(run, tokens=run.flops / (6 * run.params))


def _optimum(runs: list[Result]) -> Optimum:
    params = np.array([run.params for run in runs], dtype=float)
    if len(levels(params)) < 3:
        raise UserError("there are fewer than 3 sizes. Add some.")
    sizes = np.log(params)
    parabola = np.polynomial.Polynomial.fit(sizes, [run.loss for run in runs], 2)
    if parabola.coef[2] <= 0:
        raise UserError("the parabola opens downward. Spread the sizes wider.")
    best = float(parabola.deriv().roots()[0])
    if not sizes.min() <= best <= sizes.max():
        side = "smaller" if best < sizes.min() else "larger"
        raise UserError(f"the minimum lies outside the sizes. Add a {side} model.")
    flops = math.exp(np.log([run.flops for run in runs]).mean())
    tokens = np.array([run.tokens for run in runs], dtype=float)
    log_tokens = np.polynomial.Polynomial.fit(sizes, np.log(tokens), 2)(best)
    return Optimum(flops, math.exp(best), math.exp(log_tokens), float(parabola(best)))


def _scatter(by_budget: list[list[Result]]) -> float:
    """Return the distance from its budget's parabola, in log loss, that 95% of runs stay within."""
    residuals: list[float] = []
    for runs in by_budget:
        sizes, losses = np.log(np.array([(run.params, run.loss) for run in runs], dtype=float)).T
        residuals.extend(losses - np.polynomial.Polynomial.fit(sizes, losses, 2)(sizes))
    dof = max(len(residuals) - 3 * len(by_budget), 1)
    return Estimate(0.0, math.hypot(*residuals) / math.sqrt(dof), dof).interval().high


def _growth(flops: list[float], values: list[float]) -> Growth:
    centre = np.log(flops).mean()
    compute, logs = np.log(flops) - centre, np.log(values)
    exponent, height = np.polyfit(compute, logs, 1)
    dof = len(flops) - 2
    variance = np.sum((logs - height - exponent * compute) ** 2) / dof
    ends = Estimate(float(exponent), math.sqrt(variance / (compute @ compute)), dof).interval()
    return Growth(math.exp(height - exponent * centre), ends.value, ends.low, ends.high)
