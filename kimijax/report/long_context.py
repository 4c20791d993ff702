"""The section on long context: loss by position, recall and the size of the cache."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from kimijax.display import formatting
from kimijax.display.table import TextTable
from kimijax.report.charts import style
from kimijax.report.charts.style import MOST_ARMS, Pen
from kimijax.report.charts.training import LOSS, Trace
from kimijax.report.html import Chart, Section
from kimijax.results.study import StudyResults
from kimijax.runs.long_context import ContextScores, PositionLoss, Recall

_TASKS = {"needle": "Needle recall", "multi_key": "Multi-key recall"}
_FIRST_SHOWN = 16  # The loss of earlier tokens would flatten the rest.


@dataclass(frozen=True)
class Scored:
    """The scores of one model's seeds. Only seeds that were measured like the first count."""

    name: str
    pen: Pen
    seeds: list[ContextScores]
    loss: float | None = None
    suffix: str = ""

    @property
    def positions(self) -> list[PositionLoss]:
        found = [seed.by_position for seed in self.seeds if seed.by_position]
        return [each for each in found if each.bands[-1].last == found[0].bands[-1].last]

    def recalls(self, task: str) -> list[Recall]:
        found = [seed.recall[task] for seed in self.seeds if task in seed.recall]
        return [each for each in found if each.lengths == found[0].lengths]


def of_model(scores: ContextScores | None, name: str = "", loss: float | None = None) -> Section:
    return _section([Scored(name, Pen(style.COLOURS[0]), [scores], loss)] if scores else [])


def of_study(study: StudyResults) -> Section:
    """Return the section for each arm's largest runs that have been scored."""
    scored = study.largest(run for run in study.finished if study.logs[run.folder].long_context)
    entries = []
    for runs in scored.values():
        arm, loss = Trace.of_arm(study, runs), statistics.fmean(run.loss or 0 for run in runs)
        seeds = [log.long_context for log in arm.logs if log.long_context]
        entries.append(Scored(arm.name, arm.pen, seeds, loss, arm.suffix))
    places = {runs[0].rung for runs in scored.values()}
    rungs = ", ".join(rung for rung in study.rungs if rung in places)
    return _section(entries, f"Means over the seeds of each arm's largest scored runs, at {rungs}.")


def _section(entries: Sequence[Scored], text: str = "") -> Section:
    charts = [
        _by_position(entries),
        *(_by_length(entries, task) for task in _TASKS),
        *(_recall_map(entry, task) for entry in entries[:MOST_ARMS] for task in _TASKS),
    ]
    tables = [_losses(entries), _recalls(entries)]
    return Section("Long context", text=text, charts=charts, tables=tables)


def _by_position(entries: Sequence[Scored]) -> Chart | None:
    entries = [entry for entry in entries if entry.positions]
    if not entries:
        return None
    axes = style.new_axes("Loss by position", "Tokens of context", LOSS, style.FULL)
    for entry in entries:
        bands = entry.positions[0].bands
        shown = np.array([b.last >= min(_FIRST_SHOWN, bands[-1].last / 8) for b in bands])
        middles = np.array([(band.first + band.last) / 2 for band in bands])[shown]
        seeds = np.array([[b.loss for b in e.bands] for e in entry.positions], float)[:, shown]
        low, high = seeds.min(0), seeds.max(0)
        if len(seeds) == 1:
            errors = np.array([band.error for band in bands], float)[shown]
            low, high = low - errors, high + errors
        axes.fill_between(middles, low, high, color=entry.pen.colour, alpha=0.15, linewidth=0)
        axes.plot(middles, seeds.mean(0), **entry.pen.dotted_line)
    _finish(axes, entries)
    caption = (
        f"On {entries[0].positions[0].windows} windows that each lie inside one document. Shading "
        "is the range of the seeds or, with one, a standard error. Dotted lines mark the lengths "
        "that training ended at."
    )
    return style.chart(axes, "loss_by_position", caption)


def _by_length(entries: Sequence[Scored], task: str) -> Chart | None:
    """Draw recall against length for several models. For one, its map says the same."""
    entries = [entry for entry in entries if entry.recalls(task)]
    if len(entries) < 2:
        return None
    axes = style.new_axes(_TASKS[task], "Length in tokens", "Exact answers")
    for entry in entries:
        shares = _shares(entry, task)
        axes.plot(list(shares), list(shares.values()), **entry.pen.dotted_line)
    style.percent_axis(axes, whole=True)
    _finish(axes, entries)
    return style.chart(axes, f"{task}_by_length", "The mean over all depths.")


def _finish(axes: Axes, entries: Sequence[Scored]) -> None:
    for length in {entry.seeds[0].trained_length or 0 for entry in entries} - {0}:
        axes.axvline(length, color=style.MUTED, linestyle=":", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    if len(entries) > 1:
        style.legend(axes, {entry.name: entry.pen.handle() for entry in entries})


def _recall_map(entry: Scored, task: str) -> Chart | None:
    if not (seeds := entry.recalls(task)):
        return None
    title = f"{_TASKS[task]}: {entry.name}" if entry.suffix else _TASKS[task]
    axes = style.new_axes(title, "Length in tokens", "Depth of the fact")
    shares = 100 * np.mean([seed.accuracy for seed in seeds], axis=0).T
    style.heat_map(axes, shares, "viridis", 100, "Exact answers (%)")
    for (row, column), share in np.ndenumerate(shares):
        ink = style.INK if share > 60 else "white"
        axes.text(column, row, f"{share:.0f}", color=ink, ha="center", va="center")
    axes.set_xticks(range(shares.shape[1]), [f"{length:,}" for length in seeds[0].lengths])
    axes.set_yticks(range(shares.shape[0]), [f"{depth:.0%}" for depth in seeds[0].depths])
    trials = formatting.count(sum(seed.trials for seed in seeds), "prompt")
    caption = f"Each cell is {trials}. At depth 0 the fact opens the text, far from the question."
    return style.chart(axes, f"{task}_map{entry.suffix}", caption)


def _shares(entry: Scored, task: str) -> dict[int, float]:
    seeds = [seed.by_length() for seed in entry.recalls(task)]
    return {n: statistics.fmean(seed[n] for seed in seeds) for n in (seeds[0] if seeds else ())}


def _losses(entries: Sequence[Scored]) -> TextTable:
    measured = [entry.positions[0] for entry in entries if entry.positions]
    ranges = max(measured, key=lambda each: each.bands[-1].last).octaves() if measured else []

    def loss(entry: Scored, first: int, last: int) -> str:
        seeds = [seed.mean(first, last) for seed in entry.positions]
        known = [value for value in seeds if value is not None]
        if not known or len(known) < len(seeds):
            return ""
        spread = f" \N{PLUS-MINUS SIGN} {statistics.stdev(known):.3f}" if len(known) > 1 else ""
        return f"{statistics.fmean(known):.3f}{spread}"

    rows = []
    for entry in entries:
        first = entry.seeds[0]
        counts = first.trained_length, first.cache_bytes_per_token, first.cache_bytes_fixed
        sizes = ["" if count is None else f"{count:,}" for count in counts]
        losses = [loss(entry, *span) for span in ranges]
        rows.append([entry.name, *sizes, formatting.fixed(entry.loss, 3), *losses])
    header = ["Model", "Trained length", "Cache bytes per token", "Fixed bytes", "Held-out"]
    header += [f"{first:,}-{last:,}" for first, last in ranges]
    notes = [
        "The cache is that of one sequence, in bfloat16 unless the model states a dtype. Held-out "
        "loss is at the trained length. Then comes loss by position, with the standard deviation "
        "of any seeds."
    ]
    return TextTable("long_context", "Cache and loss", header, rows, range(1, len(header)), notes)


def _recalls(entries: Sequence[Scored]) -> TextTable:
    found = [(entry.name, task, _shares(entry, task)) for entry in entries for task in _TASKS]
    lengths = sorted({length for _, _, shares in found for length in shares})
    rows = [
        [name, _TASKS[task], *(f"{shares[n]:.0%}" if n in shares else "" for n in lengths)]
        for name, task, shares in found
        if shares
    ]
    header = ["Model", "Task", *(f"{length:,}" for length in lengths)]
    return TextTable("recall", "Exact answers by length", header, rows, range(2, len(header)))
