"""A study's tables."""

from kimijax.display import formatting
from kimijax.report.differences import written
from kimijax.report.findings import Law
from kimijax.report.study import Run, Study
from kimijax.report.table import Table

_SETTINGS = {"batch_size": "Batch", "weight_decay": "Decay"}


def shares(study: Study) -> Table:
    rows = []
    for each in study.findings.shares:
        share = each.share
        part = f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})" if share else ""
        rows.append([each.change, formatting.gain(each.alone), formatting.gain(each.last), part])
    header = ["Change", "Alone", "On top of the others", "Share of the whole"]
    note = "Shares are of the log multiplier, and need not sum to 100% when changes interact."
    return Table("shares", "Gains by change, with 95% intervals", header, rows, range(1, 4), [note])


def held_out(study: Study) -> Table:
    results = {True: "inside", False: "outside", None: "not run"}
    rows = [
        [
            check.arm,
            f"{check.rung}, {check.budget}" if len(study.budgets) > 1 else check.rung,
            formatting.fixed(check.loss),
            f"{formatting.fixed(check.low)} to {formatting.fixed(check.high)}",
            formatting.fixed(check.actual),
            results[check.inside] + ("" if check.blind else ", but predicted afterwards"),
        ]
        for check in study.findings.held_out
    ]
    header = ["Arm", "Rung", "Predicted", "95% interval", "Reached", "Result"]
    return Table("held_out", "The top rung, predicted from the others", header, rows, range(2, 5))


def laws(study: Study) -> Table:
    names = ["E", "A", "alpha", "B", "beta"]
    rows = []
    for arm, law in study.findings.laws.items():
        if fit := law.fit:
            errors = {name: f" ± {e:.2g}" for name, e in fit["standard_errors"].items() if e}
            rows.append([arm, *(f"{fit[name]:.4g}{errors.get(name, '')}" for name in names)])
    title = "L = E + A / N^alpha + B / D^beta, with standard errors"
    return Table("laws", title, ["Arm", *names], rows, range(1, 6))


def isoflop(study: Study) -> Table:
    rows = []
    for arm, law in study.findings.isoflop.items():
        if fit := law.fit:
            growths = (fit["params"], fit["tokens"])
            cells = (f"{g['exponent']:.3f} ({g['low']:.3f} to {g['high']:.3f})" for g in growths)
            rows.append([arm, *cells])
    title = "Exponents of compute, with 95% intervals"
    return Table("isoflop", title, ["Arm", "Best size", "Best tokens"], rows, range(1, 3))


def caveats(fits: dict[str, Law]) -> list[str]:
    """Each fit's warnings, or why there is no fit."""
    lines = []
    for arm, law in fits.items():
        lines += [f"{arm}: {each}" for each in law.fit["warnings"]] if law.fit else [law.sentence]
    return lines


def metrics(study: Study) -> Table:
    """The verdict by each evaluation set."""
    rows, notes = [], []
    for metric, each in study.findings.metrics.items() if len(study.findings.metrics) > 1 else ():
        rows += [[metric, a, v.outcome, formatting.gain(v), ""] for a, v in each.verdicts.items()]
        rows += [
            [metric, a, v.outcome, "", written(v.difference)] for a, v in each.differences.items()
        ]
        if each.no_fit:
            rows.append([metric, "", "no verdict", "", ""])
            notes.append(f"{metric}: {each.no_fit}")
        notes += [f"{metric}: {w}" for w in each.warnings if w not in study.findings.warnings]
    header = ["Metric", "Arm", "Verdict", "Multiplier", "Difference"]
    title = f"Against {study.baseline} by each metric, with 95% intervals"
    return Table("metrics", title, header, rows, range(3, 5), notes)


def differences(study: Study) -> Table:
    fairness = study.findings.fairness
    rows = [
        [arm, key, formatting.setting(difference.baseline), formatting.setting(difference.arm)]
        for arm, keys in (fairness.differences if fairness else {}).items()
        for key, difference in keys.items()
    ]
    header = ["Arm", "Setting", "In the baseline", "In the arm"]
    return Table("differences", "What differs, at the lowest rung", header, rows)


def casualties(study: Study) -> Table:
    rows = [
        [study.label(run), run.status, run.reason or ""]
        for run in study.distinct
        if run.status in ("diverged", "failed")
    ]
    title = "Diverged and failed runs, which no fit uses"
    return Table("left_out", title, ["Run", "Status", "Reason"], rows)


def ladder(study: Study) -> Table:
    return _runs(study, "runs", "The ladder", study.ladder)


def search(study: Study) -> Table:
    return _runs(study, "tuning_runs", "The search", study.search)


def _runs(study: Study, name: str, title: str, runs: list[Run]) -> Table:
    def place(run: Run) -> tuple[float, ...]:
        rung, budget = study.rungs.index(run.rung), study.budgets.index(run.budget)
        return rung, budget, study.arms.index(run.arm), run.seed, run.lr or 0

    settings = [name for name in _SETTINGS if len({getattr(run, name) for run in runs}) > 1]
    sets = [metric for metric in study.findings.metrics if any(metric in r.scores for r in runs)]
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
    header = [
        "Arm",
        "Rung",
        "Seed",
        "Active",
        "Tokens",
        "FLOPs",
        "Rate",
        *map(_SETTINGS.__getitem__, settings),
    ]
    header += ["Loss", "Bits/byte", *sets, "Time", "Status"]
    return Table(name, title, header, rows, range(2, len(header) - 1))
