"""The PyTorch classes that a model can become, and the choice among them."""

from kimijax.export.families.base import Family
from kimijax.export.families.kimi_k3 import KimiK3, text_model
from kimijax.export.families.latent import DeepseekV3, KimiLinear
from kimijax.export.families.llama import Llama, Mistral
from kimijax.export.families.shipped import Shipped
from kimijax.export.families.vision import KimiK25, ShippedVision
from kimijax.export.fields import Fields
from kimijax.export.tensors import check_known
from kimijax.models import ModelConfig

__all__ = ["Family", "family_for", "family_of", "text_model"]

_WRITTEN = (DeepseekV3(), KimiLinear(), Llama(), Shipped())
_SEEING = (KimiK25(), ShippedVision())
_READ = {family.model_type: family for family in (*_WRITTEN, *_SEEING, Mistral())}
_READ["kimi_k2"] = DeepseekV3()


def family_for(config: ModelConfig) -> Family:
    """A class of transformers' own if one computes this model, and otherwise ours."""
    check_known(config)
    families = _SEEING if config.vision else _WRITTEN
    return next(family for family in families if family.computes(config))


def family_of(fields: Fields) -> Family:
    """The family that can `read` a whole config.json."""
    model_type, text = str(fields.need("model_type")), text_model(fields)
    is_k3 = (text.get("model_type"), text.get("hidden_act")) == (
        KimiK3.model_type,
        KimiK3.activation,
    )
    if is_k3 or model_type == "kimi_k3":
        return KimiK3()
    if model_type not in _READ:
        fields.refuse("model_type", f"kimijax reads only {', '.join(sorted([*_READ, 'kimi_k3']))}")
    return _READ[model_type]
