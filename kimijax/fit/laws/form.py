"""The functional form of a law, as the solver sees it, and the runs that it is fitted to."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from kimijax.errors import UserError
from kimijax.fit import observations
from kimijax.fit.laws.solver import HuberOnLogs, Objective, Parameters, Terms, minimise
from kimijax.fit.observations import DIVERGED, SAME_COMPUTE, Result, describe, is_positive, levels

_MOST_SEARCHED = 500
_OTHER_RATIO = 30


class Power(NamedTuple):
    """A power is the term `coefficient / variable^exponent`, given by those three names."""

    coefficient: str
    variable: str
    exponent: str


Powers = tuple[Power, ...]
IN_COMPUTE = (Power("A", "flops", "alpha"),)
IN_PARAMS_AND_TOKENS = (Power("A", "params", "alpha"), Power("B", "tokens", "beta"))


class Form:
    """A form orders a law's parameters: log coefficients, exponents, then E unless it is pinned.

    The variables' logs are centred, which decouples each coefficient from its exponent.
    """

    def __init__(
        self, runs: list[Result], powers: Powers, floor: float | None = None, tied: bool = False
    ) -> None:
        self.powers, self.floor, self.tied = powers, floor, tied
        self.sizes = Sizes(runs)
        self.losses = np.array([run.loss for run in runs])
        self.lowest = float(self.losses.min())
        self.logs = self.logs_of(runs)
        self.centres = self.logs.mean(axis=1)
        self.exponents = [len(powers) + (0 if tied else index) for index in range(len(powers))]
        self.size = self.exponents[-1] + 1 + (floor is None)

    def logs_of(self, runs: list[Result]) -> Float[np.ndarray, "variables rows"]:
        return np.log([[float(getattr(run, p.variable)) for run in runs] for p in self.powers])

    def terms(self, logs: Float[np.ndarray, "variables rows"]) -> Terms:
        design = np.zeros((len(self.powers), logs.shape[1], self.size))
        for index, exponent in enumerate(self.exponents):
            design[index, :, index] = 1
            design[index, :, exponent] = self.centres[index] - logs[index]
        return Terms(design, self.floor, self.lowest)

    def solve(self, objective: Objective) -> tuple[Parameters, float]:
        """Return the optimum, as a batch of one, and its cost. A large table is sampled first."""
        starts, rows = self._starts(), np.arange(len(self.losses))
        if len(rows) > _MOST_SEARCHED:
            sample = np.random.default_rng(0).choice(rows, _MOST_SEARCHED, replace=False)
            starts = np.vstack([self._best_of(starts, sample, objective)[0], starts[0]])
        return self._best_of(starts, rows, objective)

    def _best_of(
        self, starts: Parameters, rows: Int[np.ndarray, " rows"], objective: Objective
    ) -> tuple[Parameters, float]:
        terms, losses = self.terms(self.logs[:, rows]), self.losses[None, rows]
        optima, costs = minimise(terms, objective, starts, losses, np.ones_like(losses))
        return optima[[costs.argmin()]], float(costs.min())

    def _starts(self) -> Parameters:
        """Return a grid of starting points that suits the data's scale, whatever their units."""
        floors = self.lowest * np.array([0.3, 0.8]) if self.floor is None else [self.floor]
        splits = [[1.0]] if len(self.powers) == 1 else [[0.25, 0.75], [0.75, 0.25]]
        exponents = itertools.product([0.05, 0.25, 0.7], repeat=len(set(self.exponents)))
        starts = []
        for floor, split, chosen in itertools.product(floors, splits, exponents):
            heights = np.log(np.multiply(split, np.median(self.losses) - floor))
            starts.append([*heights, *chosen, floor / self.lowest][: self.size])
        return np.array(starts)

    def named(self, parameters: Parameters) -> dict[str, Float[np.ndarray, " batch"]]:
        """Return the free parameters by name, as the law is written."""
        values = {"E": self.lowest * parameters[:, -1]} if self.floor is None else {}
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
        observations.check_floor(self.floor, self.lowest)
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


class Sizes:
    """The logs of the runs' FLOPs, and of their params and tokens if every run has both.

    FLOPs per parameter and token vary with size, so each conversion follows the nearest run.
    """

    def __init__(self, runs: list[Result]) -> None:
        self.flops = np.log([float(run.flops) for run in runs])
        shapes = [(run.params, run.tokens) for run in runs]
        known = all(map(is_positive, itertools.chain(*shapes)))
        self.shapes = np.log(np.array(shapes, dtype=float)) if known else None

    def convert(self, value: float, to: Literal["flops", "product"]) -> float:
        """Convert the product of a run's params and tokens to its FLOPs, or back."""
        if self.shapes is None:
            raise UserError(
                "This law is in FLOPs, and its runs do not say what params and tokens cost. "
                "Give flops alone, or add params and tokens to the table."
            )
        products = self.shapes.sum(axis=1)
        given, wanted = (products, self.flops) if to == "flops" else (self.flops, products)
        nearest = np.abs(given - math.log(value)).argmin()
        return value * math.exp(wanted[nearest] - given[nearest])

    def check_ratio(self, ratio: float) -> None:
        """Refuse a ratio of tokens to params far from the runs', where a law in FLOPs fails."""
        assert self.shapes is not None
        seen = np.exp(self.shapes[:, 1] - self.shapes[:, 0])
        if not seen.min() / _OTHER_RATIO <= ratio <= seen.max() * _OTHER_RATIO:
            raise UserError(
                f"That run has {ratio:.3g} tokens per parameter, and this law's runs have "
                f"{seen.min():.3g} to {seen.max():.3g}. Predict from flops alone, or fit a law in "
                "params and tokens to several token budgets."
            )


def converged_runs(results: Iterable[Result]) -> tuple[list[Result], list[str]]:
    """Return the runs that finished and did not diverge, and a warning for each of the others.

    A high loss only makes a run a suspect, since it is normal for the smallest runs and at the ends
    of an IsoFLOP budget. It has diverged if it is also far above the law of the other runs.
    """
    usable, warnings = observations.usable_results(results)
    plausible, notes = observations.without_diverged(usable)
    limit = DIVERGED * np.median([run.loss for run in usable])
    trusted = dict.fromkeys(run for run in plausible if run.loss <= limit)
    suspects = [run for run in usable if run not in trusted]
    if not suspects or not (form := _richest_form(list(trusted), suspects)):
        return plausible, warnings + notes
    expected = form.terms(form.logs_of(suspects)).loss(form.solve(HuberOnLogs())[0])[0]
    diverged = {
        run: f"Left out {describe(run)} as diverged: its loss, {run.loss:.4g}, is over "
        f"{DIVERGED} times the {loss:.4g} that the other runs predict."
        for run, loss in zip(suspects, expected, strict=True)
        if run.loss > DIVERGED * loss
    }
    return [run for run in usable if run not in diverged], [*warnings, *diverged.values()]


def _richest_form(runs: list[Result], others: list[Result]) -> Form | None:
    if all(is_positive(run.params) and is_positive(run.tokens) for run in (*runs, *others)):
        with contextlib.suppress(UserError):
            form = Form(runs, IN_PARAMS_AND_TOKENS)
            form.check()
            return form
    return Form(runs, IN_COMPUTE) if len(levels(run.flops for run in runs)) >= 3 else None
