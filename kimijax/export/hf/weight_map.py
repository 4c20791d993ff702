"""The name and layout of every weight in the released PyTorch models."""

import dataclasses
import keyword
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from kimijax import params
from kimijax.config.ends import CrossEntropyConfig
from kimijax.config.ffn import FormatName, MixtureConfig
from kimijax.config.mixers import KDAConfig, MLAConfig
from kimijax.errors import UserError
from kimijax.models import LanguageModel, ModelConfig
from kimijax.models.stack import places

Precision = Literal["float32", "bfloat16"]
Shape = tuple[int, ...]

BLOCK_ELEMENTS = 2**24
"""A conversion holds at most this many elements of a tensor at once."""

_SWIGLU = {"gate": "gate_proj.weight", "up": "up_proj.weight", "down": "down_proj.weight"}
_PROJECTIONS = {name: f"{name[0]}_proj.weight" for name in ("q", "k", "v", "out")}
_QK_NORM = {"q_head_norm": "q_norm.weight", "k_head_norm": "k_norm.weight"}
# A variant has only some of the weights that its table names.
_MLA = {
    **_QK_NORM,
    "q_down": "q_a_proj.weight",
    "q_norm": "q_a_layernorm.weight",
    "q": "q_proj.weight",
    "kv_down": "kv_a_proj_with_mqa.weight",
    "kv_norm": "kv_a_layernorm.weight",
    "kv_up": "kv_b_proj.weight",
    "gate": "g_proj.weight",
    "out": "o_proj.weight",
}
_KDA = {
    **_PROJECTIONS,
    **{f"{name}_conv": f"{name}_conv1d.weight" for name in "qkv"},
    "decay": "f_proj.weight",
    "decay_down": "f_a_proj.weight",
    "decay_up": "f_b_proj.weight",
    "a_log": "A_log",
    "dt_bias": "dt_bias",
    "beta": "b_proj.weight",
    "gate": "g_proj.weight",
    "gate_down": "g_a_proj.weight",
    "gate_up": "g_b_proj.weight",
    "out_norm": "o_norm.weight",
}
_MOE = {
    "router": "gate.weight",
    "bias": "gate.e_score_correction_bias",
    "experts.latent_down": "routed_expert_down_proj.weight",
    "experts.latent_norm": "routed_expert_norm.weight",
    "experts.latent_up": "routed_expert_up_proj.weight",
    **{f"shared.{ours}": f"shared_experts.{theirs}" for ours, theirs in _SWIGLU.items()},
}
_BLOCK = {
    "attention_norm": "norm0",
    "qkv": "wqkv",
    "out": "wo",
    "mlp_norm": "norm1",
    "up": "mlp.fc0",
    "down": "mlp.fc1",
}
_AROUND_BLOCKS = {
    "vision.patches": "vision_tower.patch_embed.proj",
    "vision.final_norm": "vision_tower.encoder.final_layernorm",
    "projector.norm": "mm_projector.pre_norm",
    "projector.up": "mm_projector.proj.0",
    "projector.down": "mm_projector.proj.2",
}
# Axes of size 1 that PyTorch's layouts add, by the end of a name.
_EXTRA_AXES = {"conv1d.weight": (1,), "A_log": (0, 1, 3), "res_proj.weight": (0,)}
# Small differences in these matter, and bfloat16 would round them away.
_ALWAYS_FLOAT32 = ("e_score_correction_bias", "A_log", "dt_bias")
# What a translated module has besides its weights.
_ATTRIBUTES = """apply bfloat16 buffers children compile cpu cuda decode double eval float forward
half init_cache initial ipu modules mtia norm_eps parameters read settings start state_dict to train
training type weight write xpu zero_grad"""
_PLAIN_LOSS = CrossEntropyConfig()

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
VISION = ("vision_tower.", "mm_projector.")
"""The names of the vision tower's and the projector's tensors begin with these."""


class MoENames(NamedTuple):
    """A family's names for a mixture of experts, and for an expert's gate, up and down matrices."""

    moe: str = "mlp"
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A PyTorch tensor is `weights[path][index]` in kimijax, perhaps transposed.

    `plain_shape` is in PyTorch's order, without the axes of size 1 that `shape` may add.
    `format` is set on a routed expert's matrix that the model quantizes before using it.
    One that `is_delicate` stays in float32, and one that `is_scalar` is stored with the shape [1].
    """

    name: str
    path: str
    index: tuple[int, ...]
    plain_shape: Shape
    transposed: bool
    format: FormatName | None = None
    is_of_plugin: bool = False
    is_delicate: bool = False
    is_scalar: bool = False

    @property
    def shape(self) -> Shape:
        if self.is_of_plugin:
            return self.plain_shape
        shape = list(self.plain_shape)
        if self.name.endswith("patch_embed.proj.weight"):  # a convolution there
            side = math.isqrt(shape[1] // 3)
            return shape[0], 3, side, side
        for ending, axes in _EXTRA_AXES.items():
            for axis in axes if self.name.endswith(ending) else ():
                shape.insert(axis, 1)
        return tuple(shape)

    @property
    def is_vision(self) -> bool:
        return self.name.startswith(VISION)

    def dtype(self, precision: Precision) -> np.dtype:
        """Return the unpacked dtype. An INT4 level times a bfloat16 scale can take 11 bits."""
        is_exact = self.is_delicate or self.name.endswith(_ALWAYS_FLOAT32) or self.format == "int4"
        return jnp.dtype("float32" if is_exact else precision)

    def row_blocks(self) -> list[slice]:
        """Divide the rows into nearly equal blocks of about `BLOCK_ELEMENTS` at most."""
        rows = self.plain_shape[0]
        count = math.ceil(math.prod(self.plain_shape) / BLOCK_ELEMENTS)
        size = math.ceil(rows / count)
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def region(self, rows: slice) -> tuple[int | slice | None, ...]:
        """Return the index of some rows in `weights[path]`."""
        if self.is_scalar:
            return (*self.index, None)
        return (*self.index, slice(None), rows) if self.transposed else (*self.index, rows)

    def oriented(self, values: np.ndarray) -> np.ndarray:
        """Convert a block of rows from either layout to the other."""
        return values.T if self.transposed else values


def without_loss(config: ModelConfig) -> ModelConfig:
    """A plugin's loss serves only in training, so an export leaves it out with its weights."""
    return config if config.loss.is_built_in else config.model_copy(update={"loss": _PLAIN_LOSS})


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {path: spec.shape for path, spec in params.arrays(LanguageModel(config)).items()}


def formats_of(config: ModelConfig) -> dict[str, FormatName]:
    """Return the format of each quantized weight, by its path."""
    return {
        f"{place.path}.ffn.experts.{matrix}": spec.ffn.quantize
        for spec, place in zip(config.layer_specs(), places(config), strict=True)
        if isinstance(spec.ffn, MixtureConfig) and spec.ffn.quantize
        for matrix in _SWIGLU
    }


def tensors_of(config: ModelConfig, moe_names: MoENames) -> list[Tensor]:
    """List every tensor of a model, layer by layer."""
    variables = params.variables(LanguageModel(config := without_loss(config)))
    formats, tensors = formats_of(config), list[Tensor]()
    for entry in _names(config, moe_names):
        if isinstance(entry, _Plugin):
            tensors += _of_plugin(entry, variables)
        elif entry[1] in variables:
            name, path, index = entry
            shape = variables[path].get_value().shape[len(index) :]
            transposed = len(shape) == 2 and name != EMBEDDING
            plain_shape = shape[:: -1 if transposed else 1]
            tensors.append(Tensor(name, path, index, plain_shape, transposed, formats.get(path)))
    if unmapped := variables.keys() - {tensor.path for tensor in tensors}:
        raise UserError(
            f"The weight {min(unmapped)} has no PyTorch name, so it cannot be converted."
        )
    if any(tensor.is_of_plugin and tensor.path in formats for tensor in tensors):
        raise UserError("The experts of a plugin cannot be exported in four bits. Unset quantize.")
    return tensors


class _Plugin(NamedTuple):
    """A module that has no released names: its name in PyTorch, and where it is in JAX."""

    name: str
    path: str
    place: tuple[int, ...] = ()


def _of_plugin(module: _Plugin, variables: Mapping[str, Any]) -> Iterator[Tensor]:
    """A weight keeps its own name as far as PyTorch allows, and a matrix becomes a linear layer."""
    taken = {*_ATTRIBUTES.split(), *keyword.kwlist}
    for path, variable in variables.items():
        if path.startswith(f"{module.path}."):
            name = re.sub(r"\W|^(?=\d)", "_", path.removeprefix(f"{module.path}."))
            while name in taken:
                name += "_"
            taken.add(name)
            shape = variable.get_value().shape[len(module.place) :]
            kind = variable.role.kind if isinstance(variable, nnx.Param) else None
            is_linear = kind in ("matrix", "head") and len(shape) == 2
            yield Tensor(
                f"{module.name}.{name}{'.weight' * is_linear}",
                path,
                module.place,
                shape[::-1] if is_linear else shape or (1,),
                is_linear,
                is_of_plugin=True,
                is_delicate=kind in ("other", None),
                is_scalar=not shape,
            )


def _mixer_names(mixer: object) -> dict[str, str]:
    if isinstance(mixer, MLAConfig):
        return _MLA | ({"q": "q_b_proj.weight"} if mixer.q_rank else {})
    return _KDA if isinstance(mixer, KDAConfig) else _PROJECTIONS | _QK_NORM


_Entry = tuple[str, str, tuple[int, ...]] | _Plugin


def _names(config: ModelConfig, moe_names: MoENames) -> Iterator[_Entry]:
    """Yield the name, path and index of each tensor that such a model may have."""

    def before(sublayer: int, reader: str, name: str, gain: str, *index: int) -> Iterator[_Entry]:
        if config.residual.is_built_in:
            yield f"{reader}_res_proj.weight", "residual.query", (sublayer,)
            yield f"{reader}_res_norm.weight", "residual.key_norm", (sublayer,)
        yield f"{name}.weight", gain, index
        yield _Plugin(name, f"{gain}_layer", index)

    yield EMBEDDING, "embedding", ()
    yield _Plugin("model.embedding", "embedding_layer")
    if not config.residual.is_built_in:
        yield _Plugin("model.residual", "residual")
    for number, (spec, place) in enumerate(zip(config.layer_specs(), places(config), strict=True)):
        layer, path, index = f"model.layers.{number}", place.path, (place.repeat,)
        norm = f"{layer}.input_layernorm", f"{path}.mixer_norm"
        yield from before(2 * number, f"{layer}.self_attention", *norm, *index)
        if spec.mixer.is_built_in:
            for ours, theirs in _mixer_names(spec.mixer).items():
                yield f"{layer}.self_attn.{theirs}", f"{path}.mixer.{ours}", index
        else:
            yield _Plugin(f"{layer}.self_attn", f"{path}.mixer", index)
        norm = f"{layer}.post_attention_layernorm", f"{path}.ffn_norm"
        yield from before(2 * number + 1, f"{layer}.mlp", *norm, *index)
        if not spec.ffn.is_built_in:
            yield _Plugin(f"{layer}.mlp", f"{path}.ffn", index)
            continue
        experts = getattr(spec.ffn, "experts", 0)
        ffn = f"{layer}.{moe_names.moe if experts else 'mlp'}"
        for ours, theirs in (_MOE if experts else _SWIGLU).items():
            yield f"{ffn}.{theirs}", f"{path}.ffn.{ours}", index
        for expert in range(experts):
            for ours, theirs in zip(_SWIGLU, moe_names.expert, strict=True):
                name = f"{ffn}.experts.{expert}.{theirs}.weight"
                yield name, f"{path}.ffn.experts.{ours}", (*index, expert)
    yield from before(2 * config.layers, "model.output_attn", "model.norm", "final_norm")
    yield HEAD, "head", ()
    yield _Plugin("head", "head_layer")
    yield "vision_tower.patch_embed.pos_emb.weight", "vision.positions", ()
    for kind in ("weight", "bias"):
        for ours, theirs in _AROUND_BLOCKS.items():
            yield f"{theirs}.{kind}", f"{ours}.{kind}", ()
        for number in range(config.vision.layers if config.vision else 0):
            for ours, theirs in _BLOCK.items():
                name = f"vision_tower.encoder.blocks.{number}.{theirs}.{kind}"
                yield name, f"vision.blocks.{ours}.{kind}", (number,)
