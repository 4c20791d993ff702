"""The top rung as a test: its losses are predicted, in writing, before it runs."""

import logging
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from kimijax.errors import UserError
from kimijax.fit import Differences
from kimijax.fit.frontier import mean_loss
from kimijax.storage.integrity import read_record, write_record
from kimijax.sweeps import evidence
from kimijax.sweeps.runs import Ledger, Run

logger = logging.getLogger(__name__)

FILE = "predictions.json"
_VERSION = 1


@dataclass(frozen=True)
class Forecast:
    """The mean loss that some runs should reach, with its 95% interval."""

    arm: str
    rung: str
    budget: str
    runs: list[str]
    flops: float
    loss: float
    low: float
    high: float
    written: str
    blind: bool
    """False if one of the runs had begun, as when `hold_out` is added to a finished study."""
    metric: str | None = None
    """What `loss` is a prediction of. A stored one may not say, and is then of a run's own text."""


def write_predictions(ledger: Ledger) -> None:
    """Predict each held-out point that has no prediction yet. Earlier ones are never changed."""
    earlier = _read(ledger)
    missing = [runs for runs in _points(ledger) if not _find(ledger, earlier, runs)]
    if not missing:
        return
    lower = [run for run in ledger.endpoints if run.purpose == "ladder"]
    added = []
    try:
        comparison = evidence.comparison(ledger, lower, ledger.metrics[0])
        if isinstance(comparison, Differences):
            raise UserError("No curve fits the rungs below it.")
    except UserError as error:
        logger.warning("The top rung will run without a prediction. %s", error)
        return
    for runs in missing:
        first, arm = runs[0], runs[0].cell.arm.name
        if arm != comparison.baseline and arm not in comparison.verdicts:
            continue
        branch = sorted(first.cell.steps.values()).index(first.steps)
        loss = comparison.predict(arm, first.flops, seeds=len(runs), branch=branch)
        forecast = Forecast(
            rung=first.cell.rung,
            budget=first.budget,
            runs=[str(run.name) for run in runs],
            written=datetime.now(UTC).isoformat(timespec="seconds"),
            blind=not any(ledger.path(run).exists() for run in runs),
            metric=ledger.metrics[0].column,
            **asdict(loss),
        )
        added.append(forecast)
    forecasts = [asdict(forecast) for forecast in earlier + added]
    write_record(ledger.folder / FILE, {"predictions": forecasts}, version=_VERSION)


def check_predictions(ledger: Ledger) -> list[dict[str, Any]]:
    """Each prediction beside what its runs reached, once they have."""
    forecasts = _read(ledger)
    checks = []
    for runs in _points(ledger):
        if not (forecast := _find(ledger, forecasts, runs)):
            continue
        named = [run for run in runs if run.name in forecast.runs]
        found = evidence.results(ledger, named, ledger.metrics[0])
        actual = mean_loss(found.values()) if found else None
        inside = None if actual is None else forecast.low <= actual <= forecast.high
        sentence = _sentence(forecast, runs[0], actual)
        checks.append(asdict(forecast) | {"actual": actual, "inside": inside, "sentence": sentence})
    return checks


def _sentence(forecast: Forecast, run: Run, actual: float | None) -> str:
    budget = f", {run.budget}" if len(run.cell.steps) > 1 else ""
    opening = (
        f"{forecast.arm} at {run.cell.rung}{budget}: predicted {forecast.loss:.4f} "
        f"(95%: {forecast.low:.4f} to {forecast.high:.4f})"
        f"{'' if forecast.blind else ', though after it had run'}"
    )
    if actual is None:
        return f"{opening}; it has no result."
    side = "below" if actual < forecast.low else "above" if actual > forecast.high else "inside"
    return f"{opening}; reached {actual:.4f}, {side} the interval."


def _points(ledger: Ledger) -> list[list[Run]]:
    """The held-out runs, with the seeds of each arm and budget together."""
    points: dict[tuple[str, str], list[Run]] = {}
    for run in ledger.runs:
        if run.purpose == "held_out" and run.name:
            points.setdefault((run.cell.arm.name, run.budget), []).append(run)
    return list(points.values())


def _find(ledger: Ledger, forecasts: list[Forecast], runs: list[Run]) -> Forecast | None:
    """The first prediction for any of these runs, so that adding a seed does not replace it."""
    names, metric = {run.name for run in runs}, ledger.metrics[0]
    alike = (
        {metric.column} if metric.of_set or ledger.design.study.metric else {metric.column, None}
    )
    own = (f for f in forecasts if f.arm == runs[0].cell.arm.name and f.metric in alike)
    return next((f for f in own if names.intersection(f.runs)), None)


def _read(ledger: Ledger) -> list[Forecast]:
    path = ledger.folder / FILE
    if not path.exists():
        return []
    return [Forecast(**raw) for raw in read_record(path, version=_VERSION)["predictions"]]
