"""A run's size and cost, from its config alone."""

import dataclasses
import inspect
import math
from collections.abc import Mapping

from flax import nnx

from kimijax import params
from kimijax.data import open_corpus
from kimijax.decode import Engine
from kimijax.models import LanguageModel, cache_size
from kimijax.runs.config import RunConfig
from kimijax.runs.stages import Stage, check_weights, stages_of

_PREFIX_BYTES = inspect.signature(Engine).parameters["prefix_bytes"].default


@dataclasses.dataclass(frozen=True)
class EngineSize:
    """In bytes, what RL's decoding engine holds beside the trainer's state, on all devices."""

    weights: int
    slots: int
    prefixes: int = _PREFIX_BYTES

    @classmethod
    def of(cls, config: RunConfig) -> "EngineSize":
        """As on an accelerator, where the dtype "auto" is bfloat16."""
        if not config.rl:
            return cls(0, 0, 0)
        blanks = params.specs(LanguageModel(config.model), nnx.Param).values()
        each = 4 if config.model.dtype == "float32" else 2
        slot = cache_size(config.model).at(config.train.seq_len)
        return cls(each * sum(math.prod(x.shape) for x in blanks), config.rl.slots * slot)

    @property
    def total(self) -> int:
        return self.weights + self.slots + self.prefixes

    def on_each_device(self, mesh: Mapping[str, int]) -> int:
        """Weights are split as the trainer's are, and slots as its rows."""
        devices = math.prod(mesh.values())
        return (
            self.weights * mesh["data"] + self.slots * mesh["tensor"]
        ) // devices + self.prefixes


@dataclasses.dataclass(frozen=True)
class StagePlan:
    name: str
    steps: int
    seq_len: int
    tokens: int
    flops: float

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


def plan(config: RunConfig) -> Plan:
    """Count without allocating."""
    stages = stages_of(with_vocabulary(config))
    if config.stages:
        check_weights(stages)
    model = LanguageModel(stages[-1].config.model)
    sizes = {name: math.prod(x.shape) for name, x in params.specs(model, nnx.Param).items()}
    idle = sum(
        span.span.repeats * layer.ffn.idle_parameters()
        for span in model.spans
        for layer in span.layers
    )
    active = sum(sizes.values()) - idle
    costs = tuple(map(_cost, stages))
    tokens, flops = sum(cost.tokens for cost in costs), sum(cost.flops for cost in costs)
    engines = [EngineSize.of(stage.config) for stage in stages if stage.config.rl]
    return Plan(
        params_total=sum(sizes.values()),
        params_active=active,
        params_active_without_embeddings=active - sizes["embedding"] - sizes.get("head", 0),
        flops_per_token=flops / tokens if config.stages else stages[0].flops_per_token,
        tokens=tokens,
        flops=flops,
        stages=costs if config.stages else (),
        sampling_flops=sum(map(sampling_flops, stages)),
        engine=max(engines, key=lambda engine: engine.total, default=None),
    )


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


def in_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def _cost(stage: Stage) -> StagePlan:
    tokens, length = stage.steps * stage.tokens_per_step, stage.config.train.seq_len
    return StagePlan(stage.name or "", stage.steps, length, tokens, tokens * stage.flops_per_token)
