"""MoonViT-3D (Kimi K2.5, arXiv 2602.02276, section 4.2), and its way into a language model."""

from kimijax.models.vision.moonvit import Projector, Tower, insert

__all__ = ["Projector", "Tower", "insert"]
