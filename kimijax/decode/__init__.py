"""The decoding engine: continuous batching, the KV cache, the prefix cache and sampling."""

from kimijax.decode.engine import Engine
from kimijax.decode.requests import Completion, Request

__all__ = ["Completion", "Engine", "Request"]
