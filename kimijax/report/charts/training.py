"""Charts of single runs: their metrics in the course of training, and their models by depth."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def own_losses(traces: Sequence[Trace]) -> str:
    """Return a remark, if a plugin's loss may make the two kinds of loss differ."""
    own = [trace.name or "this run" for trace in traces if trace.log.has_own_loss]
    remark = (
        f"The training loss of {formatting.abridged(own)} is a plugin's, which may be no "
        "cross-entropy. Held-out loss always is."
    )
    return remark if own else ""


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


def _output_sizes(log: RunLog) -> Vector:
    """Return the size of the residual stream after each layer."""
    found = [size for sublayer, size in log.by_depth("stream_size") if sublayer["part"] == "mixer"]
    last = log.diagnostics.get("output", {}).get("stream_size")
    return np.array([*found[1:], last] if found else [], dtype=float)


def _gradient_sizes(log: RunLog) -> Vector:
    """Return the median over the second half of the logged steps, since one batch is noisy."""
    rows = (np.array(r["layer_grad_norms"], float) for r in log.rows if "layer_grad_norms" in r)
    finite = [row for row in rows if np.isfinite(row).all()]
    return np.median(finite[len(finite) // 2 :], axis=0) if finite else np.empty(0)


def by_depth(traces: Sequence[Trace]) -> Iterator[Chart]:
    """Draw the sizes of stream and gradient by layer, as in figure 5 of arXiv 2603.15031."""
    output = (
        "RMS of the sum being built, on held-out text. A plain residual stream grows with depth; "
        "Attention Residuals start a new sum with each block."
    )
    gradient = "Norm of each layer's gradient: its median over the second half of the logged steps."
    for name, measure, label, caption in (
        ("Output", _output_sizes, "RMS", output),
        ("Gradient", _gradient_sizes, "Norm", gradient),
    ):
        if shown := [trace for trace in traces if len(measure(trace.log))]:
            axes = style.new_axes(f"{name} size by depth", "Layer", label)
            for trace in shown:
                values = measure(trace.log)
                axes.plot(np.arange(1, len(values) + 1), values, **trace.pen.dotted_line)
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
            style.whole_numbers(axes.xaxis)
            yield style.chart(axes, f"{name.lower()}_size", caption, named(shown, marker=True))


def expert_map(trace: Trace) -> Chart | None:
    layers = trace.log.by_depth("expert_load")
    if not layers:
        return None
    # Layers may differ in their number of experts.
    loads = np.array([*itertools.zip_longest(*(load for _, load in layers))], dtype=float).T
    loads /= np.maximum(np.nanmean(loads, axis=1, keepdims=True), 1e-9)
    axes = style.new_axes(_map_title("Expert load", trace), "Expert", "Layer")
    style.heat_map(axes, loads, "RdBu_r", 2, "Load over an even share")
    _label_ticks(axes.set_xticks, [str(number + 1) for number in range(loads.shape[1])], 10)
    _label_ticks(axes.set_yticks, [str(sublayer["layer"] + 1) for sublayer, _ in layers])
    caption = (
        "Each expert's share of held-out tokens. White is balanced, blue idle and red busy; "
        f"the busiest has {np.nanmax(loads):.2f} times an even share."
    )
    return style.chart(axes, f"expert_map{trace.suffix}", caption)


def source_map(trace: Trace) -> Chart | None:
    """Draw the weights of Attention Residuals, as in figure 8 of arXiv 2603.15031."""
    reads = trace.log.by_depth("source_weights")
    rows = {f"{sublayer['layer'] + 1} {sublayer['kind']}": weights for sublayer, weights in reads}
    if not rows:
        return None
    if last := trace.log.diagnostics.get("output", {}).get("source_weights"):
        rows["output"] = last
    weights = np.array(list(rows.values()), dtype=float)
    title = _map_title("AttnRes weights", trace)
    axes = style.new_axes(title, "Source block", "Layer and sublayer")
    shown = np.where(weights > 0, weights, np.nan)
    style.heat_map(axes, shown, "viridis", 1, "Weight")
    _label_ticks(axes.set_xticks, ["emb.", *map(str, range(1, weights.shape[1]))], 10)
    _label_ticks(axes.set_yticks, [style.wrapped(label) for label in rows])
    caption = (
        "How much each sublayer reads from the embedding and from each block before it, averaged "
        "over held-out tokens. Each row sums to 1."
    )
    return style.chart(axes, f"attnres_map{trace.suffix}", caption)


def _map_title(subject: str, trace: Trace) -> str:
    return f"{subject}: {trace.name}" if trace.name else subject


def _label_ticks(set_ticks: Callable[..., Any], labels: list[str], most: int = 14) -> None:
    stride = -(-len(labels) // most)
    set_ticks(range(0, len(labels), stride), labels[::stride])
