"""KDA on a TPU: one kernel walks the chunks forward, and one walks them back.

A step of the grid takes one chunk of a few heads, straight from the [B, T, H, K] layout. The state,
or its gradient, stays on chip from step to step. The backward kernel is handed the state at each
chunk's start and recomputes all else. `tpu_chunk.py` has the mathematics.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.kda import tpu_chunk
from pallas_kernels.kda.tpu_chunk import Chunk
from pallas_kernels.kda.tpu_pairs import CHUNK, REGISTER
from pallas_kernels.mosaic import LANES, Ref

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_LARGEST_HEAD = 256


class Tiles(NamedTuple):
    block: int = 32  # rows of the triangle that are inverted by substitution, not by products


CANDIDATES = (Tiles(), Tiles(block=16))


class _Settings(NamedTuple):
    scale: float
    g_min: float | None
    tiles: Tiles
    interpret: Any


def unsupported(q: Array, k: Array, v: Array, *_: Array | None) -> str | None:
    if max(k.shape[-1], v.shape[-1]) > _LARGEST_HEAD:
        return f"the TPU kernel takes keys and values of at most {_LARGEST_HEAD} channels"
    return mosaic.unsupported_dtype(v.dtype)


def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H #K"],
    beta: Float[Array, "B T H"],
    state: Float[Array, "B H K V"],
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    g_min: float | None,
    tiles: Tiles,
    interpret: Any,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    batch, length, heads, key_dim = k.shape
    value_dim = v.shape[-1]
    step = min(heads, REGISTER)

    # Padding neither decays nor writes, so it leaves the state as it is.
    def pad(x: Array, *multiples: int) -> Array:
        return jnp.pad(x, [(0, -n % m) for n, m in zip(x.shape, (1, *multiples), strict=True)])

    def by_token(x: Float[Array, "B T H"]) -> Float[Array, "B H T"]:
        return pad(x, CHUNK, step).mT

    def wide(x: Float[Array, "B T H _"]) -> Float[Array, "B T H _"]:
        return pad(x, CHUNK, step, LANES)

    g = by_token(g[..., 0]) if g.shape[-1] == 1 else wide(g)
    chunks = Chunk(wide(q), wide(k), wide(v), g, by_token(beta))
    if segment_ids is None:
        segment_ids = jnp.zeros((batch, length), jnp.int32)
    settings = _Settings(scale, g_min, tiles, interpret)
    out, state = _kda(settings, chunks, pad(state.mT, step, LANES, LANES), _ages(segment_ids))
    return out[:, :length, :heads, :value_dim], state[:, :heads, :value_dim, :key_dim].mT


def _ages(segment_ids: Int[Array, "B T"]) -> Int[Array, "B 1 padded"]:
    """How many tokens of its document come before each token. The first document is already old."""
    ids = jnp.pad(segment_ids, [(0, 0), (1, -segment_ids.shape[1] % CHUNK)], mode="edge")
    time = jnp.arange(ids.shape[1] - 1, dtype=jnp.int32)
    starts = jax.lax.cummax(jnp.where(ids[:, 1:] != ids[:, :-1], time, -CHUNK), axis=1)
    return (time - starts)[:, None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kda(settings: _Settings, chunks: Chunk, state: Array, ages: Array) -> tuple[Array, Array]:
    out, final = _forward(settings, chunks, state, ages, save=False)
    return out, final


def _kda_saving(settings: _Settings, chunks: Chunk, state: Array, ages: Array) -> tuple[Any, Any]:
    out, final, states = _forward(settings, chunks, state, ages, save=True)
    return (out, final), (chunks, states, ages)


@partial(jax.jit, static_argnames=("settings", "save"))
def _forward(
    settings: _Settings, chunks: Chunk, state: Array, ages: Array, save: bool
) -> list[Array]:
    grid = _Grid(chunks.q.shape, backward=False)
    outputs = [(chunks.v, grid.tokens(chunks.v)), (state, grid.state(state))]
    if save:
        states = jax.ShapeDtypeStruct((grid.shape[-1], *state.shape), chunks.v.dtype)
        outputs.append((states, grid.states(states)))
    return pl.pallas_call(
        partial(_forward_kernel, settings),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        grid=grid.shape,
        in_specs=[jax.tree.map(grid.tokens, chunks), grid.state(state), grid.ages()],
        out_specs=[spec for _, spec in outputs],
        compiler_params=mosaic.compiler_params("parallel", "parallel", "arbitrary"),
        interpret=settings.interpret,
        name="kda_forward",
    )(chunks, state, ages)


@partial(jax.jit, static_argnames="settings")
def _backward(settings: _Settings, saved: Any, cotangents: Any) -> tuple[Chunk, Array, None]:
    (chunks, states, ages), (d_out, d_final) = saved, cotangents
    grid = _Grid(chunks.q.shape, backward=True)
    tokens, state = jax.tree.map(grid.tokens, chunks), grid.state(d_final)
    d_chunks, d_state = pl.pallas_call(
        partial(_backward_kernel, settings),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (chunks, d_final)),
        grid=grid.shape,
        in_specs=[tokens, grid.states(states), grid.ages(), tokens.v, state],
        out_specs=(tokens, state),
        compiler_params=mosaic.compiler_params("parallel", "parallel", "arbitrary"),
        interpret=settings.interpret,
        name="kda_backward",
    )(chunks, states, ages, d_out, d_final)
    return d_chunks, d_state, None


_kda.defvjp(_kda_saving, _backward)


class _Grid:
    """Batch, groups of heads, chunks: the block of each array that a step works on."""

    def __init__(self, shape: tuple[int, ...], backward: bool) -> None:
        batch, length, heads, _ = shape
        self.heads = min(heads, REGISTER)
        self.shape = (batch, heads // self.heads, length // CHUNK)
        self.chunk = (lambda n: length // CHUNK - 1 - n) if backward else (lambda n: n)

    def tokens(self, x: Array) -> pl.BlockSpec:
        if x.ndim == 3:
            return pl.BlockSpec((None, self.heads, CHUNK), lambda b, h, n: (b, h, self.chunk(n)))
        block = (None, CHUNK, self.heads, x.shape[-1])
        return pl.BlockSpec(block, lambda b, h, n: (b, self.chunk(n), h, 0))

    def ages(self) -> pl.BlockSpec:
        return pl.BlockSpec((None, 1, CHUNK), lambda b, h, n: (b, 0, self.chunk(n)))

    def state(self, x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, self.heads, *x.shape[-2:]), lambda b, h, n: (b, h, 0, 0))

    def states(self, x: Any) -> pl.BlockSpec:
        block = (None, None, self.heads, *x.shape[-2:])
        return pl.BlockSpec(block, lambda b, h, n: (self.chunk(n), b, h, 0, 0))


def _forward_kernel(
    settings: _Settings,
    chunk: Ref,
    initial: Ref,
    ages: Ref,
    out: Ref,
    state: Ref,
    saved: Ref = None,
) -> None:
    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        state[...] = initial[...]

    if saved is not None:
        saved[...] = state[...].astype(saved.dtype)
    values, state[...], _ = _advance(settings, chunk, state[...], ages)
    _store(out, values)


def _backward_kernel(
    settings: _Settings,
    chunk: Ref,
    state: Ref,
    ages: Ref,
    d_out: Ref,
    d_final: Ref,
    d_chunk: Ref,
    d_state: Ref,
) -> None:
    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        d_state[...] = d_final[...]

    *_, pull_back = _advance(settings, chunk, state[...], ages)
    gradients, d_state[...] = pull_back(_load(d_out), d_state[...])
    jax.tree.map(_store, d_chunk, gradients._replace(q=settings.scale * gradients.q))


def _advance(settings: _Settings, refs: Ref, state: Array, ages: Ref) -> Any:
    width = state.shape[-1]
    q, k, v, g, beta = (_load(ref, width).astype(jnp.float32) for ref in refs)
    chunk = Chunk(settings.scale * q, k, v, g, beta)
    return tpu_chunk.advance(
        chunk, state, _load(ages, width), refs.v.dtype, settings.g_min, settings.tiles.block
    )


def _load(ref: Ref, width: int = LANES) -> Float[Array, "H CHUNK _"]:
    """A block with its heads first. One number for each token is repeated `width` times."""
    if ref.ndim == 3:
        return ref[...].swapaxes(0, 1)
    rows = [jnp.broadcast_to(ref[h : h + 1], (width, CHUNK)).T for h in range(ref.shape[0])]
    return jnp.stack(rows)


def _store(ref: Ref, x: Float[Array, "H CHUNK _"]) -> None:
    """The transpose of `_load`."""
    if ref.ndim == 3:
        ref[...] = x.astype(ref.dtype).swapaxes(0, 1)
    else:
        for h in range(ref.shape[0]):
            ref[h : h + 1] = x[h].T.sum(0, keepdims=True)
