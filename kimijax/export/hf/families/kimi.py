"""Kimi Linear's class, and Kimi K3's text model, for which transformers has no class."""

from kimijax.config.base import Raw, merge
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families.base import (
    as_pattern,
    is_ordinary,
    mixers_of,
)
from kimijax.export.hf.families.deepseek import LatentFamily
from kimijax.export.hf.weight_map import MoENames, formats_of
from kimijax.layers import KDAConfig, MLAConfig
from kimijax.models import ModelConfig

_KDA_FIELDS = {
    "heads": ("num_heads", "linear_num_heads"),
    "head_dim": ("head_dim", "linear_head_dim"),
    "conv_size": ("short_conv_kernel_size", "linear_conv_kernel_dim"),
}


class KimiLinear(LatentFamily):
    model_type = "kimi_linear"
    architecture = "KimiLinearForCausalLM"
    moe_names = MoENames("block_sparse_moe", ("w1", "w3", "w2"))
    default_eps = 1e-5
    dialect = 1

    def supports(self, config: ModelConfig) -> bool:
        # The class ignores RoPE and tied embeddings, and raises if no layer is MLA.
        mlas = mixers_of(config, MLAConfig)
        if not mlas or config.tie_embeddings or any(mla.rope for mla in mlas):
            return False
        # Its loader loses KDA's convolutions from a folder that uses compressed-tensors.
        if formats_of(config) and mixers_of(config, KDAConfig):
            return False
        return is_ordinary(config, KDAConfig, MLAConfig) and self._has_feed_forwards(config)

    def serving_caveats(self, config: ModelConfig) -> list[str]:
        if any(mla.q_rank for mla in mixers_of(config, MLAConfig)):
            return ["vLLM refuses it: its `kimi_linear` takes no `q_lora_rank`."]
        return super().serving_caveats(config)

    def _write(self, config: ModelConfig) -> Raw:
        [kda] = mixers_of(config, KDAConfig) or [KDAConfig()]
        numbered = list(enumerate(config.layer_specs(), 1))
        return {
            **self._write_layers(config),
            "moe_router_activation_func": "sigmoid",
            "use_grouped_topk": True,
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [number for number, spec in numbered if spec.mixer == kda],
                "full_attn_layers": [number for number, spec in numbered if spec.mixer != kda],
                **{theirs: getattr(kda, ours) for ours, (theirs, _) in _KDA_FIELDS.items()},
            },
        }

    def _read(self, fields: Fields) -> Raw:
        # Kimi K3's additions are read all together, or not at all.
        fields.section("linear_attn_config").expect(gate_lower_bound=None, use_full_rank_gate=False)
        fields.expect(
            attn_res_block_size=None, mla_use_output_gate=False, routed_expert_hidden_size=None
        )
        return self._read_layers(fields)

    def _read_layers(self, fields: Fields) -> Raw:
        fields.expect(mla_use_nope=True)
        linear, order = fields.section("linear_attn_config"), self._read_order(fields)
        mixers = {}
        if "kda" in order:
            sizes = _KDA_FIELDS.items()
            mixers["kda"] = {ours: linear.get(a) or fields.need(b) for ours, (a, b) in sizes}
        if "mla" in order:
            mixers["mla"] = self._read_mla(fields) | {"rope": None}
        feed_forwards = self._read_feed_forwards(fields, self._read_dense_layers(fields))
        return {**as_pattern(order), "mixers": mixers, **feed_forwards}

    def _read_order(self, fields: Fields) -> list[str]:
        count = fields.size("num_hidden_layers")
        if types := fields.get("layer_types"):
            kinds = {"linear_attention": "kda", "full_attention": "mla"}
            if len(types) != count or set(types) - kinds.keys():
                fields.refuse("layer_types", f"it must give one of {list(kinds)} for each layer")
            return [kinds[name] for name in types]
        linear = fields.section("linear_attn_config")
        kda, numbers = linear.need("kda_layers"), list(range(1, count + 1))
        if sorted([*kda, *linear.need("full_attn_layers")]) != numbers:
            linear.refuse(
                "kda_layers", f"with full_attn_layers it must list 1 to {count} once each"
            )
        return ["kda" if number in kda else "mla" for number in numbers]

    def _read_dense_layers(self, fields: Fields) -> int:
        types = fields.get("mlp_layer_types")
        if types is None:
            return fields.get("first_k_dense_replace", default=1)
        if types != sorted(types):
            fields.refuse("mlp_layer_types", "kimijax puts all dense layers first")
        return types.count("dense")


class KimiK3(KimiLinear):
    """Kimi K3 is only read. It has Kimi Linear's model_type, and another activation."""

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
    """Return the language model's fields, which K2.5 and K3 nest beside those of their towers."""
    if fields.get("model_type") not in ("kimi_k25", "kimi_k3"):
        return fields
    return fields.section("text_config")
