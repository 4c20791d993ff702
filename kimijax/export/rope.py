"""Rotary settings in transformers' words, and back."""

import math

from kimijax.config.base import Raw
from kimijax.config.rope import Llama3RoPEConfig, RotaryConfig, YaRNConfig
from kimijax.export.fields import Fields


def write_rope(rope: RotaryConfig) -> Raw:
    """As `rope_theta` and `rope_scaling`: the releases' spelling, which old tools read too."""
    scaling: Raw | None = None
    if isinstance(rope, YaRNConfig):
        scaling = {
            "rope_type": "yarn",
            "factor": rope.factor,
            "original_max_position_embeddings": rope.original_length,
            "beta_fast": rope.beta_fast,
            "beta_slow": rope.beta_slow,
            "mscale": rope.mscale,
            "mscale_all_dim": rope.mscale_all_dim,
        }
        if not rope.mscale_all_dim:  # transformers would then ignore mscale
            scaling["attention_factor"] = rope.amplitude()
    elif isinstance(rope, Llama3RoPEConfig):
        scaling = {
            "rope_type": "llama3",
            "factor": rope.factor,
            "original_max_position_embeddings": rope.original_length,
            "low_freq_factor": rope.low_turns,
            "high_freq_factor": rope.high_turns,
        }
    return {"rope_theta": rope.theta, "rope_scaling": scaling}


def read_rope(fields: Fields) -> Raw:
    scaling = fields.section("rope_scaling", "rope_parameters")
    for place in (fields, scaling):
        if place.get("partial_rotary_factor", default=1) != 1:
            place.refuse("partial_rotary_factor", "kimijax rotates every channel")
    theta = scaling.get("rope_theta", default=fields.get("rope_theta", default=10_000.0))
    kind = scaling.get("rope_type", "type", default="default")
    if kind == "default":
        return {"kind": "rope", "theta": theta}
    if kind not in ("yarn", "llama3"):
        name = "rope_type" if "rope_type" in scaling.raw else "type"
        scaling.refuse(name, "kimijax computes only default, yarn and llama3")
    original = "original_max_position_embeddings"
    length = fields.get(original) or scaling.get(original) or fields.need("max_position_embeddings")
    rope = {
        "kind": kind,
        "theta": theta,
        "factor": scaling.need("factor"),
        "original_length": length,
    }
    if kind == "yarn":
        return rope | _read_yarn(scaling)
    return rope | {
        "low_turns": scaling.need("low_freq_factor"),
        "high_turns": scaling.need("high_freq_factor"),
    }


def _read_yarn(scaling: Fields) -> Raw:
    scaling.expect(truncate=True)
    all_dim = scaling.get("mscale_all_dim", default=0.0)
    per_strength = 0.1 * math.log(scaling.need("factor"))
    mscale = scaling.get("mscale") if all_dim else None
    amplitude = scaling.get("attention_factor")
    if amplitude is None and not mscale:
        amplitude = 1 + per_strength
    if amplitude is not None:  # find the mscale that gives this factor on cosine and sine
        excess = amplitude * (1 + per_strength * all_dim) - 1
        if excess < 0 or bool(excess) != bool(per_strength):
            scaling.refuse("attention_factor", "no positive mscale gives that magnitude")
        mscale = round(excess / per_strength, 12) if per_strength else 1.0
    return {
        "beta_fast": scaling.get("beta_fast") or 32.0,
        "beta_slow": scaling.get("beta_slow") or 1.0,
        "mscale": mscale,
        "mscale_all_dim": all_dim,
    }
