"""What only some designs yield: IsoFLOP profiles and L(N, D)."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist

from kimijax.display import formatting
from kimijax.fit.layout import grouped
from kimijax.report import canvas
from kimijax.report.canvas import Look
from kimijax.report.page import Chart
from kimijax.report.study import Run, Study
from kimijax.report.verdict_charts import COMPUTE

MOST_ARMS = 6
"""Charts that show one arm each are drawn for this many arms."""


def _finished_by_arm(study: Study) -> list[tuple[int, str, list[Run]]]:
    """Files are named by an arm's number, since its name could be anything."""
    by_arm = grouped(study.finished, lambda run: run.arm)
    numbered = enumerate(study.arms, 1)
    return [(number, arm, by_arm[arm]) for number, arm in numbered if arm in by_arm][:MOST_ARMS]


def isoflop_profiles(study: Study) -> list[Chart]:
    if not study.findings.isoflop:
        return []
    charts = []
    for number, arm, runs in _finished_by_arm(study):
        axes = canvas.new_axes(f"IsoFLOP: {arm}", "Active parameters", study.metric_label)
        budgets = grouped(sorted(runs, key=lambda run: run.flops), lambda run: run.budget)
        entries: dict[str, Artist] = {}
        for (budget, own), shade in zip(budgets.items(), canvas.shades(len(budgets)), strict=True):
            look = Look(shade)
            sizes, scores = [run.params for run in own], [study.score(run) for run in own]
            axes.plot(sizes, scores, **look.dots)
            if len(set(sizes)) >= 3:
                parabola = np.polynomial.Polynomial.fit(np.log(sizes), scores, 2)
                logs, fitted = parabola.linspace(40)
                axes.plot(np.exp(logs), fitted, **look.line)
            entries[budget] = look.handle()
        if fit := study.findings.isoflop[arm].fit:
            best = [(optimum["params"], optimum["loss"]) for optimum in fit["optima"]]
            [entries["best size"]] = axes.plot(*np.transpose(best), "*", color=canvas.INK, ms=9)
        canvas.log_axis(axes, "x", formatting.compact)
        canvas.legend(axes, entries)
        caption = "Loss against size at each budget, with a parabola through each."
        charts.append(canvas.chart(axes, f"isoflop_arm{number}", caption))
    return charts


def best_sizes(study: Study) -> Chart | None:
    fits = {arm: law.fit for arm, law in study.findings.isoflop.items() if law.fit}
    if not fits:
        return None
    looks = canvas.looks(study.arms, study.baseline)
    axes = canvas.new_axes("Best size against compute", COMPUTE, "Active parameters")
    for arm, fit in fits.items():
        flops, sizes = np.transpose([(best["flops"], best["params"]) for best in fit["optima"]])
        growth = fit["params"]
        axes.plot(flops, growth["coefficient"] * flops ** growth["exponent"], **looks[arm].line)
        axes.plot(flops, sizes, **looks[arm].dots)
    canvas.log_axis(axes, "x", formatting.scientific, most=6)
    canvas.log_axis(axes, "y", formatting.compact)
    canvas.legend(axes, {arm: looks[arm].handle() for arm in fits})
    return canvas.chart(axes, "best_sizes", "The bottom of each parabola, and a power law.")


def size_and_data(study: Study) -> list[Chart]:
    charts = []
    for number, arm, runs in _finished_by_arm(study):
        law = study.findings.laws.get(arm)
        if not law or not law.fit:
            continue
        axes = canvas.new_axes(f"L(N, D): {arm}", "Training tokens", study.metric_label)
        sizes = grouped(sorted(runs, key=lambda run: run.params), lambda run: run.params)
        entries: dict[str, Artist] = {}
        for (size, own), shade in zip(sizes.items(), canvas.shades(len(sizes)), strict=True):
            look, tokens = Look(shade), [run.tokens for run in own]
            grid = np.geomspace(min(tokens) / 1.2, max(tokens) * 1.2, 20)
            axes.plot(grid, _law_at(law.fit, size, grid), **look.line)
            axes.plot(tokens, [study.score(run) for run in own], **look.dots)
            entries[f"N = {formatting.compact(size)}"] = look.handle()
        canvas.log_axis(axes, "x", formatting.compact)
        canvas.legend(axes, entries)
        caption = "Runs, and the fitted law at each number of active parameters."
        charts.append(canvas.chart(axes, f"size_and_data_arm{number}", caption))
    return charts


def _law_at(fit: dict[str, Any], params: float, tokens: np.ndarray) -> np.ndarray:
    return fit["E"] + fit["A"] / params ** fit["alpha"] + fit["B"] / tokens ** fit["beta"]
