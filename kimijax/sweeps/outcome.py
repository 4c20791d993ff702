"""What a study has found: the contents of verdict.json, and the same in words."""

import math
import statistics
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.files import to_json
from kimijax.fit import Comparison, Result, Share, compare
from kimijax.fit.scores import Standing
from kimijax.report import standings
from kimijax.sweeps import evidence, fairness, laws, post_training
from kimijax.sweeps.design import Design
from kimijax.sweeps.held_out import check_predictions
from kimijax.sweeps.runs import Ledger, Run
from kimijax.sweeps.tuning import Curve

_UNPREDICTED = "The top rung ran without a prediction: the rungs below it supported no fit."


@dataclass(frozen=True)
class StudyOutcome:
    folder: Path
    comparison: Comparison | None
    """None if the results support no fit."""
    failures: list[str]
    """The runs that ended in an error, each with the reason."""
    _verdict: dict[str, Any]
    _findings: list[str]

    def to_raw(self) -> dict[str, Any]:
        """The contents of verdict.json."""
        return dict(self._verdict)

    def summary(self) -> str:
        verdict = self._verdict
        lines = list(self._findings)
        if _UNPREDICTED in verdict["warnings"]:
            lines.append(f"Warning: {_UNPREDICTED}")
        sections = {
            "Each change": verdict["shares"],
            "Held-out rung": verdict["held_out"],
            "L(N, D)": verdict["laws"].values(),
            "IsoFLOP": verdict["isoflop"].values(),
        }
        for title, entries in sections.items():
            lines += _section(title, [entry["sentence"] for entry in entries])
        concerns = [finding["message"] for finding in verdict["fairness"]["findings"]]
        lines += _section("Fairness", concerns) or ["Fairness: nothing to flag."]
        lines += _section("Failed", self.failures)
        tuning = verdict["tuning"]
        lines.append(tuning["sentence"])
        if tuning["searched"]:
            rules = [f"{arm}: {to_json(rule)}" for arm, rule in tuning["rates"].items()]
            lines += _section("rates", rules)
        if verdict["notes"]:
            lines.append(f"Notes: {verdict['notes'].strip()}")
        return "\n".join(lines)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(textwrap.indent(line, "  ") for line in lines)] if lines else []


def conclude(ledger: Ledger) -> StudyOutcome:
    """Fit what has finished so far."""
    design = ledger.design
    found = evidence.results(ledger, ledger.endpoints)
    points = evidence.best_sizes(found) if design.study.flops else found.values()
    comparison, no_fit = (None, post_training.NO_FIT) if design.has_rl else _fit(points, design)
    after_rl = post_training.standings(ledger)

    failures = [
        f"{run.label}: {ledger.failures[run.name]}"
        for run in ledger.distinct()
        if ledger.status(run) == "failed"
    ]
    empty: dict[str, Any] = {"baseline": design.baseline, "verdicts": {}, "warnings": []}
    verdict = {
        **(comparison.to_raw() if comparison else empty),
        "study": design.study.name,
        "notes": design.study.notes,
        "complete": all(ledger.record(run) for run in ledger.runs),
        "no_fit": no_fit,
        "metric": evidence.metric(design),
        "fairness": {
            "differences": fairness.differences(design),
            "findings": [asdict(finding) for finding in fairness.findings(ledger)],
        },
        "tuning": _tuning(ledger),
        "shares": [asdict(share) for share in _shares(ledger, comparison)],
        "held_out": check_predictions(ledger),
        "laws": {} if design.has_rl else laws.size_and_data(design, found),
        "isoflop": laws.isoflop(design, found),
        "standings": [asdict(standing) for standing in after_rl],
        "failures": failures,
    }
    if design.held_out and verdict["complete"] and not verdict["held_out"]:
        verdict["warnings"].append(_UNPREDICTED)
    if design.has_rl:
        verdict["warnings"] += post_training.warnings(ledger)
        findings = _after_rl(after_rl, design.baseline, verdict["warnings"])
    else:
        judged = comparison.summary() if comparison else f"No verdict. {no_fit}"
        findings = [*_tables(ledger, found), "", judged]
    return StudyOutcome(ledger.folder, comparison, failures, verdict, findings)


def _fit(points: Iterable[Result], design: Design) -> tuple[Comparison | None, str | None]:
    try:
        return compare(points, design.baseline), None
    except UserError as error:
        return None, str(error)


def _after_rl(found: list[Standing], baseline: str, warnings: list[str]) -> list[str]:
    table = standings.final_table(found)
    lines = [*_aligned([table.header, *table.rows]), ""]
    lines += _section("With 95% intervals over seeds", standings.sentences(found, baseline))
    return lines + [f"Warning: {warning}" for warning in warnings]


def _tables(ledger: Ledger, found: dict[Run, Result]) -> list[str]:
    design = ledger.design
    losses = {run: result.loss for run, result in found.items()}
    lines = _table(design, evidence.metric(design).replace("_", " "), losses)
    accuracies = {
        run: record.accuracy
        for run in found
        if (record := ledger.record(run)) and record.accuracy is not None
    }
    return [*lines, "", *_table(design, "accuracy", accuracies)] if accuracies else lines


def _table(design: Design, metric: str, scores: dict[Run, float]) -> list[str]:
    """Means over seeds, with a column for each rung and a line for each arm and budget."""
    points: dict[str, dict[str, list[float]]] = {}
    for run, score in scores.items():
        arm = run.cell.arm.name
        label = f"{arm}, {run.budget}" if len(run.cell.steps) > 1 else arm
        points.setdefault(label, {}).setdefault(run.cell.rung, []).append(score)
    rows = [[f"held-out {metric}", *design.rungs]]
    for label, by_rung in points.items():
        means = {rung: f"{statistics.fmean(seeds):.4f}" for rung, seeds in by_rung.items()}
        rows.append([label, *(means.get(rung, "-") for rung in design.rungs)])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shares(ledger: Ledger, comparison: Comparison | None) -> list[Share]:
    design = ledger.design
    if comparison is None or len(design.study.changes) < 2 or design.arms[0].changes != frozenset():
        return []
    held = {
        arm.name: [name for name in design.study.changes if name in arm.changes]
        for arm in design.arms
        if arm.changes is not None
    }
    return comparison.shares(held)


def _tuning(ledger: Ledger) -> dict[str, Any]:
    design = ledger.design
    if design.study.tuning is None:
        rules = {arm.name: arm.rule for arm in design.arms if arm.rule}
        sentence = "Learning rates were given beforehand; this study did not search for them."
    else:
        rules = {arm: search.rule for arm, search in ledger.searches.items() if search.rule}
        sentence = (
            f"Every arm had the same learning-rate search, on {', '.join(design.tuned_rungs)}; "
            "a rule fitted to its optima set the rates of the other rungs."
        )
    return {
        "searched": design.study.tuning is not None,
        "sentence": sentence,
        "rates": {arm: rule.to_raw() for arm, rule in rules.items()},
        "curves": [
            {"arm": arm, "rung": rung, **_curve(curve)}
            for arm, search in ledger.searches.items()
            for rung, curve in search.curves.items()
        ],
    }


def _curve(curve: Curve) -> dict[str, Any]:
    return {
        "params": curve.params,
        "lr": list(curve.losses),
        "loss": [
            loss if loss is not None and math.isfinite(loss) else None
            for loss in curve.losses.values()
        ],
        "diverged": [rate for rate, loss in curve.losses.items() if loss == math.inf],
        "best": curve.best,
        "optimum": curve.optimum,
        "on_edge": curve.on_edge,
    }
