"""Charts of a trained model by depth, after figures 5 and 8 of arXiv 2603.15031."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import Normalize

from kimijax.fit.intervals import Vector
from kimijax.report.charts import style
from kimijax.report.charts.training import Trace, named
from kimijax.report.html import Chart
from kimijax.results.run_log import RunLog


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
    """Draw the sizes of the residual stream and of the gradient against the layer."""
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
    loads = np.array([load for _, load in layers], dtype=float)
    loads /= np.maximum(loads.mean(axis=1, keepdims=True), 1e-9)
    axes = style.new_axes(_title("Expert load", trace), "Expert", "Layer")
    style.heat_map(axes, loads, "RdBu_r", Normalize(0, 2), "Load over an even share")
    _label(axes.set_xticks, [str(number + 1) for number in range(loads.shape[1])], 10)
    _label(axes.set_yticks, [str(sublayer["layer"] + 1) for sublayer, _ in layers])
    caption = (
        "Each expert's share of held-out tokens. White is balanced, blue idle and red busy; "
        f"the busiest has {loads.max():.2f} times an even share."
    )
    return style.chart(axes, f"expert_map{trace.suffix}", caption)


def source_map(trace: Trace) -> Chart | None:
    reads = trace.log.by_depth("source_weights")
    rows = {f"{sublayer['layer'] + 1} {sublayer['kind']}": weights for sublayer, weights in reads}
    if not rows:
        return None
    if last := trace.log.diagnostics.get("output", {}).get("source_weights"):
        rows["output"] = last
    weights = np.array(list(rows.values()), dtype=float)
    axes = style.new_axes(_title("AttnRes weights", trace), "Source block", "Layer and sublayer")
    shown = np.where(weights > 0, weights, np.nan)
    style.heat_map(axes, shown, "viridis", Normalize(0, 1), "Weight")
    _label(axes.set_xticks, ["emb.", *map(str, range(1, weights.shape[1]))], 10)
    _label(axes.set_yticks, [style.wrapped(label) for label in rows])
    caption = (
        "How much each sublayer reads from the embedding and from each block before it, averaged "
        "over held-out tokens. Each row sums to 1."
    )
    return style.chart(axes, f"attnres_map{trace.suffix}", caption)


def _title(subject: str, trace: Trace) -> str:
    return f"{subject}: {trace.name}" if trace.name else subject


def _label(set_ticks: Callable[..., Any], labels: list[str], most: int = 14) -> None:
    stride = -(-len(labels) // most)
    set_ticks(range(0, len(labels), stride), labels[::stride])
