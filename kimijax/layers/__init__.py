"""The layers of a decoder, and what a layer of your own is written with."""

from kimijax.config.ends import (
    CrossEntropyConfig,
    EmbeddingConfig,
    HeadConfig,
    LinearHeadConfig,
    LookupConfig,
    LossConfig,
)
from kimijax.config.ffn import (
    FeedForwardConfig,
    LatentMoEConfig,
    MLPConfig,
    MoEConfig,
    QuantileMoEConfig,
    SiTUMLPConfig,
    SiTUMoEConfig,
    StableLatentMoEConfig,
)
from kimijax.config.mixers import (
    BoundedKDAConfig,
    FullGateKDAConfig,
    GatedMLAConfig,
    GDNConfig,
    GQAConfig,
    K3KDAConfig,
    KDAConfig,
    MixerConfig,
    MLAConfig,
    NoConvKDAConfig,
    NoGateKDAConfig,
    SiLUGateKDAConfig,
)
from kimijax.config.norm import NormConfig, RMSNormConfig
from kimijax.config.residual import (
    BlockAttnResConfig,
    FullAttnResConfig,
    PlainResidualConfig,
    ResidualConfig,
)
from kimijax.config.rope import RoPEConfig
from kimijax.layers.base import (
    Activations,
    Cache,
    Context,
    Embedding,
    FeedForward,
    Mixer,
    Norm,
    Residual,
)
from kimijax.layers.cache import History, carry_over
from kimijax.layers.ffn.experts import Experts
from kimijax.layers.ffn.mlp import MLP
from kimijax.layers.fusion import fused
from kimijax.layers.head import Head, Output, map_logits
from kimijax.layers.loss import Loss, summed_loss
from kimijax.layers.mixers.attention import attention, kv_cache, merge_heads, split_heads
from kimijax.layers.mixers.short_conv import short_conv
from kimijax.layers.norm import rms_norm
from kimijax.layers.sequence import chunked, lookup, shift, top_k
from kimijax.layers.stats import Stat, Stats

__all__ = [
    "MLP",
    "Activations",
    "BlockAttnResConfig",
    "BoundedKDAConfig",
    "Cache",
    "Context",
    "CrossEntropyConfig",
    "Embedding",
    "EmbeddingConfig",
    "Experts",
    "FeedForward",
    "FeedForwardConfig",
    "FullAttnResConfig",
    "FullGateKDAConfig",
    "GDNConfig",
    "GQAConfig",
    "GatedMLAConfig",
    "Head",
    "HeadConfig",
    "History",
    "K3KDAConfig",
    "KDAConfig",
    "LatentMoEConfig",
    "LinearHeadConfig",
    "LookupConfig",
    "Loss",
    "LossConfig",
    "MLAConfig",
    "MLPConfig",
    "Mixer",
    "MixerConfig",
    "MoEConfig",
    "NoConvKDAConfig",
    "NoGateKDAConfig",
    "Norm",
    "NormConfig",
    "Output",
    "PlainResidualConfig",
    "QuantileMoEConfig",
    "RMSNormConfig",
    "Residual",
    "ResidualConfig",
    "RoPEConfig",
    "SiLUGateKDAConfig",
    "SiTUMLPConfig",
    "SiTUMoEConfig",
    "StableLatentMoEConfig",
    "Stat",
    "Stats",
    "attention",
    "carry_over",
    "chunked",
    "fused",
    "kv_cache",
    "lookup",
    "map_logits",
    "merge_heads",
    "rms_norm",
    "shift",
    "short_conv",
    "split_heads",
    "summed_loss",
    "top_k",
]
