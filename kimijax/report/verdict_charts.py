"""The charts behind a verdict: loss and multiplier against compute, and gains side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kimijax.display import formatting
from kimijax.fit.layout import grouped
from kimijax.fit.verdict import Gain, Verdict
from kimijax.report import canvas
from kimijax.report.canvas import Look
from kimijax.report.findings import Band
from kimijax.report.page import Chart
from kimijax.report.study import Run, Study

COMPUTE = "Training compute (FLOPs)"
_MULTIPLIER = "Compute multiplier"
_FEW_ARMS = 4


def loss_against_compute(study: Study) -> Chart | None:
    """The main chart. Its legend carries the verdicts, so that it can stand alone."""
    by_arm = grouped(_fitted_runs(study), lambda run: run.arm)
    if not by_arm:
        return None
    findings, looks = study.findings, canvas.looks(study.arms, study.baseline)
    few = len(by_arm) <= _FEW_ARMS
    title = f"{'Score' if findings.higher_is_better else 'Loss'} against compute"
    axes = canvas.new_axes(title, COMPUTE, study.metric_label, canvas.FULL)
    entries: dict[str, Artist] = {}
    for arm in filter(by_arm.__contains__, study.arms):
        look, runs = looks[arm], by_arm[arm]
        flops, scores = [run.flops for run in runs], [study.score(run) for run in runs]
        axes.plot(flops, scores, **look.dots, markersize=6.5 if few else 4.5, zorder=3)
        if band := findings.bands.get(arm):
            _draw_law(axes, band, look, shaded=few or arm == study.baseline)
        entries[_legend_label(study, arm, in_full=few)] = look.handle()
    if len(findings.verdicts) == 1:
        [(arm, verdict)] = findings.verdicts.items()
        _draw_gap(axes, findings.bands[arm], findings.bands[study.baseline], verdict)
    _keep_in_view(axes, [study.score(run) for runs in by_arm.values() for run in runs])
    axes.margins(x=0.02 if findings.bands else 0.08)
    canvas.log_axis(axes, "x", formatting.scientific)
    if not findings.higher_is_better:
        canvas.log_axis(axes, "y")
    canvas.legend(axes, entries, inside=len(by_arm) <= 3 and max(map(len, by_arm)) <= 30)

    caption = "Each point is a finished run"
    caption += " of the arm's best size at that budget." if findings.isoflop else "."
    if findings.bands:
        shaded = "their 95% bands" if few else "the baseline's 95% band"
        caption += f" Lines are the fitted laws, with {shaded}."
    return canvas.chart(axes, "loss_vs_compute", caption)


def _fitted_runs(study: Study) -> list[Run]:
    if not study.findings.isoflop:
        return study.finished
    best: list[Run] = []
    for runs in grouped(study.finished, lambda run: (run.arm, run.budget)).values():
        best += min(grouped(runs, lambda run: run.rung).values(), key=study.mean_score)
    return best


def _legend_label(study: Study, arm: str, *, in_full: bool) -> str:
    verdict = study.findings.verdicts.get(arm)
    if arm == study.baseline and arm != "baseline" and len(study.arms) > 1:
        return f"{arm} (baseline)"
    if not verdict:
        return arm
    multiplier = formatting.factor(verdict.multiplier)
    if not in_full:
        return f"{arm}: {multiplier}"
    doubt = formatting.interval(verdict.low, verdict.high)
    return f"{arm}: {verdict.outcome}\ncompute multiplier {multiplier} (95%: {doubt})"


def _draw_law(axes: Axes, band: Band, look: Look, *, shaded: bool) -> None:
    loss, low, high = np.array([band.loss, band.low, band.high], dtype=float)
    axes.plot(band.flops, loss, **look.line, linewidth=1.6 if shaded else 1, zorder=2 + shaded / 2)
    if shaded:
        axes.fill_between(band.flops, low, high, color=look.colour, alpha=0.16, linewidth=0)


def _draw_gap(axes: Axes, own: Band, baseline: Band, verdict: Verdict) -> None:
    """The multiplier as a horizontal distance, at a place where the two laws are that far apart."""
    gap, rungs = verdict.multiplier, np.log(sorted(rung.flops for rung in verdict.rungs))
    compute = np.log(own.flops)
    too_short = abs(math.log(gap)) < 0.04 * np.ptp(compute)
    if verdict.outcome == "cannot tell" or len(rungs) < 2 or too_short:
        return
    starts = np.linspace(rungs[0], rungs[-1], 200)
    losses = np.interp(starts, compute, np.array(own.loss, dtype=float))
    reached = np.array(baseline.loss, dtype=float)
    across = np.interp(starts + math.log(gap), compute, reached, left=np.nan, right=np.nan)
    lands = np.flatnonzero(np.abs(across - losses) < 0.005 * np.ptp(losses))
    if not len(lands):
        return
    clear_of_points = rungs[len(rungs) // 2 - 1 :][:2].mean() - math.log(gap) / 2
    chosen = lands[np.abs(starts[lands] - clear_of_points).argmin()]
    start, loss = math.exp(starts[chosen]), float(losses[chosen])
    arrow = {"arrowstyle": "<->", "color": canvas.INK, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (start, loss), (start * gap, loss), arrowprops=arrow, zorder=4)
    end = max(start, start * gap), loss
    axes.annotate(formatting.factor(gap), end, (5, 3), textcoords="offset points", weight="bold")


def _keep_in_view(axes: Axes, scores: Sequence[float]) -> None:
    """A short ladder's band can be enormous; it may leave the chart, and the points may not."""
    if min(scores) > 0:
        margin = max(max(scores) / min(scores), 1.05) ** 0.2
        axes.set_ylim(min(scores) / margin, max(scores) * margin)


def multiplier_against_compute(study: Study) -> Chart | None:
    verdicts = {arm: each for arm, each in study.findings.verdicts.items() if each.rungs}
    if not verdicts:
        return None
    looks = canvas.looks(study.arms, study.baseline)
    caption = (
        f"The multiplier that each rung shows by itself, with its 95% interval. "
        f"Above 1{formatting.TIMES}, the arm beats {study.baseline}."
    )
    if len(verdicts) < _FEW_ARMS:
        size = canvas.FULL[0], 3.0
        panels = [canvas.new_axes("Multiplier against compute", COMPUTE, _MULTIPLIER, size)]
        for index, (arm, verdict) in enumerate(verdicts.items()):
            nudge = 1.05 ** (index - (len(verdicts) - 1) / 2)
            _draw_rungs(panels[0], verdict, looks[arm], nudge, shaded=len(verdicts) == 1)
        canvas.legend(panels[0], {arm: looks[arm].handle() for arm in verdicts})
    else:
        panels = _small_multiples(list(verdicts))
        for axes, (arm, verdict) in zip(panels, verdicts.items(), strict=True):
            _draw_rungs(axes, verdict, looks[arm], 1, shaded=True)
    if len(verdicts) not in range(2, _FEW_ARMS):
        caption += " The band is the interval for the ladder as a whole."
    rungs = [rung for verdict in verdicts.values() for rung in verdict.rungs]
    panels[0].set_ylim(_gain_limits([*rungs, *verdicts.values()]))
    panels[0].margins(x=0.08)
    canvas.log_axis(panels[0], "x", formatting.scientific, most=8 if len(panels) == 1 else 3)
    canvas.log_axis(panels[0], "y", _times, most=8 if len(panels) == 1 else 4)
    return canvas.chart(panels[0], "multiplier_vs_compute", caption)


def _small_multiples(titles: Sequence[str]) -> list[Axes]:
    columns = 2 if len(titles) == 4 else 3 if len(titles) < 10 else 4
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(canvas.FULL[0], 0.5 + 1.45 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True).flat)
    for index, (axes, title) in enumerate(zip(panels, titles, strict=False)):
        axes.set_title(canvas.wrapped(title, 72 // columns), fontsize=8.5, pad=4)
        axes.tick_params(labelsize=7.5, labelbottom=index + columns >= len(titles))
    for spare in panels[len(titles) :]:
        spare.remove()
    figure.supxlabel(COMPUTE, fontsize=9)
    figure.supylabel(_MULTIPLIER, fontsize=9)
    return panels[: len(titles)]


def _draw_rungs(axes: Axes, verdict: Verdict, look: Look, nudge: float, *, shaded: bool) -> None:
    rungs = sorted(verdict.rungs, key=lambda rung: rung.flops)
    flops = [rung.flops * nudge for rung in rungs]
    axes.axhline(1, color=canvas.MUTED, linewidth=1)
    if shaded:
        axes.axhspan(verdict.low, verdict.high, color=look.colour, alpha=0.14, linewidth=0)
    lows, highs = [rung.low for rung in rungs], [rung.high for rung in rungs]
    axes.vlines(flops, lows, highs, color=look.colour, linewidth=1.2)
    axes.plot(flops, [rung.multiplier for rung in rungs], **look.dotted_line, linewidth=1)


def multipliers(study: Study) -> Chart | None:
    """With several arms, their verdicts on one axis, the best first."""
    ranked = sorted(study.findings.verdicts.items(), key=lambda item: -item[1].multiplier)
    if len(ranked) < 2:
        return None
    looks = canvas.looks(study.arms, study.baseline)
    rows = {
        arm: [(verdict, looks[arm], True), (verdict.wall_time, looks[arm], False)]
        for arm, verdict in ranked
    }
    axes = _forest(f"Every arm against {study.baseline}", rows, ("In FLOPs", "In wall time"))
    caption = f"An arm whose 95% interval lies right of 1{formatting.TIMES} beats the baseline."
    return canvas.chart(axes, "multipliers", caption)


def shares(study: Study) -> Chart | None:
    look = Look(canvas.INK)
    rows = {
        share.change: [(share.alone, look, True), (share.last, look, False)]
        for share in study.findings.shares
        if share.alone or share.last
    }
    if not rows:
        return None
    axes = _forest("What each change brings", rows, ("Alone", "On top of the others"))
    caption = (
        "Each change added to the baseline, and added last to the rest of the recipe, with 95% "
        "intervals. Where the two differ, the changes interact."
    )
    return canvas.chart(axes, "shares", caption)


def _forest(
    title: str,
    rows: Mapping[str, Sequence[tuple[Gain | None, Look, bool]]],
    kinds: tuple[str, str],
) -> Axes:
    """Two gains to a row: the first with a filled marker, the second with a hollow one."""
    labels = [canvas.wrapped(name) for name in rows]
    pitch = 0.2 + 0.14 * max(label.count("\n") + 1 for label in labels)
    axes = canvas.new_axes(title, _MULTIPLIER, "", (canvas.FULL[0], 1 + pitch * len(rows)))
    axes.axvline(1, color=canvas.MUTED, linewidth=1)
    gains = []
    for index, row in enumerate(rows.values()):
        for gain, look, filled in row:
            if gain:
                height = index + (-0.17 if filled else 0.17)
                axes.plot([gain.low, gain.high], [height, height], color=look.colour, linewidth=1.2)
                axes.plot(gain.multiplier, height, **_marker(look.colour, filled))
                gains.append(gain)
    axes.set_yticks(range(len(rows)), labels, color=canvas.INK)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=_gain_limits(gains))
    canvas.log_axis(axes, "x", _times)
    keys = [axes.plot([], [], **_marker(canvas.INK, filled))[0] for filled in (True, False)]
    canvas.legend(axes, dict(zip(kinds, keys, strict=True)))
    return axes


def _marker(colour: str, filled: bool) -> dict[str, Any]:
    return {"marker": "o", "color": colour, "markerfacecolor": colour if filled else "white"}


def _gain_limits(gains: Sequence[Gain]) -> tuple[float, float]:
    """Room for 1, for every estimate, and for the intervals unless they say next to nothing."""
    estimates = [1, *(gain.multiplier for gain in gains)]
    low = max(min(1, *(gain.low for gain in gains)), min(estimates) / 5)
    high = min(max(1, *(gain.high for gain in gains)), max(estimates) * 5)
    margin = max(high / low, 1.02) ** 0.08
    return low / margin, high * margin


def _times(value: float) -> str:
    return (
        f"{value:g}{formatting.TIMES}" if 0.001 <= value <= 1000 else formatting.scientific(value)
    )
