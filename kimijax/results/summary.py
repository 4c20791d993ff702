"""A study's verdict in sentences, for the terminal and for the top of its report."""

import collections
import statistics
import textwrap

from kimijax.display import formatting
from kimijax.display.table import aligned
from kimijax.fit import Verdict
from kimijax.fit.comparison.verdict import conclusion
from kimijax.fit.observations import grouped
from kimijax.results import standings
from kimijax.results.schema import HeldOutCheck, RunEntry, StudyVerdict
from kimijax.results.study import StudyResults
from kimijax.storage.files import to_json

_MOST_SENTENCES = 4


def summary(study: StudyResults) -> str:
    """Return all that `kimijax ladder` prints when it ends."""
    verdict, tuning = study.verdict, study.verdict.tuning
    if study.has_rl:
        table = standings.final_table(verdict.standings)
        gaps = standings.sentences(verdict.standings, study.baseline)
        lines = [*aligned([table.header, *table.rows]), ""]
        lines += _section("With 95% intervals over seeds", gaps)
    else:
        metrics = dict.fromkeys([*verdict.metrics, "accuracy"])
        lines = [line for metric in metrics for line in _scores(study, metric)] + scored_on(verdict)
        judged = [each.summary() for each in verdict.verdicts.values()]
        lines += judged or [f"No verdict. {verdict.no_fit}"]
    lines = [formatting.with_warnings(lines, verdict.warnings)]
    for metric, other in list(verdict.metrics.items())[1:]:
        sentences = [each.sentence for each in other.verdicts.values()]
        lines += _section(f"On {metric}", sentences or [f"No verdict. {other.no_fit}"])
    lines += _section("Each change", [each.sentence for each in verdict.shares])
    lines += _section("Held-out rung", [each.sentence for each in verdict.held_out])
    lines += _section("L(N, D)", [each.sentence for each in verdict.laws.values()])
    lines += _section("IsoFLOP", [each.sentence for each in verdict.isoflop.values()])
    lines += _section("Fairness", verdict.findings) or ["Fairness: nothing to flag."]
    lines += _section("Failed", verdict.failures)
    lines += [tuning.sentence, *(f"  {origin}" for origin in tuning.origins)]
    for key in ("rates", "batch_sizes", "weight_decays") if tuning.searched else ():
        rules = getattr(tuning, key).items()
        lines += _section(key, [f"{to_json(arm)}: {to_json(rule)}" for arm, rule in rules])
    return "\n".join(lines + ([f"Notes: {verdict.notes.strip()}"] if verdict.notes else []))


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(textwrap.indent(line, "  ") for line in lines)] if lines else []


def _scores(study: StudyResults, metric: str) -> list[str]:
    """Tabulate the means over seeds, with a column for each rung and a row for each arm."""
    means: dict[str, dict[str, str]] = {}
    scored = (r for r in study.ladder if r.status == "finished" and r.measured(metric) is not None)
    points = grouped(scored, lambda run: (study.with_budget(run.arm, run), run.rung))
    for (label, rung), seeds in points.items():
        mean = statistics.fmean(run.measured(metric) or 0 for run in seeds)
        means.setdefault(label, {})[rung] = formatting.fixed(mean)
    rows = [[label, *(own.get(rung, "-") for rung in study.rungs)] for label, own in means.items()]
    title = f"held-out {metric.replace('_', ' ')}" if metric in RunEntry.model_fields else metric
    return [*aligned([[title, *study.rungs], *rows]), ""] if rows else []


def headline(study: StudyResults, under_way: bool) -> str:
    verdicts, baseline = study.verdict.verdicts, study.baseline
    prefix = "Provisional: " if under_way else ""
    if after_rl := standings.headline(study.verdict.standings, baseline):
        return prefix + after_rl
    if not verdicts:
        return "No verdict yet: the study has not ended." if under_way else "No verdict."
    if len(verdicts) == 1:
        [(arm, verdict)] = verdicts.items()
        basis = " at equal compute" * (verdict.outcome != "cannot tell")
        return f"{prefix}{conclusion(arm, baseline, verdict.outcome)}{basis}."
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    better, worse, undecided = counts["better"], counts["worse"], counts["cannot tell"]
    clauses = [f"{better} of {len(verdicts)} arms {_is(better)} better than {baseline}"]
    if not better:
        clauses = [f"None of the {len(verdicts)} arms is shown to be better than {baseline}"]
    clauses += [f"{worse} {_is(worse)} worse"] if worse else []
    clauses += [f"{undecided} cannot be told from it"] if undecided else []
    return f"{prefix}{'; '.join(clauses)}."


def _is(number: int) -> str:
    return "is" if number == 1 else "are"


def lead(study: StudyResults, under_way: bool) -> str:
    """Return the sentence under the headline: the one verdict, or how to read several."""
    verdict, baseline = study.verdict, study.baseline
    if not verdict.verdicts:
        no_fit = None if under_way else verdict.no_fit
        return no_fit or "The verdict is written when the last run ends."
    if len(verdict.verdicts) == 1:
        text = next(iter(verdict.verdicts.values())).sentence
    elif verdict.differences:
        text = (
            f"A difference is an arm's score less that of {baseline}. It takes two seeds to give "
            "an interval, and each holds for its arm alone."
        )
    else:
        text = (
            f"A multiplier is the compute that {baseline} needs to reach an arm's "
            f"{'score' if verdict.higher_is_better else 'loss'}, over the arm's own. Each 95% "
            "interval holds for its arm alone: among many arms, a few will miss by chance."
        )
    return text + " This rests on the runs finished at the study's last start." * under_way


def scored_on(verdict: StudyVerdict) -> list[str]:
    """Name the verdict's metric, unless it is the only one and is the held-out loss."""
    is_plain = verdict.metric == "loss" and len(verdict.metrics) < 2
    lines = [] if is_plain else [f"The verdict is about {verdict.metric}."]
    is_common = verdict.metric.startswith("common_")
    return lines + ([verdict.common_text] if verdict.common_text and is_common else [])


def trends(verdicts: dict[str, Verdict]) -> list[str]:
    """Return the trend of a single arm, or else those trends that are resolved."""
    if len(verdicts) == 1:
        return [verdict.trend_sentence for verdict in verdicts.values()]
    found = ((arm, verdict.trend) for arm, verdict in verdicts.items())
    return [f"{arm}: {trend}" for arm, trend in found if trend and trend.direction != "cannot tell"]


def advice(verdicts: dict[str, Verdict]) -> list[str]:
    """Return what would settle the open verdicts. Arms with the same advice share a line."""
    lines = {arm: v.extra_runs.sentence for arm, v in verdicts.items() if v.extra_runs}
    if len(verdicts) == 1:
        return list(lines.values())
    return [f"{', '.join(arms)}: {line}" for line, arms in grouped(lines, lines.get).items()]


def held_out(checks: list[HeldOutCheck]) -> list[str]:
    if len(checks) <= _MOST_SENTENCES:
        return [check.sentence for check in checks]
    tested = [check.inside for check in checks if check.inside is not None]
    line = f"{sum(tested)} of {len(tested)} results lie inside their predicted 95% intervals."
    if not all(check.blind for check in checks):
        line += " Some predictions were written after their runs."
    return [line if tested else "Predicted, and not yet run."]


def design(study: StudyResults) -> str:
    """Count the arms, rungs, budgets and seeds, and give the range of sizes."""
    seeds = collections.Counter((run.arm, run.rung, run.budget) for run in study.ladder).values()
    fewest, most = min(seeds, default=0), max(seeds, default=0)
    parts = [formatting.count(len(study.arms), "arm"), formatting.count(len(study.rungs), "rung")]
    if (budgets := max(study.budgets_at.values(), default=0)) > 1:
        parts.append(formatting.count(budgets, "budget"))
    parts.append(f"{fewest} to {most} seeds" if fewest < most else formatting.count(most, "seed"))
    sizes = [run.params for run in study.ladder]
    ends = dict.fromkeys(formatting.compact(end(sizes, default=0)) for end in (min, max))
    return f"{', '.join(parts)}; {' to '.join(ends)} active parameters."
