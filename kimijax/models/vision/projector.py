"""From the tower's features to the embeddings that stand in a row of text."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from kimijax import sharding
from kimijax.config.vision import MERGE, VisionConfig
from kimijax.layers.base import Activations
from kimijax.models.vision.parts import Dense, LayerNorm
from kimijax.params import Init
from kimijax.patches import Patches


class Projector(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int, init: Init) -> None:
        merged = MERGE**2 * config.width
        self.norm = LayerNorm(config.width)
        self.up = Dense((merged, merged), "embed hidden", init)
        self.down = Dense((merged, text_width), "hidden embed", init)

    def __call__(self, x: Float[Array, "R N 4 D"]) -> Float[Array, "R N text_width"]:
        """Each patch is normalised alone. This GELU is exact, though the tower's is not."""
        x = self.norm(x).reshape(*x.shape[:2], -1, out_sharding=sharding.spec("batch time _"))
        return self.down(jax.nn.gelu(self.up(x), approximate=False))


def insert(text: Activations, seen: Float[Array, "R N width"], patches: Patches) -> Activations:
    """Overwrite the placeholders' embeddings."""

    def local(text: Array, times: Array, seen: Array, places: Array, owners: Array) -> Array:
        rows, length = text.shape[:2]
        places = jnp.where(places >= times[0], places - times[0], length)
        return text.at[owners[:, None] % rows, places].set(seen.astype(text.dtype), mode="drop")

    return sharding.on_shards(
        local,
        (text, "batch time _"),
        (jnp.arange(text.shape[1]), "time"),
        (seen, "batch _ _"),
        (jnp.asarray(patches.places), "batch _"),
        (jnp.asarray(patches.owners), "batch"),
        out="batch time _",
    )
