"""MoonViT-3D (Kimi K2.5, arXiv 2602.02276, section 4.2): the vision tower and its projector."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kimijax import sharding
from kimijax.config.vision import MERGE, VisionConfig
from kimijax.layers.base import Activations, Context
from kimijax.layers.mixers.attention import attend, merge_heads, split_heads
from kimijax.layers.rope import Rotation, apply_rope, cos_sin
from kimijax.models import materialize
from kimijax.params import Init, Role, for_shards, gain, linear, parameter, zeros
from kimijax.patches import Patches

NORM_EPS = 1e-5
_MOST_UNROLLED = 6


class Dense(nnx.Module):
    def __init__(
        self, shape: tuple[int, int], layout: str, init: Init, per_head: tuple[int, ...] = ()
    ) -> None:
        self.weight = init.matrix(shape, layout, per_head=per_head)
        self.bias = parameter(shape[1:], Role("other", sharding.in_use(layout).split()[1]), zeros)

    def __call__(self, x: Float[Array, "R P in"]) -> Float[Array, "R P out"]:
        return linear(x, self.weight) + self.bias[...].astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight = gain(width)
        self.bias = parameter((width,), Role("other"), zeros)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        exact = x.astype(jnp.float32)
        centred = exact - exact.mean(-1, keepdims=True)
        normal = centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + NORM_EPS)
        return (self.weight[...] * normal + self.bias[...]).astype(x.dtype)


Features = Float[Array, "R P width"]
_BY_PATCH = "batch time _"
_gelu = jax.checkpoint(jax.nn.gelu, prevent_cse=False)  # or a scan would keep four arrays for it


class Block(nnx.Module):
    def __init__(self, config: VisionConfig, init: Init) -> None:
        self.config = c = config
        self.attention_norm = LayerNorm(c.width)
        self.qkv = Dense((c.width, 3 * c.width), "embed _", init, per_head=(c.head_dim,))
        self.out = Dense((c.width, c.width), "heads embed", init)
        self.mlp_norm = LayerNorm(c.width)
        self.up = Dense((c.width, c.hidden), "embed hidden", init)
        self.down = Dense((c.hidden, c.width), "hidden embed", init)

    def __call__(self, x: Features, context: Context, rotation: Rotation) -> Features:
        q, k, v = (split_heads(z, self.config.heads) for z in self._qkv(self.attention_norm(x)))
        q, k = (apply_rope(z, rotation, interleaved=True) for z in (q, k))
        y, _ = attend(q, k, v, context, self.config.head_dim**-0.5, causal=False)
        x += self.out(merge_heads(y))
        return x + self.down(_gelu(self.up(self.mlp_norm(x))))

    def _qkv(self, x: Features) -> tuple[Features, Features, Features]:
        """The weight is fused, as released. A device takes its own heads from each third."""

        def project(x: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
            y = x.reshape(-1, len(weight)) @ weight.reshape(len(weight), -1) + bias.ravel()
            return tuple(jnp.split(y.reshape(*x.shape[:2], -1), 3, axis=-1))

        weight, bias = (w[...].astype(x.dtype) for w in (self.qkv.weight, self.qkv.bias))
        return sharding.on_shards(
            project,
            (x, _BY_PATCH),
            (weight.reshape(len(weight), 3, -1), "_ _ heads"),
            (bias.reshape(3, -1), "_ heads"),
            out=("batch time heads",) * 3,
        )


class Tower(nnx.Module):
    def __init__(self, config: VisionConfig, init: Init, *, remat: bool) -> None:
        self.config = c = config
        self.remat = remat
        self.patches = Dense((c.patch_values, c.width), "_ embed", init)
        table = (c.table_size, c.table_size, c.width)
        self.positions = init.normal(table, Role("embedding", "_ _ embed"))
        self.blocks = materialize.stack(Block(c, init), range(c.layers))
        self.final_norm = LayerNorm(c.width)

    def __call__(self, patches: Patches, dtype: DTypeLike) -> Float[Array, "R P/4 4 width"]:
        """For each token, its four patches, averaged over the frames of their clip."""
        c = self.config
        pixels, coordinates, grids = (
            sharding.place(jnp.asarray(x), _BY_PATCH) for x in patches[:3]
        )
        firsts = jnp.asarray(patches.firsts)

        def locate(table: Array, coordinates: Array, grids: Array) -> Array:
            where = interpolated(table, coordinates, grids)
            if c.time_embedding:
                where += temporal(coordinates, grids, c.frames, c.width).astype(dtype)
            return where

        layout = (coordinates, _BY_PATCH), (grids, _BY_PATCH)
        x = self.patches((pixels.astype(jnp.float32) / 127.5 - 1).astype(dtype))
        x += sharding.on_shards(locate, for_shards(self.positions, dtype), *layout, out=_BY_PATCH)
        context, rotation = Context.of(firsts), rope_2d(coordinates, c.head_dim, c.theta)

        def step(x: Features, block: Block) -> tuple[Features, None]:
            return block(x, context, rotation), None

        body = jax.checkpoint(step, prevent_cse=False) if self.remat else step
        # A scan copies what it saves, which costs a CPU a tenth. A few layers compile soon enough.
        unroll = sharding.on_cpu() and not self.remat and c.layers <= _MOST_UNROLLED
        x = self.final_norm(jax.lax.scan(body, x, self.blocks, unroll=unroll)[0])
        whole = ((z, "batch _ _") for z in (x, coordinates, grids))
        pooled = sharding.on_shards(jax.vmap(_pool), *whole, (firsts, "batch _"), out="batch _ _ _")
        return sharding.place(pooled, "batch time _ _")


def _pool(x: Array, coordinates: Array, grids: Array, firsts: Array) -> Float[Array, "P/4 4 D"]:
    """One row's patches go to their tokens, in reading order. Padding falls off the end."""
    (_, row, column), (frames, _, columns) = coordinates.T, grids.T
    token = firsts + row // MERGE * (columns // MERGE) + column // MERGE
    slot = token * MERGE**2 + row % MERGE * MERGE + column % MERGE
    shares = x.astype(jnp.float32) / frames[:, None]
    pooled = jnp.zeros_like(shares).at[slot].add(shares, mode="drop")
    return pooled.reshape(-1, MERGE**2, x.shape[-1]).astype(x.dtype)


class Projector(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int, init: Init) -> None:
        merged = MERGE**2 * config.width
        self.norm = LayerNorm(config.width)
        self.up = Dense((merged, merged), "embed hidden", init)
        self.down = Dense((merged, text_width), "hidden embed", init)

    def __call__(self, x: Float[Array, "R N 4 D"]) -> Float[Array, "R N text_width"]:
        """Each patch is normalised alone. This GELU is exact, though the tower's is not."""
        x = self.norm(x).reshape(
            *x.shape[:2], -1, out_sharding=sharding.out_sharding("batch time _")
        )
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


_CUBIC = -0.75  # PyTorch's. `jax.image.resize` has another kernel, and treats edges otherwise.


def cubic_taps(
    index: Int[Array, "..."], length: Int[Array, "..."], size: int
) -> tuple[Int[Array, "... 4"], Float[Array, "... 4"]]:
    """The four of `size` entries, and their weights, that give entry `index` of `length`."""
    centre = (index + 0.5) * size / length - 0.5
    taps = jnp.floor(centre)[..., None] + np.arange(-1, 3)
    z = jnp.abs(centre[..., None] - taps)
    near = ((_CUBIC + 2) * z - (_CUBIC + 3)) * z**2 + 1
    far = _CUBIC * (((z - 5) * z + 8) * z - 4)
    return jnp.clip(taps, 0, size - 1).astype(jnp.int32), jnp.where(z <= 1, near, far)


def interpolated(
    table: Float[Array, "G G D"], coordinates: Int[Array, "R P 3"], grids: Int[Array, "R P 3"]
) -> Float[Array, "R P D"]:
    """The table, resampled bicubically to each item's grid.

    A CPU gathers each patch's 16 entries. An accelerator multiplies by the whole table, which costs
    1% of the published tower, and whose gradient needs no scatter.
    """
    size, _, width = table.shape
    taps, weights = cubic_taps(coordinates[..., 1:], grids[..., 1:], size)
    if sharding.on_cpu():
        entries = table.astype(jnp.float32)[taps[..., 0, :, None], taps[..., 1, None, :]]
        return jnp.sum(_outer(weights)[..., None] * entries, (2, 3)).astype(table.dtype)
    mix = _outer(jnp.sum(weights[..., None] * (taps[..., None] == np.arange(size)), -2))
    y = mix.astype(table.dtype).reshape(-1, size**2) @ table.reshape(-1, width)
    return y.reshape(*mix.shape[:2], width)


def _outer(weights: Float[Array, "... 2 N"]) -> Float[Array, "... N N"]:
    return weights[..., 0, :, None] * weights[..., 1, None, :]


def temporal(
    coordinates: Int[Array, "R P 3"], grids: Int[Array, "R P 3"], frames: int, width: int
) -> Float[Array, "R P width"]:
    """Fixed sinusoids of the frame's number. An item of one frame gets none."""
    angles = np.outer(np.arange(frames), 10_000.0 ** (-np.arange(0, width, 2) / width))
    table = jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], 1), jnp.float32)
    return table[coordinates[..., 0]] * (grids[..., :1] > 1)


def rope_2d(coordinates: Int[Array, "R P 3"], head_dim: int, theta: float) -> Rotation:
    """In 2D RoPE, even pairs of dimensions turn with the column, and odd ones with the row."""
    frequencies = np.repeat(theta ** (-np.arange(0, head_dim, 4) / head_dim), 2).astype(np.float32)
    _, row, column = jnp.split(coordinates[:, :, None], 3, axis=-1)
    angles = jnp.where(np.arange(head_dim // 2) % 2, row, column) * frequencies
    return cos_sin(angles)
