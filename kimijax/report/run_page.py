"""The page of a single run."""

from kimijax.config.base import leaves
from kimijax.display import formatting
from kimijax.report import (
    accuracy,
    canvas,
    common_sections,
    long_context,
    rl_charts,
    training_charts,
    transcripts,
)
from kimijax.report.logs import RunLog
from kimijax.report.page import Page, Point, Section, Stat
from kimijax.report.progress import Progress
from kimijax.report.table import Table
from kimijax.report.training_charts import Trace
from kimijax.runs.folder import RunRecord

_AFTER_RL = (
    ("Held-out accuracy", "eval_accuracy", ".1%"),
    ("Tokens per episode", "eval_length", ".1f"),
)


def page(log: RunLog) -> Page:
    # Read directly, since a page cannot do without it: a damaged record is an error here.
    record = log.folder.record()
    assert record is not None
    name = log.folder.path.resolve().name
    traces = [Trace("", canvas.Look(canvas.COLOURS[0]), log)]
    seeds = rl_charts.Seeds("", traces[0].look, [log])
    caption = "Loss on each logged training batch, and on held-out text at each evaluation."
    charts = [
        training_charts.losses(
            traces, "loss", "Loss in the course of training", caption, size=canvas.FULL
        ),
        None if log.played else accuracy.over_steps(traces),
        training_charts.over_steps(training_charts.LEARNING_RATE, traces),
        training_charts.over_steps(training_charts.SPEED, traces),
    ]
    settings = [[key, formatting.setting(value)] for key, value in leaves(log.config)]
    sections = [
        Section.of("Reinforcement learning", charts=rl_charts.charts([seeds])),
        _transcripts(log),
        Section.of("Training", charts=charts),
        long_context.of_model(log.long_context, name, record.loss),
        common_sections.diagnostics(traces),
        Section.of("Config", tables=[Table("config", "Settings", ["Key", "Value"], settings)]),
        common_sections.conventions([record]),
    ]
    return Page(
        kind="Run",
        name=name,
        headline=_headline(record, log),
        progress=Progress.of_run(name, record.status, log),
        stats=_stats(record, log),
        opening=Section.of("", points=_concerns(record)),
        sections=[section for section in sections if section],
    )


def _transcripts(log: RunLog) -> Section:
    steps = [row["step"] for row in log.played]
    whens = {step: f"Step {step:,}" for step in steps[-1:]} | dict.fromkeys(steps[:1], "Before RL")
    shown = [
        each for step, when in whens.items() for each in transcripts.of_run(log, step, when, 4)
    ]
    text = "Held-out episodes. The run's transcripts/ has more, with nothing shortened."
    return Section("Transcripts", text, transcripts=shown)


def _headline(record: RunRecord, log: RunLog) -> str:
    if record.status == "running":
        return f"The run is at step {log.step:,} of {record.steps:,}."
    if record.status == "diverged":
        return f"The run diverged at step {record.step:,} of {record.steps:,}."
    if record.status == "imported":
        return "These weights were imported, and not trained here."
    if log.played and record.accuracy is not None:
        return f"The run finished with a held-out accuracy of {record.accuracy:.1%}."
    return f"The run finished with a held-out loss of {formatting.fixed(record.loss)}."


def _stats(record: RunRecord, log: RunLog) -> list[Stat]:
    stats = []
    scored = [row for row in log.played if "eval_length" in row]
    if scored and record.accuracy is not None:
        for label, key, form in _AFTER_RL:
            before, after = (format(row[key], form) for row in (scored[0], scored[-1]))
            stats.append(Stat(label, after, f"{before} at step {scored[0]['step']:,}"))
    elif record.accuracy is not None:
        detail = f"loss {formatting.fixed(record.loss)}"
        stats.append(Stat("Held-out accuracy", f"{record.accuracy:.1%}", detail))
    elif record.loss is not None:
        per_byte = record.bits_per_byte
        detail = "" if per_byte is None else f"{per_byte:.3f} bits per byte"
        stats.append(Stat("Held-out loss", formatting.fixed(record.loss), detail))
    active = f"{formatting.compact(record.params_active)} active"
    stats.append(Stat("Parameters", formatting.compact(record.params), active))
    if record.tokens:
        label = "Tokens" if record.status == "finished" else "Tokens planned"
        stats.append(
            Stat(
                label, formatting.compact(record.tokens), f"{formatting.flops(record.flops)} FLOPs"
            )
        )
    if record.seconds:
        stats.append(Stat("Wall time", formatting.duration(record.seconds), record.device or ""))
    return stats


def _concerns(record: RunRecord) -> list[Point]:
    concerns = [Point("Divergence", [record.reason], flagged=True)] if record.reason else []
    if record.epochs > 1:
        repeats = (
            f"The run makes {record.epochs:.3g} passes over a source, which flatters its loss."
        )
        concerns.append(Point("Repeated data", [repeats], flagged=True))
    return concerns
