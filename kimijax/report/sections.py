"""The sections that a study's page and a run's page both have."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kimijax.display.formatting import count, shortened
from kimijax.display.table import TextTable
from kimijax.fit.observations import grouped
from kimijax.report.charts import layer_stats, training
from kimijax.report.charts.style import MOST_ARMS
from kimijax.report.charts.training import Trace
from kimijax.report.html import Note, Passage, Section, Transcript
from kimijax.results.run_log import RunLog
from kimijax.runs.schema import STAT_PREFIXES, RunRecord

_MESSAGES = 24
_MOST_STATS = 12
_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")


def diagnostics(traces: Sequence[Trace], text: str = "") -> Section:
    keys = "max_logit", "clipped_heads", "expert_load", "grad_norm"
    charts = [*(training.over_steps(key, traces) for key in keys), *training.by_depth(traces)]
    for draw in (training.expert_map, training.source_map):
        charts += itertools.islice(filter(None, map(draw, traces)), MOST_ARMS)
    if len(traces) > MOST_ARMS:
        text += f" Maps are drawn for {MOST_ARMS} arms at most; any run's own report has its maps."
    return Section("Diagnostics", text, charts=charts)


def own_stats(traces: Sequence[Trace], text: str = "") -> Section:
    """Show what the layers report beyond the built-in statistics, for each arm that has it."""
    found = sorted({name for trace in traces for name in trace.log.stat_names})
    names = [name for prefix in STAT_PREFIXES for name in found if name.startswith(prefix)]
    if len(names) > _MOST_STATS:
        text += f" Only the first {_MOST_STATS} are drawn. The table has them all."
    draws = layer_stats.over_steps, layer_stats.by_depth
    charts = [draw(name, traces) for name in names[:_MOST_STATS] for draw in draws]
    pairs = [(name, trace) for name in names for trace in traces if name in trace.log.stat_names]
    faults = [
        f"{name}{f' of {trace.name}' * bool(trace.name)}, at {count(len(steps), 'logged step')} "
        f"from step {steps[0]:,}."
        for name, trace in pairs
        if (steps := trace.log.steps_not_finite(name))
    ]
    notes = [Note("Not finite", faults, flagged=True)]
    return Section("Layer statistics", text.strip(), charts, [_stats_table(pairs)], notes)


def _stats_table(pairs: Sequence[tuple[str, Trace]]) -> TextTable:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, int | float) else "not finite"

    arms, rows = any(trace.name for _, trace in pairs), []
    for name, trace in pairs:
        logged = next((cell(row[name]) for row in reversed(trace.log.rows) if name in row), "")
        own = trace.log.held_out_stats.get(name)
        reduction, held_out = (own.reduction, cell(own.value)) if own else ("", "")
        rows.append([name, *[trace.name] * arms, reduction, logged, held_out])
    header = ["Statistic", *["Arm"] * arms, "Reduction", "Last logged", "Held-out"]
    return TextTable("stats", "Latest values", header, rows, range(len(header) - 2, len(header)))


def conventions(records: Sequence[RunRecord], first: Iterable[Note] = ()) -> Section:
    fingerprints = sorted({each.data_fingerprint for each in records if each.data_fingerprint})
    devices = sorted({record.device for record in records if record.device})
    devices += sorted({record.hardware for record in records if record.hardware})
    versions = dict.fromkeys(f"{name} {v}" for r in records for name, v in r.versions.items())
    data = []
    if fingerprints:
        passes = max(record.epochs for record in records)
        text = (
            "the text, its split and the tokenizer. "
            f"No run makes more than {math.ceil(100 * passes) / 100:g} passes over a source."
        )
        task = "the task. Its sequences are generated, and only their answers are scored."
        data.append(f"Fingerprint {', '.join(fingerprints)}, of {text if passes else task}")
    flops = (
        "Counted from each architecture, not as 6ND: three times the forward pass, with 2 for a "
        "multiply-add. That covers the active experts, attention at the context length, KDA's "
        "state, Attention Residuals and the output head, and leaves out the embedding lookup, "
        "recomputation, the optimizer and RL's sampling. A plugin states its own, and those of a "
        "training loss count too."
    )
    time = "Training steps with the optimizer, without compiling, evaluating or saving."
    size = (
        "Active parameters leave out the experts that a token skips, and include the embeddings "
        "and any weights of the loss."
    )
    notes = [
        *first,
        Note("FLOPs", [flops]),
        Note("Wall time", [time]),
        Note("Size", [size]),
        Note("Data", data),
        Note("Device", devices),
        Note("Software", [", ".join(versions)] if versions else []),
    ]
    return Section("Conventions", notes=notes)


def transcripts(log: RunLog, step: int, when: str, most: int) -> list[Transcript]:
    """Return the first few episodes of each environment, which are the same tasks at every step."""
    environments = grouped(log.transcripts(step), lambda episode: episode.environment)
    return [
        Transcript(
            f"{when}: {name}, task {number}",
            episode.error or f"reward {episode.reward:.3g}, {episode.status}",
            _abridged([[*_passages(message)] for message in episode.messages]),
        )
        for name, episodes in environments.items()
        for number, episode in enumerate(episodes[:most], 1)
    ]


def _abridged(messages: list[list[Passage]]) -> list[Passage]:
    if (hidden := len(messages) - _MESSAGES) > 0:
        gap = [Passage("", f"[{hidden} more messages]")]
        messages = [*messages[: _MESSAGES // 2], gap, *messages[-_MESSAGES // 2 :]]
    return [passage for message in messages for passage in message]


def _passages(message: dict[str, Any]) -> Iterator[Passage]:
    role, content = str(message.get("role")), message.get("content") or ""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if reasoning := message.get("reasoning_content"):
        yield Passage("reasoning", shortened(reasoning))
    if isinstance(content, list):
        yield from (_part(role, part) for part in content)
    elif content or not (calls or reasoning):
        yield Passage(role, shortened(content))
    for call in calls:
        yield Passage("call", shortened(f"{call['name']}({call['arguments']})"))


def _part(role: str, part: dict[str, Any]) -> Passage:
    """Convert a part of a message. Only an inline image is shown: no file or address is opened."""
    if part.get("type") == "text":
        return Passage(role, shortened(part["text"]))
    given = part.get("image_url") or part.get("image")
    url = given.get("url") if isinstance(given, dict) else given
    if isinstance(url, str) and _IMAGE.fullmatch(url):
        return Passage(role, "", image=url)
    return Passage(role, "[image]")
