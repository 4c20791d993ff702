"""Whole models, built from `kimijax.layers`."""

from kimijax.config.mesh import MeshConfig
from kimijax.config.model import ModelConfig
from kimijax.models.cache import CacheSize, cache_size
from kimijax.models.language_model import LanguageModel
from kimijax.models.lone_layer import create_layer
from kimijax.models.own_loop import added_loss, total_loss, update

__all__ = [
    "CacheSize",
    "LanguageModel",
    "MeshConfig",
    "ModelConfig",
    "added_loss",
    "cache_size",
    "create_layer",
    "total_loss",
    "update",
]
