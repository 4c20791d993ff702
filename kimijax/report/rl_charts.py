"""What episodes scored in the course of RL. An arm's line is the mean of its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kimijax.fit.layout import grouped
from kimijax.report import canvas, training_charts
from kimijax.report.logs import RunLog, Vector
from kimijax.report.page import Chart
from kimijax.report.training_charts import Metric

_TOKENS = "Sampled tokens per episode"
_SHARES = ("accuracy", "clipped_share")
_OUTCOMES = (
    Metric("accuracy", "Accuracy", "Successful episodes", "The share of episodes that succeed."),
    Metric("reward", "Reward", "Mean reward", "Before any shaping."),
    Metric("length", "Length", _TOKENS, "Reasoning, answers and tool calls."),
)
_HEALTH = (
    Metric("entropy", "Entropy", "Nats per sampled token", "Near 0, a group's episodes are alike."),
    Metric(
        "clipped_share",
        "Clipped tokens",
        "Share of sampled tokens",
        "Their ratio was out of bounds.",
    ),
    Metric(
        "logprob_gap",
        "Gap between sampler and trainer",
        "Nats per sampled token",
        "The mean absolute log-ratio. It also grows with each step on the same samples.",
    ),
)


@dataclass(frozen=True)
class Seeds:
    """The runs of an arm. A single run's page leaves them unnamed."""

    name: str
    look: canvas.Look
    logs: Sequence[RunLog]

    def series(self, key: str) -> tuple[Vector, Vector, Vector, Vector]:
        """The steps, and at each the mean, the lowest and the highest."""
        points = (point for log in self.logs for point in zip(*log.series(key), strict=True))
        by_step = sorted(grouped(points, lambda point: point[0]).items())
        seeds = [(step, [value for _, value in own]) for step, own in by_step]
        rows = [(step, np.mean(values), min(values), max(values)) for step, values in seeds]
        steps, means, lows, highs = np.array(rows).reshape(-1, 4).T
        return steps, means, lows, highs


def charts(arms: Sequence[Seeds]) -> list[Chart | None]:
    arms = [arm for arm in arms if any(log.played for log in arm.logs)]
    outcomes, health = ([_over_steps(m, arms) for m in each] for each in (_OUTCOMES, _HEALTH))
    return [*outcomes, _accuracy_against_length(arms), *health]


def _over_steps(metric: Metric, arms: Sequence[Seeds]) -> Chart | None:
    axes = training_charts.step_axes(metric.title, metric.label)
    evaluated = False
    for arm in arms:
        at, scores, lows, highs = arm.series(f"eval_{metric.key}")
        if shown := metric in _OUTCOMES and len(at) > 0:
            axes.plot(at, scores, **arm.look.dotted_line, zorder=3)
            axes.vlines(at, lows, highs, color=arm.look.colour, linewidth=1)
            evaluated = True
        steps, values, *_ = arm.series(metric.key)
        if len(steps):
            width, alpha = (0.9, 0.4) if shown else (1.4, None)
            curve = training_charts.pooled(steps, values, metric.pool)
            axes.plot(
                *curve, **arm.look.line, lw=width, alpha=alpha, marker="." * (len(steps) == 1)
            )
    if not axes.lines:
        return None
    axes.set_ylim(bottom=min(0, axes.dataLim.ymin * 1.05))
    if metric.key in _SHARES:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    entries = _named(arms, marker=evaluated)
    if evaluated and not entries:
        look = arms[0].look
        entries = {"Held-out": look.handle(), "Training": Line2D([], [], **look.line, alpha=0.4)}
    if entries:
        canvas.legend(axes, entries)
    caption = metric.caption
    if evaluated:
        caption += " Markers are held-out tasks, and faint lines the episodes that were trained on."
    if evaluated and any(len(arm.logs) > 1 for arm in arms):
        caption += " Bars span the seeds."
    return canvas.chart(axes, metric.key, caption)


def _accuracy_against_length(arms: Sequence[Seeds]) -> Chart | None:
    axes = canvas.new_axes("Accuracy against length", _TOKENS, "Held-out accuracy")
    for arm in arms:
        _draw_path(axes, arm)
    if not axes.lines:
        return None
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if entries := _named(arms, marker=True):
        canvas.legend(axes, entries)
    caption = "From before RL (hollow) through each evaluation to the last (large)."
    if any(len(arm.logs) > 1 for arm in arms):
        caption += " Small markers are where each seed ended."
    return canvas.chart(axes, "accuracy_vs_length", caption)


def _draw_path(axes: Axes, arm: Seeds) -> None:
    (steps, lengths, *_), (scored, accuracies, *_) = map(
        arm.series, ("eval_length", "eval_accuracy")
    )
    if not len(steps):
        return
    accuracies, look = accuracies[np.isin(scored, steps)], arm.look
    hollow = look.dots
    hollow.update(markerfacecolor="white", markeredgecolor=look.colour, markeredgewidth=1)
    axes.plot(lengths, accuracies, **look.line, linewidth=1, alpha=0.7)
    axes.plot(lengths[0], accuracies[0], **hollow, ms=7)
    axes.plot(lengths[-1], accuracies[-1], **look.dots, ms=10, zorder=3)
    for log in arm.logs:
        ends = (log.series(key)[1][-1:] for key in ("eval_length", "eval_accuracy"))
        axes.plot(*ends, **look.dots, ms=4.5)


def _named(arms: Sequence[Seeds], *, marker: bool) -> dict[str, Artist]:
    return {arm.name: arm.look.handle(marker=marker) for arm in arms if arm.name}
