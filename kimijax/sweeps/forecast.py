"""The held-out rung: its losses are predicted and stored before it runs, and checked afterwards."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime

from kimijax.errors import UserError
from kimijax.fit import Differences
from kimijax.fit.observations import grouped
from kimijax.fit.optima import mean_loss
from kimijax.results.schema import HeldOutCheck, HeldOutPrediction, Predictions
from kimijax.sweeps.runs import Run
from kimijax.sweeps.state import StudyState

logger = logging.getLogger(__name__)


def write_predictions(state: StudyState) -> None:
    """Predict each held-out point that has no prediction yet. Earlier ones are never changed."""
    stored, metric = _read(state), state.metrics[0]
    if not (missing := [runs for runs in _points(state) if not _find(state, stored, runs)]):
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
    Predictions(predictions=stored).write(state.folder)


def check_predictions(state: StudyState) -> Iterator[HeldOutCheck]:
    """Yield each prediction together with the loss that its runs reached, once they have."""
    stored = _read(state)
    for runs in _points(state):
        if not (made := _find(state, stored, runs)):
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


def _points(state: StudyState) -> list[list[Run]]:
    """Group the held-out runs by arm and budget."""
    held_out = (run for run in state.runs if run.purpose == "held_out" and run.name)
    return list(grouped(held_out, lambda run: (run.point.arm.name, run.budget)).values())


def _find(
    state: StudyState, stored: list[HeldOutPrediction], runs: list[Run]
) -> HeldOutPrediction | None:
    """Return the first prediction for any of these runs, so that a new seed does not replace it."""
    names, metric = {run.name for run in runs}, state.metrics[0]
    alike = metric.column, metric.column if metric.of_set or state.design.study.metric else None
    own = (each for each in stored if each.arm == runs[0].point.arm.name and each.metric in alike)
    return next((each for each in own if names.intersection(each.runs)), None)


def _read(state: StudyState) -> list[HeldOutPrediction]:
    exists = (state.folder / Predictions.FILE).exists()
    return Predictions.read(state.folder).predictions if exists else []
