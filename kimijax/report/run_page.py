"""The page of a single run."""

from kimijax.config.base import leaves
from kimijax.display import formatting
from kimijax.display.table import TextTable
from kimijax.report import long_context, sections
from kimijax.report.charts import scores, style, training
from kimijax.report.charts.style import Pen
from kimijax.report.charts.training import Trace
from kimijax.report.html import Highlight, Note, Page, Section
from kimijax.results.run_log import RunLog
from kimijax.results.study import Progress
from kimijax.runs.schema import RunRecord

_AFTER_RL = (
    ("Held-out accuracy", "eval_accuracy", ".1%"),
    ("Tokens per episode", "eval_length", ".1f"),
)


def page(log: RunLog) -> Page:
    record = log.folder.record()  # Unlike the other files, a damaged record is an error.
    assert record is not None
    name, traces = log.folder.path.resolve().name, [Trace("", Pen(style.COLOURS[0]), [log])]
    caption = "Loss on each logged training batch, and on held-out text at each evaluation."
    charts = [
        training.losses(traces, "loss", "Loss in the course of training", caption, size=style.FULL),
        None if log.rl_evaluations else scores.accuracy_over_steps(traces),
        *(training.over_steps(key, traces) for key in ("lr", "tokens_per_second")),
    ]
    settings = [[key, formatting.setting(value)] for key, value in leaves(log.config)]
    body = [
        Section("Reinforcement learning", charts=scores.during_rl(traces)),
        _transcripts(log),
        Section("Training", training.own_losses(traces), charts),
        long_context.of_model(log.long_context, name, record.loss),
        sections.diagnostics(traces),
        sections.own_stats(traces),
        Section("Config", tables=[TextTable("config", "Settings", ["Key", "Value"], settings)]),
        sections.conventions([record]),
    ]
    progress, highlights = Progress.of_run(name, record.status, log), _highlights(record, log)
    opening = Section("", notes=_concerns(record))
    return Page("Run", name, _headline(record, log), progress, highlights, opening, body)


def _transcripts(log: RunLog) -> Section:
    steps = [row["step"] for row in log.rl_evaluations]
    whens = {step: f"Step {step:,}" for step in steps[-1:]} | dict.fromkeys(steps[:1], "Before RL")
    shown = (t for step, when in whens.items() for t in sections.transcripts(log, step, when, 4))
    text = "Held-out episodes. The run's transcripts/ has more, with nothing shortened."
    return Section("Transcripts", text, transcripts=shown)


def _headline(record: RunRecord, log: RunLog) -> str:
    if record.status == "running":
        return f"The run is at step {log.step:,} of {record.steps:,}."
    if record.status == "diverged":
        return f"The run diverged at step {record.step:,} of {record.steps:,}."
    if record.status == "imported":
        return "These weights were imported, and not trained here."
    if log.rl_evaluations and record.accuracy is not None:
        return f"The run finished with a held-out accuracy of {record.accuracy:.1%}."
    return f"The run finished with a held-out loss of {formatting.fixed(record.loss)}."


def _highlights(record: RunRecord, log: RunLog) -> list[Highlight]:
    found = []
    scored = [row for row in log.rl_evaluations if "eval_length" in row]
    if scored and record.accuracy is not None:
        for label, key, form in _AFTER_RL:
            before, after = (format(row[key], form) for row in (scored[0], scored[-1]))
            found.append(Highlight(label, after, f"{before} at step {scored[0]['step']:,}"))
    elif record.accuracy is not None:
        detail = f"loss {formatting.fixed(record.loss)}"
        found.append(Highlight("Held-out accuracy", f"{record.accuracy:.1%}", detail))
    elif record.loss is not None:
        per_byte = record.bits_per_byte
        detail = "" if per_byte is None else f"{per_byte:.3f} bits per byte"
        found.append(Highlight("Held-out loss", formatting.fixed(record.loss), detail))
    active = f"{formatting.compact(record.params_active)} active"
    found.append(Highlight("Parameters", formatting.compact(record.params), active))
    if record.tokens:
        label = "Tokens" if record.status == "finished" else "Tokens planned"
        flops = f"{formatting.flops(record.flops)} FLOPs"
        found.append(Highlight(label, formatting.compact(record.tokens), flops))
    if record.seconds:
        time = formatting.duration(record.seconds)
        found.append(Highlight("Wall time", time, record.device or ""))
    return found


def _concerns(record: RunRecord) -> list[Note]:
    concerns = [Note("Divergence", [record.reason], flagged=True)] if record.reason else []
    if record.epochs > 1:
        repeats = f"The run makes {record.epochs:.3g} passes over a source. That flatters its loss."
        concerns.append(Note("Repeated data", [repeats], flagged=True))
    return concerns
