"""A run's size and cost, from its config alone."""

import dataclasses
import math

from flax import nnx

from kimijax import params
from kimijax.data import open_corpus
from kimijax.models import LanguageModel
from kimijax.train.config import RunConfig


@dataclasses.dataclass(frozen=True)
class Plan:
    """Router biases are not parameters. Active ones leave out the experts that a token skips."""

    params_total: int
    params_active: int
    params_active_without_embeddings: int
    flops_per_token: float
    tokens: int
    flops: float

    def summary(self) -> str:
        return (
            f"parameters  {self.params_total:,}\n"
            f"active      {self.params_active:,} "
            f"({self.params_active_without_embeddings:,} without embedding and head)\n"
            f"training    {self.tokens:,} tokens x {self.flops_per_token:.4g} FLOPs each "
            f"= {self.flops:.4g} FLOPs"
        )


def with_vocabulary(config: RunConfig) -> RunConfig:
    """The data is opened only if the vocabulary has to come from it."""
    if config.model.vocab_size:
        return config
    return config.fitted_to(open_corpus(config.data_for_init()).tokenizer)


def plan(config: RunConfig) -> Plan:
    """Count without allocating."""
    config = with_vocabulary(config)
    model = LanguageModel(config.model)
    sizes = {name: math.prod(x.shape) for name, x in params.blanks(model, nnx.Param).items()}
    idle = sum(
        span.span.repeats * layer.ffn.idle_parameters()
        for span in model.spans
        for layer in span.layers
    )
    active = sum(sizes.values()) - idle
    flops_per_token = config.model.flops_per_token(config.train.seq_len)
    tokens = config.train.steps * config.train.batch_size * config.train.seq_len
    return Plan(
        params_total=sum(sizes.values()),
        params_active=active,
        params_active_without_embeddings=active - sizes["embedding"] - sizes.get("head", 0),
        flops_per_token=flops_per_token,
        tokens=tokens,
        flops=flops_per_token * tokens,
    )
