"""Scaling laws: an irreducible loss plus a power of compute, or of parameters and of tokens."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from kimijax.display.formatting import with_warnings
from kimijax.errors import UserError
from kimijax.fit.grouping import place
from kimijax.fit.intervals import CONFIDENCE, extrapolation_margin
from kimijax.fit.laws.bootstrap import resample
from kimijax.fit.laws.form import IN_COMPUTE, IN_PARAMS_AND_TOKENS, Form, Powers, converged_runs
from kimijax.fit.laws.solver import HuberOnLogs, Objective, Parameters, Squares, minimise
from kimijax.fit.observations import Result, is_positive

_TAILS = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
_SMALLEST, _LARGEST = 1e-20, 1e35


@dataclass(frozen=True)
class Forecast:
    """The loss of one new run with its 95% interval, and what is known of that run's size."""

    loss: float
    low: float
    high: float
    flops: float
    params: float | None
    tokens: float | None


def check_variables(flops: float | None, params: float | None, tokens: float | None) -> None:
    for name, value in {"flops": flops, "params": params, "tokens": tokens}.items():
        if value is not None and not (isinstance(value, Real) and _SMALLEST <= value <= _LARGEST):
            raise UserError(
                f"Cannot predict at {name}={value!r}. Give a positive number, from "
                f"{_SMALLEST:g} to {_LARGEST:g}."
            )
    if flops is None and (params is None or tokens is None):
        raise UserError("A prediction needs flops, or both params and tokens. Give them.")


@dataclass(frozen=True)
class Law:
    """A fitted law. `values`, `errors` (standard) and `intervals` (95%) go by parameter name.

    `scatter` is the distance from the true law, in log loss, that 95% of runs stay within. Beside
    the `_best` parameters, it keeps its resamples', and a fit weighted towards the costliest runs.
    """

    powers: Powers
    values: dict[str, float]
    errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    objective: float
    points: int
    resampled: str
    warnings: list[str]
    scatter: float
    _form: Form = field(repr=False, compare=False)
    _best: Parameters = field(repr=False, compare=False)
    _refits: Parameters = field(repr=False, compare=False)
    _reweighted: Parameters = field(repr=False, compare=False)

    def loss(self, **variables: float) -> float:
        """Evaluate the law at `flops=...`, or at `params=..., tokens=...`."""
        values = self.values
        terms = (values[a] * variables[x] ** -values[alpha] for a, x, alpha in self.powers)
        return values["E"] + sum(terms)

    def predict(
        self,
        *,
        flops: float | None = None,
        params: float | None = None,
        tokens: float | None = None,
    ) -> Forecast:
        """Predict one new run's loss. Given `flops` alone, the run has the compute-optimal size.

        The interval combines the parameters' error, the run's own noise and misspecification.
        """
        check_variables(flops, params, tokens)
        run = {name: float(value) for name, value in self._complete(flops, params, tokens).items()}
        if self.powers == IN_COMPUTE and (params or tokens):
            self._form.sizes.check_ratio(run["tokens"] / run["params"])
        loss = self.loss(**run)
        below, above = (math.hypot(end, self.scatter) for end in self._margins(run))
        low, high = loss * math.exp(-below), loss * math.exp(above)
        return Forecast(loss, low, high, run["flops"], run.get("params"), run.get("tokens"))

    def _margins(self, run: dict[str, float]) -> tuple[float, float]:
        """Return the margins in log loss, below and above, for the parameters and the form."""
        form, wanted = self._form, np.log([run[power.variable] for power in self.powers])
        terms = form.terms(wanted[:, None])
        loss = terms.loss(self._best)
        below, above = np.quantile(np.log(terms.loss(self._refits) / loss), _TAILS)
        # If the form is wrong, the costliest runs pull elsewhere. That counts as a standard error.
        pull = 2 * math.log((terms.loss(self._reweighted) / loss).item())
        unseen = extrapolation_margin(
            lambda logs: np.log(form.terms(logs.T).loss(self._best)[0]), form.logs.T, wanted
        )
        return math.hypot(below, min(pull, 0), unseen), math.hypot(above, max(pull, 0), unseen)

    def _complete(
        self, flops: float | None, params: float | None, tokens: float | None
    ) -> dict[str, float]:
        sizes = self._form.sizes
        if params and tokens:
            flops = flops or sizes.convert(float(params) * float(tokens), to="flops")
            return {"flops": flops, "params": params, "tokens": tokens}
        assert flops
        if self.powers == IN_COMPUTE and (sizes.shapes is None or not (params or tokens)):
            return {"flops": flops}
        product = sizes.convert(flops, to="product")
        params = params or (product / tokens if tokens else self._best_params(product))
        return {"flops": flops, "params": params, "tokens": tokens or product / params}

    def _best_params(self, product: float) -> float:
        """Return the compute-optimal size, given params times tokens."""
        a, b, alpha, beta = (self.values[name] for name in ("A", "B", "alpha", "beta"))
        log = (math.log(alpha * a / (beta * b)) + beta * math.log(product)) / (alpha + beta)
        return math.exp(np.clip(log, -100, 100))

    def formula(self) -> str:
        terms = [f"{each.coefficient} / {each.variable}^{each.exponent}" for each in self.powers]
        return " + ".join(["loss = E", *terms])

    def to_raw(self) -> dict[str, Any]:
        return {
            "formula": self.formula(),
            **self.values,
            "standard_errors": self.errors,
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "objective": self.objective,
            "points": self.points,
            "resampled": self.resampled,
            "warnings": self.warnings,
        }

    def summary(self) -> str:
        lines = [f"{self.formula()}, from {self.points} runs"]
        for name, value in self.values.items():
            uncertainty = "pinned"
            if name in self.errors:
                low, high = self.intervals[name]
                uncertainty = f"+- {self.errors[name]:<9.3g} 95%: {low:.4g} to {high:.4g}"
            lines.append(f"  {name:<5} {value:<11.6g} {uncertainty}")
        if len(self.powers) == 2:
            share = self.values["beta"] / (self.values["alpha"] + self.values["beta"])
            lines.append(f"  The best model size grows as compute^{share:.3f}.")
        return with_warnings(lines, self.warnings)


def fit_power_law(
    results: Iterable[Result], *, floor: float | None = None, least_squares: bool = False
) -> Law:
    """Fit loss = E + A / flops^alpha. `floor` pins E, and 0 gives a plain power law.

    The objective is the summed Huber loss on logs, or else least squares on the loss itself.
    """
    return _fit(results, IN_COMPUTE, floor, False, least_squares)


def fit_params_tokens_law(
    results: Iterable[Result],
    *,
    floor: float | None = None,
    same_exponent: bool = False,
    least_squares: bool = False,
) -> Law:
    """Fit loss = E + A / params^alpha + B / tokens^beta. `same_exponent` sets alpha = beta."""
    return _fit(results, IN_PARAMS_AND_TOKENS, floor, same_exponent, least_squares)


def _fit(
    results: Iterable[Result], powers: Powers, floor: float | None, tied: bool, least_squares: bool
) -> Law:
    runs, warnings = converged_runs(results)
    if not all(is_positive(getattr(run, power.variable)) for run in runs for power in powers):
        raise UserError("This law needs every run's params and tokens. Fill them in.")
    rows = place(runs)
    runs = [row.result for row in rows]
    form = Form(runs, powers, floor, tied)
    form.check()
    objective: Objective = Squares() if least_squares else HuberOnLogs()
    best, cost = form.solve(objective)
    values = {name: float(value[0]) for name, value in form.named(best).items()}
    for power in form.powers:
        if values[power.exponent] < 1e-4:
            raise UserError(
                f"Loss does not fall as {power.variable} grows, other things being equal, so this "
                "law does not fit. Spread the runs wider, or try --law power."
            )

    terms = form.terms(form.logs)
    # The costliest third of the runs count in full, and the others in proportion to their FLOPs.
    shares = np.exp(np.minimum(form.sizes.flops - np.quantile(form.sizes.flops, 2 / 3), 0))
    reweighted, _ = minimise(terms, objective, best, form.losses[None], shares[None])
    fitted = terms.loss(best)[0]
    jacobian = terms.jacobian(best)[0] / fitted[:, None]
    others = resample(rows, np.log(form.losses / fitted), jacobian)
    losses = fitted[others.indices] * np.exp(others.residuals)
    terms = form.terms(form.logs[:, others.indices])
    refits, _ = minimise(terms, objective, best, losses, others.weights)
    draws = form.named(refits)
    ends = {name: [*np.quantile(draws[name], _TAILS).tolist(), values[name]] for name in draws}
    law = Law(
        powers=form.powers,
        values={"E": form.floor or 0.0, **values},
        errors={name: float(draw.std(ddof=1)) for name, draw in draws.items()},
        intervals={name: (min(ends[name]), max(ends[name])) for name in draws},
        objective=cost,
        points=len(runs),
        resampled=others.method,
        warnings=warnings,
        scatter=others.scatter,
        _form=form,
        _best=best,
        _refits=refits,
        _reweighted=reweighted,
    )
    return replace(law, warnings=[*warnings, *_instabilities(law, form.losses, fitted)])


def _instabilities(law: Law, losses: np.ndarray, fitted: np.ndarray) -> Iterator[str]:
    if "E" in law.intervals:
        low, high = law.intervals["E"]
        if high - low > 0.25 * losses.min() or law.values["E"] < 0.01 * losses.min():
            yield (
                f"The floor is weakly determined ({low:.3g} to {high:.3g}), so extrapolation is "
                "unstable. Pin it (--floor), or widen the ladder."
            )
    for power in law.powers:
        low, high = law.intervals[power.exponent]
        if high - low > law.values[power.exponent]:
            yield f"{power.exponent} is unstable ({low:.3g} to {high:.3g}). Add runs."
    residuals = np.abs(losses / fitted - 1)
    if far := np.count_nonzero(residuals > 0.05):
        yield (
            f"The law misses {far} of {len(losses)} runs by over 5%, which are kept in the fit. "
            f"The worst is off by {residuals.max():.0%} (loss {losses[residuals.argmax()]:.4g})."
        )
