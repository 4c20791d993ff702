"""The sections that a study's page and a run's page both have."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from kimijax.report import depth_charts, training_charts
from kimijax.report.law_charts import MOST_ARMS
from kimijax.report.page import Chart, Point, Section
from kimijax.report.training_charts import Trace
from kimijax.runs.folder import RunRecord


def diagnostics(traces: Sequence[Trace], text: str = "") -> Section:
    metrics = (
        training_charts.MAX_LOGIT,
        training_charts.CLIPPED_HEADS,
        training_charts.EXPERT_LOAD,
        training_charts.GRAD_NORM,
    )

    def maps(draw: Callable[[Trace], Chart | None]) -> Iterable[Chart]:
        return itertools.islice(filter(None, map(draw, traces)), MOST_ARMS)

    charts = [
        *(training_charts.over_steps(metric, traces) for metric in metrics),
        depth_charts.output_by_depth(traces),
        depth_charts.gradient_by_depth(traces),
        *maps(depth_charts.expert_map),
        *maps(depth_charts.source_map),
    ]
    if len(traces) > MOST_ARMS:
        text += f" Maps are drawn for {MOST_ARMS} arms at most; any run's own report has its maps."
    return Section.of("Diagnostics", text=text, charts=charts)


def conventions(records: Sequence[RunRecord], first: Iterable[Point] = ()) -> Section:
    fingerprints = sorted(
        {record.data_fingerprint for record in records if record.data_fingerprint}
    )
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
        task = "the task. Its rows are generated, and only their answers are scored."
        data.append(f"Fingerprint {', '.join(fingerprints)}, of {text if passes else task}")
    flops = (
        "Counted from each architecture, not as 6ND: three times the forward pass, with 2 for a "
        "multiply-add. That covers the active experts, attention at the context length, KDA's "
        "state, Attention Residuals and the output head, and leaves out the embedding lookup, "
        "recomputation, the optimizer and RL's sampling."
    )
    time = "Training steps with the optimizer, without compiling, evaluating or saving."
    size = "Active parameters leave out the experts that a token skips, and include the embeddings."
    points = [
        *first,
        Point("FLOPs", [flops]),
        Point("Wall time", [time]),
        Point("Size", [size]),
        Point("Data", data),
        Point("Device", devices),
        Point("Software", [", ".join(versions)] if versions else []),
    ]
    return Section.of("Conventions", points=points)
