"""The embedding lookup, in a table whose width is sharded."""

import jax
from jaxtyping import Array, Float, Int

from kimijax import sharding


def look_up(
    table: Float[Array, "vocab width"], tokens: Int[Array, "B T"]
) -> Float[Array, "B T width"]:
    """Each device looks up its dimensions for all the others' tokens, so the table never moves."""
    placement = jax.typeof(table).sharding.spec
    owners = sharding.axis_names(placement[1])

    def local(table: Array, tokens: Array) -> Array:
        if not owners:
            return table[tokens]
        channels = table[jax.lax.all_gather(tokens, owners)]
        return jax.lax.all_to_all(channels, owners, 0, 3, tiled=True)[0]

    return sharding.on_shards(local, (table, placement), (tokens, "batch time"), out="batch time _")
