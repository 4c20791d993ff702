"""The page of a study: its opening, its sections in order, and which runs stand for an arm."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kimijax.display import formatting
from kimijax.fit import DifferenceVerdict
from kimijax.fit.comparison.verdict import Multiplier
from kimijax.fit.observations import grouped
from kimijax.report import long_context, sections, tables
from kimijax.report.charts import laws, scaling, scores, style, training
from kimijax.report.charts.style import MOST_ARMS
from kimijax.report.charts.training import Trace
from kimijax.report.html import Chart, Highlight, Note, Page, Section
from kimijax.results import standings, summary
from kimijax.results.schema import RunEntry, StudyVerdict
from kimijax.results.study import Progress, StudyResults

_LINES = "Lines are training loss, and markers held-out loss."
_OWN_DATA = (
    "Each arm's loss and bits per byte here are on its own text, in its own tokens, so they do "
    "not compare between arms. Only the evaluation sets do."
)


def page(study: StudyResults) -> Page:
    progress, verdict = Progress.of_study(study), study.verdict
    examples = _examples(study)
    largest = list({run.arm: run for run in examples}.values())
    traces, which = [Trace.of_arm(study, [run]) for run in largest], _which(study, largest)
    all_rungs = [Trace.of_arm(study, [run]) for run in examples]
    own_data = _OWN_DATA if verdict.common_text else ""
    curves = [
        None if study.has_rl else training.losses_against_compute(all_rungs),
        training.losses(traces, "loss_largest", "The largest runs", f"{which} {_LINES}"),
        _divergences(study),
    ]
    runs = [
        tables.left_out(study),
        tables.runs(study, "runs", "The ladder", study.ladder),
        tables.runs(study, "tuning_runs", "The search", study.search),
        tables.config_differences(study),
    ]
    body = [
        *(_after_rl if study.has_rl else _scores)(study, traces, which),
        Section("Evaluation sets", tables=[tables.metrics(study)]),
        long_context.of_study(study),
        Section("Each change", "", [scaling.shares(study)], [tables.shares(study)]),
        *_laws(study),
        Section("Loss curves", f"{own_data} {training.own_losses(traces)}".strip(), curves),
        sections.diagnostics(traces, which),
        sections.own_stats(traces, which),
        Section("Runs", f"{progress.tally()} {own_data}".strip(), tables=runs),
        sections.conventions([x.record for x in study.logs.values() if x.record], _method(study)),
    ]
    headline, opening = summary.headline(study, progress.under_way), _opening(study, progress)
    return Page("Study", study.name, headline, progress, list(_highlights(verdict)), opening, body)


def _highlights(verdict: StudyVerdict) -> Iterator[Highlight]:
    """Yield the numbers of a single comparison. Those of several go into a table instead."""
    if len(after_rl := [each.differences for each in verdict.standings if each.differences]) == 1:
        for name in ("accuracy", "length"):
            gap, label = after_rl[0][name], f"Difference in {standings.MAIN_SCORES[name].lower()}"
            value, _, interval = standings.format_mean(name, gap, signed=True).partition(" (")
            detail = f"95%: {interval[:-1]}" if interval else "one seed, so no interval"
            yield Highlight(label, value, detail, standings.outcome(name, gap))
    if len(verdict.verdicts) != 1:
        return
    [only] = verdict.verdicts.values()
    if isinstance(only, DifferenceVerdict):
        gap, label = only.difference, f"Difference in {verdict.metric}"
        detail = "no interval" if gap.low is None else f"95%: {gap.low:+.3g} to {gap.high:+.3g}"
        yield Highlight(label, f"{gap.value:+.3g}", detail, only.outcome)
        return
    yield _highlight("Compute multiplier, in FLOPs", only, only.outcome)
    if timed := only.wall_time:
        yield _highlight("In wall time", timed, timed.classify())
    if trend := only.trend:
        yield _highlight("Trend, per tenfold compute", trend.change, trend.direction)


def _highlight(label: str, value: Multiplier, outcome: str) -> Highlight:
    detail = f"95%: {formatting.interval(value.low, value.high)}"
    return Highlight(label, formatting.factor(value.multiplier), detail, outcome)


def _opening(study: StudyResults, progress: Progress) -> Section:
    verdict = study.verdict
    missed = any(check.inside is False for check in verdict.held_out)
    fairness = verdict.findings or ["Nothing to flag."] * bool(verdict.fairness)
    paragraphs = (study.notes or "").strip().split("\n\n")
    notes = [
        Note("With scale", summary.trends(verdict.multipliers)),
        Note("Next step", summary.advice(verdict.multipliers)),
        Note("Held-out rung", summary.held_out(verdict.held_out), flagged=missed),
        Note("Fairness", fairness, flagged=bool(verdict.findings)),
        Note("Warnings" if study.has_rl else "The fit warns", verdict.warnings, flagged=True),
        Note("Scored on", summary.scored_on(verdict)),
        Note("Design", [f"{summary.design(study)} {verdict.tuning.sentence}"]),
        Note("Notes", [" ".join(paragraph.split()) for paragraph in paragraphs if paragraph]),
    ]
    shown = [tables.multipliers(study), tables.differences(study)] * (len(verdict.verdicts) > 1)
    shown.append(standings.final_table(verdict.standings))
    shown.append(standings.differences_table(verdict.standings, study.baseline))
    return Section("", summary.lead(study, progress.under_way), tables=shown, notes=notes)


def _scores(study: StudyResults, traces: list[Trace], which: str) -> Iterator[Section]:
    charts = [scores.accuracy_over_steps(traces, which), scores.accuracy_by_size(study)]
    yield Section("Accuracy", "", charts, [scores.accuracy_table(study)])
    is_single = len(study.verdict.verdicts) == 1  # The table of several is in the opening.
    charts = [scores.seeds(study), scores.intervals(study)]
    yield Section("Differences", "", charts, [tables.differences(study)] * is_single)
    if not (study.verdict.differences and len(study.rungs) == len(study.budgets) == 1):
        charts = [scaling.loss_against_compute(study), scaling.multipliers(study)]
        charts.append(scaling.multiplier_against_compute(study))
        shown = [tables.multipliers(study)] * is_single + [tables.held_out(study)]
        yield Section("Scaling", "", charts, shown)


def _laws(study: StudyResults) -> Iterator[Section]:
    verdict, tuning = study.verdict, study.verdict.tuning
    text = f"The first {MOST_ARMS} arms have a chart of their own." * (len(study.arms) > MOST_ARMS)
    charts = [*laws.isoflop_profiles(study), laws.best_sizes(study)]
    caveats = [Note("Caveats", tables.caveats(verdict.isoflop), flagged=True)]
    yield Section("IsoFLOP", text, charts, [tables.isoflop(study)], caveats)
    caveats = [Note("Caveats", tables.caveats(verdict.laws), flagged=True)]
    charts = [*laws.size_and_data(study)]
    yield Section("Size and data", text, charts, [tables.laws(study)], caveats)
    origins, charts = [Note("Fitted or assumed", tuning.origins)], [*laws.searches(study)]
    yield Section("Tuning", tuning.sentence, charts, [tables.rules(study)], origins)


def _after_rl(study: StudyResults, traces: list[Trace], which: str) -> Iterator[Section]:
    runs = study.largest(run for run in study.ladder if run.status == "running")
    runs |= study.largest(run for run in study.ladder if run.status == "finished")
    arms = [Trace.of_arm(study, runs[arm]) for arm in study.arms if arm in runs]
    text = "Each line is the mean of an arm's seeds, at its largest rung and budget."
    charts, found = (
        [*scores.during_rl(arms), scores.accuracy_by_size(study)],
        study.verdict.standings,
    )
    shown = [standings.gains_table(found), standings.details_table(found)]
    yield Section("Reinforcement learning", text, charts, shown)
    episodes = [
        transcript
        for trace in traces
        for row in trace.log.rl_evaluations[-1:]
        for transcript in sections.transcripts(trace.log, row["step"], trace.name, 2)
    ]
    text = f"Held-out episodes of the last evaluation. {which}"
    yield Section("Transcripts", text, transcripts=episodes)


def _examples(study: StudyResults) -> list[RunEntry]:
    """Return the longest logged run of the first seed, for each arm and rung, smallest first.

    Only these runs' metrics are read, which keeps a large study's report quick and small.
    """
    begun = [run for run in study.runs if run.status in ("finished", "running")]
    # Until the ladder begins, the search is all there is to see.
    started = [run for run in begun if run.purpose != "tuning"] or begun
    points = grouped(started, lambda run: (study.arms.index(run.arm), study.rungs.index(run.rung)))
    examples = []
    for _, runs in sorted(points.items()):
        runs.sort(key=lambda run: (run.status != "finished", -run.steps, run.seed, run.loss or 0))
        if example := next((run for run in runs if study.logs[run.folder].rows), None):
            examples.append(example)
    return examples


def _which(study: StudyResults, runs: list[RunEntry]) -> str:
    if any(run.purpose == "tuning" for run in runs):
        return f"From the search so far: {'; '.join(map(study.label, runs))}."
    places = grouped(runs, lambda run: f"{run.rung}, seed {run.seed}")
    if len(places) == 1:
        return f"From each arm's run at {next(iter(places))}."
    each = [f"{place} for {', '.join(run.arm for run in own)}" for place, own in places.items()]
    return f"From each arm's largest run: {'; '.join(each)}."


def _divergences(study: StudyResults) -> Chart | None:
    diverged = [run for run in study.distinct if run.status == "diverged"]
    diverged.sort(key=lambda run: run.purpose == "tuning")
    pens = style.arm_pens(study.arms)
    traces = [
        Trace(study.label(run), replace(pens[run.arm], dashes=dashes), [study.logs[run.folder]])
        for run, dashes in zip(diverged, style.DASHES, strict=False)
    ]
    caption = "Training loss until each was stopped."
    if len(diverged) > len(traces):
        caption += f" These are {len(traces)} of {len(diverged)}."
    return training.losses(traces, "loss_diverged", "Diverged runs", caption, pool=np.max)


def _method(study: StudyResults) -> list[Note]:
    if study.verdict.differences:
        method = (
            "An arm's score less the baseline's, seed by seed, with Student's interval; Welch's if "
            "the seeds are not shared. It holds for this size and this text."
        )
        return [Note("Difference", [method])]
    if not (curve := study.verdict.curve):
        return []
    floor = "no resolved floor" if curve["floor"] is None else f"floor {curve['floor']:.4g}"
    fitted = "error rate" if study.verdict.higher_is_better else "loss"
    method = (
        f"All arms share one curve of {fitted} against compute (exponent {curve['exponent']:.3g}, "
        f"{floor}), shifted along the compute axis. An arm's shift is its multiplier, averaged "
        "over the ladder; a rung counts for less if its tuning is uncertain. The drawn laws let "
        "the shift change with scale. Intervals come from a random-effects model of seeds, trunks "
        "and their interactions with the arm. They hold for these sizes and this text."
    )
    return [Note("Multiplier", [method])]
