"""Plain residuals, and Attention Residuals (arXiv 2603.15031)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int
from pydantic import PositiveInt

from kimijax.layers.base import Activations, Residual, ResidualConfig
from kimijax.layers.stats import Stat, Stats
from kimijax.params import Role, gain, parameter, zeros

Index = int | Int[Array, ""]
Bank = list[Activations]


class PlainResidualConfig(ResidualConfig):
    kind: str = "plain"

    def build(self, width: int, norm_eps: float, sublayers: int) -> "PlainResidual":
        return PlainResidual()

    def flops_per_token(self, width: int, sublayers: int) -> float:
        return 0


class PlainResidual(Residual):
    """Each sublayer reads the sum of everything before it."""

    def start(self, x: Activations) -> Activations:
        return x

    def read(self, carry: Activations, index: Index) -> tuple[Activations, Stats]:
        rms = jnp.sqrt(jnp.mean(carry.astype(jnp.float32) ** 2))
        return carry, {"stream_size": Stat(rms, "mean", probe=True)}

    def write(self, carry: Activations, y: Activations, index: Index) -> Activations:
        return carry + y


class BlockAttnResConfig(ResidualConfig):
    """`block_size` counts sublayers, so a decoder layer is 2. About 8 blocks is recommended."""

    kind: str = "block_attnres"
    block_size: PositiveInt = 2

    def build(self, width: int, norm_eps: float, sublayers: int) -> "AttnRes":
        return AttnRes(width, norm_eps, sublayers, self.block_size)

    def flops_per_token(self, width: int, sublayers: int) -> float:
        sources = sum(1 + math.ceil(index / self.block_size) for index in range(sublayers + 1))
        return 2 * 2 * width * sources


class FullAttnResConfig(ResidualConfig):
    """Every sublayer's output is a source of its own."""

    kind: str = "full_attnres"

    def build(self, width: int, norm_eps: float, sublayers: int) -> "AttnRes":
        return BlockAttnResConfig(block_size=1).build(width, norm_eps, sublayers)

    def flops_per_token(self, width: int, sublayers: int) -> float:
        return BlockAttnResConfig(block_size=1).flops_per_token(width, sublayers)


class AttnRes(Residual):
    """Each sublayer reads a softmax mix of the embedding and the blocks so far (equations 2-4).

    Source 0 of the bank is the embedding, and source n sums the outputs of block n. The block in
    progress is a source as soon as it holds one output. Queries start at zero: an even mix.
    """

    def __init__(self, width: int, norm_eps: float, sublayers: int, block_size: int) -> None:
        self.norm_eps, self.block_size = norm_eps, block_size
        self.blocks = math.ceil(sublayers / block_size)
        self.query = parameter((sublayers + 1, width), Role("gain", readout=True), zeros)
        self.key_norm = gain(sublayers + 1, width)

    def start(self, x: Activations) -> Bank:
        return [x] + [jnp.zeros_like(x)] * self.blocks

    def read(self, carry: Bank, index: Index) -> tuple[Activations, Stats]:
        newest = (index + self.block_size - 1) // self.block_size
        # Outside a scan the index is known, and empty sources can be skipped rather than masked.
        live = carry[: newest + 1] if isinstance(newest, int) else carry
        sources = [source.astype(jnp.float32) for source in live]
        query = self.query[...][index] * self.key_norm[...][index]
        mean_squares = jnp.stack([jnp.mean(source**2, -1) for source in sources])
        logits = jnp.stack([jnp.sum(source * query, -1) for source in sources])
        logits *= jax.lax.rsqrt(mean_squares + self.norm_eps)
        filled = jnp.arange(len(sources))[:, None, None] <= newest
        weights = jax.nn.softmax(jnp.where(filled, logits, -jnp.inf), axis=0)
        mix = sum(w[..., None] * x for w, x in zip(jnp.unstack(weights), sources, strict=True))
        shares = jnp.pad(weights.mean((1, 2)), (0, len(carry) - len(sources)))
        return jnp.asarray(mix, carry[0].dtype), {
            "stream_size": Stat(jnp.sqrt(mean_squares[newest].mean()), "mean", probe=True),
            "source_weights": Stat(shares, "mean", probe=True),
        }

    def write(self, carry: Bank, y: Activations, index: Index) -> Bank:
        block = 1 + index // self.block_size
        if isinstance(block, int):
            return [x + y if number == block else x for number, x in enumerate(carry)]
        return [jnp.where(number == block, x + y, x) for number, x in enumerate(carry)]
