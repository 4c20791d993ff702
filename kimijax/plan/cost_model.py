"""A step's memory and communication on each device, estimated from the config alone.

These estimates rank layouts. The true figures come from the compiler, once a step is compiled.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from kimijax import params
from kimijax.layers.head import chunk_size
from kimijax.models import LanguageModel
from kimijax.plan.declared import count_role
from kimijax.plan.parallelism import Parallelism
from kimijax.runs.config import RunConfig

Sizes = Mapping[str, int]
"""The size of each mesh axis."""

# Bytes for each parameter that a device stores.
_FLOAT32 = 4
_STATE = 8  # the parameter and its momentum. AdamW's second moment adds 4
_UPDATE = 14  # its gradient, and the copies that Newton-Schulz works on

# Values for each output of a token's matrix products, fitted to steps compiled for an H100.
_KEPT = 1.75  # for the backward pass, by a layer that is not recomputed
_KEPT_IN_SCAN = 5.5  # A scan also stacks what XLA would have fused away.
_WORKING = 3  # alive during one layer's backward pass
_BUFFERS = 6  # the same, for each value that is dispatched to an expert on another device

_PER_LOGIT = 10  # bytes


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Parameters and dimensions are summed over all layers.

    Attributes:
        value: the bytes of one activation.
        routed: the parameters of routed experts, which the expert axis never gathers.
        table: those of the embedding and of a plugin's tables, which stay where they are.
        dense: all other parameters.
        dispatched_dim: what a token sends to experts.
        outputs: of a token's matrix products, in each layer.
        end_outputs: the same in the embedding and the loss, which are never recomputed.
        chunk: the tokens whose logits the loss holds at a time.
        carried: the dimensions of the residual stream.
        traced: how many layers are traced if the stack is scanned.
        scanned: the share of the layers that are then inside the scan.
        kept_by_period: how many copies of the residual stream `remat: period` keeps.
    """

    config: RunConfig
    value: int
    flops_per_token: float
    routed: int
    table: int
    dense: int
    dispatched_dim: int
    outputs: tuple[float, ...]
    end_outputs: float
    chunk: int
    carried: int
    traced: int
    scanned: float
    kept_by_period: int

    @classmethod
    def of(cls, config: RunConfig, model: LanguageModel, platform: str) -> Self:
        """`model` is the config's, declared only."""
        width, specs = config.model.width, config.model.layer_specs()
        declarations = params.specs(model, nnx.Param).values()
        total = sum(math.prod(declared.shape) for declared in declarations)
        routed = sum(math.prod(b.shape) for b in declarations if "experts" in b.layout.split())
        tied = width * model.config.vocabulary * config.model.tie_embeddings
        table = count_role(model, "embedding") - tied
        norms = 2 * config.model.norm.flops_per_token(width, 1)
        layers = [norms + sum(part.flops_per_token(width, 1) for part in spec) for spec in specs]
        ends = config.model.embedding.flops_per_token(width, 1)
        # A vocabulary of 1 leaves out the logits, which exist only in chunks.
        ends += 0 if config.rl else config.model.loss.flops_per_token(width, 1, 1)
        stream = jax.eval_shape(model.residual.start, jax.ShapeDtypeStruct((1, 1, width), jnp.int8))
        spans = [stacked.span for stacked in model.spans]
        automatic = "float32" if platform == "cpu" else "bfloat16"
        return cls(
            config,
            jnp.dtype(automatic if config.model.dtype == "auto" else config.model.dtype).itemsize,
            model.config.flops_per_token(config.train.seq_len),
            routed,
            table,
            dense=total - routed - table,
            dispatched_dim=sum(spec.ffn.dispatched_dim(width) for spec in specs),
            outputs=tuple(flops / (2 * width) for flops in layers),
            end_outputs=ends / (2 * width),
            chunk=chunk_size(on_cpu=platform == "cpu"),
            carried=sum(leaf.size for leaf in jax.tree.leaves(stream)),
            traced=sum(span.period for span in spans),
            scanned=sum(s.period * s.repeats for s in spans if s.repeats > 1) / len(specs),
            kept_by_period=sum(span.period + span.repeats for span in spans),
        )

    def stored(self, sizes: Sizes) -> float:
        """Count the parameters that one device stores."""
        return (self.routed + self.table + self.dense) / _product(sizes, but="data")

    def used(self, sizes: Sizes) -> float:
        """Count the parameters that one device multiplies by."""
        return (self.dense + self.routed / sizes["expert"]) / sizes["tensor"]

    def tokens(self, sizes: Sizes) -> float:
        """Count the tokens of a step that pass through one device."""
        train = self.config.train
        return train.batch_size * train.seq_len / _product(sizes, but="tensor")

    def state(self, sizes: Sizes) -> float:
        """Return a lower bound on the bytes of weights and optimizer state."""
        return _STATE * self.stored(sizes)

    def resting(self, sizes: Sizes) -> float:
        """Return the bytes while the optimizer runs. No microbatches or `remat` can lower this."""
        return (_STATE + _UPDATE) * self.stored(sizes)

    def memory(self, parallelism: Parallelism) -> float:
        """Return the bytes at the peak, which is in the backward pass or in the optimizer."""
        sizes = parallelism.mesh.to_raw()
        second_moment = _FLOAT32 * (self.config.optimizer.kind == "adamw")
        gradients = _FLOAT32 * min(parallelism.microbatches, 2)  # the latest, and their sum
        held = self.state(sizes) + (second_moment + gradients) * self.stored(sizes)
        return max(self.resting(sizes), held + self.working(parallelism))

    def working(self, parallelism: Parallelism) -> float:
        """Return the bytes of a microbatch's activations, and of the weights' gathered copies."""
        mesh, microbatches, remat, scan = parallelism
        sizes, model, layers = mesh.to_raw(), self.config.model, len(self.outputs)
        per_output = _KEPT + (_KEPT_IN_SCAN - _KEPT) * self.scanned * scan
        kept = per_output * sum(self.outputs) * (remat == "none") + _KEPT * self.end_outputs
        streams = self.kept_by_period if remat == "period" and scan else layers
        per_token = (kept + _WORKING * max(self.outputs)) / mesh.tensor + streams * self.carried
        per_token += _BUFFERS * self.dispatched_dim / layers * (mesh.expert > 1)
        # One layer's weights and their gradients are gathered at a time, and so is the head.
        # The backward pass keeps the copies of any layer that it does not recompute.
        vocabulary = model.vocab_size or 0
        weights = 4 * (self.used(sizes) / layers + model.width * vocabulary)
        weights += self.used(sizes) if remat == "none" else self.stored(sizes)
        tokens = self.tokens(sizes) / microbatches
        values = weights + per_token * tokens + self._tower(parallelism)
        return self.value * values + _PER_LOGIT * min(tokens, self.chunk) * vocabulary

    def _tower(self, parallelism: Parallelism) -> float:
        """Count the vision tower's activations. It is always scanned."""
        tower, media, train = self.config.model.vision, self.config.data.vision, self.config.train
        if not (tower and media):
            return 0
        mesh, microbatches, remat, _ = parallelism
        rows = self.tokens(mesh.to_raw()) * mesh.context / train.seq_len / microbatches
        capacity = media.patch_capacity(train.seq_len)
        patches = math.ceil(rows * media.peak) * capacity / mesh.context
        per_output = _WORKING + _KEPT_IN_SCAN * tower.layers * (remat == "none")
        outputs = (5 * tower.width + tower.hidden) / mesh.tensor
        return patches * (tower.layers * tower.width + per_output * outputs)

    def traffic(self, parallelism: Parallelism) -> dict[tuple[str, ...], float]:
        """Return the fewest bytes that a device sends in a step, by the mesh axes that they cross.

        Each microbatch gathers the weights, again if it recomputes, and scatters their gradients.
        Tokens are dispatched and combined in both passes. Muon gathers and scatters its matrices.
        """
        mesh, microbatches, remat, _ = parallelism
        sizes = mesh.to_raw()
        tokens, shard = self.tokens(sizes), self.stored(sizes)
        stream = len(self.outputs) * tokens * self.config.model.width
        trips = microbatches * (2 if remat == "none" else 3)
        values = {
            ("fsdp", "expert", "context"): trips * self.dense / mesh.tensor,
            ("fsdp", "context"): trips * self.routed / mesh.expert / mesh.tensor,
            ("fsdp",): 2 * shard,
            ("data",): 2 * shard,
            ("expert",): 4 * tokens * self.dispatched_dim,
            ("tensor",): 8 * stream,
            ("context",): 8 * stream / mesh.tensor,
        }
        return {
            axes: self.value * count * (1 - 1 / math.prod(sizes[axis] for axis in axes))
            for axes, count in values.items()
        }


def _product(sizes: Sizes, but: str) -> int:
    return math.prod(size for axis, size in sizes.items() if axis != but)
