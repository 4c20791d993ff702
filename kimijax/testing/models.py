"""A small model around one part."""

from typing import Any

from kimijax import layers
from kimijax.config.base import Component
from kimijax.config.model import ModelConfig
from kimijax.config.rope import RotaryConfig
from kimijax.errors import UserError

_SETTINGS: dict[type[Component], str] = {
    layers.FeedForwardConfig: "mlp",
    layers.ResidualConfig: "residual",
    layers.EmbeddingConfig: "embedding",
    layers.NormConfig: "norm",
    layers.HeadConfig: "head",
    layers.LossConfig: "loss",
}


def small_model(config: Component, width: int = 32) -> ModelConfig:
    """Return a plain transformer in float32, with this part in its place.

    Of its three layers, the first can share values and the other two still make a scan.
    """
    mixer: layers.MixerConfig = layers.GQAConfig(heads=2, head_dim=8)
    parts: dict[str, Any] = {"mlp": layers.MLPConfig(hidden=width)}
    if isinstance(config, layers.MixerConfig):
        mixer = config
    elif isinstance(config, RotaryConfig):
        mixer = mixer.model_copy(update={"rope": config})
    elif own := {name: config for family, name in _SETTINGS.items() if isinstance(config, family)}:
        parts |= own
    else:
        raise UserError(
            f"{type(config).__name__} is no part of a model. Pass the config of a mixer, "
            "feed-forward, residual connection, embedding, norm, head, loss or rotary embedding."
        )
    parts |= {"pattern": (mixer.kind,), "mixers": {mixer.kind: mixer}}
    return ModelConfig(
        vocab_size=256, width=width, layers=3, init_std=width**-0.5, dtype="float32", **parts
    )
