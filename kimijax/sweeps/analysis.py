"""Fits a study's finished runs, predicts its held-out rung, and gathers what verdict.json holds."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kimijax import fit
from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.fit import Comparison, Differences, Result
from kimijax.fit.intervals import difference, mean_of
from kimijax.fit.observations import grouped
from kimijax.fit.optima import mean_loss
from kimijax.results import schema, summary
from kimijax.results.schema import BEFORE, FittedLaw, HeldOutCheck, HeldOutPrediction, StudyVerdict
from kimijax.results.study import StudyResults
from kimijax.sweeps.fairness import config_differences, findings
from kimijax.sweeps.grid import Design
from kimijax.sweeps.lr_search import SearchCurve
from kimijax.sweeps.metrics import Metric
from kimijax.sweeps.rules import SETTINGS, LearningRateRule, Rule, Setting
from kimijax.sweeps.runs import Run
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
        fairness=schema.Fairness(differences=config_differences(design), findings=findings(state)),
        tuning=_tuning(state),
        shares=_shares(design, comparison) if isinstance(comparison, Comparison) else [],
        held_out=list(check_predictions(state)),
        laws=_laws(design, losses, fit.fit_params_tokens_law) if losses and has_budgets else {},
        isoflop=_laws(design, losses, fit.fit_isoflop) if losses and design.study.flops else {},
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


def _shares(design: Design, comparison: Comparison) -> list[fit.Share]:
    changes = design.study.changes
    if len(changes) < 2 or design.arms[0].changes != frozenset():
        return []
    held = {arm.name: arm.changes for arm in design.arms if arm.changes is not None}
    return comparison.shares({arm: [c for c in changes if c in own] for arm, own in held.items()})


def _laws(
    design: Design, results: list[Result], fit_law: Callable[[list[Result]], fit.Law | fit.IsoFlop]
) -> dict[str, FittedLaw]:
    laws = {}
    for arm in (arm.name for arm in design.arms):
        try:
            law = fit_law([result for result in results if result.arm == arm])
            laws[arm] = FittedLaw(sentence=f"{arm}: {law.summary()}", fit=law.to_raw())
        except UserError as error:
            laws[arm] = FittedLaw(sentence=f"{arm}: no fit. {error}", fit=None)
    return laws


def _standings(state: StudyState) -> Iterator[schema.Standing]:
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
        yield schema.Standing(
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


def _tuning(state: StudyState) -> schema.TuningRecord:
    rules = {arm.name: state.rules(arm) for arm in state.design.arms}
    sections = {
        each.section: {arm: own[each].to_raw() for arm, own in rules.items() if each in own}
        for each in SETTINGS
    }
    return schema.TuningRecord(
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


def _tuning_curve(arm: str, rung: str, setting: str, curve: SearchCurve) -> schema.TuningCurve:
    losses = curve.losses
    return schema.TuningCurve(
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


logger = logging.getLogger(__name__)


def write_predictions(state: StudyState) -> None:
    """Predict each held-out point that has no prediction yet. Earlier ones are never changed."""
    stored, metric = _stored_predictions(state), state.metrics[0]
    missing = [runs for runs in _held_out_points(state) if not _prediction_for(state, stored, runs)]
    if not missing:
        return
    try:
        comparison = state.compare((r for r in state.runs if r.purpose == "ladder"), metric)
        if isinstance(comparison, Differences):
            raise UserError("No curve fits the rungs below it.")
    except UserError as error:
        logger.warning("The top rung will run without a prediction. %s", error)
        return
    for runs in missing:
        first, arm = runs[0], runs[0].point.arm.name
        if arm != comparison.baseline and arm not in comparison.verdicts:
            continue
        branch = sorted(first.point.steps.values()).index(first.steps)
        prediction = HeldOutPrediction(
            rung=first.point.rung,
            budget=first.budget,
            runs=[str(run.name) for run in runs],
            written=datetime.now(UTC).isoformat(timespec="seconds"),
            blind=not any(state.path(run).exists() for run in runs),
            metric=metric.column,
            **asdict(comparison.predict(arm, first.flops, seeds=len(runs), branch=branch)),
        )
        stored.append(prediction)
    schema.Predictions(predictions=stored).write(state.folder)


def check_predictions(state: StudyState) -> Iterator[HeldOutCheck]:
    """Yield each prediction together with the loss that its runs reached, once they have."""
    stored = _stored_predictions(state)
    for runs in _held_out_points(state):
        if not (made := _prediction_for(state, stored, runs)):
            continue
        found = state.results((run for run in runs if run.name in made.runs), state.metrics[0])
        actual, inside, outcome = None, None, "it has no result"
        if found:
            actual = mean_loss(found.values())
            side = "below" if actual < made.low else "above" if actual > made.high else "inside"
            inside = made.low <= actual <= made.high
            outcome = f"reached {actual:.4f}, {side} the interval"
        budget = f", {runs[0].budget}" if len(runs[0].point.steps) > 1 else ""
        sentence = (
            f"{made.arm} at {runs[0].point.rung}{budget}: predicted {made.loss:.4f} "
            f"(95%: {made.low:.4f} to {made.high:.4f})"
            f"{'' if made.blind else ', though after it had run'}; {outcome}."
        )
        yield HeldOutCheck(**dict(made), actual=actual, inside=inside, sentence=sentence)


def _held_out_points(state: StudyState) -> list[list[Run]]:
    """Group the held-out runs by arm and budget."""
    held_out = (run for run in state.runs if run.purpose == "held_out" and run.name)
    return list(grouped(held_out, lambda run: (run.point.arm.name, run.budget)).values())


def _prediction_for(
    state: StudyState, stored: list[HeldOutPrediction], runs: list[Run]
) -> HeldOutPrediction | None:
    """Return the first prediction for any of these runs, so that a new seed does not replace it."""
    names, metric = {run.name for run in runs}, state.metrics[0]
    alike = metric.column, metric.column if metric.of_set or state.design.study.metric else None
    own = (each for each in stored if each.arm == runs[0].point.arm.name and each.metric in alike)
    return next((each for each in own if names.intersection(each.runs)), None)


def _stored_predictions(state: StudyState) -> list[HeldOutPrediction]:
    exists = (state.folder / schema.Predictions.FILE).exists()
    return schema.Predictions.read(state.folder).predictions if exists else []
