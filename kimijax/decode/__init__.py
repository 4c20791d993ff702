"""Sampling from a model: many requests at once, each with a cache of its own."""

from kimijax.decode.engine import Engine
from kimijax.decode.requests import Completion, Request

__all__ = ["Completion", "Engine", "Request"]
