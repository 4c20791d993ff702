"""The parts of a decoder. Subclass a config and its module to add a variant."""

from kimijax.layers.base import (
    Activations,
    Cache,
    Context,
    FeedForward,
    FeedForwardConfig,
    Mixer,
    MixerConfig,
    Residual,
    ResidualConfig,
)
from kimijax.layers.cache import History, carry_over
from kimijax.layers.ffn.latent_moe import LatentMoEConfig, SiTUMoEConfig, StableLatentMoEConfig
from kimijax.layers.ffn.mlp import MLPConfig, SiTUMLPConfig
from kimijax.layers.ffn.moe import MoEConfig
from kimijax.layers.ffn.quantile_balancing import QuantileMoEConfig
from kimijax.layers.mixers.attention import merge_heads, split_heads
from kimijax.layers.mixers.delta_rule import short_conv
from kimijax.layers.mixers.gqa import GQAConfig
from kimijax.layers.mixers.kda import KDAConfig
from kimijax.layers.mixers.kda_variants import (
    BoundedKDAConfig,
    FullGateKDAConfig,
    GDNConfig,
    K3KDAConfig,
    NoConvKDAConfig,
    NoGateKDAConfig,
    SiLUGateKDAConfig,
)
from kimijax.layers.mixers.mla import GatedMLAConfig, MLAConfig
from kimijax.layers.residual import BlockAttnResConfig, FullAttnResConfig, PlainResidualConfig
from kimijax.layers.rope import RoPEConfig
from kimijax.layers.stats import Stat, Stats

__all__ = [
    "Activations",
    "BlockAttnResConfig",
    "BoundedKDAConfig",
    "Cache",
    "Context",
    "FeedForward",
    "FeedForwardConfig",
    "FullAttnResConfig",
    "FullGateKDAConfig",
    "GDNConfig",
    "GQAConfig",
    "GatedMLAConfig",
    "History",
    "K3KDAConfig",
    "KDAConfig",
    "LatentMoEConfig",
    "MLAConfig",
    "MLPConfig",
    "Mixer",
    "MixerConfig",
    "MoEConfig",
    "NoConvKDAConfig",
    "NoGateKDAConfig",
    "PlainResidualConfig",
    "QuantileMoEConfig",
    "Residual",
    "ResidualConfig",
    "RoPEConfig",
    "SiLUGateKDAConfig",
    "SiTUMLPConfig",
    "SiTUMoEConfig",
    "StableLatentMoEConfig",
    "Stat",
    "Stats",
    "carry_over",
    "merge_heads",
    "short_conv",
    "split_heads",
]
