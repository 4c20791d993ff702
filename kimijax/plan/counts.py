"""A run's parameters and FLOPs, from its config alone. Built-in layers are counted without JAX."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any, cast

from kimijax.config.ffn import MixtureConfig
from kimijax.config.model import ModelConfig
from kimijax.data import open_corpus
from kimijax.display.formatting import in_bytes
from kimijax.runs.config import RunConfig
from kimijax.runs.stages import Stage, stages_of


@dataclasses.dataclass(frozen=True)
class EngineSize:
    """In bytes, what RL's decoding engine holds beside the trainer's state, on all devices."""

    weights: int
    slots: int
    prefixes: int

    @classmethod
    def of(cls, config: RunConfig) -> "EngineSize":
        """As on an accelerator, where the dtype "auto" is bfloat16."""
        if not config.rl:
            return cls(0, 0, 0)
        from kimijax.decode import Engine
        from kimijax.models import cache_size

        weights = count_parameters(config.model)[0] * (4 if config.model.dtype == "float32" else 2)
        slots = config.rl.slots * cache_size(config.model).at(config.train.seq_len)
        return cls(weights, slots, inspect.signature(Engine).parameters["prefix_bytes"].default)

    def on_each_device(self, mesh: Mapping[str, int]) -> int:
        """Weights are split as the trainer's are, and slots as its rows."""
        copies = self.weights * mesh["data"] + self.slots * mesh["tensor"]
        return copies // math.prod(mesh.values()) + self.prefixes


@dataclasses.dataclass(frozen=True)
class StagePlan:
    name: str
    steps: int
    seq_len: int
    tokens: int
    flops: float

    @classmethod
    def of(cls, stage: Stage) -> "StagePlan":
        tokens, length = stage.steps * stage.tokens_per_step, stage.config.train.seq_len
        return cls(stage.name or "", stage.steps, length, tokens, tokens * stage.flops_per_token)

    def summary(self) -> str:
        return (
            f"stage       {self.name}: {self.steps:,} steps at length {self.seq_len:,}, "
            f"{self.tokens:,} tokens, {self.flops:.4g} FLOPs"
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """Router biases are not parameters. Active ones leave out the experts that a token skips.

    In a run with stages, `flops_per_token` is the mean over all its tokens. `flops` is that of
    training alone, and `sampling_flops` bounds what RL's episodes add.
    """

    params_total: int
    params_active: int
    params_active_without_embeddings: int
    flops_per_token: float
    tokens: int
    flops: float
    stages: tuple[StagePlan, ...] = ()
    sampling_flops: float = 0.0
    engine: EngineSize | None = None

    def summary(self) -> str:
        lines = [
            f"parameters  {self.params_total:,}",
            f"active      {self.params_active:,} "
            f"({self.params_active_without_embeddings:,} without embedding and head)",
            f"training    {self.tokens:,} tokens x {self.flops_per_token:.4g} FLOPs each "
            f"= {self.flops:.4g} FLOPs",
            *(stage.summary() for stage in self.stages),
        ]
        if engine := self.engine:
            weights, slots, prefixes = map(in_bytes, dataclasses.astuple(engine))
            lines += [
                f"sampling    {self.sampling_flops:.4g} FLOPs more at most: as if every episode "
                "filled its row",
                f"engine      {weights} of weights, {slots} of slots, up to {prefixes} of prefixes",
            ]
        return "\n".join(lines)


def with_vocabulary(config: RunConfig) -> RunConfig:
    """The data is opened only if the vocabulary has to come from it."""
    if config.model.vocab_size:
        return config
    return config.fitted_to(open_corpus(stages_of(config)[0].config.data_for_init()).tokenizer)


def count_parameters(model: ModelConfig) -> tuple[int, int]:
    """Count all parameters, and those that a token skips."""
    if model.plugin_parts():
        from kimijax.plan.declared import count_declared

        return count_declared(model)
    width, residual = model.width, cast(Any, model.residual)
    sublayers: list[Any] = [part for layer in model.layer_specs() for part in layer]
    total = sum(part.parameter_count(width) for part in sublayers)
    total += residual.parameter_count(width, len(sublayers))
    total += (len(sublayers) + 1) * width + _embedding_parameters(model)
    total += model.vision.parameter_count(width) if model.vision else 0
    return total, sum(p.inactive_count(width) for p in sublayers if isinstance(p, MixtureConfig))


def _embedding_parameters(model: ModelConfig) -> int:
    if model.plugin_parts():
        from kimijax.plan.declared import count_tables

        return count_tables(model)
    return model.width * model.vocabulary * (1 if model.tie_embeddings else 2)


def count(config: RunConfig) -> Plan:
    """`plan` without the size of RL's decoding engine."""
    stages = stages_of(with_vocabulary(config))
    if any(s.model or s.freezes or s.trains != ("*",) for s in config.stages.values()):
        from kimijax.plan.declared import check_weights

        check_weights(stages)
    total, inactive = count_parameters(model := stages[-1].config.model)
    costs = tuple(map(StagePlan.of, stages))
    tokens, flops = sum(cost.tokens for cost in costs), sum(cost.flops for cost in costs)
    return Plan(
        params_total=total,
        params_active=total - inactive,
        params_active_without_embeddings=total - inactive - _embedding_parameters(model),
        flops_per_token=flops / tokens if config.stages else stages[0].flops_per_token,
        tokens=tokens,
        flops=flops,
        stages=costs if config.stages else (),
        sampling_flops=sum(map(sampling_flops, stages)),
    )


def plan(config: RunConfig) -> Plan:
    """Count a run's parameters, tokens and FLOPs, without allocating anything."""
    config = with_vocabulary(config)
    engines = [EngineSize.of(stage.config) for stage in stages_of(config) if stage.config.rl]
    largest = max(engines, key=lambda engine: sum(dataclasses.astuple(engine)), default=None)
    return dataclasses.replace(count(config), engine=largest)


def sampling_flops(stage: Stage) -> float:
    """A forward pass over a full row for each episode of training, evaluation and the survey.

    Subagents, judges and the rereading of paused episodes are not counted.
    """
    rl, train = stage.config.rl, stage.config.train
    if not rl:
        return 0.0
    trained = math.ceil(stage.steps / rl.updates) * rl.updates * rl.episodes(train.batch_size)
    evaluations = 2 + (stage.stop - 1) // train.eval_every - stage.start // train.eval_every
    surveyed = rl.survey * rl.group if rl.toggle or rl.curriculum else 0
    episodes = trained + len(rl.environments) * (evaluations * rl.eval_tasks + surveyed)
    return episodes * train.seq_len * stage.flops_per_token / 3
