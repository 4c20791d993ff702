"""Charts of the episodes' scores in the course of RL. An arm's line is the mean of its seeds."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kimijax.fit.observations import grouped
from kimijax.report.charts import style
from kimijax.report.charts.training import Trace, draw_line, named, pooled, step_axes
from kimijax.report.html import Chart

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


def charts(arms: Sequence[Trace]) -> list[Chart | None]:
    if not (arms := [arm for arm in arms if any(log.rl_evaluations for log in arm.logs)]):
        return []
    outcomes, others = ([_over_steps(k, arms) for k in keys] for keys in (_OUTCOMES, _DIAGNOSTICS))
    return [*outcomes, _accuracy_against_length(arms), *others]


def _over_seeds(arm: Trace, key: str) -> Float[np.ndarray, "4 steps"]:
    """Return the steps, and at each the mean, the lowest and the highest value of the seeds."""
    points = (point for log in arm.logs for point in zip(*log.series(key), strict=True))
    by_step = sorted(grouped(points, lambda point: point[0]).items())
    seeds = [(step, [value for _, value in own]) for step, own in by_step]
    return np.reshape([(step, np.mean(x), min(x), max(x)) for step, x in seeds], (-1, 4)).T


def _over_steps(key: str, arms: Sequence[Trace]) -> Chart | None:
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
    axes = style.new_axes("Accuracy against length", _TOKENS, "Held-out accuracy")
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
