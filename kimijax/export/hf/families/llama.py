"""Dense models with grouped-query attention."""

from kimijax.config.base import Raw
from kimijax.export.hf.config import Fields, read_rope, write_rope
from kimijax.export.hf.families.base import Family, is_ordinary, parts_of
from kimijax.layers import GQAConfig, MLPConfig, MoEConfig
from kimijax.models import ModelConfig


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def supports(self, config: ModelConfig) -> bool:
        if not is_ordinary(config, GQAConfig) or parts_of(config, MoEConfig):
            return False
        [gqa] = parts_of(config, GQAConfig)
        is_accepted = config.width % gqa.heads == 0 and config.init_std <= 1  # by LlamaConfig
        return is_accepted and gqa.rope is not None and len(parts_of(config, MLPConfig)) == 1

    def _write(self, config: ModelConfig) -> Raw:
        [gqa], [mlp] = parts_of(config, GQAConfig), parts_of(config, MLPConfig)
        assert gqa.rope
        return {
            "hidden_act": "silu",
            "intermediate_size": mlp.hidden,
            "num_attention_heads": gqa.heads,
            "num_key_value_heads": gqa.kv_heads,
            "head_dim": gqa.head_dim,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "mlp_bias": False,
            "pretraining_tp": 1,
            **write_rope(gqa.rope),
        }

    def _read(self, fields: Fields) -> Raw:
        heads = fields.size("num_attention_heads")
        kv_heads = fields.size("num_key_value_heads", default=heads)
        if heads % kv_heads:
            fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
        gqa = {
            "heads": heads,
            "group_size": heads // kv_heads,
            "head_dim": fields.size("head_dim", default=fields.size("hidden_size") // heads),
            "rope": read_rope(fields),
        }
        mlp = {"hidden": fields.size("intermediate_size")}
        return {"pattern": ["gqa"], "mixers": {"gqa": gqa}, "mlp": mlp}


class Mistral(Llama):
    """Mistral is only read. Without its sliding window, it is Llama."""

    model_type = "mistral"

    def _read(self, fields: Fields) -> Raw:
        for name in ("sliding_window", "num_key_value_heads"):  # their defaults are not Llama's
            fields.need(name)
        return super()._read(fields)
