"""How often the models of a synthetic task give the right answer."""

import statistics
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes

from kimijax.display import formatting
from kimijax.fit.layout import grouped
from kimijax.report import canvas, training_charts
from kimijax.report.page import Chart
from kimijax.report.study import Run, Study
from kimijax.report.table import Table
from kimijax.report.training_charts import Trace

_LABEL = "Held-out accuracy"


def over_steps(traces: Sequence[Trace], which: str = "") -> Chart | None:
    traces = [trace for trace in traces if len(trace.log.series("eval_accuracy")[0])]
    if not traces:
        return None
    axes = training_charts.step_axes("Accuracy in the course of training", _LABEL)
    for trace in traces:
        axes.plot(*trace.log.series("eval_accuracy"), **trace.look.dotted_line)
    axes.set_xlim(left=0)
    _in_percent(axes)
    training_charts.name_traces(axes, traces, marker=True)
    caption = f"The share of held-out answers that were the model's first choice. {which}"
    return canvas.chart(axes, "accuracy", caption.strip())


def by_size(study: Study) -> Chart | None:
    """Each arm's longest budget at each rung, if there are several rungs."""
    longest = {(runs[0].arm, runs[0].rung): runs for runs in _points(study)}
    if len({rung for _, rung in longest}) < 2:
        return None
    axes = canvas.new_axes("Accuracy by size", "Active parameters", _LABEL)
    looks = canvas.looks(study.arms, study.baseline)
    arms = grouped(longest.values(), lambda runs: runs[0].arm)
    for arm, points in arms.items():
        sizes, seeds = [runs[0].params for runs in points], [_scores(runs) for runs in points]
        axes.plot(sizes, [statistics.fmean(each) for each in seeds], **looks[arm].dotted_line)
        axes.vlines(sizes, [*map(min, seeds)], [*map(max, seeds)], color=looks[arm].colour)
    canvas.log_axis(axes, "x", formatting.compact, most=6)
    _in_percent(axes)
    canvas.legend(axes, {arm: looks[arm].handle() for arm in arms})
    caption = "At the end of each rung's longest budget: the mean of the seeds, and their range."
    return canvas.chart(axes, "accuracy_by_size", caption)


def table(study: Study) -> Table:
    rows = []
    for runs in _points(study):
        first, seeds = runs[0], _scores(runs)
        rung = f"{first.rung}, {first.budget}" if len(study.budgets) > 1 else first.rung
        figures = (f"{figure(seeds):.1%}" for figure in (statistics.fmean, min, max))
        rows.append([first.arm, rung, str(len(seeds)), *figures])
    header = ["Arm", "Rung", "Seeds", "Mean", "Lowest", "Highest"]
    return Table("accuracy", "Held-out accuracy at the end", header, rows, range(2, 6))


def _points(study: Study) -> list[list[Run]]:
    """The seeds of each arm, rung and length of training, in that order."""
    points = grouped(
        (run for run in study.ladder if run.accuracy is not None),
        lambda run: (study.arms.index(run.arm), study.rungs.index(run.rung), run.steps),
    )
    return [points[place] for place in sorted(points)]


def _scores(runs: list[Run]) -> list[float]:
    return [run.accuracy for run in runs if run.accuracy is not None]


def _in_percent(axes: Axes) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
