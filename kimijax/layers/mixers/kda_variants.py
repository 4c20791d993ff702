"""KDA with one part replaced: Kimi Linear's ablations (table 1), and Kimi K3's changes.

The parts that stay keep their names, and so their initial values.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import NegativeFloat

from kimijax.layers.base import Activations, Context
from kimijax.layers.mixers.kda import KDA, Channels, KDAConfig, Tails, draw_dt_bias
from kimijax.params import Init, Role, linear, parameter, zeros


class GDNConfig(KDAConfig):
    """Gated DeltaNet (arXiv 2412.06464) as Kimi Linear's baseline: one decay for a whole head."""

    kind: str = "gdn"

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return GDN(self, width, norm_eps, init)

    def _decay_weights(self, width: int) -> int:
        return width * self.heads


class GDN(KDA):
    def _declare_decay(self, width: int, init: Init) -> None:
        self.decay = init.matrix((width, self.config.heads), "embed heads")
        self.dt_bias = parameter((self.config.heads,), Role("other", "heads"), draw_dt_bias)

    def _log_decay(self, x: Activations) -> tuple[Float[Array, "B T H"], None]:
        step = jax.nn.softplus(linear(x, self.decay) + self.dt_bias[...])
        return -jnp.exp(self.a_log[...]) * step, None


class NoConvKDAConfig(KDAConfig):
    kind: str = "kda_no_conv"
    conv_size: ClassVar[int] = 0  # type: ignore[misc]  # no longer a setting

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return NoConvKDA(self, width, norm_eps, init)


class NoConvKDA(KDA):
    def _declare_convolutions(self, init: Init) -> None:
        pass

    def _convolved(
        self, qkv: list[Channels], context: Context, tails: Tails
    ) -> tuple[list[Channels], Tails]:
        return qkv, tails


class NoGateKDAConfig(KDAConfig):
    kind: str = "kda_no_gate"

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return NoGateKDA(self, width, norm_eps, init)

    def _gate_weights(self, width: int) -> int:
        return 0


class NoGateKDA(KDA):
    def _declare_gate(self, width: int, init: Init) -> None:
        pass

    def _gated(self, y: Channels, x: Activations) -> Channels:
        return y


class SiLUGateKDAConfig(KDAConfig):
    kind: str = "kda_silu_gate"

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return SiLUGateKDA(self, width, norm_eps, init)


class SiLUGateKDA(KDA):
    def _gated(self, y: Channels, x: Activations) -> Channels:
        return jax.nn.silu(linear(linear(x, self.gate_down), self.gate_up)) * y


class FullGateKDAConfig(KDAConfig):
    """An output gate of full rank (Kimi K3, arXiv 2607.24653, equation 6)."""

    kind: str = "kda_full_gate"

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return FullGateKDA(self, width, norm_eps, init)

    def _gate_weights(self, width: int) -> int:
        return width * self.inner


class FullGateKDA(KDA):
    def _declare_gate(self, width: int, init: Init) -> None:
        self.gate = init.matrix((width, self.config.inner), "embed heads")

    def _gated(self, y: Channels, x: Activations) -> Channels:
        return jax.nn.sigmoid(linear(x, self.gate)) * y


class BoundedKDAConfig(KDAConfig):
    """A log decay of `g_min * sigmoid(exp(a_log) * z)` (Kimi K3, equation 5).

    This is another function, not a clamp. The bound lets the kernels take a faster path.
    """

    kind: str = "kda_bounded"
    g_min: NegativeFloat = -5.0

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return BoundedKDA(self, width, norm_eps, init)


class BoundedKDA(KDA):
    config: BoundedKDAConfig

    def _declare_decay(self, width: int, init: Init) -> None:
        super()._declare_decay(width, init)
        self.a_log = parameter((self.config.heads,), Role("other", "heads"), zeros)

    def _log_decay(self, x: Activations) -> tuple[Float[Array, "B T H D"], float]:
        share = jax.nn.sigmoid(jnp.exp(self.a_log[...])[:, None] * self._decay_input(x))
        return self.config.g_min * share, self.config.g_min


class K3KDAConfig(BoundedKDAConfig, FullGateKDAConfig):
    kind: str = "kda_k3"

    def build(self, width: int, norm_eps: float, init: Init) -> KDA:
        return K3KDA(self, width, norm_eps, init)


class K3KDA(BoundedKDA, FullGateKDA):
    """Both of Kimi K3's changes."""
