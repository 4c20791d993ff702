"""Scaling laws: loss as a floor plus a power of compute, or of parameters and of tokens."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from kimijax.errors import UserError
from kimijax.fit.checks import check_floor, usable_results
from kimijax.fit.layout import SAME_COMPUTE, Row, levels, place
from kimijax.fit.resample import resample
from kimijax.fit.results import CONFIDENCE, Result, is_positive
from kimijax.fit.solver import HuberOnLogs, Objective, Parameters, Squares, Terms, minimise

_RESAMPLES = 500


@dataclass(frozen=True)
class Power:
    """The term `coefficient / variable^exponent`, by name."""

    coefficient: str
    variable: str
    exponent: str


@dataclass(frozen=True)
class Law:
    """A fitted law. `values`, `errors` (standard) and `intervals` (95%) go by parameter name."""

    powers: tuple[Power, ...]
    values: dict[str, float]
    errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    objective: float
    points: int
    resampled: str
    warnings: list[str]

    def loss(self, **variables: float) -> float:
        """The law at `flops=...`, or at `params=..., tokens=...`."""
        return self.values["E"] + sum(
            self.values[power.coefficient]
            * variables[power.variable] ** -self.values[power.exponent]
            for power in self.powers
        )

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
            doubt = "pinned"
            if name in self.errors:
                low, high = self.intervals[name]
                doubt = f"+- {self.errors[name]:<9.3g} 95%: {low:.4g} to {high:.4g}"
            lines.append(f"  {name:<5} {value:<11.6g} {doubt}")
        if len(self.powers) == 2:
            share = self.values["beta"] / (self.values["alpha"] + self.values["beta"])
            lines.append(f"  The best model size grows as compute^{share:.3f}.")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def fit_power_law(
    results: Iterable[Result], *, floor: float | None = None, least_squares: bool = False
) -> Law:
    """loss = E + A / flops^alpha. `floor` pins E, and 0 gives a plain power law.

    The objective is the summed Huber loss on logs, or else least squares on the loss itself.
    """
    usable, warnings = usable_results(results)
    form = _Form(place(usable), (Power("A", "flops", "alpha"),), floor, tied=False)
    return _fit(form, least_squares, warnings)


def fit_params_tokens_law(
    results: Iterable[Result],
    *,
    floor: float | None = None,
    same_exponent: bool = False,
    least_squares: bool = False,
) -> Law:
    """loss = E + A / params^alpha + B / tokens^beta; `same_exponent` sets alpha = beta."""
    usable, warnings = usable_results(results)
    if not all(is_positive(result.params) and is_positive(result.tokens) for result in usable):
        raise UserError("This law needs every run's params and tokens. Fill them in.")
    powers = (Power("A", "params", "alpha"), Power("B", "tokens", "beta"))
    form = _Form(place(usable), powers, floor, tied=same_exponent)
    return _fit(form, least_squares, warnings)


class _Form:
    """Lays a law out for the solver: log coefficients, exponents, then log E unless pinned.

    The variables' logs are centred, which decouples each coefficient from its exponent.
    """

    def __init__(
        self, rows: list[Row], powers: tuple[Power, ...], floor: float | None, tied: bool
    ) -> None:
        self.rows, self.powers, self.floor, self.tied = rows, powers, floor, tied
        self.losses = np.array([row.result.loss for row in rows])
        self.logs = np.log([[getattr(row.result, p.variable) for row in rows] for p in powers])
        self.centres = self.logs.mean(axis=1)
        self.exponents = [len(powers) + (0 if tied else index) for index in range(len(powers))]
        self.size = self.exponents[-1] + 1 + (floor is None)

    def terms(self) -> Terms:
        design = np.zeros((len(self.powers) + (self.floor is None), len(self.rows), self.size))
        for index, exponent in enumerate(self.exponents):
            design[index, :, index] = 1
            design[index, :, exponent] = self.centres[index] - self.logs[index]
        if self.floor is None:
            design[-1, :, -1] = 1
        return Terms(design, self.floor or 0.0)

    def starts(self) -> Parameters:
        """A grid that fits the data's own scale, whatever their units."""
        floors = self.losses.min() * np.array([0.3, 0.8]) if self.floor is None else [self.floor]
        splits = [[1.0]] if len(self.powers) == 1 else [[0.25, 0.75], [0.75, 0.25]]
        exponents = itertools.product([0.05, 0.25, 0.7], repeat=len(set(self.exponents)))
        starts = []
        for floor, split, chosen in itertools.product(floors, splits, exponents):
            heights = np.log(np.multiply(split, np.median(self.losses) - floor))
            starts.append([*heights, *chosen, *([np.log(floor)] if self.floor is None else [])])
        return np.array(starts)

    def named(self, parameters: Parameters) -> dict[str, Float[np.ndarray, " batch"]]:
        """The free parameters, as the law is written."""
        values = {"E": np.exp(parameters[:, -1])} if self.floor is None else {}
        exponents = parameters[:, self.exponents]
        for index, power in enumerate(self.powers):
            logs = parameters[:, index] + exponents[:, index] * self.centres[index]
            values[power.coefficient] = np.exp(np.clip(logs, -300, 300))
        return values | {power.exponent: exponents[:, i] for i, power in enumerate(self.powers)}

    def check(self) -> None:
        """Refuse data that cannot determine the parameters."""
        points = np.unique(np.round(self.logs / SAME_COMPUTE), axis=1).shape[1]
        if points <= self.size:
            fix = "Add runs, or pin the floor (--floor)." if self.floor is None else "Add runs."
            raise UserError(
                f"{points} distinct points cannot support a law of {self.size} parameters. {fix}"
            )
        check_floor(self.floor, self.losses.min())
        for power, logs in zip(self.powers, self.logs, strict=True):
            if (count := len(levels(np.exp(logs)))) < (needed := 2 if self.tied else 3):
                raise UserError(
                    f"The law needs {needed} distinct values of {power.variable} or more, and "
                    f"there are {count}. Add runs."
                )
        if len(self.powers) == 2 and abs(np.corrcoef(self.logs)[0, 1]) > 0.9995:
            raise UserError(
                "Tokens follow params in lockstep, so the law's two terms cannot be told apart. "
                "Train some sizes on several token budgets."
            )


def _fit(form: _Form, least_squares: bool, warnings: list[str]) -> Law:
    form.check()
    terms, starts = form.terms(), form.starts()
    objective: Objective = Squares() if least_squares else HuberOnLogs()
    optima, costs = minimise(
        terms, objective, starts, form.losses[None], np.ones((1, len(form.rows)))
    )
    best = optima[[costs.argmin()]]
    values = {name: float(value[0]) for name, value in form.named(best).items()}
    for power in form.powers:
        if values[power.exponent] < 1e-4:
            raise UserError(
                f"Loss does not fall as {power.variable} grows, other things being equal, so this "
                "law does not fit. Leave out diverged runs, or try --law power."
            )

    fitted = terms.loss(best)[0]
    others = resample(form.rows, fitted, terms.jacobian(best)[0], _RESAMPLES)
    # A floor that has vanished cannot grow back, since its gradient has vanished with it.
    vanished = values.get("E", np.inf) < 0.01 * form.losses.min()
    start = starts[:1] if vanished else best
    draws = form.named(minimise(terms, objective, start, others.losses, others.weights)[0])
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    ends = {name: np.quantile(draw, tails).tolist() for name, draw in draws.items()}
    law = Law(
        powers=form.powers,
        values={"E": form.floor or 0.0, **values},
        errors={name: float(draw.std(ddof=1)) for name, draw in draws.items()},
        intervals={
            name: (min(low, values[name]), max(high, values[name]))
            for name, (low, high) in ends.items()
        },
        objective=float(costs.min()),
        points=len(form.rows),
        resampled=others.method,
        warnings=warnings,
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
    misses = np.abs(losses / fitted - 1)
    if far := np.count_nonzero(misses > 0.05):
        yield (
            f"The law misses {far} of {len(losses)} runs by over 5%, at worst by "
            f"{misses.max():.0%} (loss {losses[misses.argmax()]:.4g}). They are kept in the fit."
        )
