"""The name and layout of every weight in the released PyTorch models."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from kimijax import params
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
# A variant has only some of the weights that its table names.
_MLA = {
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
    """

    name: str
    path: str
    index: tuple[int, ...]
    plain_shape: Shape
    transposed: bool
    format: FormatName | None = None

    @property
    def shape(self) -> Shape:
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
        is_delicate = self.name.endswith(_ALWAYS_FLOAT32) or self.format == "int4"
        return jnp.dtype("float32" if is_delicate else precision)

    def row_blocks(self) -> list[slice]:
        """Divide the rows into nearly equal blocks of about `BLOCK_ELEMENTS` at most."""
        rows = self.plain_shape[0]
        count = math.ceil(math.prod(self.plain_shape) / BLOCK_ELEMENTS)
        size = math.ceil(rows / count)
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def region(self, rows: slice) -> tuple[int | slice, ...]:
        """Return the index of some rows in `weights[path]`."""
        return (*self.index, slice(None), rows) if self.transposed else (*self.index, rows)

    def oriented(self, values: np.ndarray) -> np.ndarray:
        """Convert a block of rows from either layout to the other."""
        return values.T if self.transposed else values


def check_known(config: ModelConfig) -> None:
    """Refuse any part whose config class is not built in, as a subclass may compute anything."""
    parts = [config.residual, *itertools.chain(*config.layer_specs())]
    for part in parts + [rope for part in parts if (rope := getattr(part, "rope", None))]:
        if not type(part).__module__.startswith("kimijax.config."):
            raise UserError(
                f"model: {part.kind!r} ({type(part).__name__}) comes from a plugin, and there is "
                "no PyTorch code that computes it. Use the model in JAX, with kimijax.load."
            )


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
    check_known(config)
    shapes, formats = weight_shapes(config), formats_of(config)
    tensors = []
    for name, path, index in _names(config, moe_names):
        if path in shapes:
            shape = shapes[path][len(index) :]
            transposed = len(shape) == 2 and name != EMBEDDING
            plain_shape = shape[:: -1 if transposed else 1]
            tensors.append(Tensor(name, path, index, plain_shape, transposed, formats.get(path)))
    if unmapped := shapes.keys() - {tensor.path for tensor in tensors}:
        raise UserError(
            f"The weight {min(unmapped)} has no PyTorch name, so it cannot be converted."
        )
    return tensors


def _mixer_names(mixer: object) -> dict[str, str]:
    if isinstance(mixer, MLAConfig):
        return _MLA | ({"q": "q_b_proj.weight"} if mixer.q_rank else {})
    return _KDA if isinstance(mixer, KDAConfig) else _PROJECTIONS


def _names(config: ModelConfig, moe_names: MoENames) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the name, path and index of each tensor that such a model may have."""

    def attention_residual(prefix: str, reader: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        yield f"{prefix}_res_proj.weight", "residual.query", (reader,)
        yield f"{prefix}_res_norm.weight", "residual.key_norm", (reader,)

    yield EMBEDDING, "embedding", ()
    for number, (spec, place) in enumerate(zip(config.layer_specs(), places(config), strict=True)):
        layer, path, index = f"model.layers.{number}", place.path, (place.repeat,)
        yield from attention_residual(f"{layer}.self_attention", 2 * number)
        yield f"{layer}.input_layernorm.weight", f"{path}.mixer_norm", index
        for ours, theirs in _mixer_names(spec.mixer).items():
            yield f"{layer}.self_attn.{theirs}", f"{path}.mixer.{ours}", index
        yield from attention_residual(f"{layer}.mlp", 2 * number + 1)
        yield f"{layer}.post_attention_layernorm.weight", f"{path}.ffn_norm", index
        experts = getattr(spec.ffn, "experts", 0)
        ffn = f"{layer}.{moe_names.moe if experts else 'mlp'}"
        for ours, theirs in (_MOE if experts else _SWIGLU).items():
            yield f"{ffn}.{theirs}", f"{path}.ffn.{ours}", index
        for expert in range(experts):
            for ours, theirs in zip(_SWIGLU, moe_names.expert, strict=True):
                name = f"{ffn}.experts.{expert}.{theirs}.weight"
                yield name, f"{path}.ffn.experts.{ours}", (*index, expert)
    yield from attention_residual("model.output_attn", 2 * config.layers)
    yield "model.norm.weight", "final_norm", ()
    yield HEAD, "head", ()
    yield "vision_tower.patch_embed.pos_emb.weight", "vision.positions", ()
    for kind in ("weight", "bias"):
        for ours, theirs in _AROUND_BLOCKS.items():
            yield f"{theirs}.{kind}", f"{ours}.{kind}", ()
        for number in range(config.vision.layers if config.vision else 0):
            for ours, theirs in _BLOCK.items():
                name = f"vision_tower.encoder.blocks.{number}.{theirs}.{kind}"
                yield name, f"vision.blocks.{ours}.{kind}", (number,)
