"""A language model's settings, and the list of layers that they expand to."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from kimijax.config.base import Component, Config, added, leaves, parts
from kimijax.config.ends import (
    CrossEntropyConfig,
    EmbeddingConfig,
    HeadConfig,
    LinearHeadConfig,
    LookupConfig,
    LossConfig,
)
from kimijax.config.ffn import FeedForwardConfig, MixtureConfig
from kimijax.config.mixers import MixerConfig
from kimijax.config.norm import NormConfig, RMSNormConfig
from kimijax.config.residual import PlainResidualConfig, ResidualConfig
from kimijax.config.vision import VisionConfig
from kimijax.errors import Limit, UserError, suggest

LAYERS = Limit("Layers in a model", 4096, "Check the number.")
SIZE = Limit("Any other size in a model, such as its width", 2**24, "Check the number.")


class LayerSpec(NamedTuple):
    mixer: MixerConfig
    ffn: FeedForwardConfig


class ModelConfig(Config):
    """A pre-norm decoder.

    Attributes:
        vocab_size: in a run, the tokenizer's by default.
        pattern: names of mixers, repeated over the layers.
        last_mixer: replaces the pattern's choice in the last layer.
        mixers: settings by name. A name is also the kind, unless `kind` is given.
        dense_layers: how many leading layers take `mlp`. The rest take `moe`, if there is one.
        norm: the one in front of each sublayer, and of the head.
        loss: of pre-training and SFT. It is a part of the model because it may have weights.
        vision: a tower that turns images and video into embeddings.
        mup_base_width: turns muP on. Initial scales and rates are as stated at this width, and
            follow the width from there.
        dtype: of computation, for mixed precision. "auto" is bfloat16, or float32 on a CPU.
        remat: activation checkpointing of each "layer", or of each "period" and its layers.
        scan: false unrolls the layers, which compiles more slowly. The weights are the same.
            The trainer settles an "auto" here and in `remat`. Elsewhere they mean true and "layer".
    """

    vocab_size: PositiveInt | None = None
    width: PositiveInt
    layers: Annotated[PositiveInt, AfterValidator(LAYERS.within)]
    pattern: tuple[str, ...] = Field(("kda", "kda", "kda", "mla"), min_length=1)
    last_mixer: str | None = None
    mixers: dict[str, SerializeAsAny[MixerConfig]] = Field(default_factory=dict)
    dense_layers: NonNegativeInt = 1
    mlp: SerializeAsAny[FeedForwardConfig]
    moe: SerializeAsAny[FeedForwardConfig] | None = None
    residual: SerializeAsAny[ResidualConfig] = PlainResidualConfig()
    embedding: SerializeAsAny[EmbeddingConfig] = added(LookupConfig())
    norm: SerializeAsAny[NormConfig] = added(RMSNormConfig())
    head: SerializeAsAny[HeadConfig] = added(LinearHeadConfig())
    loss: SerializeAsAny[LossConfig] = added(CrossEntropyConfig())
    vision: VisionConfig | None = added(None)
    tie_embeddings: bool = False
    norm_eps: PositiveFloat = 1e-5
    init_std: PositiveFloat = 0.02
    mup_base_width: int | None = added(None, gt=0, strict=True)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: Literal["auto", "none", "layer", "period"] = "auto"
    scan: Literal["auto"] | bool = "auto"

    @model_validator(mode="before")
    @classmethod
    def _default_kinds(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping) or not isinstance(raw.get("mixers", {}), Mapping):
            return raw
        pattern = raw.get("pattern", cls.model_fields["pattern"].default)
        used = [*pattern, raw.get("last_mixer")] if isinstance(pattern, list | tuple) else []
        mixers = {name: {} for name in MixerConfig.kinds if name in used} | raw.get("mixers", {})
        return {**raw, **_with_kinds(raw, ("mlp", "moe")), "mixers": _with_kinds(mixers, mixers)}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in filter(None, (*self.pattern, self.last_mixer)):
            if name not in self.mixers:
                advice = suggest(name, {*self.mixers, *MixerConfig.kinds})
                raise ValueError(f"the pattern names {name!r}, which is no known mixer. {advice}")
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for part in (self.mlp, self.moe):
            if isinstance(part, MixtureConfig):
                part.check_groups(self.width)
        return self

    @model_validator(mode="after")
    def _check_tying(self) -> Self:
        if self.tie_embeddings and (rows := self.embedding.table_width(self.width)) != self.width:
            raise ValueError(
                f"the embedding's rows are {rows} wide, so a head cannot share them. "
                "Set tie_embeddings to false."
            )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for key, size in leaves(self.to_raw()):
            if isinstance(size, int) and size > SIZE.most:
                raise ValueError(str(SIZE.refusal(f"{key} is {size:,}")))
        return self

    @property
    def uses_mup(self) -> bool:
        return self.mup_base_width is not None

    def lone_routers(self) -> list[str]:
        """Name the mixtures with a `top_k` of 1 that leave `normalize` open."""
        found = {"mlp": self.mlp, "moe": self.moe}.items()
        mixtures = ((name, part) for name, part in found if isinstance(part, MixtureConfig))
        return [name for name, part in mixtures if part.top_k == 1 and part.normalize is None]

    def layer_specs(self) -> list[LayerSpec]:
        names = [self.pattern[index % len(self.pattern)] for index in range(self.layers)]
        names[-1] = self.last_mixer or names[-1]
        later_ffn = self.moe or self.mlp
        return [
            LayerSpec(self.mixers[name], self.mlp if index < self.dense_layers else later_ffn)
            for index, name in enumerate(names)
        ]

    def plugin_parts(self) -> list[Component]:
        """List the distinct parts in use that are not built in, at any depth."""
        used: list[Any] = [self.embedding, self.norm, self.residual, self.head, self.loss]
        used += dict.fromkeys(self.layer_specs())
        found = (part for part in parts(used) if isinstance(part, Component))
        return list(dict.fromkeys(part for part in found if not part.is_built_in))

    def plugin_layers(self) -> list[Component]:
        """List those of `plugin_parts` that the logits depend on, as they do not on the loss."""
        return self.model_copy(update={"loss": CrossEntropyConfig()}).plugin_parts()

    @property
    def vocabulary(self) -> int:
        if self.vocab_size is None:
            raise UserError("model.vocab_size is not set. Outside a run, give it explicitly.")
        return self.vocab_size

    def flops_per_token(self, seq_len: int) -> float:
        """Count training as three forward passes, without embedding lookup or recomputation."""
        sublayers = [part for layer in self.layer_specs() for part in layer]
        forward = sum(part.flops_per_token(self.width, seq_len) for part in sublayers)
        forward += self.residual.flops_per_token(self.width, len(sublayers))
        forward += self.head.flops_per_token(self.width, self.vocabulary)
        forward += self.loss.flops_per_token(self.width, self.vocabulary, seq_len)
        forward += self.embedding.flops_per_token(self.width, seq_len)
        forward += (len(sublayers) + 1) * self.norm.flops_per_token(self.width, seq_len)
        return 3 * forward

    def resized(self, width: int, layers: int | None = None) -> Self:
        """Scale the width. Heads, ranks and hidden widths follow it, and head sizes stay."""
        changes = {"width": width, "layers": layers or self.layers}
        mixers = {f"mixers.{name}": mixer for name, mixer in self.mixers.items()}
        names = "mlp", "moe", "embedding", "norm", "head", "loss"
        for path, part in ({name: getattr(self, name) for name in names} | mixers).items():
            for field in part.grows_with_width if part else ():
                if size := getattr(part, field):
                    changes[f"{path}.{field}"] = max(round(size * width / self.width), 1)
        return self.override(changes)


def _with_kinds(sections: Mapping[str, Any], names: Any) -> dict[str, Any]:
    """The named sections, each taking its name as its kind unless it has one."""
    chosen = {name: sections[name] for name in names if name in sections}
    return {
        name: {"kind": name, **section} if isinstance(section, Mapping) else section
        for name, section in chosen.items()
    }
