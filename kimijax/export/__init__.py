"""To and from PyTorch's Hugging Face layout, and scoring a model in either format."""

from kimijax.export.convert import export_model, import_model
from kimijax.export.locate import open_model
from kimijax.export.long_context import score_context
from kimijax.export.scoring import score_model

__all__ = ["export_model", "import_model", "open_model", "score_context", "score_model"]
