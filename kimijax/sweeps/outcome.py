"""What a study has found: the contents of verdict.json, and the same in words."""

import math
import statistics
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.evaluate.sets import COMMON
from kimijax.fit import Comparison, Differences, Share
from kimijax.fit.scores import Standing
from kimijax.report import standings
from kimijax.storage.files import to_json
from kimijax.sweeps import evidence, fairness, laws, post_training
from kimijax.sweeps.grid import Design
from kimijax.sweeps.held_out import check_predictions
from kimijax.sweeps.metrics import ACCURACY, Metric
from kimijax.sweeps.rules import SETTINGS
from kimijax.sweeps.runs import Ledger, Run
from kimijax.sweeps.tuning_record import tuning_record

_UNPREDICTED = "The top rung ran without a prediction: the rungs below it supported no fit."


@dataclass(frozen=True)
class StudyOutcome:
    folder: Path
    comparison: Comparison | Differences | None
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
        for column, other in list(verdict["metrics"].items())[1:]:
            sentences = [each["sentence"] for each in other["verdicts"].values()]
            lines += _section(f"On {column}", sentences or [f"No verdict. {other['no_fit']}"])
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
        lines += (f"  {origin}" for origin in tuning["origins"])
        for section in (setting.section for setting in SETTINGS if tuning["searched"]):
            rules = [f"{to_json(arm)}: {to_json(rule)}" for arm, rule in tuning[section].items()]
            lines += _section(section, rules)
        if verdict["notes"]:
            lines.append(f"Notes: {verdict['notes'].strip()}")
        return "\n".join(lines)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(textwrap.indent(line, "  ") for line in lines)] if lines else []


def conclude(ledger: Ledger) -> StudyOutcome:
    """Fit what has finished so far."""
    design, metric = ledger.design, ledger.metrics[0]
    fits = {each: _fit(ledger, each) for each in ledger.metrics}
    comparison, no_fit = fits[metric]
    losses = {}
    if not (design.has_rl or metric.higher_is_better):
        losses = evidence.results(ledger, ledger.endpoints, metric)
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
        "complete": all(ledger.status(run) in ("finished", "diverged") for run in ledger.runs),
        "no_fit": no_fit,
        "metric": metric.column,
        "higher_is_better": metric.higher_is_better,
        "common_text": design.common and design.common.sentence,
        "metrics": {
            each.column: {
                **{key: (fit.to_raw() if fit else empty)[key] for key in ("verdicts", "warnings")},
                "higher_is_better": each.higher_is_better,
                "no_fit": why,
            }
            for each, (fit, why) in fits.items()
            if not design.has_rl
        },
        "fairness": {
            "differences": fairness.differences(design),
            "findings": [asdict(finding) for finding in fairness.findings(ledger)],
        },
        "tuning": tuning_record(ledger),
        "shares": [asdict(share) for share in _shares(ledger, comparison)],
        "held_out": check_predictions(ledger),
        "laws": laws.size_and_data(design, losses) if losses else {},
        "isoflop": laws.isoflop(design, losses) if losses else {},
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
        shown = dict.fromkeys([*ledger.metrics, ACCURACY])
        findings = [line for each in shown for line in _table_of(ledger, each)]
        findings += [design.common.sentence] if design.common and metric.of_set == COMMON else []
        findings += (
            [f"The verdict is about {metric.column}."] if list(fits) != [Metric("loss")] else []
        )
        findings.append(judged)
    return StudyOutcome(ledger.folder, comparison, failures, verdict, findings)


def _fit(ledger: Ledger, metric: Metric) -> tuple[Comparison | Differences | None, str | None]:
    if ledger.design.has_rl:
        return None, post_training.NO_FIT
    try:
        return evidence.comparison(ledger, ledger.endpoints, metric), None
    except UserError as error:
        return None, str(error)


def _after_rl(found: list[Standing], baseline: str, warnings: list[str]) -> list[str]:
    table = standings.final_table(found)
    lines = [*_aligned([table.header, *table.rows]), ""]
    lines += _section("With 95% intervals over seeds", standings.sentences(found, baseline))
    return lines + [f"Warning: {warning}" for warning in warnings]


def _table_of(ledger: Ledger, metric: Metric) -> list[str]:
    found = evidence.results(ledger, ledger.endpoints, metric)
    title = metric.column if metric.of_set else f"held-out {metric.name.replace('_', ' ')}"
    scores = {run: each.loss for run, each in found.items() if not math.isnan(each.loss)}
    return [*_table(ledger.design, title, scores), ""] if scores else []


def _table(design: Design, title: str, scores: dict[Run, float]) -> list[str]:
    """Means over seeds, with a column for each rung and a line for each arm and budget."""
    points: dict[str, dict[str, list[float]]] = {}
    for run, score in scores.items():
        arm = run.cell.arm.name
        label = f"{arm}, {run.budget}" if len(run.cell.steps) > 1 else arm
        points.setdefault(label, {}).setdefault(run.cell.rung, []).append(score)
    rows = [[title, *design.rungs]]
    for label, by_rung in points.items():
        means = {rung: f"{statistics.fmean(seeds):.4f}" for rung, seeds in by_rung.items()}
        rows.append([label, *(means.get(rung, "-") for rung in design.rungs)])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shares(ledger: Ledger, comparison: Comparison | Differences | None) -> list[Share]:
    design = ledger.design
    if (
        not isinstance(comparison, Comparison)
        or len(design.study.changes) < 2
        or design.arms[0].changes != frozenset()
    ):
        return []
    held = {
        arm.name: [name for name in design.study.changes if name in arm.changes]
        for arm in design.arms
        if arm.changes is not None
    }
    return comparison.shares(held)
