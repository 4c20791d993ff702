"""A training step's row in metrics.jsonl."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from jax.sharding import Mesh

from kimijax.models import ModelConfig
from kimijax.models.stack import places
from kimijax.runs.config import RunConfig
from kimijax.train import layer_stats
from kimijax.train.step import StepMetrics
from pallas_kernels.hardware import chips


def grad_norm(metrics: StepMetrics) -> float:
    return math.sqrt(sum(float(squares.sum()) for squares in metrics.grad_squares.values()))


def summarise(metrics: StepMetrics, config: RunConfig, clipped: Collection[str]) -> dict[str, Any]:
    """Summarise a step's metrics for its row in metrics.jsonl.

    `expert_load` is the busiest expert's share of its layer's tokens over an even share.
    `max_logit` is None in a model without softmax attention. `clipped` lists the paths of the
    modules whose heads QK-Clip can rescale.
    """
    found = layer_stats.readings(metrics.stats, config.model)
    logits, loads, auxiliary = (
        [each for each in found if each.meaning == name]
        for name in ("max_logit", "expert_load", "aux_loss")
    )
    row: dict[str, Any] = {"loss": float(metrics.loss), "grad_norm": grad_norm(metrics)}
    row["max_logit"] = float(np.max([each.value.max() for each in logits])) if logits else None
    if threshold := getattr(config.optimizer, "threshold", None):
        heads = (each.value for each in logits if each.key.removesuffix(".max_logit") in clipped)
        row["clipped_heads"] = int(sum(np.sum(value > threshold) for value in heads))
    if loads:
        row["expert_load"] = float(max(each.value.max() / each.value.mean() for each in loads))
        row["idle_experts"] = int(sum(np.sum(each.value == 0) for each in loads))
    if auxiliary:
        row["aux_loss"] = float(sum(each.value.sum() for each in auxiliary))
    row["layer_grad_norms"] = _layer_grad_norms(metrics, config.model)
    return row | layer_stats.columns(found, config.model.layers)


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
