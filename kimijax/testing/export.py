"""The check that a part reaches PyTorch."""

import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path

from kimijax import sharding
from kimijax.config.base import Component
from kimijax.errors import UserError
from kimijax.export.convert import write_export
from kimijax.export.load import InMemory
from kimijax.models import LanguageModel, ModelConfig, materialize
from kimijax.testing.models import small_model
from kimijax.testing.subject import without_zeros


def check_export(
    config: Component | ModelConfig, width: int = 32, pytorch: Sequence[str | Path] = ()
) -> str:
    """A part, or a small model, must export with the same logits, decoding and gradients.

    Returns its translated source, which is empty if a class of transformers computes it. Without
    PyTorch, this raises the `unittest.SkipTest` that pytest also takes as a skip.
    """
    settings = config if isinstance(config, ModelConfig) else small_model(config, width)
    changes = {"vocab_size": settings.vocab_size or 256, "init_std": settings.width**-0.5}
    declared = without_zeros(LanguageModel(settings.model_copy(update=changes)))
    model = materialize.initialize(declared, 0, sharding.single_device())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = write_export(InMemory(model), Path(scratch), "float32", pytorch=pytorch)
        except UserError as error:
            raise AssertionError(str(error)) from error
        source = Path(scratch, "layers_kimijax.py")
        if result.status == "not verified":
            raise unittest.SkipTest(f"The export was not checked: {result.reason}")
        if result.status == "failed":
            raise AssertionError(f"In PyTorch, the model is not the same: {result.reason}.")
        return source.read_text() if source.exists() else ""
