"""The PyTorch classes that a model can become, and the choice among them."""

from kimijax.export.families.base import Family
from kimijax.export.families.latent import DeepseekV3, KimiLinear
from kimijax.export.families.llama import Llama, Mistral
from kimijax.export.families.shipped import Shipped
from kimijax.export.fields import Fields
from kimijax.export.tensors import check_known
from kimijax.models import ModelConfig

__all__ = ["Family", "family_for", "family_of"]

_WRITTEN = (DeepseekV3(), KimiLinear(), Llama(), Shipped())
_READ = {family.model_type: family for family in (*_WRITTEN, Mistral())} | {"kimi_k2": DeepseekV3()}


def family_for(config: ModelConfig) -> Family:
    """A class of transformers' own if one computes this model, and otherwise ours."""
    check_known(config)
    return next(family for family in _WRITTEN if family.computes(config))


def family_of(fields: Fields) -> Family:
    model_type = str(fields.need("model_type"))
    if model_type not in _READ:
        fields.refuse("model_type", f"kimijax reads only {', '.join(sorted(_READ))}")
    return _READ[model_type]
