"""Gated linear attention (GLA, arXiv 2312.06635), for `model.pattern: [gla]`. In each head:

    S_t = Diag(sigmoid(W_up W_down x + bias) ^ (1 / 16)) S_t-1 + k v^T
    y   = W_o (SiLU(W_gate x) * RMSNorm(S_t^T q / sqrt(key_dim)))

As in the authors' code, the norm is an RMSNorm and the output gate has no bias.
"""

import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from kimijax import layers
from kimijax.layers import Activations, Cache, Context, Stats
from kimijax.params import Init, Role, gain, linear, parameter, zeros
from kimijax.sharding import on_shards

RANK, CHUNK = 16, 16


class GLAConfig(layers.MixerConfig):
    kind: str = "gla"
    heads: PositiveInt = 4
    key_dim: PositiveInt = 8
    value_dim: PositiveInt = 16

    grows_with_width = ("heads",)

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Mixer:
        return GLA(self, width, norm_eps, init)

    def splittable_heads(self) -> int:
        return self.heads

    def flops_per_token(self, width: int, seq_len: int) -> float:
        k, v = self.key_dim, self.value_dim  # As for KDA, the recurrence counts and not its chunks.
        return 2 * width * RANK + 2 * self.heads * (width * (2 * k + 3 * v) + k * (RANK + 2 * v))


class GLA(layers.Mixer):
    def __init__(self, c: GLAConfig, width: int, norm_eps: float, init: Init) -> None:
        self.config, self.norm_eps, self.out_norm = c, norm_eps, gain(c.value_dim)
        self.q, self.k, self.v = (
            init.matrix((width, c.heads * dim), "embed heads", per_head=(dim,))
            for dim in (c.key_dim, c.key_dim, c.value_dim)
        )
        self.decay_down = init.matrix((width, RANK), "embed _")
        self.decay_up = init.matrix((RANK, c.heads * c.key_dim), "rank heads")
        self.decay_bias = parameter((c.heads * c.key_dim,), Role("other", "heads"), zeros)
        self.gate = init.matrix((width, c.heads * c.value_dim), "embed heads")
        self.out = init.matrix((c.heads * c.value_dim, width), "heads embed")

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        decay = linear(linear(x, self.decay_down), self.decay_up) + self.decay_bias[...]
        arrays = *(linear(x, w) for w in (self.q, self.k, self.v)), jax.nn.log_sigmoid(decay) / 16
        real, whole, by_head = context.real[..., None], "batch _ heads _", "batch heads _ _"
        inputs = [(layers.split_heads(real * z, self.config.heads), whole) for z in arrays]
        starts = context.real & (context.positions == 0), "batch _"
        state = self.init_cache(x.shape[0], 0, x.dtype) if cache is None else cache
        scan = layers.chunked(one_chunk, CHUNK)
        state, y = on_shards(scan, (state, by_head), *inputs, starts, out=(by_head, whole))
        y = layers.merge_heads(layers.rms_norm(y, self.out_norm, self.norm_eps)).astype(x.dtype)
        y = linear(jax.nn.silu(linear(x, self.gate)) * y, self.out)
        return y, None if cache is None else state, {}

    def init_cache(self, rows: int, length: int, dtype: jax.typing.DTypeLike) -> Cache:
        return jnp.zeros((rows, self.config.heads, self.config.key_dim, self.config.value_dim))


def one_chunk(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    q, k, v, log_decay, starts = chunk  # Logs are subtracted before exp, which cannot overflow.
    total, document = jnp.cumsum(log_decay, 1), jnp.cumsum(starts, 1)[..., None, None]
    sees = (document[:, :, None] == document[:, None]) & jnp.tri(CHUNK, dtype=bool)[..., None, None]
    keys = k[:, None] * jnp.exp(jnp.where(sees, total[:, :, None] - total[:, None], -jnp.inf))
    kept = jnp.where(document == 0, jnp.exp(total), 0)  # of the state before this chunk
    y = jnp.einsum("bijh,bjhv->bihv", jnp.sum(q[:, :, None] * keys, -1), v)
    y += jnp.einsum("bihk,bhkv->bihv", q * kept, state)
    state = kept[:, -1, ..., None] * state + jnp.einsum("bjhk,bjhv->bhkv", keys[:, -1], v)
    return state, y * q.shape[-1] ** -0.5
