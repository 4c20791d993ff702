"""Charts of final scores: accuracy on a task, and the arms' differences at one size."""

import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes

from kimijax.display import formatting
from kimijax.display.table import TextTable
from kimijax.fit.observations import grouped
from kimijax.report.charts import style
from kimijax.report.charts.training import Trace, named, step_axes
from kimijax.report.html import Chart
from kimijax.results.schema import RunEntry
from kimijax.results.study import StudyResults

_LABEL = "Held-out accuracy"


def accuracy_over_steps(traces: Sequence[Trace], which: str = "") -> Chart | None:
    traces = [trace for trace in traces if len(trace.log.series("eval_accuracy")[0])]
    if not traces:
        return None
    axes = step_axes("Accuracy in the course of training", _LABEL)
    for trace in traces:
        axes.plot(*trace.log.series("eval_accuracy"), **trace.pen.dotted_line)
    axes.set_xlim(left=0)
    style.percent_axis(axes, whole=True)
    caption = f"The share of held-out answers that were the model's first choice. {which}"
    return style.chart(axes, "accuracy", caption.strip(), named(traces, marker=True))


def accuracy_by_size(study: StudyResults) -> Chart | None:
    """Draw each arm's longest budget at each rung, if there are several rungs."""
    longest = {(runs[0].arm, runs[0].rung): runs for runs in _points(study)}
    if len({rung for _, rung in longest}) < 2:
        return None
    axes = style.new_axes("Accuracy by size", "Active parameters", _LABEL)
    pens = style.arm_pens(study.arms)
    arms = grouped(longest.values(), lambda runs: runs[0].arm)
    for arm, points in arms.items():
        sizes, seeds = [runs[0].params for runs in points], [_scores(runs) for runs in points]
        axes.plot(sizes, [statistics.fmean(each) for each in seeds], **pens[arm].dotted_line)
        axes.vlines(sizes, [*map(min, seeds)], [*map(max, seeds)], color=pens[arm].colour)
    style.log_axis(axes, "x", formatting.compact, most=6)
    style.percent_axis(axes, whole=True)
    caption = "At the end of each rung's longest budget: the mean of the seeds, and their range."
    return style.chart(axes, "accuracy_by_size", caption, {a: pens[a].handle() for a in arms})


def accuracy_table(study: StudyResults) -> TextTable:
    rows = []
    for runs in _points(study):
        first, seeds = runs[0], _scores(runs)
        figures = (f"{figure(seeds):.1%}" for figure in (statistics.fmean, min, max))
        rows.append([first.arm, study.with_budget(first.rung, first), str(len(seeds)), *figures])
    header = ["Arm", "Rung", "Seeds", "Mean", "Lowest", "Highest"]
    return TextTable("accuracy", "Held-out accuracy at the end", header, rows, range(2, 6))


def _points(study: StudyResults) -> list[list[RunEntry]]:
    """Group the runs by arm, rung and length of training, in that order."""
    points = grouped(
        (run for run in study.ladder if run.accuracy is not None),
        lambda run: (study.arms.index(run.arm), study.rungs.index(run.rung), run.steps),
    )
    return [points[place] for place in sorted(points)]


def _scores(runs: list[RunEntry]) -> list[float]:
    return [run.accuracy for run in runs if run.accuracy is not None]


def seeds(study: StudyResults) -> Chart | None:
    if not study.verdict.differences:
        return None
    arms, pens = study.largest(study.finished), style.arm_pens(study.arms)
    axes = _rows("Each seed", style.metric_label(study), list(arms), len(arms))
    runs = [(height, run) for height, own in enumerate(arms.values()) for run in own]
    for seed in grouped(runs, lambda pair: pair[1].seed).values():
        heights, scores = [height for height, _ in seed], [study.score(run) for _, run in seed]
        axes.plot(scores, heights, color=style.MUTED, linewidth=0.6)
    for height, run in runs:
        axes.plot(study.score(run), height, **pens[run.arm].dots)
    return style.chart(axes, "seeds", "Each point is a run, and a line joins those of one seed.")


def intervals(study: StudyResults) -> Chart | None:
    found, pens = study.verdict, style.arm_pens(study.arms)
    if not (gaps := {arm: verdict.difference for arm, verdict in found.differences.items()}):
        return None
    label = f"Difference in {found.metric}"
    axes = _rows(f"Against {study.baseline}", label, list(gaps), len(gaps) + 1)
    axes.axvline(0, color=style.MUTED, linewidth=1)
    for height, (arm, gap) in enumerate(gaps.items()):
        if gap.low is not None and gap.high is not None:
            axes.plot([gap.low, gap.high], [height, height], color=pens[arm].colour)
        axes.plot(gap.value, height, **pens[arm].dots)
    side = "right" if found.higher_is_better else "left"
    caption = f"An arm whose 95% interval lies {side} of 0 beats the baseline."
    return style.chart(axes, "differences_from_baseline", caption)


def _rows(title: str, label: str, arms: list[str], height: int) -> Axes:
    axes = style.new_axes(title, label, "", (style.HALF[0], 1.2 + 0.35 * height))
    axes.set_yticks(range(len(arms)), list(map(style.wrapped, arms)), color=style.INK)
    axes.set_ylim(len(arms) - 0.5, -0.5)
    return axes
