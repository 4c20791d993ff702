"""Whole models, built from `kimijax.layers`."""

from kimijax.config.model import ModelConfig
from kimijax.models.cache import CacheSize, cache_size
from kimijax.models.language_model import LanguageModel

__all__ = ["CacheSize", "LanguageModel", "ModelConfig", "cache_size"]
