"""Kimi K3's text model, which transformers has no class for."""

from kimijax.config.base import Raw, merge
from kimijax.export.families.latent import KimiLinear
from kimijax.export.fields import Fields
from kimijax.models import ModelConfig


class KimiK3(KimiLinear):
    """Read only. It has Kimi Linear's model_type, and is told from it by its activation."""

    activation = "situ"

    def read(self, fields: Fields) -> ModelConfig:
        return super().read(text_model(fields))

    def _read(self, fields: Fields) -> Raw:
        linear = fields.section("linear_attn_config")
        for section, switch in (
            (linear, "use_full_rank_gate"),
            (fields, "mla_use_output_gate"),
            (fields, "latent_moe_use_norm"),
        ):
            if section.need(switch) is not True:
                section.refuse(switch, "kimijax reads only Kimi K3's value, true")
        fields.expect(moe_renormalize=True, norm_topk_prob=True)
        situ = {
            "gate_cap": fields.need("activation_situ_beta"),
            "up_cap": fields.need("activation_situ_linear_beta"),
        }
        latent = fields.size("routed_expert_hidden_size")
        changes = {
            "mixers.kda": {"kind": "kda_k3", "g_min": linear.need("gate_lower_bound")},
            "mixers.mla": {"kind": "gated_mla"},
            "mlp": {"kind": "situ_mlp", **situ},
            "moe": {"kind": "stable_latent_moe", "latent": latent, **situ},
        }
        raw = self._read_layers(fields)
        present = {*raw, *(f"mixers.{name}" for name in raw["mixers"])}
        raw = merge(raw, {path: change for path, change in changes.items() if path in present})
        sublayers = 2 * fields.size("attn_res_block_size")  # theirs counts decoder layers
        return raw | {"residual": {"kind": "block_attnres", "block_size": sublayers}}


def text_model(fields: Fields) -> Fields:
    """The language model's own fields, which K2.5 and K3 nest beside those of their towers."""
    if fields.get("model_type") not in ("kimi_k25", "kimi_k3"):
        return fields
    return fields.section("text_config")
