"""What `kimijax fit` does with a table: choose the laws that it supports, and gather them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kimijax.errors import UserError
from kimijax.fit.comparison import Comparison, compare
from kimijax.fit.isoflop import IsoFlop, fit_isoflop
from kimijax.fit.laws import Law, fit_params_tokens_law, fit_power_law
from kimijax.fit.layout import grouped
from kimijax.fit.results import Result
from kimijax.fit.table import Table

LawName = Literal["power", "params-tokens", "same-exponent", "isoflop"]


@dataclass
class Analysis:
    """Laws by arm, verdicts if there is a baseline, and the rows that took no part."""

    left_out: list[str]
    laws: dict[str, Law | IsoFlop] = field(default_factory=dict)
    without_floor: dict[str, Law] = field(default_factory=dict)
    comparison: Comparison | None = None
    warnings: list[str] = field(default_factory=list)
    one_arm: bool = True

    def to_raw(self) -> dict[str, Any]:
        laws = {arm: law.to_raw() for arm, law in self.laws.items()}
        for arm, plain in self.without_floor.items():
            laws[arm]["without_floor"] = plain.to_raw()
        raw = self.comparison.to_raw() if self.comparison else {}
        if laws:
            raw |= {"law": next(iter(laws.values()))} if self.one_arm else {"laws": laws}
        of_laws = [self._label(arm) + text for arm in laws for text in laws[arm]["warnings"]]
        warnings = [*self.warnings, *raw.get("warnings", ()), *of_laws]
        return raw | {"left_out": self.left_out, "warnings": warnings}

    def summary(self) -> str:
        parts = [self.comparison.summary()] if self.comparison else []
        for arm, law in self.laws.items():
            parts.append(self._label(arm) + law.summary())
            if plain := self.without_floor.get(arm):
                low, high = plain.intervals["alpha"]
                parts.append(
                    f"  With no floor: A {plain.values['A']:.6g}, "
                    f"alpha {plain.values['alpha']:.6g} (95%: {low:.4g} to {high:.4g})."
                )
        parts += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([*parts, *(f"Left out {row}." for row in self.left_out)])

    def _label(self, arm: str) -> str:
        return "" if self.one_arm else f"{arm}: "


def analyse(
    table: Table,
    *,
    baseline: str | None = None,
    law: LawName | None = None,
    floor: float | None = None,
    least_squares: bool = False,
) -> Analysis:
    """Verdicts if there is a `baseline`; a law for each arm if there is none, or one is named."""
    results = table.results()
    arms = grouped(results, lambda result: result.arm)
    analysis = Analysis(table.left_out, one_arm=len(arms) == 1)
    try:
        if baseline is not None:
            if "arm" not in table.labels:
                raise UserError("--baseline needs an arm column. Name it with --column arm=NAME.")
            baseline = {arm.casefold(): arm for arm in arms}.get(baseline.casefold(), baseline)
            analysis.comparison = compare(results, baseline, floor=floor)
        if baseline is None or law:
            _add_laws(analysis, arms, law, floor, least_squares)
    except UserError as error:
        left_out = "".join(f"\nLeft out {row}." for row in table.left_out)
        raise UserError(f"{table.path}: {error}{left_out}") from None
    return analysis


def _add_laws(
    analysis: Analysis,
    arms: dict[str, list[Result]],
    name: LawName | None,
    floor: float | None,
    least_squares: bool,
) -> None:
    power = partial(fit_power_law, floor=floor, least_squares=least_squares)
    params_tokens = partial(fit_params_tokens_law, floor=floor, least_squares=least_squares)
    fitters: dict[LawName, Callable[[list[Result]], Law | IsoFlop]] = {
        "power": power,
        "params-tokens": params_tokens,
        "same-exponent": partial(params_tokens, same_exponent=True),
        "isoflop": fit_isoflop,
    }
    refusals = []
    for arm, results in arms.items():
        # Arms are compared in compute, so only a table of one arm defaults to the richer law.
        sized = analysis.one_arm and all(result.params and result.tokens for result in results)
        chosen = name or ("params-tokens" if sized else "power")
        try:
            analysis.laws[arm] = fitters[chosen](results)
        except UserError as error:
            hint = " For a law in compute alone, use --law power." if sized and not name else ""
            refusals.append(f"{error}{hint}" if analysis.one_arm else f"No law for {arm}: {error}")
            continue
        if chosen == "power" and floor is None:
            with contextlib.suppress(UserError):
                analysis.without_floor[arm] = power(results, floor=0.0)
    if not analysis.laws and not analysis.comparison:
        raise UserError(" ".join(refusals))
    analysis.warnings += refusals
