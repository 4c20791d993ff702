"""The section on the searches for rates, batch sizes and weight decays."""

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from kimijax.display import formatting
from kimijax.fit.layout import grouped
from kimijax.report import canvas
from kimijax.report.canvas import Look
from kimijax.report.page import Chart, Point, Section
from kimijax.report.study import Run, Study
from kimijax.report.table import Table

_SETTINGS = {"lr": "Peak learning rate", "batch_size": "Batch size", "weight_decay": "Weight decay"}


def section(study: Study) -> Section:
    tuning = study.findings.tuning
    origins = Point("Fitted or assumed", tuning.origins)
    return Section.of(
        "Tuning",
        text=tuning.sentence,
        charts=_curves(study),
        tables=[_rules(study)],
        points=[origins],
    )


def _rules(study: Study) -> Table:
    tuning = study.findings.tuning
    sections = zip(_SETTINGS, (tuning.rates, tuning.batch_sizes, tuning.weight_decays), strict=True)
    rows = [
        [
            arm,
            _SETTINGS[setting],
            f"{getattr(rule, setting):.3g}",
            formatting.compact(rule.params) if rule.params and rule.exponent else "any",
            f"{rule.exponent or 0:.3g}",
        ]
        for setting, rules in sections
        for arm, rule in rules.items()
    ]
    header = ["Arm", "Setting", "Value", "At active parameters", "Exponent of size"]
    return Table("rates", "The value at each size", header, rows, range(2, 5))


def _curves(study: Study) -> list[Chart]:
    """Drawn from the runs themselves, so that a search can be watched while it goes on."""
    looks = canvas.looks(study.arms, study.baseline)
    chosen = {(c.arm, c.rung, c.setting): c.best for c in study.findings.tuning.curves}
    ended = [run for run in study.search if run.status in ("finished", "diverged")]
    charts = []
    for (rung, setting), runs in grouped(ended, lambda run: (run.rung, run.varied)).items():
        if not any(run.loss for run in runs):
            continue
        axes = canvas.new_axes(f"Search at {rung}", _SETTINGS[setting], "Held-out loss")
        entries: dict[str, Artist] = {}
        for arm, own in grouped(runs, lambda run: run.arm).items():
            _draw_search(axes, _last_pass(own), chosen.get((arm, rung, setting)), looks[arm])
            entries[arm] = looks[arm].handle()
        caption = "Loss at each value tried."
        if any(chosen.get((arm, rung, setting)) for arm in entries):
            caption += " A ring marks the best."
        if any(run.status == "diverged" for run in runs):
            caption += " A cross on the top edge is a run that diverged."
        canvas.log_axis(axes, "x", most=6)
        canvas.legend(axes, entries)
        name = f"tuning_rung{study.rungs.index(rung) + 1}" + f"_{setting}" * (setting != "lr")
        charts.append(canvas.chart(axes, name, caption))
    return charts


def _last_pass(runs: list[Run]) -> dict[float, float | None]:
    """The loss by value, with the other settings as they were when it was last searched."""
    last = runs[-1]
    others = [name for name in _SETTINGS if name != last.varied]
    alike = (run for run in runs if all(getattr(run, n) == getattr(last, n) for n in others))
    return dict(sorted({getattr(run, last.varied): run.loss for run in alike}.items()))


def _draw_search(
    axes: Axes, losses: dict[float, float | None], best: float | None, look: Look
) -> None:
    reached = {value: loss for value, loss in losses.items() if loss}
    axes.plot(list(reached), list(reached.values()), **look.dotted_line)
    if best in reached:
        axes.plot(best, reached[best], "o", color=look.colour, ms=11, fillstyle="none")
    if diverged := [value for value in losses if value not in reached]:
        top, edge = [1] * len(diverged), axes.get_xaxis_transform()
        axes.plot(diverged, top, "x", color=look.colour, transform=edge, clip_on=False)
