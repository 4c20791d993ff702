"""Conversion to and from Hugging Face folders, and using a saved model in either format."""

from kimijax.export.convert import export_model, import_model
from kimijax.export.load import open_model
from kimijax.export.scoring import score_context, score_model

__all__ = ["export_model", "import_model", "open_model", "score_context", "score_model"]
