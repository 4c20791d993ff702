"""Charts of scores: accuracy on a task, the arms' differences at one size, and RL's episodes."""

import statistics
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kimijax.display import formatting
from kimijax.display.table import TextTable
from kimijax.fit.observations import grouped
from kimijax.report.charts import style
from kimijax.report.charts.training import Trace, draw_line, named, pooled, step_axes
from kimijax.report.html import Chart
from kimijax.results.schema import RunEntry
from kimijax.results.study import StudyResults

_ACCURACY = "Held-out accuracy"


def accuracy_over_steps(traces: Sequence[Trace], which: str = "") -> Chart | None:
    traces = [trace for trace in traces if len(trace.log.series("eval_accuracy")[0])]
    if not traces:
        return None
    axes = step_axes("Accuracy in the course of training", _ACCURACY)
    for trace in traces:
        axes.plot(*trace.log.series("eval_accuracy"), **trace.pen.dotted_line)
    axes.set_xlim(left=0)
    style.percent_axis(axes, whole=True)
    caption = f"The share of held-out answers that were the model's first choice. {which}"
    return style.chart(axes, "accuracy", caption.strip(), named(traces, marker=True))


def accuracy_by_size(study: StudyResults) -> Chart | None:
    """Draw each arm's longest budget at each rung, if there are several rungs."""
    longest = {(runs[0].arm, runs[0].rung): runs for runs in _points(study)}
    if len({rung for _, rung in longest}) < 2:
        return None
    axes = style.new_axes("Accuracy by size", "Active parameters", _ACCURACY)
    pens = style.arm_pens(study.arms)
    arms = grouped(longest.values(), lambda runs: runs[0].arm)
    for arm, points in arms.items():
        sizes, seeds = [runs[0].params for runs in points], [_accuracies(runs) for runs in points]
        axes.plot(sizes, [statistics.fmean(each) for each in seeds], **pens[arm].dotted_line)
        axes.vlines(sizes, [*map(min, seeds)], [*map(max, seeds)], color=pens[arm].colour)
    style.log_axis(axes, "x", formatting.compact, most=6)
    style.percent_axis(axes, whole=True)
    caption = "At the end of each rung's longest budget: the mean of the seeds, and their range."
    return style.chart(axes, "accuracy_by_size", caption, {a: pens[a].handle() for a in arms})


def accuracy_table(study: StudyResults) -> TextTable:
    rows = []
    for runs in _points(study):
        first, seeds = runs[0], _accuracies(runs)
        figures = (f"{figure(seeds):.1%}" for figure in (statistics.fmean, min, max))
        rows.append([first.arm, study.with_budget(first.rung, first), str(len(seeds)), *figures])
    header = ["Arm", "Rung", "Seeds", "Mean", "Lowest", "Highest"]
    return TextTable("accuracy", "Held-out accuracy at the end", header, rows, range(2, 6))


def _points(study: StudyResults) -> list[list[RunEntry]]:
    """Group the runs by arm, rung and length of training, in that order."""
    points = grouped(
        (run for run in study.ladder if run.accuracy is not None),
        lambda run: (study.arms.index(run.arm), study.rungs.index(run.rung), run.steps),
    )
    return [points[place] for place in sorted(points)]


def _accuracies(runs: list[RunEntry]) -> list[float]:
    return [run.accuracy for run in runs if run.accuracy is not None]


def seeds(study: StudyResults) -> Chart | None:
    if not study.verdict.differences:
        return None
    arms, pens = study.largest(study.finished), style.arm_pens(study.arms)
    axes = _rows("Each seed", style.metric_label(study), list(arms), len(arms))
    runs = [(height, run) for height, own in enumerate(arms.values()) for run in own]
    for seed in grouped(runs, lambda pair: pair[1].seed).values():
        heights, scores = [height for height, _ in seed], [study.score(run) for _, run in seed]
        axes.plot(scores, heights, color=style.MUTED, linewidth=0.6)
    for height, run in runs:
        axes.plot(study.score(run), height, **pens[run.arm].dots)
    return style.chart(axes, "seeds", "Each point is a run, and a line joins those of one seed.")


def intervals(study: StudyResults) -> Chart | None:
    found, pens = study.verdict, style.arm_pens(study.arms)
    if not (gaps := {arm: verdict.difference for arm, verdict in found.differences.items()}):
        return None
    label = f"Difference in {found.metric}"
    axes = _rows(f"Against {study.baseline}", label, list(gaps), len(gaps) + 1)
    axes.axvline(0, color=style.MUTED, linewidth=1)
    for height, (arm, gap) in enumerate(gaps.items()):
        if gap.low is not None and gap.high is not None:
            axes.plot([gap.low, gap.high], [height, height], color=pens[arm].colour)
        axes.plot(gap.value, height, **pens[arm].dots)
    side = "right" if found.higher_is_better else "left"
    caption = f"An arm whose 95% interval lies {side} of 0 beats the baseline."
    return style.chart(axes, "differences_from_baseline", caption)


def _rows(title: str, label: str, arms: list[str], height: int) -> Axes:
    axes = style.new_axes(title, label, "", (style.HALF[0], 1.2 + 0.35 * height))
    axes.set_yticks(range(len(arms)), list(map(style.wrapped, arms)), color=style.INK)
    axes.set_ylim(len(arms) - 0.5, -0.5)
    return axes


_TOKENS, _NATS = "Sampled tokens per episode", "Nats per sampled token"
_GAP = "The mean absolute log-ratio. It also grows with each step on the same samples."
_OUTCOMES = {
    "accuracy": ("Accuracy", "Successful episodes", "The share of episodes that succeed."),
    "reward": ("Reward", "Mean reward", "Before any shaping."),
    "length": ("Length", _TOKENS, "Reasoning, answers and tool calls."),
}
"""The title, the axis label and the caption of each metric."""
_DIAGNOSTICS = {
    "entropy": ("Entropy", _NATS, "Near 0, a group's episodes are alike."),
    "clipped_share": ("Clipped tokens", "Share of sampled tokens", "Their ratio was out of range."),
    "logprob_gap": ("Gap between sampler and trainer", _NATS, _GAP),
}


def during_rl(arms: Sequence[Trace]) -> list[Chart | None]:
    """Draw the episodes' scores in the course of RL. An arm's line is the mean of its seeds."""
    if not (arms := [arm for arm in arms if any(log.rl_evaluations for log in arm.logs)]):
        return []
    outcomes, others = ([_rl_metric(k, arms) for k in keys] for keys in (_OUTCOMES, _DIAGNOSTICS))
    return [*outcomes, _accuracy_against_length(arms), *others]


def _over_seeds(arm: Trace, key: str) -> Float[np.ndarray, "4 steps"]:
    """Return the steps, and at each the mean, the lowest and the highest value of the seeds."""
    points = (point for log in arm.logs for point in zip(*log.series(key), strict=True))
    by_step = sorted(grouped(points, lambda point: point[0]).items())
    seeds = [(step, [value for _, value in own]) for step, own in by_step]
    return np.reshape([(step, np.mean(x), min(x), max(x)) for step, x in seeds], (-1, 4)).T


def _rl_metric(key: str, arms: Sequence[Trace]) -> Chart | None:
    title, label, caption = (_OUTCOMES | _DIAGNOSTICS)[key]
    axes, evaluated = step_axes(title, label), False
    for arm in arms:
        at, scores, lows, highs = _over_seeds(arm, f"eval_{key}")
        if shown := key in _OUTCOMES and len(at) > 0:
            axes.plot(at, scores, **arm.pen.dotted_line, zorder=3)
            axes.vlines(at, lows, highs, color=arm.pen.colour, linewidth=1)
            evaluated = True
        steps, values, *_ = _over_seeds(arm, key)
        if len(steps):
            width, alpha = (0.9, 0.4) if shown else (1.4, None)
            draw_line(axes, *pooled(steps, values, np.mean), arm.pen, width, alpha=alpha)
    if not axes.lines:
        return None
    axes.set_ylim(bottom=min(0, axes.dataLim.ymin * 1.05))
    if key in ("accuracy", "clipped_share"):
        style.percent_axis(axes)
    entries = named(arms, marker=evaluated)
    if evaluated:
        faint = Line2D([], [], **arms[0].pen.line, alpha=0.4)
        entries = entries or {"Held-out": arms[0].pen.handle(), "Training": faint}
        caption += " Markers are held-out tasks, and faint lines the episodes that were trained on."
        caption += " Bars span the seeds." * any(len(arm.logs) > 1 for arm in arms)
    return style.chart(axes, key, caption, entries)


def _accuracy_against_length(arms: Sequence[Trace]) -> Chart | None:
    axes = style.new_axes("Accuracy against length", _TOKENS, _ACCURACY)
    for arm in arms:
        _draw_path(axes, arm)
    if not axes.lines:
        return None
    axes.set_xlim(left=0)
    style.percent_axis(axes)
    caption = "From before RL (hollow) through each evaluation to the last (large)."
    if any(len(arm.logs) > 1 for arm in arms):
        caption += " Small markers are where each seed ended."
    return style.chart(axes, "accuracy_vs_length", caption, named(arms, marker=True))


def _draw_path(axes: Axes, arm: Trace) -> None:
    steps, lengths, *_ = _over_seeds(arm, "eval_length")
    scored, accuracies, *_ = _over_seeds(arm, "eval_accuracy")
    if not len(steps):
        return
    accuracies, pen = accuracies[np.isin(scored, steps)], arm.pen
    hollow = pen.dots
    hollow.update(markerfacecolor="white", markeredgecolor=pen.colour, markeredgewidth=1)
    axes.plot(lengths, accuracies, **pen.line, linewidth=1, alpha=0.7)
    axes.plot(lengths[0], accuracies[0], **hollow, ms=7)
    axes.plot(lengths[-1], accuracies[-1], **pen.dots, ms=10, zorder=3)
    for log in arm.logs:
        ends = (log.series(key)[1][-1:] for key in ("eval_length", "eval_accuracy"))
        axes.plot(*ends, **pen.dots, ms=4.5)
