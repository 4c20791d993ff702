"""DeepSeek-V3's class, for Moonlight and Kimi K2: latent attention and a mixture of experts."""

from typing import ClassVar

from kimijax.config.base import Raw
from kimijax.export.hf.config import Fields, read_rope, write_rope
from kimijax.export.hf.families.base import (
    Family,
    feed_forwards_of,
    is_ordinary,
    mixers_of,
    with_routing,
)
from kimijax.layers import MLAConfig, MLPConfig, MoEConfig
from kimijax.layers.mixers.mla import LATENT_EPS
from kimijax.models import ModelConfig

_MLA_FIELDS = {
    "heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "content_dim": "qk_nope_head_dim",
    "shared_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
}
# DeepSeek's names, then Kimi Linear's, then others that transformers accepts.
_MOE_FIELDS = {
    "experts": ("n_routed_experts", "num_experts", "num_local_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token"),
    "hidden": ("moe_intermediate_size", "moe_intermediate_size"),
    "shared": ("n_shared_experts", "num_shared_experts"),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group", "topk_group"),
    "scale": ("routed_scaling_factor", "routed_scaling_factor"),
}
_NORMALIZE = ("norm_topk_prob", "moe_renormalize")
# What transformers' class, and DeepSeek's own, take for a field that is absent.
_DEEPSEEK_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "rope_interleave": True,
}
_UNUSED_MOE = MoEConfig(experts=2, top_k=1, hidden=8, normalize=True)


class LatentFamily(Family):
    """The base of classes with MLA and DeepSeek's MoE. Absent kinds of layer get dummy sizes."""

    dialect: ClassVar[int]
    """This is the index of the names in `_MOE_FIELDS` that the class writes."""

    def serving_caveats(self, config: ModelConfig) -> list[str]:
        if config.norm_eps == LATENT_EPS:
            return []
        return [
            f"vLLM gives the latent norms an epsilon of {config.norm_eps:g} where transformers and "
            f"kimijax use {LATENT_EPS:g}, so its logits differ slightly."
        ]

    def _has_feed_forwards(self, config: ModelConfig) -> bool:
        """Return whether dense layers of one size are followed by mixtures of one size."""
        dense, sparse = feed_forwards_of(config, MLPConfig), feed_forwards_of(config, MoEConfig)
        order = [isinstance(spec.ffn, MoEConfig) for spec in config.layer_specs()]
        # The router always looks for its two best experts.
        can_route = all(moe.experts >= 2 for moe in sparse)
        return len(dense) <= 1 and len(sparse) <= 1 and order == sorted(order) and can_route

    def _write_layers(self, config: ModelConfig) -> Raw:
        [mla] = mixers_of(config, MLAConfig)
        [mlp] = feed_forwards_of(config, MLPConfig) or [MLPConfig(hidden=config.width)]
        [moe] = feed_forwards_of(config, MoEConfig) or [_UNUSED_MOE]
        # transformers' default, grouped matmuls, raises unless rows are multiples of 16 bytes.
        is_aligned = config.width % 8 == 0 and moe.hidden % 8 == 0
        return {
            **({} if is_aligned else {"experts_implementation": "eager"}),
            "hidden_act": "silu",
            **{theirs: getattr(mla, ours) for ours, theirs in _MLA_FIELDS.items()},
            "num_key_value_heads": mla.heads,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "intermediate_size": mlp.hidden,
            "first_k_dense_replace": sum(spec.ffn == mlp for spec in config.layer_specs()),
            **{theirs[self.dialect]: getattr(moe, ours) for ours, theirs in _MOE_FIELDS.items()},
            _NORMALIZE[self.dialect]: moe.normalizes,
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
            "pretraining_tp": 1,
        }

    def _read_mla(self, fields: Fields) -> Raw:
        heads = fields.size("num_attention_heads")
        if fields.get("num_key_value_heads", default=heads) != heads:
            fields.refuse(
                "num_key_value_heads", f"latent attention has one for each of its {heads}"
            )
        return {ours: fields.need(theirs) for ours, theirs in _MLA_FIELDS.items()}

    def _read_feed_forwards(self, fields: Fields, dense_layers: int) -> Raw:
        mlp = {"hidden": fields.size("intermediate_size")}
        if dense_layers >= fields.size("num_hidden_layers"):
            return {"mlp": mlp}
        fields.expect(
            moe_layer_freq=1,
            scoring_func="sigmoid",
            moe_router_activation_func="sigmoid",
            topk_method="noaux_tc",
        )
        moe = {ours: fields.need(*theirs) for ours, theirs in _MOE_FIELDS.items()}
        moe["normalize"] = all(fields.raw.get(name, True) for name in _NORMALIZE)
        return {
            "mlp": mlp,
            "dense_layers": dense_layers,
            "moe": with_routing(moe | {"shared": moe["shared"] or 0}),
        }


class DeepseekV3(LatentFamily):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    dialect = 0

    def supports(self, config: ModelConfig) -> bool:
        rotates = all(mla.rope for mla in mixers_of(config, MLAConfig))
        return is_ordinary(config, MLAConfig) and rotates and self._has_feed_forwards(config)

    def _write(self, config: ModelConfig) -> Raw:
        [mla] = mixers_of(config, MLAConfig)
        assert mla.rope
        return {
            **self._write_layers(config),
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "rope_interleave": mla.interleaved,
            **write_rope(mla.rope),
        }

    def _read(self, fields: Fields) -> Raw:
        fields = fields.with_defaults(_DEEPSEEK_DEFAULTS)
        rotation = {"rope": read_rope(fields), "interleaved": bool(fields.get("rope_interleave"))}
        mla = self._read_mla(fields) | rotation
        feed_forwards = self._read_feed_forwards(fields, fields.need("first_k_dense_replace"))
        return {"pattern": ["mla"], "mixers": {"mla": mla}, **feed_forwards}
