"""Metrics in the course of training, with a line for each run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kimijax.display import formatting
from kimijax.report import canvas
from kimijax.report.canvas import Look
from kimijax.report.logs import RunLog, Vector
from kimijax.report.page import Chart
from kimijax.report.verdict_charts import COMPUTE

_MOST_POINTS = 120
_LOSS = "Loss (nats per token)"


@dataclass(frozen=True)
class Trace:
    """A run, and how to draw it. `suffix` ends the names of the files that show it alone."""

    name: str
    look: Look
    log: RunLog
    suffix: str = ""


@dataclass(frozen=True)
class Metric:
    """`pool` merges neighbouring rows of a long run: the maximum, where a spike is the news."""

    key: str
    title: str
    label: str
    caption: str
    pool: Callable[[Vector], float] = np.mean
    logarithmic: bool = False


MAX_LOGIT = Metric(
    "max_logit",
    "Maximum attention logit",
    "Logit",
    "The largest softmax input over all heads. Unchecked growth comes before loss spikes.",
    np.max,
)
CLIPPED_HEADS = Metric(
    "clipped_heads",
    "Heads under QK-Clip",
    "Heads",
    "How many heads were over the threshold, and so rescaled, at each logged step.",
    np.max,
)
EXPERT_LOAD = Metric(
    "expert_load",
    "Busiest expert",
    "Load over an even share",
    "The most loaded expert of any layer. Perfect balance is 1.",
)
GRAD_NORM = Metric(
    "grad_norm", "Gradient norm", "Norm", "Of all weights, before clipping.", np.max, True
)
LEARNING_RATE = Metric("lr", "Learning rate", "Rate", "The schedule as it was applied.")
SPEED = Metric(
    "tokens_per_second", "Speed", "Tokens per second", "Without compiling, evaluating or saving."
)


def pooled(steps: Vector, values: Vector, pool: Callable[[Vector], float]) -> tuple[Vector, Vector]:
    """At most a chart's worth of points, however long the run."""
    width = math.ceil(len(steps) / _MOST_POINTS) or 1
    bins = [slice(start, start + width) for start in range(0, len(steps), width)]
    middles = np.array([steps[each].mean() for each in bins])
    return middles, np.array([pool(values[each]) for each in bins])


def name_traces(axes: Axes, traces: Sequence[Trace], *, marker: bool = False) -> None:
    """A single run's page leaves its trace unnamed, and needs no legend."""
    if entries := {trace.name: trace.look.handle(marker=marker) for trace in traces if trace.name}:
        canvas.legend(axes, entries)


def step_axes(title: str, label: str, size: tuple[float, float] = canvas.HALF) -> Axes:
    axes = canvas.new_axes(title, "Step", label, size)
    canvas.whole_numbers(axes.xaxis)
    axes.xaxis.set_major_formatter(lambda step, _: formatting.compact(step))
    return axes


def _draw(axes: Axes, x: Vector, y: Vector, look: Look, width: float = 1.4) -> None:
    axes.plot(x, y, **look.line, linewidth=width, marker="." if len(x) == 1 else "")


def over_steps(metric: Metric, traces: Sequence[Trace]) -> Chart | None:
    """None if the metric was never logged, or was 0 throughout."""
    traces = [trace for trace in traces if len(trace.log.series(metric.key)[0])]
    curves = [pooled(*trace.log.series(metric.key), metric.pool) for trace in traces]
    if not any(values.any() for _, values in curves):
        return None
    axes = step_axes(metric.title, metric.label)
    for trace, (steps, values) in zip(traces, curves, strict=True):
        _draw(axes, steps, values, trace.look)
    caption = metric.caption
    if metric.logarithmic:
        canvas.log_axis(axes, "y")
    else:
        axes.set_ylim(bottom=min(0, *(values.min() for _, values in curves)))
    if metric is MAX_LOGIT:
        caption += _mark_thresholds(axes, traces)
    if metric is CLIPPED_HEADS:
        canvas.whole_numbers(axes.yaxis)
    name_traces(axes, traces)
    return canvas.chart(axes, metric.key, caption)


def _mark_thresholds(axes: Axes, traces: Sequence[Trace]) -> str:
    """Draw QK-Clip's threshold if the logits come near it, and say what there is to say."""
    clipping = [trace for trace in traces if len(trace.log.series("clipped_heads")[0])]
    thresholds = {trace.log.config.get("optimizer", {}).get("threshold") for trace in clipping}
    near = [value for value in thresholds if value and value < 3 * axes.get_ylim()[1]]
    for value in near:
        axes.axhline(value, color=canvas.MUTED, linestyle=":", linewidth=1)
        axes.set_ylim(top=max(axes.get_ylim()[1], 1.05 * value))
    remark = " The dotted line is QK-Clip's threshold." if near else ""
    if clipping and not any(trace.log.series("clipped_heads")[1].any() for trace in clipping):
        remark += " QK-Clip rescaled no head at any logged step."
    return remark


def losses(
    traces: Sequence[Trace],
    name: str,
    title: str,
    caption: str,
    *,
    size: tuple[float, float] = canvas.HALF,
    pool: Callable[[Vector], float] = np.mean,
) -> Chart | None:
    """Training loss as a line, and held-out loss as markers."""
    traces = [trace for trace in traces if len(trace.log.series("loss")[0]) or trace.log.played]
    if not traces:
        return None
    axes = step_axes(title, _LOSS, size)
    for trace in traces:
        _draw(axes, *pooled(*trace.log.series("loss"), pool), trace.look, 1.2)
        steps, held_out = trace.log.series("eval_loss")
        from_the_end = slice(None, None, -max(math.ceil(len(steps) / 20), 1))
        axes.plot(steps[from_the_end], held_out[from_the_end], **trace.look.dots, ms=7, zorder=3)
    canvas.log_axis(axes, "y")
    if len(traces) == 1 and len(stages := traces[0].log.stage_ends()) > 1:
        for step in list(stages.values())[:-1]:
            axes.axvline(step, color=canvas.MUTED, linestyle=":", linewidth=1)
        caption += f" Dotted lines part the stages: {', '.join(stages)}."
    if any(trace.log.played for trace in traces):
        caption += " RL has only the held-out loss, which shows what it makes the model forget."
    entries: dict[str, Artist] = {t.name: t.look.handle(marker=False) for t in traces if t.name}
    if not entries:
        look = traces[0].look
        entries = {"Training": look.handle(marker=False), "Held-out": Line2D([], [], **look.dots)}
    canvas.legend(axes, entries)
    return canvas.chart(axes, name, caption)


def losses_against_compute(traces: Sequence[Trace]) -> Chart | None:
    """Every rung on one chart. Traces that share a name are the rungs of one arm."""
    axes = canvas.new_axes("Every rung", COMPUTE, _LOSS)
    drawn = []
    for trace in traces:
        record = trace.log.record
        steps, values = trace.log.series("loss")
        if record and record.steps and len(steps):
            steps, values = _smoothed(steps, values)
            _draw(axes, trace.log.flops_at(steps), values, trace.look, 0.9)
            if record.loss:
                axes.plot(record.flops, record.loss, **trace.look.dots, zorder=3)
            drawn.append(trace)
    if not drawn:
        return None
    canvas.log_axis(axes, "x", formatting.scientific, most=6)
    canvas.log_axis(axes, "y")
    name_traces(axes, drawn, marker=True)
    caption = (
        "Smoothed training loss of one seed at each rung, without its first steps. A marker is "
        "the held-out loss at the end."
    )
    return canvas.chart(axes, "loss_curves", caption)


def _smoothed(steps: Vector, values: Vector) -> tuple[Vector, Vector]:
    """Means over windows that are even on a log axis, across the last factor of 20 in steps."""
    windows = np.digitize(steps, steps[-1] * np.geomspace(0.05, 1.001, 11))
    members = [windows == window for window in np.unique(windows) if window]
    middles = np.array([steps[each].mean() for each in members])
    return middles, np.array([values[each].mean() for each in members])
