"""Our own PyTorch class, for every model that no class of transformers computes."""

from collections.abc import Sequence
from pathlib import Path

from kimijax.config.base import Component, Raw
from kimijax.config.ends import LinearHeadConfig
from kimijax.config.ffn import FeedForwardConfig, MixtureConfig
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families.base import Family, as_pattern, with_routing
from kimijax.export.hf.weight_map import Shape
from kimijax.models import ModelConfig

_FORMAT_VERSION = 2
_TRAINING_ONLY = {"bias_rate", "balance_loss", "bias_step", "bins", "quantize"}
_FILES = ("modeling", "attention", "delta", "feed_forward", "residual", "lax", "cache", "common")


class Kimijax(Family):
    model_type = "kimijax"
    architecture = "KimijaxForCausalLM"
    code = tuple(Path(__file__).parents[2] / "pytorch" / f"{name}_kimijax.py" for name in _FILES)

    def supports(self, config: ModelConfig) -> bool:
        return True

    def empty_tensors(self, config: ModelConfig) -> dict[str, Shape]:
        return {}

    def _write(self, config: ModelConfig) -> Raw:
        specs = config.layer_specs()
        mixers, mixer_order = _named([spec.mixer for spec in specs])
        feed_forwards, feed_forward_order = _named([spec.ffn for spec in specs])
        others = {name: getattr(config, name) for name in ("embedding", "norm", "residual", "head")}
        parts = {name: settings_of(part) for name, part in others.items() if not _is_plain(part)}
        is_own = "residual" in parts
        return {
            "format_version": _FORMAT_VERSION,
            "auto_map": {
                "AutoConfig": "modeling_kimijax.KimijaxConfig",
                "AutoModel": "modeling_kimijax.KimijaxModel",
                "AutoModelForCausalLM": "modeling_kimijax.KimijaxForCausalLM",
            },
            "mixers": mixers,
            "mixer_order": mixer_order,
            "feed_forwards": feed_forwards,
            "feed_forward_order": feed_forward_order,
            "attn_res_sublayers": None if is_own else getattr(config.residual, "block_size", None),
            "embedding_size": config.embedding.table_width(config.width),
            "parts": parts,
        }

    def _read(self, fields: Fields) -> Raw:
        if fields.size("format_version") > _FORMAT_VERSION:
            fields.refuse(
                "format_version", f"this kimijax reads up to {_FORMAT_VERSION}: upgrade it"
            )
        count = fields.size("num_hidden_layers")
        for name in ("mixer_order", "feed_forward_order"):
            if len(fields.need(name)) != count:
                fields.refuse(name, f"there are {count} layers")
        order, settings = fields.need("feed_forward_order"), fields.need("feed_forwards")
        settings = {
            name: with_routing(raw) if _is_mixture(raw) else raw for name, raw in settings.items()
        }
        leading = order.count(order[0])
        if len(set(order[:leading])) > 1 or len(set(order[leading:])) > 1:
            fields.refuse("feed_forward_order", "kimijax changes feed-forward at most once")
        raw = {**as_pattern(fields.need("mixer_order")), "mixers": fields.need("mixers")}
        raw["mlp"] = settings[order[0]]
        if leading < count:
            raw |= {"dense_layers": leading, "moe": settings[order[-1]]}
        if block_size := fields.need("attn_res_sublayers"):
            raw["residual"] = {"kind": "block_attnres", "block_size": block_size}
        return raw | fields.get("parts", default={})


def _is_plain(part: Component) -> bool:
    """Return whether the shipped code computes an embedding, a norm, a residual or a head."""
    return part.is_built_in and not (isinstance(part, LinearHeadConfig) and part.soft_cap)


def _is_mixture(raw: Raw) -> bool:
    """Return whether these are the settings of a built-in mixture."""
    kind = FeedForwardConfig.kinds.get(raw["kind"])
    return "top_k" in raw and getattr(kind, "__module__", None) == MixtureConfig.__module__


def settings_of(part: Component) -> Raw:
    """Return the settings that config.json holds of a part."""
    if not part.is_built_in:
        return part.to_raw()
    settings = part.model_dump(mode="json", exclude=_TRAINING_ONLY)
    return settings | ({"normalize": part.normalizes} if isinstance(part, MixtureConfig) else {})


def _named(parts: Sequence[Component]) -> tuple[dict[str, Raw], list[str]]:
    """Name each distinct part, as in kda or kda_2. Return their settings, and each layer's name."""
    names: dict[Component, str] = {}
    settings = {}
    for part in dict.fromkeys(parts):
        earlier = sum(other.kind == part.kind for other in names)
        name = names[part] = f"{part.kind}_{earlier + 1}" if earlier else part.kind
        settings[name] = settings_of(part)
    return settings, [names[part] for part in parts]
