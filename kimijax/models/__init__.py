"""Whole models, built from `kimijax.layers`."""

from kimijax.models.config import ModelConfig
from kimijax.models.language_model import LanguageModel

__all__ = ["LanguageModel", "ModelConfig"]
