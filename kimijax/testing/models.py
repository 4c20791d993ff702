"""The check of a whole model, and a small model around one part."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from kimijax import layers, params
from kimijax.config.base import Component
from kimijax.config.model import ModelConfig
from kimijax.config.rope import RotaryConfig
from kimijax.decode.kv_cache import Decoder
from kimijax.errors import UserError
from kimijax.layers import Activations, Cache, Context, Mixer, Stats
from kimijax.models import LanguageModel
from kimijax.testing.assertions import assert_close, error_context, warn
from kimijax.testing.decoding import check_decoding
from kimijax.testing.losses import check_training_loss
from kimijax.testing.sequences import check_sequences
from kimijax.testing.subject import VOCABULARY, Inputs, forward, run, splittable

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
        vocab_size=VOCABULARY, width=width, layers=3, init_std=width**-0.5, dtype="float32", **parts
    )


def check_model(config: ModelConfig, length: int = 37) -> None:
    """A small model must keep a mixer's promises as a whole, and its loss those of a loss.

    This checks kinds that work only together, such as one that reads what another shares. The
    model gets a small vocabulary, and weights that are large enough for any fault to show.
    """
    if not isinstance(config, ModelConfig):
        raise UserError("check_model takes a ModelConfig, such as a run config's `model`.")
    changes = {"vocab_size": VOCABULARY, "init_std": config.width**-0.5, "dtype": "float32"}
    config = config.model_copy(update=changes)
    name, inputs = "The model", Inputs.random(1, splittable(length))
    check_scan(name, config, inputs)
    check_sequences(name, whole := _Whole(config), inputs)
    if not config.loss.is_built_in:
        check_training_loss(whole.model, _in_dtype(whole.model, "bfloat16"), length)
    mixers = (part for part in whole.model.parts().values() if isinstance(part, Mixer))
    if unable := [type(m).__name__ for m in mixers if type(m).init_cache is Mixer.init_cache]:
        warn(f"{name} can train but not decode, since {unable[0]} has no init_cache.")
    else:
        check_decoding(whole, 1, length, name)


def check_scan(name: str, config: ModelConfig, inputs: Inputs) -> None:
    def results(**settings: Any) -> Any:
        return run(forward, _Whole(config.model_copy(update=settings)), inputs.packed())

    fix = (
        "Layers of one kind may be traced once for all. Tell them apart by context.depth, pass "
        "arrays in context.shared, and give a stat one shape in all of them."
    )
    with error_context(f"{name} fails in a stack of layers"):
        unrolled = results(scan=False, remat="none")
    with error_context(f"{name} fails in a scan", fix):
        scanned = results(scan=True, remat="layer")
    assert_close(scanned, unrolled, f"{name} changes inside a scan", fix)


def _in_dtype(model: LanguageModel, dtype: DTypeLike) -> LanguageModel:
    config = model.config.model_copy(update={"dtype": jnp.dtype(dtype).name})
    return params.replaced(model, config=config)


class _Whole(Mixer):
    """Gives a model's logits for the context's tokens. `x` decides only the dtype."""

    def __init__(self, config: ModelConfig) -> None:
        self.model = LanguageModel(config)

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        if cache is None:
            output = _in_dtype(self.model, x.dtype)(context.tokens, context.segment_ids)
        else:
            output, cache = Decoder(_in_dtype(self.model, x.dtype))(None, context, cache)
        return output.logits, cache, output.stats

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        return Decoder(_in_dtype(self.model, dtype)).init_cache(rows, length)
