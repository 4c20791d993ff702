"""Dynamic hyper-connections (arXiv 2409.19606, section 2.2).

The residual stream becomes n streams H, which start as copies of the embedding. A sublayer f reads
a mix of them, and writes to each while they mix with each other. The output is their sum.

    H' = A_r^T H + B^T f(A_m^T H),  where each of A_m, A_r, B = static + scale tanh(Norm(H) W)

At first this equals a plain residual connection. The norm is an RMSNorm with no gain, where the
paper has a LayerNorm, and the sublayers' initial weights are not rescaled with n.
Switch it on with `model.residual: hyper_connections`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveInt

from kimijax import layers
from kimijax.params import Role, parameter, zeros

Index = int | jax.Array


class HyperConnectionsConfig(layers.ResidualConfig):
    kind: str = "hyper_connections"
    streams: PositiveInt = 4

    def build(self, width: int, norm_eps: float, sublayers: int) -> layers.Residual:
        return HyperConnections(self.streams, width, norm_eps, sublayers)

    def flops_per_token(self, width: int, sublayers: int) -> float:
        """Each connection takes one product over the width to compute, and one to apply."""
        return sublayers * self.streams * (self.streams + 2) * 4 * width


class HyperConnections(layers.Residual):
    def __init__(self, n: int, width: int, norm_eps: float, sublayers: int) -> None:
        self.n, self.norm_eps, self.sublayers = n, norm_eps, sublayers
        static, dynamic = Role("other"), Role("gain", readout=True)  # Only the second decays.
        in_turn = np.eye(n)[np.arange(sublayers) % n]
        self.static_read = parameter((sublayers, n), static, lambda rng, shape: in_turn)
        self.static_mix = parameter((sublayers, n, n), static, lambda rng, shape: np.eye(n))
        self.static_write = parameter((sublayers, n), static, lambda rng, shape: np.ones(shape))
        self.dynamic = parameter((sublayers, n + 2, width), dynamic, zeros)
        self.scales = parameter((sublayers, 2), Role("gain"), lambda rng, s: np.full(s, 0.01))

    def connections(self, streams: jax.Array, index: Index) -> tuple[jax.Array, ...]:
        """Return A_m [B, T, n], A_r [B, T, n, n] and B [B, T, n], in float32."""
        h = streams.astype(jnp.float32)
        h *= jax.lax.rsqrt(jnp.mean(h**2, axis=-1, keepdims=True) + self.norm_eps)
        dynamic = jnp.tanh(h @ self.dynamic[...][index].T)
        scale_a, scale_b = self.scales[...][index]
        return (
            self.static_read[...][index] + scale_a * dynamic[..., 0],
            self.static_mix[...][index] + scale_a * dynamic[..., 1:-1],
            self.static_write[...][index] + scale_b * dynamic[..., -1],
        )

    def start(self, x: layers.Activations) -> jax.Array:
        return jnp.stack([x] * self.n, axis=2)

    def read(self, carry: jax.Array, index: Index) -> tuple[layers.Activations, layers.Stats]:
        read, _, _ = self.connections(carry, index % self.sublayers)
        read = jnp.where(index < self.sublayers, read, 1)  # The index after the last is the output.
        return jnp.sum(read[..., None] * carry, axis=2).astype(carry.dtype), {}

    def write(self, carry: jax.Array, y: layers.Activations, index: Index) -> jax.Array:
        _, mix, write = self.connections(carry, index)
        mixed = jnp.sum(mix[..., None] * carry[:, :, :, None], axis=2)
        return (mixed + write[..., None] * y[:, :, None]).astype(carry.dtype)
