"""A step's memory and communication on each device, estimated from the config alone.

These estimates rank meshes. `kimijax.train.hardware_plan` gets the true figures from the compiler.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from kimijax import params
from kimijax.models import LanguageModel
from kimijax.runs.config import RunConfig

Sizes = Mapping[str, int]
"""The size of each mesh axis."""

_VALUE = 2  # bytes of a bfloat16
_STATE = 8  # bytes for each parameter: itself and its momentum. AdamW's second moment adds 4
_GRADIENTS = 10  # the sum over microbatches, the latest one, and a rounded copy of the weights
_PER_OUTPUT = 24  # bytes alive in a layer's backward pass, for each output of its matrix products


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Parameters and dimensions are summed over all layers.

    Attributes:
        routed: the parameters of routed experts, which the expert axis never gathers.
        table: those of the embedding, which stays where it is.
        dense: all other parameters.
        dispatched_dim: what a token sends to experts.
        outputs: of a token's matrix products, in each layer.
        carried: the dimensions of the residual stream.
        kept_by_period: how many copies of that stream `remat: period` keeps.
    """

    config: RunConfig
    routed: int
    table: int
    dense: int
    dispatched_dim: int
    outputs: tuple[float, ...]
    carried: int
    kept_by_period: int

    @classmethod
    def of(cls, config: RunConfig, model: LanguageModel) -> Self:
        """`model` is the config's, declared only."""
        width, specs = config.model.width, config.model.layer_specs()
        declarations = params.specs(model, nnx.Param).values()
        total = sum(math.prod(declared.shape) for declared in declarations)
        routed = sum(math.prod(b.shape) for b in declarations if "experts" in b.layout.split())
        table = 0 if config.model.tie_embeddings else width * model.config.vocabulary
        stream = jax.eval_shape(model.residual.start, jax.ShapeDtypeStruct((1, 1, width), jnp.int8))
        return cls(
            config,
            routed,
            table,
            dense=total - routed - table,
            dispatched_dim=sum(spec.ffn.dispatched_dim(width) for spec in specs),
            outputs=tuple(
                sum(part.flops_per_token(width, 1) for part in spec) / (2 * width) for spec in specs
            ),
            carried=sum(leaf.size for leaf in jax.tree.leaves(stream)),
            kept_by_period=sum(s.span.period + s.span.repeats for s in model.spans),
        )

    def state(self, sizes: Sizes) -> float:
        """Return a lower bound on the bytes of weights and optimizer state."""
        return _STATE * (self.routed + self.table + self.dense) / _product(sizes, but="data")

    def resting(self, sizes: Sizes) -> float:
        """Add the gradients to the state. No number of microbatches can lower this."""
        return self.state(sizes) * (1 + _GRADIENTS / _STATE)

    def memory(self, sizes: Sizes, microbatches: int, remat: str) -> float:
        model, layers = self.config.model, len(self.outputs)
        streams = self.kept_by_period if remat == "period" else layers
        working = sum(self.outputs) if remat == "none" else max(self.outputs)
        per_token = _VALUE * streams * self.carried + _PER_OUTPUT * working / sizes["tensor"]
        # One layer's weights and their gradients are gathered at a time, and so is the head.
        layer = (self.dense + self.routed / sizes["expert"]) / layers / sizes["tensor"]
        gathered = 4 * _VALUE * (layer + model.width * (model.vocab_size or 0))
        text = per_token * self._tokens(sizes) / microbatches
        return self.resting(sizes) + gathered + text + self._tower(sizes, microbatches, remat)

    def _tower(self, sizes: Sizes, microbatches: int, remat: str) -> float:
        """Return the bytes of the vision tower's activations."""
        tower, media, train = self.config.model.vision, self.config.data.vision, self.config.train
        if not (tower and media):
            return 0
        rows = self._tokens(sizes) * sizes["context"] / train.seq_len / microbatches
        capacity = media.patch_capacity(train.seq_len)
        patches = math.ceil(rows * media.peak) * capacity / sizes["context"]
        working = (5 * tower.width + tower.hidden) * (tower.layers if remat == "none" else 1)
        kept = _VALUE * tower.layers * tower.width
        return patches * (kept + _PER_OUTPUT * working / sizes["tensor"])

    def traffic(self, sizes: Sizes, microbatches: int) -> dict[tuple[str, ...], float]:
        """Return the fewest bytes that a device sends in a step, by the mesh axes that they cross.

        Each microbatch gathers the weights for both passes and scatters their gradients. Tokens are
        dispatched and combined in both passes. Muon gathers and scatters its matrices.
        """
        tokens, width = self._tokens(sizes), self.config.model.width
        stream = len(self.outputs) * tokens * width
        routed = self.routed / sizes["expert"] / sizes["tensor"]
        shard = self.state(sizes) / _STATE
        values = {
            ("fsdp", "expert", "context"): 3 * microbatches * self.dense / sizes["tensor"],
            ("fsdp", "context"): 3 * microbatches * routed,
            ("fsdp",): 2 * shard,
            ("data",): 2 * shard,
            ("expert",): 4 * tokens * self.dispatched_dim,
            ("tensor",): 8 * stream,
            ("context",): 8 * stream / sizes["tensor"],
        }
        return {
            axes: _VALUE * count * (1 - 1 / math.prod(sizes[axis] for axis in axes))
            for axes, count in values.items()
        }

    def _tokens(self, sizes: Sizes) -> float:
        train = self.config.train
        return train.batch_size * train.seq_len / _product(sizes, but="tensor")


def _product(sizes: Sizes, but: str) -> int:
    return math.prod(size for axis, size in sizes.items() if axis != but)
