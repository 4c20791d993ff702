"""Moonshot AI's Kimi stack in JAX. Importing this package imports nothing heavy."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kimijax.models import LanguageModel

__all__ = ["load"]


def load(path: str | Path, *, trust_plugins: bool = False) -> "LanguageModel":
    """The model in a run folder, in a Hugging Face folder, or on the Hub.

    A run that uses plugins holds Python code, which runs only with `trust_plugins=True`.
    """
    from kimijax.export import open_model

    return open_model(path, trust_plugins=trust_plugins).model()
