"""A trained model from the inside, after figures 5 and 8 of arXiv 2603.15031."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from kimijax.report import canvas
from kimijax.report.logs import RunLog, Vector
from kimijax.report.page import Chart
from kimijax.report.training_charts import Trace, name_traces

_MOST_LABELS = 14


def output_sizes(log: RunLog) -> Vector:
    """After each layer: what the next layer's first sublayer finds, or else the output."""
    found = [size for sublayer, size in log.by_depth("stream_size") if sublayer["part"] == "mixer"]
    last = log.diagnostics.get("output", {}).get("stream_size")
    return np.array([*found[1:], last] if found else [], dtype=float)


def gradient_sizes(log: RunLog) -> Vector:
    """The median over the second half of the logged steps, since one batch is noisy."""
    rows = np.array(
        [row["layer_grad_norms"] for row in log.rows if "layer_grad_norms" in row], float
    )
    finite = [row for row in rows if np.isfinite(row).all()]
    return np.median(finite[len(finite) // 2 :], axis=0) if finite else np.empty(0)


def output_by_depth(traces: Sequence[Trace]) -> Chart | None:
    caption = (
        "RMS of the sum being built, on held-out text. A plain residual stream grows with depth; "
        "Attention Residuals start a new sum with each block."
    )
    return _by_layer(traces, output_sizes, "Output size by depth", "RMS", "output_size", caption)


def gradient_by_depth(traces: Sequence[Trace]) -> Chart | None:
    caption = "Norm of each layer's gradient: its median over the second half of the logged steps."
    return _by_layer(
        traces, gradient_sizes, "Gradient size by depth", "Norm", "gradient_size", caption
    )


def _by_layer(
    traces: Sequence[Trace],
    measure: Callable[[RunLog], Vector],
    title: str,
    label: str,
    name: str,
    caption: str,
) -> Chart | None:
    measured = [(trace, values) for trace in traces if len(values := measure(trace.log))]
    if not measured:
        return None
    axes = canvas.new_axes(title, "Layer", label)
    for trace, values in measured:
        axes.plot(np.arange(1, len(values) + 1), values, **trace.look.dotted_line)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    canvas.whole_numbers(axes.xaxis)
    name_traces(axes, [trace for trace, _ in measured], marker=True)
    return canvas.chart(axes, name, caption)


def expert_map(trace: Trace) -> Chart | None:
    layers = trace.log.by_depth("expert_load")
    if not layers:
        return None
    loads = np.array([load for _, load in layers], dtype=float)
    loads /= np.maximum(loads.mean(axis=1, keepdims=True), 1e-9)
    axes = canvas.new_axes(_title("Expert load", trace), "Expert", "Layer")
    heat_map(axes, loads, "RdBu_r", Normalize(0, 2), "Load over an even share")
    _label(axes.set_xticks, [str(number + 1) for number in range(loads.shape[1])], 10)
    _label(axes.set_yticks, [str(sublayer["layer"] + 1) for sublayer, _ in layers])
    caption = (
        "Each expert's share of held-out tokens. White is balanced, blue idle and red busy; "
        f"the busiest has {loads.max():.2f} times an even share."
    )
    return canvas.chart(axes, f"expert_map{trace.suffix}", caption)


def source_map(trace: Trace) -> Chart | None:
    reads = trace.log.by_depth("source_weights")
    rows = {f"{sublayer['layer'] + 1} {sublayer['kind']}": weights for sublayer, weights in reads}
    if not rows:
        return None
    if last := trace.log.diagnostics.get("output", {}).get("source_weights"):
        rows["output"] = last
    weights = np.array(list(rows.values()), dtype=float)
    axes = canvas.new_axes(_title("AttnRes weights", trace), "Source block", "Layer and sublayer")
    heat_map(axes, np.where(weights > 0, weights, np.nan), "viridis", Normalize(0, 1), "Weight")
    _label(axes.set_xticks, ["emb.", *map(str, range(1, weights.shape[1]))], 10)
    _label(axes.set_yticks, [canvas.wrapped(label) for label in rows])
    caption = (
        "How much each sublayer reads from the embedding and from each block before it, averaged "
        "over held-out tokens. Each row sums to 1."
    )
    return canvas.chart(axes, f"attnres_map{trace.suffix}", caption)


def _title(subject: str, trace: Trace) -> str:
    return f"{subject}: {trace.name}" if trace.name else subject


def heat_map(
    axes: Axes,
    values: Float[np.ndarray, "rows columns"],
    colours: str,
    scale: Normalize,
    label: str,
) -> None:
    image = axes.imshow(values, cmap=colours, norm=scale, aspect="auto", interpolation="none")
    extend = "max" if (values > scale.vmax).any() else "neither"
    bar = axes.figure.colorbar(image, label=label, extend=extend, aspect=16)
    bar.outline.set_visible(False)  # type: ignore[operator]
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _label(set_ticks: Callable[..., Any], labels: list[str], most: int = _MOST_LABELS) -> None:
    stride = -(-len(labels) // most)
    set_ticks(range(0, len(labels), stride), labels[::stride])
