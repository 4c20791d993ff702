"""The analysis behind `kimijax fit`: chooses the laws that a table supports, and fits them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from kimijax.display.formatting import with_warnings
from kimijax.errors import UserError
from kimijax.fit.comparison.compare import Comparison, compare
from kimijax.fit.comparison.verdict import Differences
from kimijax.fit.laws.form import converged_runs
from kimijax.fit.laws.isoflop import IsoFlop, fit_isoflop
from kimijax.fit.laws.law import Law, fit_params_tokens_law, fit_power_law
from kimijax.fit.observations import Result, grouped, is_one_size, is_positive, without_diverged
from kimijax.fit.optima import best_sizes
from kimijax.fit.tables.entries import needs_sizes, sizes
from kimijax.fit.tables.numbers import number_or_nan
from kimijax.fit.tables.table import Table

LawName = Literal["power", "params-tokens", "same-exponent", "isoflop"]
Target = dict[str, float]
"""A target is the size of a run to predict: its flops, or its params and tokens."""

_VARIABLES = ("flops", "params", "tokens")


@dataclass
class Analysis:
    """An analysis holds laws by arm, verdicts if there is a baseline, and the rows that it used."""

    table: Table
    one_arm: bool
    floor: float | None
    least_squares: bool
    laws: dict[str, Law | IsoFlop] = field(default_factory=dict)
    without_floor: dict[str, Law] = field(default_factory=dict)
    comparison: Comparison | Differences | None = None
    predictions: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_raw(self) -> dict[str, Any]:
        laws = {arm: law.to_raw() for arm, law in self.laws.items()}
        for arm, plain in self.without_floor.items():
            laws[arm]["without_floor"] = plain.to_raw()
        raw = self.comparison.to_raw() if self.comparison else {}
        if laws:
            raw |= {"law": next(iter(laws.values()))} if self.one_arm else {"laws": laws}
        if self.predictions:
            raw["predictions"] = self.predictions
        if len(self.predictions) == 1:
            raw["prediction"] = self.predictions[0]
        of_laws = [self.label(arm) + text for arm in laws for text in laws[arm]["warnings"]]
        warnings = [*self.warnings, *raw.get("warnings", ()), *of_laws]
        return raw | self.table.to_raw() | {"warnings": warnings}

    def summary(self) -> str:
        parts = [self.comparison.summary()] if self.comparison else []
        for arm, law in self.laws.items():
            parts.append(self.label(arm) + law.summary())
            if plain := self.without_floor.get(arm):
                low, high = plain.intervals["alpha"]
                parts.append(
                    f"  With no floor: A {plain.values['A']:.6g}, "
                    f"alpha {plain.values['alpha']:.6g} (95%: {low:.4g} to {high:.4g})."
                )
        measure = "score" if self.table.higher_is_better else "loss"
        for each in self.predictions:
            size = ", ".join(f"{each[name]:.3g} {name}" for name in _VARIABLES if name in each)
            parts.append(
                f"{self.label(each['arm'])}At {size}, the predicted {measure} is "
                f"{each['loss']:.4f} (95%: {each['low']:.4f} to {each['high']:.4f})."
            )
        return f"{with_warnings(parts, self.warnings)}\n{self.table.summary()}"

    def label(self, arm: str) -> str:
        return "" if self.one_arm else f"{arm}: "


def parse_target(text: str) -> Target:
    """Parse a target such as `params=13B,tokens=5e12` or `flops=1e21`."""
    pairs = [part.partition("=") for part in text.split(",")]
    target = {name.strip().lower(): number_or_nan(value) for name, _, value in pairs}
    is_valid = target.keys() <= set(_VARIABLES) and all(map(is_positive, target.values()))
    is_complete = len(target) == 2 or target.keys() == {"flops"}
    if not (is_valid and is_complete and len(target) == len(pairs)):
        raise UserError(f"--predict {text}: write it like params=13B,tokens=5e12 or flops=1e21.")
    return target


def analyse(
    table: Table,
    *,
    baseline: str | None = None,
    law: LawName | None = None,
    floor: float | None = None,
    least_squares: bool = False,
    targets: Sequence[Target] = (),
    progress: Callable[[str, float], None] = lambda step, done: None,
) -> Analysis:
    """Compare the arms if there is a `baseline`, and fit their laws if not, or if one is needed.

    `progress` is told of each step as it starts, with the share of the steps that are done.
    """
    arms = grouped(table.results(), lambda result: result.arm)
    if not sizes(table.sheets[0]) and (baseline is None or law or targets):
        raise needs_sizes(table.sheets[0], "its arms are only compared, with --baseline")
    chosen = law or _default_law(arms, baseline, targets)
    analysis = Analysis(table, len(arms) == 1, floor, least_squares, warnings=list(table.warnings))
    steps = 1 + (baseline is not None) + len(arms) * bool(chosen) + bool(targets)
    done = itertools.count(1)

    def start(step: str) -> None:
        progress(step, next(done) / steps)

    try:
        _check_options(analysis, baseline, chosen)
        if baseline is not None:
            start(f"Comparing {len(table.results()):,} runs")
            baseline = _arm_called(baseline, arms)
            analysis.comparison = compare(
                table.results(), baseline, floor=floor, higher_is_better=table.higher_is_better
            )
            if floor is not None and not chosen and isinstance(analysis.comparison, Differences):
                raise UserError("These runs are compared without a curve. Leave out --floor.")
        if chosen:
            _add_laws(analysis, chosen, start, is_named=bool(law))
        if targets:
            start("Predicting")
            analysis.predictions = list(_predictions(analysis, targets, by_law=bool(law)))
    except UserError as error:
        raise UserError(f"{table.name}: {error}\n{table.summary()}") from None
    analysis.table = _as_fitted(table, chosen, is_compared=baseline is not None)
    return analysis


def _default_law(
    arms: dict[str, list[Result]], baseline: str | None, targets: Sequence[Target]
) -> LawName | None:
    """Choose a law. Arms get one in params and tokens only if a prediction needs it."""
    is_sized = all(run.params and run.tokens for runs in arms.values() for run in runs)
    if any(target.keys() != {"flops"} for target in targets):
        return "params-tokens"
    if baseline is not None:
        return None
    return "params-tokens" if is_sized and len(arms) == 1 else "power"


def _check_options(analysis: Analysis, baseline: str | None, law: LawName | None) -> None:
    table, runs = analysis.table, analysis.table.results()
    if baseline is None and len({run.arm for run in runs}) > 1 and is_one_size(runs):
        raise UserError("Runs of one size fit no law. Compare their arms with --baseline ARM.")
    if baseline is not None and "arm" not in table.columns:
        raise UserError("--baseline needs an arm column. Name it with --column arm=NAME.")
    if law and table.higher_is_better:
        raise UserError(
            f"Laws describe a loss, and {table.columns['loss']!r} is a score. Compare arms in it "
            "with --baseline and no --law, or name a loss with --column loss=NAME."
        )
    if analysis.least_squares and law in (None, "isoflop"):
        raise UserError("--least-squares is for --law power, params-tokens or same-exponent.")
    if analysis.floor is not None and law == "isoflop" and baseline is None:
        raise UserError("An IsoFLOP fit has no floor. Leave out --floor.")


def _arm_called(name: str, arms: Collection[str]) -> str:
    """Return the table's spelling of an arm's name, given in any case or as an equal number."""
    alike = [arm for arm in arms if arm.casefold() == name.casefold()]
    equal = [arm for arm in arms if number_or_nan(arm) == number_or_nan(name)]
    return next(iter(alike + equal), name)


def _add_laws(
    analysis: Analysis, name: LawName, start: Callable[[str], None], is_named: bool
) -> None:
    floor, least_squares = analysis.floor, analysis.least_squares
    power = partial(fit_power_law, floor=floor, least_squares=least_squares)
    params_tokens = partial(fit_params_tokens_law, floor=floor, least_squares=least_squares)
    fitters: dict[LawName, Callable[[list[Result]], Law | IsoFlop]] = {
        "power": power,
        "params-tokens": params_tokens,
        "same-exponent": partial(params_tokens, same_exponent=True),
        "isoflop": fit_isoflop,
    }
    results = analysis.table.results()
    if name == "power":
        results, notes = best_sizes(results)
        analysis.warnings += [] if analysis.comparison else notes
    refusals = []
    for arm, own in grouped(results, lambda result: result.arm).items():
        start(f"{analysis.label(arm)}Fitting a law to {len(own):,} runs")
        try:
            analysis.laws[arm] = fitters[name](own)
        except UserError as error:
            hint = "" if is_named or name == "power" else " For a law in FLOPs, use --law power."
            refusal = f"{error}{hint}"
            refusals.append(refusal if analysis.one_arm else f"No law for {arm}: {refusal}")
            continue
        if name == "power" and floor is None:
            with contextlib.suppress(UserError):
                analysis.without_floor[arm] = power(own, floor=0.0)
    if not analysis.laws and not (analysis.comparison and is_named):
        raise UserError(" ".join(refusals[:3]))
    analysis.warnings += refusals


def _predictions(
    analysis: Analysis, targets: Sequence[Target], by_law: bool
) -> Iterator[dict[str, Any]]:
    """Predict each target. A comparison predicts from flops, unless a law was asked for."""
    comparison = analysis.comparison
    for target in targets:
        made: dict[str, Any]
        if comparison is None or by_law or target.keys() != {"flops"}:
            made = {arm: law.predict(**target) for arm, law in analysis.laws.items()}
        else:
            arms = (comparison.baseline, *comparison.verdicts)
            made = {arm: comparison.predict(arm, target["flops"]) for arm in arms}
        if not made:
            raise UserError(" ".join(["--predict has no law to use.", *analysis.warnings]))
        for arm, each in made.items():
            fields = {name: getattr(each, name, None) for name in _VARIABLES}
            size = {name: value for name, value in fields.items() if value} | target
            yield {"arm": arm, **size, "loss": each.loss, "low": each.low, "high": each.high}


def _as_fitted(table: Table, law: LawName | None, is_compared: bool) -> Table:
    """Return the table without the rows that every fit has left out."""
    table = table.keeping(set(table.results()), "it repeats another row exactly")
    if law in (None, "power"):

        def lowest_best(run: Result) -> Result:
            return replace(run, loss=-run.loss) if table.higher_is_better else run

        best, _ = best_sizes(list(map(lowest_best, table.results())))
        table = table.keeping(map(lowest_best, best), "another size does better at its budget")
    if table.higher_is_better:
        return table
    converged = set(without_diverged(table.results())[0] if is_compared else ())
    for runs in grouped(table.results(), lambda result: result.arm).values() if law else ():
        converged.update(converged_runs(runs)[0])
    return table.keeping(converged, "it diverged")
