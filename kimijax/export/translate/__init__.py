"""Translating a model's layers from JAX into PyTorch source, by tracing them."""

# These register their rules.
from kimijax.export.translate import arithmetic, control, jax_functions, kernels, layout, products  # noqa: F401
from kimijax.export.translate.model import translate

__all__ = ["translate"]
