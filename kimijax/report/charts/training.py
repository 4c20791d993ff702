"""Charts of metrics in the course of training, with a line for each run."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kimijax.display import formatting
from kimijax.fit.intervals import Vector
from kimijax.report.charts import style
from kimijax.report.charts.style import COMPUTE, Legend, Pen
from kimijax.report.html import Chart
from kimijax.results.run_log import RunLog
from kimijax.results.schema import RunEntry
from kimijax.results.study import StudyResults

_MOST_POINTS = 120
LOSS = "Loss (nats per token)"
_LABELS = {
    "max_logit": ("Maximum attention logit", "Logit"),
    "clipped_heads": ("Heads under QK-Clip", "Heads"),
    "expert_load": ("Busiest expert", "Load over an even share"),
    "grad_norm": ("Gradient norm", "Norm"),
    "lr": ("Learning rate", "Learning rate"),
    "tokens_per_second": ("Speed", "Tokens per second"),
}
"""The title and the axis label of each logged metric."""
_CAPTIONS = {
    "max_logit": "The largest softmax input over all heads. Unchecked growth precedes loss spikes.",
    "clipped_heads": "The heads over the threshold, and so rescaled, at each logged step.",
    "expert_load": "The most loaded expert of any layer. Perfect balance is 1.",
    "grad_norm": "The norm over all weights, before clipping.",
    "lr": "The schedule as it was applied.",
    "tokens_per_second": "The speed without compiling, evaluating or saving.",
}
_SPIKY = ("max_logit", "clipped_heads", "grad_norm")


@dataclass(frozen=True)
class Trace:
    """The runs behind one line. `suffix` ends the names of the files that show it alone."""

    name: str
    pen: Pen
    logs: Sequence[RunLog]
    suffix: str = ""

    @property
    def log(self) -> RunLog:
        """The first seed, which is the only one that most charts show."""
        return self.logs[0]

    @classmethod
    def of_arm(cls, study: StudyResults, runs: Sequence[RunEntry]) -> Self:
        arm, logs = runs[0].arm, [study.logs[run.folder] for run in runs]
        return cls(arm, style.arm_pens(study.arms)[arm], logs, f"_arm{study.arms.index(arm) + 1}")


def pooled(steps: Vector, values: Vector, pool: Callable[[Vector], float]) -> tuple[Vector, Vector]:
    """Pool neighbouring points, so that a run of any length has at most a chart's worth."""
    width = math.ceil(len(steps) / _MOST_POINTS) or 1
    bins = [slice(start, start + width) for start in range(0, len(steps), width)]
    middles = np.array([steps[each].mean() for each in bins])
    return middles, np.array([pool(values[each]) for each in bins])


def named(traces: Iterable[Trace], *, marker: bool = False) -> Legend:
    """Return the entries of a legend. A single run's page leaves its trace unnamed."""
    return {trace.name: trace.pen.handle(marker=marker) for trace in traces if trace.name}


def step_axes(title: str, label: str, size: tuple[float, float] = style.HALF) -> Axes:
    axes = style.new_axes(title, "Step", label, size)
    style.whole_numbers(axes.xaxis)
    axes.xaxis.set_major_formatter(lambda step, _: formatting.compact(step))
    return axes


def draw_line(axes: Axes, x: Vector, y: Vector, pen: Pen, width: float = 1.4, **more: Any) -> None:
    axes.plot(x, y, **pen.line, linewidth=width, marker="." if len(x) == 1 else "", **more)


def over_steps(key: str, traces: Sequence[Trace]) -> Chart | None:
    """Draw a metric against the step, unless it was never logged or was 0 throughout."""
    traces = [trace for trace in traces if len(trace.log.series(key)[0])]
    pool: Any = np.max if key in _SPIKY else np.mean
    curves = [pooled(*trace.log.series(key), pool) for trace in traces]
    if not any(values.any() for _, values in curves):
        return None
    axes = step_axes(*_LABELS[key])
    for trace, (steps, values) in zip(traces, curves, strict=True):
        draw_line(axes, steps, values, trace.pen)
    if key == "grad_norm":
        style.log_axis(axes, "y")
    else:
        axes.set_ylim(bottom=min(0, *(values.min() for _, values in curves)))
    if key == "clipped_heads":
        style.whole_numbers(axes.yaxis)
    remark = _mark_thresholds(axes, traces) if key == "max_logit" else ""
    return style.chart(axes, key, _CAPTIONS[key] + remark, named(traces))


def _mark_thresholds(axes: Axes, traces: Sequence[Trace]) -> str:
    """Draw QK-Clip's threshold if the logits come near it, and return a remark for the caption."""
    clipping = [trace for trace in traces if len(trace.log.series("clipped_heads")[0])]
    thresholds = {trace.log.config.get("optimizer", {}).get("threshold") for trace in clipping}
    near = [value for value in thresholds if value and value < 3 * axes.get_ylim()[1]]
    for value in near:
        axes.axhline(value, color=style.MUTED, linestyle=":", linewidth=1)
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
    size: tuple[float, float] = style.HALF,
    pool: Callable[[Vector], float] = np.mean,
) -> Chart | None:
    """Draw the training loss as a line, and the held-out loss as markers."""
    traces = [each for each in traces if len(each.log.series("loss")[0]) or each.log.rl_evaluations]
    if not traces:
        return None
    axes = step_axes(title, LOSS, size)
    for trace in traces:
        draw_line(axes, *pooled(*trace.log.series("loss"), pool), trace.pen, 1.2)
        steps, held_out = trace.log.series("eval_loss")
        from_the_end = slice(None, None, -max(math.ceil(len(steps) / 20), 1))
        axes.plot(steps[from_the_end], held_out[from_the_end], **trace.pen.dots, ms=7, zorder=3)
    style.log_axis(axes, "y")
    if len(traces) == 1 and len(stages := traces[0].log.stage_ends()) > 1:
        for step in list(stages.values())[:-1]:
            axes.axvline(step, color=style.MUTED, linestyle=":", linewidth=1)
        caption += f" Dotted lines part the stages: {', '.join(stages)}."
    if any(trace.log.rl_evaluations for trace in traces):
        caption += " RL has only the held-out loss, which shows what it makes the model forget."
    pen = traces[0].pen
    kinds = {"Training": pen.handle(marker=False), "Held-out": Line2D([], [], **pen.dots)}
    return style.chart(axes, name, caption, named(traces) or kinds)


def losses_against_compute(traces: Sequence[Trace]) -> Chart | None:
    """Draw every rung on one chart. Traces that share a name are the rungs of one arm."""
    axes = style.new_axes("Every rung", COMPUTE, LOSS)
    drawn = []
    for trace in traces:
        record = trace.log.record
        steps, values = trace.log.series("loss")
        if record and record.steps and len(steps):
            steps, values = _smoothed(steps, values)
            draw_line(axes, trace.log.flops_at(steps), values, trace.pen, 0.9)
            if record.loss:
                axes.plot(record.flops, record.loss, **trace.pen.dots, zorder=3)
            drawn.append(trace)
    if not drawn:
        return None
    style.log_axis(axes, "x", formatting.scientific, most=6)
    style.log_axis(axes, "y")
    caption = (
        "Smoothed training loss of one seed at each rung, without its first steps. A marker is "
        "the held-out loss at the end."
    )
    return style.chart(axes, "loss_curves", caption, named(drawn, marker=True))


def _smoothed(steps: Vector, values: Vector) -> tuple[Vector, Vector]:
    """Average over windows that are even on a log axis, across the last factor of 20 in steps."""
    windows = np.digitize(steps, steps[-1] * np.geomspace(0.05, 1.001, 11))
    members = [windows == window for window in np.unique(windows) if window]
    middles = np.array([steps[each].mean() for each in members])
    return middles, np.array([values[each].mean() for each in members])
