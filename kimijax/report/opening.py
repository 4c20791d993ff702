"""The top of a study's page: the verdict in plain words, and all that qualifies it."""

import collections

from kimijax.display import formatting
from kimijax.fit.verdict import Gain, Verdict
from kimijax.report import differences, standings
from kimijax.report.page import Point, Section, Stat
from kimijax.report.progress import Progress
from kimijax.report.study import Study
from kimijax.report.table import Table

_MOST_SENTENCES = 4


def headline(study: Study, progress: Progress) -> str:
    verdicts, baseline = study.findings.outcomes, study.baseline
    opening = "Provisional: " if progress.under_way else ""
    if after_rl := standings.headline(study.findings.standings, baseline):
        return opening + after_rl
    if not verdicts:
        return "No verdict yet: the study has not ended." if progress.under_way else "No verdict."
    if len(verdicts) == 1:
        [(arm, outcome)] = verdicts.items()
        if outcome == "cannot tell":
            return f"{opening}Cannot tell whether {arm} is better than {baseline}."
        return f"{opening}{arm} is {outcome} than {baseline} at equal compute."
    outcomes = collections.Counter(verdicts.values())
    better, worse = outcomes["better"], outcomes["worse"]
    clauses = [f"{better} of {len(verdicts)} arms {_is(better)} better than {baseline}"]
    if not better:
        clauses = [f"None of the {len(verdicts)} arms is shown to be better than {baseline}"]
    if worse:
        clauses.append(f"{worse} {_is(worse)} worse")
    if undecided := outcomes["cannot tell"]:
        clauses.append(f"{undecided} cannot be told from it")
    return f"{opening}{'; '.join(clauses)}."


def _is(number: int) -> str:
    return "is" if number == 1 else "are"


def stats(study: Study) -> list[Stat]:
    """Large numbers suit one verdict; several go into a table."""
    if len(study.findings.verdicts) != 1:
        return standings.stats(study.findings.standings) + differences.stats(study)
    [verdict] = study.findings.verdicts.values()
    found = [_stat("Compute multiplier, in FLOPs", verdict, verdict.outcome)]
    if timed := verdict.wall_time:
        found.append(_stat("In wall time", timed, timed.judged()))
    if trend := verdict.trend:
        change = Gain(trend.per_decade, trend.low, trend.high)
        found.append(_stat("Trend, per tenfold compute", change, trend.direction))
    return found


def _stat(label: str, gain: Gain, outcome: str) -> Stat:
    detail = f"95%: {formatting.interval(gain.low, gain.high)}"
    return Stat(label, formatting.factor(gain.multiplier), detail, outcome)


def section(study: Study, progress: Progress) -> Section:
    findings = study.findings
    flags = [flag.message for flag in findings.fairness.findings] if findings.fairness else []
    nothing = ["Nothing to flag."] if findings.fairness else []
    points = [
        Point("With scale", _trends(findings.verdicts)),
        Point("Next step", _advice(findings.verdicts)),
        _held_out(study),
        Point("Fairness", flags or nothing, flagged=bool(flags)),
        Point("Warnings" if study.has_rl else "The fit warns", findings.warnings, flagged=True),
        Point("Scored on", _yardstick(study)),
        Point("Design", [f"{_design(study)} {findings.tuning.sentence}"]),
        Point("Notes", [" ".join(part.split()) for part in study.notes.split("\n\n") if part]),
    ]
    tables = [verdict_table(study)] if len(findings.verdicts) > 1 else []
    tables += [differences.table(study)] if len(findings.differences) > 1 else []
    tables.append(standings.final_table(findings.standings))
    tables.append(standings.differences_table(findings.standings, study.baseline))
    return Section.of("", text=_meaning(study, progress), tables=tables, points=points)


def _meaning(study: Study, progress: Progress) -> str:
    verdicts, baseline = study.findings.verdicts, study.baseline
    if gaps := study.findings.differences:
        if len(gaps) == 1:
            return next(iter(gaps.values())).sentence
        return (
            f"A difference is an arm's score less that of {baseline}. It takes two seeds to give "
            "an interval, and each holds for its arm alone."
        )
    if not verdicts:
        if progress.under_way or not study.findings.no_fit:
            return "The verdict is written when the last run ends."
        return study.findings.no_fit
    goal = "score" if study.findings.higher_is_better else "loss"
    if len(verdicts) == 1:
        [(arm, verdict)] = verdicts.items()
        meaning = (
            f"To reach the {goal} of {arm}, {baseline} needs "
            f"{formatting.factor(verdict.multiplier)} "
            f"the FLOPs (95% interval: {formatting.interval(verdict.low, verdict.high)})."
        )
    else:
        meaning = (
            f"A multiplier is the compute that {baseline} needs to reach an arm's {goal}, over the "
            "arm's own. Each 95% interval holds for its arm alone: among many arms, a few will "
            "miss by chance."
        )
    if progress.under_way:
        meaning += " This rests on the runs that had finished when the study last started."
    return meaning


def _yardstick(study: Study) -> list[str]:
    findings = study.findings
    is_plain = findings.metric == "loss" and len(findings.metrics) < 2
    chosen = [] if is_plain else [f"The verdict is about {findings.metric}."]
    is_common = findings.metric.startswith("common_")
    return chosen + ([findings.common_text] if findings.common_text and is_common else [])


def _trends(verdicts: dict[str, Verdict]) -> list[str]:
    if len(verdicts) != 1:
        resolved = {
            arm: verdict.trend
            for arm, verdict in verdicts.items()
            if verdict.trend and verdict.trend.direction != "cannot tell"
        }
        return [f"{arm}: the multiplier {t.direction} with scale." for arm, t in resolved.items()]
    [verdict] = verdicts.values()
    if not verdict.trend:
        return ["There are too few rungs for a trend."]
    if verdict.trend.direction == "cannot tell":
        return ["These rungs do not show whether the multiplier grows or shrinks with scale."]
    return [f"The multiplier {verdict.trend.direction} with scale, so go by the nearest rung."]


def _advice(verdicts: dict[str, Verdict]) -> list[str]:
    """Arms that get the same advice share a line."""
    advice: dict[str, list[str]] = {}
    for arm, verdict in verdicts.items():
        if verdict.extra_runs:
            advice.setdefault(verdict.extra_runs.sentence, []).append(arm)
    if len(verdicts) == 1:
        return list(advice)
    return [f"{', '.join(arms)}: {sentence}" for sentence, arms in advice.items()]


def _held_out(study: Study) -> Point:
    checks = study.findings.held_out
    missed = any(check.inside is False for check in checks)
    if len(checks) <= _MOST_SENTENCES:
        return Point("Held-out rung", [check.sentence for check in checks], missed)
    tested = [check.inside for check in checks if check.inside is not None]
    line = f"{sum(tested)} of {len(tested)} results lie inside their predicted 95% intervals."
    if not all(check.blind for check in checks):
        line += " Some predictions were written after their runs."
    return Point("Held-out rung", [line] if tested else ["Predicted, and not yet run."], missed)


def _design(study: Study) -> str:
    ladder = study.ladder
    seeds = collections.Counter((run.arm, run.rung, run.budget) for run in ladder).values()
    fewest, most = min(seeds, default=0), max(seeds, default=0)
    parts = [formatting.count(len(study.arms), "arm"), formatting.count(len(study.rungs), "rung")]
    per_rung = collections.Counter(rung for rung, _ in {(run.rung, run.budget) for run in ladder})
    if (budgets := max(per_rung.values(), default=0)) > 1:
        parts.append(formatting.count(budgets, "budget"))
    parts.append(f"{fewest} to {most} seeds" if fewest < most else formatting.count(most, "seed"))
    sizes = [run.params for run in ladder]
    ends = (formatting.compact(end(sizes, default=0)) for end in (min, max))
    span = " to ".join(dict.fromkeys(ends))
    return f"{', '.join(parts)}; {span} active parameters."


def verdict_table(study: Study) -> Table:
    ranked = sorted(study.findings.verdicts.items(), key=lambda item: -item[1].multiplier)
    rows = []
    for arm, verdict in ranked:
        trend = verdict.trend
        change = Gain(trend.per_decade, trend.low, trend.high) if trend else None
        rows.append(
            [arm, verdict.outcome, *map(formatting.gain, (verdict, verdict.wall_time, change))]
        )
    header = ["Arm", "Verdict", "In FLOPs", "In wall time", "Trend, per tenfold compute"]
    title = f"Multipliers over {study.baseline}, with 95% intervals"
    return Table("verdicts", title, header, rows, range(2, 5))
