"""The charts behind a verdict: loss and multiplier against compute, and forest plots."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kimijax.display import formatting
from kimijax.fit import Verdict
from kimijax.fit.comparison.verdict import Multiplier
from kimijax.fit.observations import grouped
from kimijax.report.charts import style
from kimijax.report.charts.style import COMPUTE, Legend, Pen
from kimijax.report.html import Chart
from kimijax.results.schema import Band, RunEntry
from kimijax.results.study import StudyResults

_MULTIPLIER = "Compute multiplier"
_FEW_ARMS = 4

_ForestRow = tuple[str, Multiplier | None, Multiplier | None]


def loss_against_compute(study: StudyResults) -> Chart | None:
    """Draw the main chart. Its legend carries the verdicts, so that it can stand alone."""
    by_arm = grouped(_fitted_runs(study), lambda run: run.arm)
    if not by_arm:
        return None
    found, pens = study.verdict, style.arm_pens(study.arms)
    few = len(by_arm) <= _FEW_ARMS
    title = f"{'Score' if found.higher_is_better else 'Loss'} against compute"
    axes = style.new_axes(title, COMPUTE, style.metric_label(study), style.FULL)
    entries: Legend = {}
    for arm in filter(by_arm.__contains__, study.arms):
        pen, runs = pens[arm], by_arm[arm]
        flops, scores = [run.flops for run in runs], [study.score(run) for run in runs]
        axes.plot(flops, scores, **pen.dots, markersize=6.5 if few else 4.5, zorder=3)
        if band := found.bands.get(arm):
            _draw_law(axes, band, pen, shaded=few or arm == study.baseline)
        entries[_legend_label(study, arm, in_full=few)] = pen.handle()
    for arm, verdict in found.multipliers.items() if len(found.multipliers) == 1 else ():
        _draw_gap(axes, found.bands[arm], found.bands[study.baseline], verdict)
    _keep_in_view(axes, [study.score(run) for runs in by_arm.values() for run in runs])
    axes.margins(x=0.02 if found.bands else 0.08)
    style.log_axis(axes, "x", formatting.scientific)
    if not found.higher_is_better:
        style.log_axis(axes, "y")
    style.legend(axes, entries, inside=len(by_arm) <= 3 and max(map(len, by_arm)) <= 30)

    caption = "Each point is a finished run"
    caption += " of the arm's best size at that budget." if found.isoflop else "."
    if found.bands:
        shaded = "their 95% bands" if few else "the baseline's 95% band"
        caption += f" Lines are the fitted laws, with {shaded}."
    return style.chart(axes, "loss_vs_compute", caption)


def _fitted_runs(study: StudyResults) -> list[RunEntry]:
    if not study.verdict.isoflop:
        return study.finished
    best: list[RunEntry] = []
    for runs in grouped(study.finished, lambda run: (run.arm, run.budget)).values():
        sizes = grouped(runs, lambda run: run.rung).values()
        best += min(sizes, key=lambda seeds: statistics.fmean(map(study.score, seeds)))
    return best


def _legend_label(study: StudyResults, arm: str, *, in_full: bool) -> str:
    verdict = study.verdict.multipliers.get(arm)
    if arm == study.baseline and arm != "baseline" and len(study.arms) > 1:
        return f"{arm} (baseline)"
    if not verdict:
        return arm
    multiplier = formatting.factor(verdict.multiplier)
    if not in_full:
        return f"{arm}: {multiplier}"
    interval = formatting.interval(verdict.low, verdict.high)
    return f"{arm}: {verdict.outcome}\ncompute multiplier {multiplier} (95%: {interval})"


def _draw_law(axes: Axes, band: Band, pen: Pen, *, shaded: bool) -> None:
    flops, loss, low, high = np.array([band[k] for k in ("flops", "loss", "low", "high")], float)
    axes.plot(flops, loss, **pen.line, linewidth=1.6 if shaded else 1, zorder=2 + shaded / 2)
    if shaded:
        axes.fill_between(flops, low, high, color=pen.colour, alpha=0.16, linewidth=0)


def _draw_gap(axes: Axes, own: Band, baseline: Band, verdict: Verdict) -> None:
    """Draw the multiplier as a horizontal arrow, where the two laws are that far apart."""
    gap, rungs = verdict.multiplier, np.log(sorted(rung.flops for rung in verdict.rungs))
    compute = np.log(np.array(own["flops"], dtype=float))
    too_short = abs(math.log(gap)) < 0.04 * np.ptp(compute)
    if verdict.outcome == "cannot tell" or len(rungs) < 2 or too_short:
        return
    starts = np.linspace(rungs[0], rungs[-1], 200)
    losses = np.interp(starts, compute, np.array(own["loss"], dtype=float))
    reached = np.array(baseline["loss"], dtype=float)
    across = np.interp(starts + math.log(gap), compute, reached, left=np.nan, right=np.nan)
    lands = np.flatnonzero(np.abs(across - losses) < 0.005 * np.ptp(losses))
    if not len(lands):
        return
    clear_of_points = rungs[len(rungs) // 2 - 1 :][:2].mean() - math.log(gap) / 2
    chosen = lands[np.abs(starts[lands] - clear_of_points).argmin()]
    start, loss = math.exp(starts[chosen]), float(losses[chosen])
    arrow = {"arrowstyle": "<->", "color": style.INK, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (start, loss), (start * gap, loss), arrowprops=arrow, zorder=4)
    end = max(start, start * gap), loss
    axes.annotate(formatting.factor(gap), end, (5, 3), textcoords="offset points", weight="bold")


def _keep_in_view(axes: Axes, scores: Sequence[float]) -> None:
    """Fit the y axis to the points, since a short ladder's band can be enormous."""
    if min(scores) > 0:
        margin = max(max(scores) / min(scores), 1.05) ** 0.2
        axes.set_ylim(min(scores) / margin, max(scores) * margin)


def multiplier_against_compute(study: StudyResults) -> Chart | None:
    verdicts = {arm: each for arm, each in study.verdict.multipliers.items() if each.rungs}
    if not verdicts:
        return None
    pens = style.arm_pens(study.arms)
    caption = (
        f"The multiplier that each rung shows by itself, with its 95% interval. "
        f"Above 1{formatting.TIMES}, the arm beats {study.baseline}."
    )
    if len(verdicts) < _FEW_ARMS:
        size = style.FULL[0], 3.0
        panels = [style.new_axes("Multiplier against compute", COMPUTE, _MULTIPLIER, size)]
        for index, (arm, verdict) in enumerate(verdicts.items()):
            nudge = 1.05 ** (index - (len(verdicts) - 1) / 2)
            _draw_rungs(panels[0], verdict, pens[arm], nudge, shaded=len(verdicts) == 1)
        style.legend(panels[0], {arm: pens[arm].handle() for arm in verdicts})
    else:
        panels = _small_multiples(list(verdicts))
        for axes, (arm, verdict) in zip(panels, verdicts.items(), strict=True):
            _draw_rungs(axes, verdict, pens[arm], 1, shaded=True)
    if len(verdicts) not in range(2, _FEW_ARMS):
        caption += " The band is the interval for the ladder as a whole."
    rungs = [rung for verdict in verdicts.values() for rung in verdict.rungs]
    panels[0].set_ylim(_limits([*rungs, *verdicts.values()]))
    panels[0].margins(x=0.08)
    style.log_axis(panels[0], "x", formatting.scientific, most=8 if len(panels) == 1 else 3)
    style.log_axis(panels[0], "y", _times, most=8 if len(panels) == 1 else 4)
    return style.chart(panels[0], "multiplier_vs_compute", caption)


def _small_multiples(titles: Sequence[str]) -> list[Axes]:
    columns = 2 if len(titles) == 4 else 3 if len(titles) < 10 else 4
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(style.FULL[0], 0.5 + 1.45 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True).flat)
    for index, (axes, title) in enumerate(zip(panels, titles, strict=False)):
        axes.set_title(style.wrapped(title, 72 // columns), fontsize=8.5, pad=4)
        axes.tick_params(labelsize=7.5, labelbottom=index + columns >= len(titles))
    for spare in panels[len(titles) :]:
        spare.remove()
    figure.supxlabel(COMPUTE, fontsize=9)
    figure.supylabel(_MULTIPLIER, fontsize=9)
    return panels[: len(titles)]


def _draw_rungs(axes: Axes, verdict: Verdict, pen: Pen, nudge: float, *, shaded: bool) -> None:
    rungs = sorted(verdict.rungs, key=lambda rung: rung.flops)
    flops = [rung.flops * nudge for rung in rungs]
    axes.axhline(1, color=style.MUTED, linewidth=1)
    if shaded:
        axes.axhspan(verdict.low, verdict.high, color=pen.colour, alpha=0.14, linewidth=0)
    lows, highs = [rung.low for rung in rungs], [rung.high for rung in rungs]
    axes.vlines(flops, lows, highs, color=pen.colour, linewidth=1.2)
    axes.plot(flops, [rung.multiplier for rung in rungs], **pen.dotted_line, linewidth=1)


def multipliers(study: StudyResults) -> Chart | None:
    """Draw the verdicts of several arms on one axis, the best first."""
    ranked = sorted(study.verdict.multipliers.items(), key=lambda item: -item[1].multiplier)
    if len(ranked) < 2:
        return None
    pens = style.arm_pens(study.arms)
    rows = {arm: (pens[arm].colour, verdict, verdict.wall_time) for arm, verdict in ranked}
    axes = _forest(f"Every arm against {study.baseline}", rows, ("In FLOPs", "In wall time"))
    caption = f"An arm whose 95% interval lies right of 1{formatting.TIMES} beats the baseline."
    return style.chart(axes, "multipliers", caption)


def shares(study: StudyResults) -> Chart | None:
    measured = (share for share in study.verdict.shares if share.alone or share.last)
    rows = {share.change: (style.INK, share.alone, share.last) for share in measured}
    if not rows:
        return None
    axes = _forest("What each change brings", rows, ("Alone", "On top of the others"))
    caption = (
        "Each change added to the baseline, and added last to the rest of the recipe, with 95% "
        "intervals. Where the two differ, the changes interact."
    )
    return style.chart(axes, "shares", caption)


def _forest(title: str, rows: Mapping[str, _ForestRow], kinds: tuple[str, str]) -> Axes:
    """Draw a forest plot with two multipliers to a row, the first filled and the second hollow."""
    labels = [style.wrapped(name) for name in rows]
    pitch = 0.2 + 0.14 * max(label.count("\n") + 1 for label in labels)
    axes = style.new_axes(title, _MULTIPLIER, "", (style.FULL[0], 1 + pitch * len(rows)))
    axes.axvline(1, color=style.MUTED, linewidth=1)
    drawn = []
    for index, (colour, *pair) in enumerate(rows.values()):
        for each, filled in zip(pair, (True, False), strict=True):
            if each:
                height = index + (-0.17 if filled else 0.17)
                axes.plot([each.low, each.high], [height, height], color=colour, linewidth=1.2)
                axes.plot(each.multiplier, height, **_marker(colour, filled))
                drawn.append(each)
    axes.set_yticks(range(len(rows)), labels, color=style.INK)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=_limits(drawn))
    style.log_axis(axes, "x", _times)
    keys = [axes.plot([], [], **_marker(style.INK, filled))[0] for filled in (True, False)]
    style.legend(axes, dict(zip(kinds, keys, strict=True)))
    return axes


def _marker(colour: str, filled: bool) -> dict[str, Any]:
    return {"marker": "o", "color": colour, "markerfacecolor": colour if filled else "white"}


def _limits(drawn: Sequence[Multiplier]) -> tuple[float, float]:
    """Return limits that hold 1, every estimate, and the intervals unless they are very wide."""
    estimates = [1, *(each.multiplier for each in drawn)]
    low = max(min(1, *(each.low for each in drawn)), min(estimates) / 5)
    high = min(max(1, *(each.high for each in drawn)), max(estimates) * 5)
    margin = max(high / low, 1.02) ** 0.08
    return low / margin, high * margin


def _times(value: float) -> str:
    is_plain = 0.001 <= value <= 1000
    return f"{value:g}{formatting.TIMES}" if is_plain else formatting.scientific(value)
