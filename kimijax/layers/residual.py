"""Plain residual connections, and Attention Residuals (AttnRes, arXiv 2603.15031)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from kimijax.layers.base import Activations, Residual
from kimijax.layers.stats import Stat, Stats
from kimijax.params import Role, gain, parameter, zeros

Index = int | Int[Array, ""]
Sources = list[Activations]


class PlainResidual(Residual):
    """Each sublayer reads the sum of everything before it."""

    def start(self, x: Activations) -> Activations:
        return x

    def read(self, carry: Activations, index: Index) -> tuple[Activations, Stats]:
        rms = jnp.sqrt(jnp.mean(carry.astype(jnp.float32) ** 2))
        return carry, {"stream_size": Stat(rms, "mean", probe=True)}

    def write(self, carry: Activations, y: Activations, index: Index) -> Activations:
        return carry + y


class AttnRes(Residual):
    """Sublayer l reads a softmax mix over depth, with a learned query w_l (equations 2 to 4):

        h_l = sum over i of softmax_i(w_l . RMSNorm(v_i)) v_i

    Source v_0 is the embedding, and v_n sums the outputs of block n. The block in progress is a
    source as soon as it holds one output. Queries start at zero, which gives an even mix.
    """

    def __init__(self, width: int, norm_eps: float, sublayers: int, block_size: int) -> None:
        self.norm_eps, self.block_size = norm_eps, block_size
        self.blocks = math.ceil(sublayers / block_size)
        self.query = parameter((sublayers + 1, width), Role("gain", readout=True), zeros)
        self.key_norm = gain(sublayers + 1, width)

    def start(self, x: Activations) -> Sources:
        return [x] + [jnp.zeros_like(x)] * self.blocks

    def read(self, carry: Sources, index: Index) -> tuple[Activations, Stats]:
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

    def write(self, carry: Sources, y: Activations, index: Index) -> Sources:
        block = 1 + index // self.block_size
        if isinstance(block, int):
            return [x + y if number == block else x for number, x in enumerate(carry)]
        return [jnp.where(number == block, x + y, x) for number, x in enumerate(carry)]
