"""Charts of the statistics that a model's own layers report: over steps, and by depth."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kimijax.config.base import digest
from kimijax.report.charts import style
from kimijax.report.charts.training import Trace, draw_line, named, pooled, step_axes
from kimijax.report.html import Chart

_COMBINED = {
    "mean": "The mean",
    "max": "The maximum",
    "sum": "The sum",
    "loss": "A term of the loss",
}


def over_steps(name: str, traces: Sequence[Trace]) -> Chart | None:
    if not (traces := [trace for trace in traces if len(trace.log.series(name)[0])]):
        return None
    reduction = _reduction(name, traces)
    pool: Any = np.max if reduction == "max" else np.mean
    axes = step_axes(name, "Value")
    for trace in traces:
        draw_line(axes, *pooled(*trace.log.series(name), pool), trace.pen)
    is_probe = any(name in row and "eval_loss" in row for row in traces[0].log.rows)
    where = "held-out text at each evaluation" if is_probe else "each logged training batch"
    caption = f"{_COMBINED.get(reduction, 'Its value')}, on {where}."
    return style.chart(axes, _file_name("stat", name), caption, named(traces))


def by_depth(name: str, traces: Sequence[Trace]) -> Chart | None:
    profiles = [(trace, np.array(trace.log.stat_by_layer(name), float)) for trace in traces]
    if not (profiles := [(trace, y) for trace, y in profiles if np.isfinite(y).any()]):
        return None
    axes = style.new_axes(f"{name} by depth", "Layer", "Value")
    for trace, values in profiles:
        [layers] = np.nonzero(np.isfinite(values))
        axes.plot(layers + 1, values[layers], **trace.pen.dotted_line)
    axes.set_xlim(0.5, max(len(values) for _, values in profiles) + 0.5)
    style.whole_numbers(axes.xaxis)
    shown = [trace for trace, _ in profiles]
    caption = (
        f"{_COMBINED.get(_reduction(name, shown), 'Its value')} in each layer that reports it, on "
        "held-out text at the last evaluation."
    )
    return style.chart(axes, _file_name("depth", name), caption, named(shown, marker=True))


def _reduction(name: str, traces: Sequence[Trace]) -> str:
    """It is not known before the first evaluation, or if the arms differ in it."""
    found = {own.reduction for trace in traces if (own := trace.log.held_out_stats.get(name))}
    return found.pop() if len(found) == 1 else ""


def _file_name(prefix: str, name: str) -> str:
    """A name that is not fit for a file is told from others like it by a hash."""
    plain = re.sub("[^a-z0-9]", "_", name.lower())[:48]
    return f"{prefix}_{plain}" + f"_{digest(name)}" * (plain != name.replace("/", "_", 1))
