"""Moonshot AI's Kimi stack in JAX. Importing this package imports nothing heavy."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kimijax.models import LanguageModel

__all__ = ["load"]


def load(
    path: str | Path, *, mesh: Mapping[str, int] | None = None, trust_plugins: bool = False
) -> "LanguageModel":
    """The model in a run folder, in a Hugging Face folder, or on the Hub.

    It goes onto one device, or is read shard by shard onto a `mesh` such as `{"fsdp": 4}`.
    A run that uses plugins holds Python code, which runs only with `trust_plugins=True`.
    """
    from kimijax.config.base import validate
    from kimijax.config.mesh import MeshConfig
    from kimijax.export import open_model

    devices = None if mesh is None else validate(MeshConfig, mesh, "mesh").build()
    return open_model(path, trust_plugins=trust_plugins).model(devices)


def __getattr__(name: str) -> ModuleType:
    """`kimijax.optim` and the other parts are imported when first used."""
    if name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
