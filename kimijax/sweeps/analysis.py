"""Fits a study's finished runs, and gathers all that verdict.json holds."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.fit import (
    Comparison,
    Differences,
    IsoFlop,
    Law,
    Result,
    Share,
    fit_isoflop,
    fit_params_tokens_law,
)
from kimijax.fit.intervals import difference, mean_of
from kimijax.results import summary
from kimijax.results.schema import (
    BEFORE,
    Fairness,
    FittedLaw,
    Standing,
    StudyVerdict,
    TuningCurve,
    TuningRecord,
)
from kimijax.results.study import StudyResults
from kimijax.sweeps.fairness import config_differences, findings
from kimijax.sweeps.forecast import check_predictions
from kimijax.sweeps.grid import Design
from kimijax.sweeps.lr_search import SearchCurve
from kimijax.sweeps.metrics import Metric
from kimijax.sweeps.rules import SETTINGS, LearningRateRule, Rule, Setting
from kimijax.sweeps.state import StudyState

_UNPREDICTED = "The top rung ran without a prediction: the rungs below it supported no fit."
_NO_FIT_AFTER_RL = "A study with RL is judged by accuracy and length, so it has no multiplier."


@dataclass(frozen=True)
class StudyOutcome:
    """What a study has found. `comparison` is None if its results support no fit."""

    folder: Path
    comparison: Comparison | Differences | None
    results: StudyResults = field(repr=False)

    @property
    def failures(self) -> list[str]:
        """The runs that ended in an error, each with the reason."""
        return self.results.verdict.failures

    def to_raw(self) -> dict[str, Any]:
        """Return the contents of verdict.json."""
        return self.results.verdict.to_raw()

    def summary(self) -> str:
        return summary.summary(self.results)


def conclude(state: StudyState) -> StudyOutcome:
    """Fit the runs that have finished so far, and write the verdict."""
    design, metric = state.design, state.metrics[0]
    fits = {each.column: _fit(state, each) for each in state.metrics}
    comparison, raw = fits[metric.column]
    are_losses = not (design.has_rl or metric.higher_is_better)
    losses = list(state.results(state.endpoints, metric).values()) if are_losses else []
    # With one budget for each size, size and data grow together and cannot be told apart.
    has_budgets = any(len(point.steps) > 1 for point in design.points.values())
    failed = state.with_status("failed", state.distinct())
    verdict = StudyVerdict(
        **raw,
        study=design.study.name,
        notes=design.study.notes,
        complete=all(state.status(run) in ("finished", "diverged") for run in state.runs),
        metric=metric.column,
        common_text=design.common and design.common.sentence,
        metrics={name: own for name, (_, own) in fits.items() if not design.has_rl},
        fairness=Fairness(differences=config_differences(design), findings=findings(state)),
        tuning=_tuning(state),
        shares=_shares(design, comparison) if isinstance(comparison, Comparison) else [],
        held_out=list(check_predictions(state)),
        laws=_laws(design, losses, fit_params_tokens_law) if losses and has_budgets else {},
        isoflop=_laws(design, losses, fit_isoflop) if losses and design.study.flops else {},
        standings=list(_standings(state)),
        failures=[f"{run.label}: {state.failures[run.name]}" for run in failed],
    )
    if design.held_out and verdict.complete and not verdict.held_out:
        verdict.warnings.append(_UNPREDICTED)
    if design.has_rl:
        verdict.warnings += _rl_warnings(state)
    verdict.write(state.folder)
    results = StudyResults(**dict(state.manifest()), folder=state.folder, verdict=verdict)
    return StudyOutcome(state.folder, comparison, results)


def _fit(state: StudyState, metric: Metric) -> tuple[Comparison | Differences | None, Raw]:
    """Return the comparison by one metric, if there is one, and its part of the verdict."""
    raw: Raw = {"baseline": state.design.baseline, "verdicts": {}, "warnings": []}
    raw |= {"higher_is_better": metric.higher_is_better, "no_fit": None}
    if state.design.has_rl:
        return None, raw | {"no_fit": _NO_FIT_AFTER_RL}
    try:
        comparison = state.compare(state.endpoints, metric)
    except UserError as error:
        return None, raw | {"no_fit": str(error)}
    return comparison, raw | comparison.to_raw()


def _shares(design: Design, comparison: Comparison) -> list[Share]:
    changes = design.study.changes
    if len(changes) < 2 or design.arms[0].changes != frozenset():
        return []
    held = {arm.name: arm.changes for arm in design.arms if arm.changes is not None}
    return comparison.shares({arm: [c for c in changes if c in own] for arm, own in held.items()})


def _laws(
    design: Design, results: list[Result], fit: Callable[[list[Result]], Law | IsoFlop]
) -> dict[str, FittedLaw]:
    laws = {}
    for arm in (arm.name for arm in design.arms):
        try:
            law = fit([result for result in results if result.arm == arm])
            laws[arm] = FittedLaw(sentence=f"{arm}: {law.summary()}", fit=law.to_raw())
        except UserError as error:
            laws[arm] = FittedLaw(sentence=f"{arm}: no fit. {error}", fit=None)
    return laws


def _standings(state: StudyState) -> Iterator[Standing]:
    """Compare the arms of a study with RL by their scores on held-out episodes, seed by seed."""
    points: dict[tuple[str, str, str], dict[str, dict[int, float]]] = {}
    for run in state.endpoints:
        if "reward" in (scores := state.scores(run)):
            own = points.setdefault((run.point.arm.name, run.point.rung, run.budget), {})
            for name, value in scores.items():
                own.setdefault(name, {})[run.seed] = value
    baseline = state.design.baseline
    for (arm, rung, budget), own in points.items():
        theirs = points.get((baseline, rung, budget), {}) if arm != baseline else {}
        yield Standing(
            arm=arm,
            rung=rung,
            budget=budget,
            scores={name: mean_of(list(seeds.values())) for name, seeds in own.items()},
            gains={n: difference(own[n], own[BEFORE + n]) for n in own if BEFORE + n in own},
            differences={n: difference(own[n], theirs[n]) for n in own if n in theirs},
        )


def _rl_warnings(state: StudyState) -> Iterator[str]:
    finished = state.with_status("finished", state.endpoints)
    if unscored := [run.label for run in finished if "reward" not in state.scores(run)]:
        yield (
            "These runs have no accuracy, because they do not end with RL or all their held-out "
            f"episodes failed: {'; '.join(unscored)}."
        )
    if failing := [run.label for run in finished if state.scores(run).get("failed")]:
        yield f"Some held-out episodes failed, and do not count, in: {'; '.join(failing)}."
    if any(len(point.seeds) < 2 for point in state.design.points.values()):
        yield "One seed gives no interval. Set seeds=3."


def _tuning(state: StudyState) -> TuningRecord:
    rules = {arm.name: state.rules(arm) for arm in state.design.arms}
    sections = {
        each.section: {arm: own[each].to_raw() for arm, own in rules.items() if each in own}
        for each in SETTINGS
    }
    return TuningRecord(
        searched=state.design.study.tuning is not None,
        sentence=_tuning_sentence(state.design, rules.values()),
        origins=[f"{arm}: {rule.origin()}." for arm, own in rules.items() for rule in own.values()],
        curves=[
            _tuning_curve(arm, rung, setting.field(), curve)
            for arm, search in state.searches.items()
            for rung, curves in search.curves.items()
            for setting, curve in curves.items()
        ],
        **sections,
    )


def _tuning_curve(arm: str, rung: str, setting: str, curve: SearchCurve) -> TuningCurve:
    losses = curve.losses
    return TuningCurve(
        arm=arm,
        rung=rung,
        setting=setting,
        loss=[None if x is None or not math.isfinite(x) else x for x in losses.values()],
        diverged=[value for value, loss in losses.items() if loss == math.inf],
        **{name: getattr(curve, name) for name in ("params", "best", "optimum", "on_edge")},
        **{setting: list(losses)},
    )


def _tuning_sentence(design: Design, rules: Iterable[dict[Setting, Rule]]) -> str:
    start = "Learning rates were given beforehand; this study did not search for them."
    if design.study.tuning:
        nouns = " and the ".join(setting.noun for setting in design.study.searched)
        rest = "; the other rungs follow a rule" * (design.tuned_rungs != design.rungs)
        rungs = ", ".join(design.tuned_rungs)
        start = f"Every arm had the same search for the {nouns}, on {rungs}{rest}."
    searched = [LearningRateRule in own and bool(own[LearningRateRule].search) for own in rules]
    if all(searched) or LearningRateRule in design.study.searched:
        whose = "the search" if design.study.tuning else "their own search"
        return f"{start} The intervals include the uncertainty that {whose} left."
    if any(searched):
        return f"{start} The intervals include the uncertainty of those that came from a search."
    return f"{start} The verdict holds at these learning rates, which may not be the arms' best."
