"""Moonshot AI's Kimi stack in JAX. Importing this package imports nothing heavy."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from kimijax.data import Tokenizer
    from kimijax.models import LanguageModel, ModelConfig
    from kimijax.runs.config import InitMatch
    from kimijax.runs.schema import InitReport

__all__ = ["load", "load_matching", "save"]


def load(
    path: str | Path, *, mesh: Mapping[str, int] | None = None, trust_plugins: bool = False
) -> "LanguageModel":
    """The model in a run folder, in a Hugging Face folder, or on the Hub.

    It goes onto one device, or is read shard by shard onto a `mesh` such as `{"fsdp": 4}`.
    A run that uses plugins holds Python code, which runs only with `trust_plugins=True`.
    """
    from kimijax.export import open_model

    devices = _built(mesh)
    return open_model(path, trust_plugins=trust_plugins).model(devices)


def load_matching(
    path: str | Path,
    config: "ModelConfig",
    *,
    match: "InitMatch" = "partial",
    seed: int = 0,
    mesh: Mapping[str, int] | None = None,
) -> "tuple[LanguageModel, InitReport]":
    """A model of this config, with the weights of a run that fit it, and the lists of those.

    The rest are drawn from `seed`. `match` is as a run's `init_match`. No code in the folder runs.
    """
    from kimijax.train import transfer

    return transfer.load_matching(transfer.checkpoint_in(path), config, match, seed, _built(mesh))


def save(
    model: "LanguageModel",
    path: str | Path,
    *,
    tokenizer: "Tokenizer | str | Path | None" = None,
    seq_len: int | None = None,
    start_token: int | None = None,
    like: str | Path | None = None,
    trust_plugins: bool = False,
) -> Path:
    """Write a model into a new folder, which `load`, `init` and every command take as a run's.

    `seq_len` is the length that it was trained at, and `start_token` began its documents if eos
    did not. Both, and the tokenizer, are by default those of the model at `like`, which is opened
    as by `load`. With several processes, each makes this call.
    """
    from kimijax.export import open_model
    from kimijax.export.save import save_model

    parent = None if like is None else open_model(like, trust_plugins=trust_plugins)
    return save_model(model, path, tokenizer, seq_len, start_token, parent)


def _built(mesh: Mapping[str, int] | None) -> "Mesh | None":
    from kimijax.config.base import validate
    from kimijax.config.mesh import MeshConfig

    return None if mesh is None else validate(MeshConfig, mesh, "mesh").build()


def __getattr__(name: str) -> ModuleType:
    """`kimijax.optim` and the other parts are imported when first used."""
    if name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
