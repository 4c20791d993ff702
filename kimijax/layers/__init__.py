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
from kimijax.layers.gqa import GQAConfig
from kimijax.layers.kda import KDAConfig
from kimijax.layers.mla import MLAConfig
from kimijax.layers.mlp import MLPConfig
from kimijax.layers.moe import MoEConfig
from kimijax.layers.recurrent import short_conv
from kimijax.layers.residual import BlockAttnResConfig, FullAttnResConfig, PlainResidualConfig
from kimijax.stats import Stat, Stats

__all__ = [
    "Activations",
    "BlockAttnResConfig",
    "Cache",
    "Context",
    "FeedForward",
    "FeedForwardConfig",
    "FullAttnResConfig",
    "GQAConfig",
    "KDAConfig",
    "MLAConfig",
    "MLPConfig",
    "Mixer",
    "MixerConfig",
    "MoEConfig",
    "PlainResidualConfig",
    "Residual",
    "ResidualConfig",
    "Stat",
    "Stats",
    "short_conv",
]
