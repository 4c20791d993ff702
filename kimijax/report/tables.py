"""The tables of a study's page."""

from kimijax.display import formatting
from kimijax.display.table import TextTable
from kimijax.fit.comparison.verdict import Multiplier
from kimijax.fit.intervals import Mean
from kimijax.report.charts.laws import SETTINGS
from kimijax.results.schema import FittedLaw, RunEntry
from kimijax.results.study import StudyResults

_COLUMNS = {"batch_size": "Batch", "weight_decay": "Decay"}


def shares(study: StudyResults) -> TextTable:
    rows = []
    for each in study.verdict.shares:
        share = each.share
        part = f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})" if share else ""
        rows.append([each.change, _multiplier(each.alone), _multiplier(each.last), part])
    header = ["Change", "Alone", "On top of the others", "Share of the whole"]
    note = "Shares are of the log multiplier, and need not sum to 100% when changes interact."
    title = "Multipliers by change, with 95% intervals"
    return TextTable("shares", title, header, rows, range(1, 4), [note])


def held_out(study: StudyResults) -> TextTable:
    results = {True: "inside", False: "outside", None: "not run"}
    rows = [
        [
            check.arm,
            study.with_budget(check.rung, check),
            formatting.fixed(check.loss),
            f"{formatting.fixed(check.low)} to {formatting.fixed(check.high)}",
            formatting.fixed(check.actual),
            results[check.inside] + ("" if check.blind else ", but predicted afterwards"),
        ]
        for check in study.verdict.held_out
    ]
    header = ["Arm", "Rung", "Predicted", "95% interval", "Reached", "Result"]
    title = "The top rung, predicted from the others"
    return TextTable("held_out", title, header, rows, range(2, 5))


def laws(study: StudyResults) -> TextTable:
    names = ["E", "A", "alpha", "B", "beta"]
    rows = []
    for arm, law in study.verdict.laws.items():
        if fit := law.fit:
            errors = {name: f" ± {e:.2g}" for name, e in fit["standard_errors"].items() if e}
            rows.append([arm, *(f"{fit[name]:.4g}{errors.get(name, '')}" for name in names)])
    title = "L = E + A / N^alpha + B / D^beta, with standard errors"
    return TextTable("laws", title, ["Arm", *names], rows, range(1, 6))


def isoflop(study: StudyResults) -> TextTable:
    rows = []
    for arm, law in study.verdict.isoflop.items():
        if fit := law.fit:
            growths = (fit["params"], fit["tokens"])
            cells = (f"{g['exponent']:.3f} ({g['low']:.3f} to {g['high']:.3f})" for g in growths)
            rows.append([arm, *cells])
    title = "Exponents of compute, with 95% intervals"
    return TextTable("isoflop", title, ["Arm", "Best size", "Best tokens"], rows, range(1, 3))


def caveats(fits: dict[str, FittedLaw]) -> list[str]:
    """Return each fit's warnings, or why there is no fit."""
    lines = []
    for arm, law in fits.items():
        lines += [f"{arm}: {each}" for each in law.fit["warnings"]] if law.fit else [law.sentence]
    return lines


def metrics(study: StudyResults) -> TextTable:
    """Tabulate the verdict by each evaluation set."""
    rows, notes = [], []
    for metric, each in study.verdict.metrics.items() if len(study.verdict.metrics) > 1 else ():
        rows += [[metric, a, v.outcome, _multiplier(v), ""] for a, v in each.multipliers.items()]
        for arm, v in each.differences.items():
            rows.append([metric, arm, v.outcome, "", _difference(v.difference)])
        if each.no_fit:
            rows.append([metric, "", "no verdict", "", ""])
            notes.append(f"{metric}: {each.no_fit}")
        notes += [f"{metric}: {w}" for w in each.warnings if w not in study.verdict.warnings]
    header = ["Metric", "Arm", "Verdict", "Multiplier", "Difference"]
    title = f"Against {study.baseline} by each metric, with 95% intervals"
    return TextTable("metrics", title, header, rows, range(3, 5), notes)


def config_differences(study: StudyResults) -> TextTable:
    fairness = study.verdict.fairness
    rows = [
        [arm, key, *(formatting.setting(difference[side]) for side in ("baseline", "arm"))]
        for arm, keys in (fairness.differences if fairness else {}).items()
        for key, difference in keys.items()
    ]
    header = ["Arm", "Setting", "In the baseline", "In the arm"]
    return TextTable("differences", "What differs, at the lowest rung", header, rows)


def left_out(study: StudyResults) -> TextTable:
    rows = [
        [study.label(run), run.status, run.reason or ""]
        for run in study.distinct
        if run.status in ("diverged", "failed")
    ]
    title = "Diverged and failed runs, which no fit uses"
    return TextTable("left_out", title, ["Run", "Status", "Reason"], rows)


def runs(study: StudyResults, name: str, title: str, runs: list[RunEntry]) -> TextTable:
    def place(run: RunEntry) -> tuple[float, ...]:
        rung, budget = study.rungs.index(run.rung), study.budgets.index(run.budget)
        return rung, budget, study.arms.index(run.arm), run.seed, run.lr or 0

    settings = [name for name in _COLUMNS if len({getattr(run, name) for run in runs}) > 1]
    sets = [metric for metric in study.verdict.metrics if any(metric in r.scores for r in runs)]
    rows = [
        [
            run.arm,
            run.rung,
            str(run.seed),
            formatting.compact(run.params),
            formatting.compact(run.tokens),
            formatting.flops(run.flops),
            f"{run.lr:.3g}" if run.lr else "",
            *(f"{getattr(run, name):g}" for name in settings),
            formatting.fixed(run.loss),
            formatting.fixed(run.bits_per_byte, 3),
            *(formatting.fixed(run.measured(metric)) for metric in sets),
            formatting.duration(run.seconds),
            run.status,
        ]
        for run in sorted(runs, key=place)
    ]
    header = ["Arm", "Rung", "Seed", "Active", "Tokens", "FLOPs", "LR"]
    header += [*map(_COLUMNS.__getitem__, settings)]
    header += ["Loss", "Bits/byte", *sets, "Time", "Status"]
    return TextTable(name, title, header, rows, range(2, len(header) - 1))


def rules(study: StudyResults) -> TextTable:
    tuning = study.verdict.tuning
    sections = tuning.rates, tuning.batch_sizes, tuning.weight_decays
    rows = [
        [
            arm,
            SETTINGS[setting],
            f"{rule[setting]:.3g}",
            formatting.compact(rule["params"]) if rule.get("exponent") else "any",
            f"{rule.get('exponent') or 0:.3g}",
        ]
        for setting, own in zip(SETTINGS, sections, strict=True)
        for arm, rule in own.items()
    ]
    header = ["Arm", "Setting", "Value", "At active parameters", "Exponent of size"]
    return TextTable("rates", "The value at each size", header, rows, range(2, 5))


def multipliers(study: StudyResults) -> TextTable:
    ranked = sorted(study.verdict.multipliers.items(), key=lambda item: -item[1].multiplier)
    rows = [
        [arm, v.outcome, *map(_multiplier, (v, v.wall_time, v.trend.change if v.trend else None))]
        for arm, v in ranked
    ]
    header = ["Arm", "Verdict", "In FLOPs", "In wall time", "Trend, per tenfold compute"]
    title = f"Multipliers over {study.baseline}, with 95% intervals"
    return TextTable("verdicts", title, header, rows, range(2, 5))


def differences(study: StudyResults) -> TextTable:
    rows = [
        [arm, verdict.outcome, _difference(verdict.difference), str(verdict.difference.seeds)]
        for arm, verdict in study.verdict.differences.items()
    ]
    title = f"Differences from {study.baseline} in {study.verdict.metric}, with 95% intervals"
    header = ["Arm", "Verdict", "Difference", "Seeds"]
    return TextTable("verdicts", title, header, rows, range(2, 4))


def _multiplier(value: Multiplier | None) -> str:
    if value is None:
        return ""
    return f"{formatting.factor(value.multiplier)} ({formatting.interval(value.low, value.high)})"


def _difference(gap: Mean) -> str:
    interval = "" if gap.low is None else f" ({gap.low:+.3g} to {gap.high:+.3g})"
    return f"{gap.value:+.3g}{interval}"
