"""Muon and QK-Clip as optax transformations, for any parameter tree."""

from kimijax.config.optimizer import (
    AdamWConfig,
    MuonClipConfig,
    MuonConfig,
    OptimizerConfig,
    ScheduleConfig,
)
from kimijax.optim.newton_schulz import scale_by_muon
from kimijax.optim.optimizers import muon, muon_clip
from kimijax.optim.qk_clip import qk_clip
from kimijax.params import Clip, Role

__all__ = [
    "AdamWConfig",
    "Clip",
    "MuonClipConfig",
    "MuonConfig",
    "OptimizerConfig",
    "Role",
    "ScheduleConfig",
    "muon",
    "muon_clip",
    "qk_clip",
    "scale_by_muon",
]
