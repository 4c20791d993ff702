"""Charts of what only some studies have: IsoFLOP profiles, L(N, D) and tuning curves."""

import numpy as np
from matplotlib.axes import Axes

from kimijax.display import formatting
from kimijax.fit.observations import grouped
from kimijax.report.charts import style
from kimijax.report.charts.style import COMPUTE, MOST_ARMS, Legend, Pen
from kimijax.report.html import Chart
from kimijax.results.schema import RunEntry
from kimijax.results.study import StudyResults

SETTINGS = {"lr": "Peak learning rate", "batch_size": "Batch size", "weight_decay": "Weight decay"}


def _finished_by_arm(study: StudyResults) -> list[tuple[int, str, list[RunEntry]]]:
    """Return the first arms' finished runs, each with the number that names its files."""
    by_arm = grouped(study.finished, lambda run: run.arm)
    numbered = enumerate(study.arms, 1)
    return [(number, arm, by_arm[arm]) for number, arm in numbered if arm in by_arm][:MOST_ARMS]


def isoflop_profiles(study: StudyResults) -> list[Chart]:
    charts = []
    for number, arm, runs in _finished_by_arm(study) if study.verdict.isoflop else ():
        axes = style.new_axes(f"IsoFLOP: {arm}", "Active parameters", style.metric_label(study))
        budgets = grouped(sorted(runs, key=lambda run: run.flops), lambda run: run.budget)
        entries: Legend = {}
        for budget, own, pen in style.shades(budgets):
            sizes, scores = [run.params for run in own], [study.score(run) for run in own]
            axes.plot(sizes, scores, **pen.dots)
            if len(set(sizes)) >= 3:
                parabola = np.polynomial.Polynomial.fit(np.log(sizes), scores, 2)
                logs, fitted = parabola.linspace(40)
                axes.plot(np.exp(logs), fitted, **pen.line)
            entries[budget] = pen.handle()
        if fit := study.verdict.isoflop[arm].fit:
            best = [(optimum["params"], optimum["loss"]) for optimum in fit["optima"]]
            [entries["best size"]] = axes.plot(*np.transpose(best), "*", color=style.INK, ms=9)
        style.log_axis(axes, "x", formatting.compact)
        caption = "Loss against size at each budget, with a parabola through each."
        charts.append(style.chart(axes, f"isoflop_arm{number}", caption, entries))
    return charts


def best_sizes(study: StudyResults) -> Chart | None:
    fits = {arm: law.fit for arm, law in study.verdict.isoflop.items() if law.fit}
    if not fits:
        return None
    pens = style.arm_pens(study.arms)
    axes = style.new_axes("Best size against compute", COMPUTE, "Active parameters")
    for arm, fit in fits.items():
        flops, sizes = np.transpose([(best["flops"], best["params"]) for best in fit["optima"]])
        growth = fit["params"]
        axes.plot(flops, growth["coefficient"] * flops ** growth["exponent"], **pens[arm].line)
        axes.plot(flops, sizes, **pens[arm].dots)
    style.log_axis(axes, "x", formatting.scientific, most=6)
    style.log_axis(axes, "y", formatting.compact)
    caption = "The bottom of each parabola, and a power law."
    return style.chart(axes, "best_sizes", caption, {arm: pens[arm].handle() for arm in fits})


def size_and_data(study: StudyResults) -> list[Chart]:
    charts = []
    for number, arm, runs in _finished_by_arm(study):
        if not ((law := study.verdict.laws.get(arm)) and (fit := law.fit)):
            continue
        axes = style.new_axes(f"L(N, D): {arm}", "Training tokens", style.metric_label(study))
        sizes = grouped(sorted(runs, key=lambda run: run.params), lambda run: run.params)
        entries: Legend = {}
        for size, own, pen in style.shades(sizes):
            tokens = [run.tokens for run in own]
            grid = np.geomspace(min(tokens) / 1.2, max(tokens) * 1.2, 20)
            loss = fit["E"] + fit["A"] / size ** fit["alpha"] + fit["B"] / grid ** fit["beta"]
            axes.plot(grid, loss, **pen.line)
            axes.plot(tokens, [study.score(run) for run in own], **pen.dots)
            entries[f"N = {formatting.compact(size)}"] = pen.handle()
        style.log_axis(axes, "x", formatting.compact)
        caption = "Runs, and the fitted law at each number of active parameters."
        charts.append(style.chart(axes, f"size_and_data_arm{number}", caption, entries))
    return charts


def searches(study: StudyResults) -> list[Chart]:
    """Draw each search from its runs, so that it can be watched while it goes on."""
    pens = style.arm_pens(study.arms)
    chosen = {(c.arm, c.rung, c.setting): c.best for c in study.verdict.tuning.curves}
    ended = [run for run in study.search if run.status in ("finished", "diverged")]
    charts = []
    for (rung, setting), runs in grouped(ended, lambda run: (run.rung, run.varied)).items():
        if not any(run.loss for run in runs):
            continue
        axes = style.new_axes(f"Search at {rung}", SETTINGS[setting], "Held-out loss")
        entries: Legend = {}
        for arm, own in grouped(runs, lambda run: run.arm).items():
            _draw_search(axes, own, chosen.get((arm, rung, setting)), pens[arm])
            entries[arm] = pens[arm].handle()
        caption = "Loss at each value tried."
        if any(chosen.get((arm, rung, setting)) for arm in entries):
            caption += " A ring marks the best."
        if any(run.status == "diverged" for run in runs):
            caption += " A cross on the top edge is a run that diverged."
        style.log_axis(axes, "x", most=6)
        name = f"tuning_rung{study.rungs.index(rung) + 1}" + f"_{setting}" * (setting != "lr")
        charts.append(style.chart(axes, name, caption, entries))
    return charts


def _draw_search(axes: Axes, runs: list[RunEntry], best: float | None, pen: Pen) -> None:
    """Draw the loss by value, with the other settings as they were in the last pass."""
    last = runs[-1]
    others = [name for name in SETTINGS if name != last.varied]
    alike = (run for run in runs if all(getattr(run, n) == getattr(last, n) for n in others))
    losses = dict(sorted({getattr(run, last.varied): run.loss for run in alike}.items()))
    reached = {value: loss for value, loss in losses.items() if loss}
    axes.plot(list(reached), list(reached.values()), **pen.dotted_line)
    if best and best in reached:
        axes.plot(best, reached[best], "o", color=pen.colour, ms=11, fillstyle="none")
    if diverged := [value for value in losses if value not in reached]:
        top, edge = [1] * len(diverged), axes.get_xaxis_transform()
        axes.plot(diverged, top, "x", color=pen.colour, transform=edge, clip_on=False)
