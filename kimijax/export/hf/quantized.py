"""Four-bit matrices as compressed-tensors stores them, for Kimi K2 Thinking, K2.5 and K3.

Here, as in PyTorch, a matrix is [out, in]: the transpose of `kimijax.layers.ffn.quantization`'s.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kimijax import sharding
from kimijax.config.base import Raw
from kimijax.config.ffn import GROUP, FormatName, MixtureConfig
from kimijax.errors import UserError
from kimijax.export.hf.config import Fields
from kimijax.export.hf.weight_map import Precision, Shape, Tensor
from kimijax.layers.ffn.quantization import FORMATS, PER_WORD
from kimijax.models import ModelConfig

METHOD = "compressed-tensors"
WORDS, SCALES, SHAPE = "_packed", "_scale", "_shape"
"""These suffixes follow the name of a packed weight."""

Layout = dict[str, tuple[np.dtype, Shape]]
PackedRows = tuple[np.ndarray, np.ndarray]
"""Some rows of a packed matrix are uint32 words, and a float32 scale for each 32 weights."""

# Every linear layer but the routed experts.
_IGNORED = [
    "re:.*lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    r"re:.*\.gate$",
    "re:.*_res_proj$",
    "re:.*routed_expert_(up|down)_proj$",
    "re:.*vision_tower.*",
    "re:.*mm_projector.*",
]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A way to store four-bit weights. MXFP4 stores a scale as its exponent's byte in float32.

    Attributes:
        exact_dtype: it holds any unpacked weight exactly.
        group: in other tools' files, this may be any multiple of 32.
    """

    name: FormatName
    format: str
    exact_dtype: Precision
    numbers: Raw
    group: int = GROUP

    def layout(self, tensor: Tensor, precision: Precision) -> Layout:
        """Return the dtype and shape of the tensors that replace a matrix, by their suffixes."""
        rows, columns = tensor.shape
        if self.name == "mxfp4":
            return {
                WORDS: (np.dtype(np.uint8), (rows, columns // 2)),
                SCALES: (np.dtype(np.uint8), (rows, columns // self.group)),
            }
        return {
            WORDS: (np.dtype(np.int32), (rows, columns // PER_WORD)),
            SCALES: (np.dtype(precision), (rows, columns // self.group)),
            SHAPE: (np.dtype(np.int32), (2,)),
        }

    def write(self, packed: PackedRows, precision: Precision) -> dict[str, np.ndarray]:
        words, scales = np.ascontiguousarray(packed[0]), packed[1]
        if self.name == "mxfp4":
            return {WORDS: words.view(np.uint8), SCALES: scales.view(np.uint32) >> 23}
        if not np.array_equal(scales.astype(precision).astype(np.float32), scales, equal_nan=True):
            raise UserError(
                f"The experts were rounded with scales that {precision} cannot hold, so this "
                "would change them. Export with --dtype float32."
            )
        return {WORDS: words.view(np.int32), SCALES: scales}

    def read(self, words: np.ndarray, scales: np.ndarray) -> PackedRows:
        if self.name == "mxfp4":
            scales = (scales.astype(np.uint32) << 23).view(np.float32)
        return words.view(np.uint32), scales.astype(np.float32).repeat(self.group // GROUP, 1)

    def settings(self) -> Raw:
        """Return the `quantization_config` of config.json."""
        weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": self.group}
        weights |= {"dynamic": False, "observer": "minmax", **self.numbers}
        group = {"targets": ["Linear"], "weights": weights, "format": self.format}
        return {
            "quant_method": METHOD,
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": _IGNORED,
        }


SCHEMES: dict[FormatName, Scheme] = {
    "int4": Scheme("int4", "pack-quantized", "float32", {"type": "int"}),
    "mxfp4": Scheme(
        "mxfp4", "mxfp4-pack-quantized", "bfloat16", {"type": "float", "scale_dtype": "torch.uint8"}
    ),
}


def read_scheme(settings: Fields) -> Scheme:
    """Return the scheme of a `quantization_config`, or refuse it and name the field."""
    by_format = {scheme.format: scheme for scheme in SCHEMES.values()}
    if (scheme := by_format.get(str(settings.need("format")))) is None:
        settings.refuse("format", f"kimijax reads only {' and '.join(by_format)}")
    settings.expect(kv_cache_scheme=None, transform_config=None, sparsity_config=None)
    groups, sizes = settings.section("config_groups"), set()
    for group in map(groups.section, groups.raw):
        group.expect(input_activations=None, output_activations=None)
        weights = group.section("weights")
        weights.expect(num_bits=4, type=scheme.numbers["type"], symmetric=True, strategy="group")
        sizes.add(size := weights.size("group_size"))
        if size % GROUP:
            weights.refuse("group_size", f"it must be a multiple of {GROUP}")
    if len(sizes) != 1:
        settings.refuse("config_groups", "it must give one size of group")
    return dataclasses.replace(scheme, group=sizes.pop())


def scheme_for(config: ModelConfig) -> Scheme | None:
    """Return the scheme in which a model's routed experts are written, if they are quantized."""
    names = {mixture.quantize for mixture in _mixtures(config).values()}
    if len(names) > 1:
        raise UserError(
            "model.mlp and model.moe are mixtures that differ in `quantize`, which one export "
            "cannot express. Export with --quantize to give both the same format."
        )
    return SCHEMES[name] if (name := next(iter(names), None)) else None


def with_experts_in(config: ModelConfig, name: FormatName | None) -> ModelConfig:
    return config.override({f"{section}.quantize": name for section in _mixtures(config)})


def _mixtures(config: ModelConfig) -> dict[str, MixtureConfig]:
    used = {spec.ffn for spec in config.layer_specs()}
    sections = {"mlp": config.mlp, "moe": config.moe}.items()
    return {name: x for name, x in sections if isinstance(x, MixtureConfig) and x in used}


def pack(name: FormatName, rows: np.ndarray) -> PackedRows:
    return _transposed(FORMATS[name].pack, rows.astype(np.float32, copy=False))


def unpack(name: FormatName, packed: PackedRows) -> np.ndarray:
    return _transposed(FORMATS[name].unpack, *packed)


def _transposed(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    with jax.set_mesh(sharding.single_device()):
        return jax.tree.map(lambda x: np.asarray(x).T, function(*(x.T for x in arrays)))
