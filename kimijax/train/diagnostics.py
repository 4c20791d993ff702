"""From what the layers report, stacked by span, to plain numbers by depth."""

import math
from typing import Any

import numpy as np
from jax.sharding import Mesh

from kimijax.layers import stats
from kimijax.layers.stats import Stats
from kimijax.models import ModelConfig
from kimijax.models.stack import places
from kimijax.runs.config import RunConfig
from kimijax.train.step import StepMetrics
from pallas_kernels.hardware import chips


def grad_norm(metrics: StepMetrics) -> float:
    return math.sqrt(sum(float(squares.sum()) for squares in metrics.grad_squares.values()))


def summarise(metrics: StepMetrics, config: RunConfig) -> dict[str, Any]:
    """Summarise a step's metrics for its row in metrics.jsonl.

    `expert_load` is the busiest expert's share of its layer's tokens over an even share.
    `max_logit` is None in a model without softmax attention.
    """
    by_layer = stats.named(metrics.stats, "max_logit").values()
    logits = [x for value in by_layer for x in value.ravel()]
    loads = [x for value in stats.named(metrics.stats, "expert_load").values() for x in value]
    row: dict[str, Any] = {"loss": float(metrics.loss), "grad_norm": grad_norm(metrics)}
    row["max_logit"] = float(max(logits)) if logits else None
    if threshold := getattr(config.optimizer, "threshold", None):
        row["clipped_heads"] = int(sum(logit > threshold for logit in logits))
    if loads:
        row["expert_load"] = float(max(load.max() / load.mean() for load in loads))
        row["idle_experts"] = int(sum(np.sum(load == 0) for load in loads))
    if auxiliary := stats.named(metrics.stats, "aux_loss"):
        row["aux_loss"] = float(sum(value.sum() for value in auxiliary.values()))
    row["layer_grad_norms"] = _layer_grad_norms(metrics, config.model)
    return row


def speeds(tokens_per_second: float, flops_per_token: float, mesh: Mesh) -> dict[str, float]:
    """On a known chip, `mfu` is the model's FLOPs as a share of the devices' bfloat16 peak."""
    flops = tokens_per_second * flops_per_token
    row = {"tokens_per_second": tokens_per_second, "flops_per_second": flops}
    if chip := chips.find(mesh.devices.flat[0].device_kind):
        row["mfu"] = flops / (chip.flops * mesh.size)
    return row


def _layer_grad_norms(metrics: StepMetrics, config: ModelConfig) -> list[float]:
    def norm(path: str, repeat: int) -> float:
        own = (x for name, x in metrics.grad_squares.items() if name.startswith(f"{path}."))
        return float(f"{math.sqrt(sum(squares[repeat] for squares in own)):.4g}")

    return [norm(*place) for place in places(config)]


def by_depth(reported: Stats, config: ModelConfig) -> dict[str, Any]:
    """List each sublayer's stats in order, and those of the final read of the residual stream."""
    sublayers = []
    for layer, (place, spec) in enumerate(zip(places(config), config.layer_specs(), strict=True)):
        for part, part_config in spec._asdict().items():
            own = stats.of(reported, f"{place.path}.{part}")
            values = {name: stat.value[place.repeat] for name, stat in own.items()}
            sublayers.append({"layer": layer, "part": part, "kind": part_config.kind, **values})
    output = {name: stat.value for name, stat in stats.of(reported, "residual").items()}
    return {"sublayers": sublayers, "output": output}
