"""Models with a vision tower: Kimi K2.5's class where it fits, and otherwise ours."""

import dataclasses

from kimijax.config.base import Raw, validate
from kimijax.config.vision import MERGE, VisionConfig
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families.kimijax import Kimijax
from kimijax.export.hf.families.latent import DeepseekV3
from kimijax.export.hf.weight_map import Shape, Tensor
from kimijax.models import ModelConfig
from kimijax.models.vision import NORM_EPS

# transformers' names, then Moonshot's.
_SIZES = {
    "patch_size": ("patch_size",),
    "width": ("hidden_size", "vt_hidden_size"),
    "layers": ("num_hidden_layers", "vt_num_hidden_layers"),
    "heads": ("num_attention_heads", "vt_num_attention_heads"),
    "hidden": ("intermediate_size", "vt_intermediate_size"),
    "table_size": ("pos_emb_height", "init_pos_emb_height"),
    "frames": ("pos_emb_time", "init_pos_emb_time"),
}
_FIXED = {"hidden_act": "gelu_pytorch_tanh", "merge_kernel_size": [MERGE, MERGE]}
_PREFIX = "language_model."


def _write_tower(tower: VisionConfig) -> Raw:
    return {
        **{theirs: getattr(tower, ours) for ours, (theirs, *_) in _SIZES.items()},
        **_FIXED,
        "pos_emb_width": tower.table_size,
        "rope_parameters": {"rope_type": "axial", "rope_theta": tower.theta},
    }


def _with_tower(text: ModelConfig, whole: Fields, **changes: object) -> ModelConfig:
    fields, published = whole.section("vision_config"), VisionConfig()
    tower: Raw = {
        ours: fields.size(*theirs, default=getattr(published, ours))
        for ours, theirs in _SIZES.items()
    }
    whole.expect(projection_layer_norm_eps=NORM_EPS)
    fields.expect(
        **_FIXED,
        pos_emb_width=tower["table_size"],
        init_pos_emb_width=tower["table_size"],
        merge_type="sd2_tpool",
        mm_projector_type="patchmerger",
        pos_emb_type="divided_fixed",
        projector_hidden_act="gelu",
        projector_ln_eps=NORM_EPS,
        video_attn_type="spatial_temporal",
    )
    tower["theta"] = fields.section("rope_parameters").get("rope_theta", default=published.theta)
    tower["time_embedding"] = fields.get("time_embedding", default=True)
    return validate(ModelConfig, text.to_raw() | {"vision": tower, **changes}, whole.source)


class KimiK25(DeepseekV3):
    model_type = "kimi_k25"
    architecture = "Kimi_K25ForConditionalGeneration"

    def supports(self, config: ModelConfig) -> bool:
        return bool(config.vision and config.vision.time_embedding) and super().supports(config)

    def write(self, config: ModelConfig) -> Raw:
        assert config.vision
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "text_config": DeepseekV3().write(config),
            "vision_config": _write_tower(config.vision),
            "projection_hidden_size": config.vision.width,
            "projection_layer_norm_eps": NORM_EPS,
            "tie_word_embeddings": config.tie_embeddings,
        }

    def read(self, fields: Fields) -> ModelConfig:
        text = fields.section("text_config")
        if text.get("model_type", default="kimi_k2") not in ("kimi_k2", DeepseekV3.model_type):
            text.refuse("model_type", "kimijax reads only deepseek_v3 or kimi_k2 there")
        tied = fields.get("tie_word_embeddings", default=True)
        return _with_tower(super().read(text), fields, tie_embeddings=tied)

    def tensors(self, config: ModelConfig) -> list[Tensor]:
        return [
            tensor if tensor.is_vision else dataclasses.replace(tensor, name=_PREFIX + tensor.name)
            for tensor in super().tensors(config)
        ]

    def empty_tensors(self, config: ModelConfig) -> dict[str, Shape]:
        return {_PREFIX + name: shape for name, shape in super().empty_tensors(config).items()}


class KimijaxVision(Kimijax):
    model_type = "kimijax_vision"
    architecture = "KimijaxForConditionalGeneration"
    code = (Kimijax.code[0].with_name("vision_kimijax.py"), *Kimijax.code)

    def _write(self, config: ModelConfig) -> Raw:
        assert config.vision
        loaders = "AutoModelForCausalLM", "AutoModelForImageTextToText"
        classes = dict.fromkeys(loaders, f"vision_kimijax.{self.architecture}")
        timed = {"time_embedding": config.vision.time_embedding}
        return super()._write(config) | {
            "auto_map": {"AutoConfig": "vision_kimijax.KimijaxVisionConfig", **classes},
            "vision_config": _write_tower(config.vision) | timed,
        }

    def read(self, fields: Fields) -> ModelConfig:
        return _with_tower(super().read(fields), fields)
