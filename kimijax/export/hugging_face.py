"""Reading a Hugging Face folder. Only JSON and safetensors are opened; no code in it runs."""

import contextlib
import dataclasses
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from kimijax.config.base import validate
from kimijax.config.model import LAYERS
from kimijax.data import Tokenizer, load_tokenizer
from kimijax.errors import UserError
from kimijax.export import compressed
from kimijax.export.assemble import assemble
from kimijax.export.compressed import SCALES, SHAPE, WORDS, Scheme
from kimijax.export.families import Family, family_of, text_model
from kimijax.export.fields import Fields, read_json
from kimijax.export.processor import PLACEHOLDER_IDS, with_processor, without_video_token
from kimijax.export.saved import FORMAT_VERSION, Origin, SavedModel
from kimijax.export.shards import CODES, Stored, list_tensors
from kimijax.export.tensors import EMBEDDING, HEAD, VISION, Tensor
from kimijax.models import LanguageModel, ModelConfig
from kimijax.storage.integrity import file_checksum, read_record

logger = logging.getLogger(__name__)

EXPORT_RECORD = "kimijax.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

_MODEST_LENGTH = 1024
_VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_DOWNLOADED = ["*.json", "*.jinja", "model*.safetensors", "tiktoken.model"]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FP8_SCALES = "_scale_inv"
# When it saves a kimi_k25, transformers 5.27 applies the tower's renamings too widely.
_AS_TOWER_QUERY = "self_wqkv"
_RESAVED = {
    "model.blocks.": "model.layers.",
    "model.mm_projector.": "mm_projector.",
    "encoder.patch_embed.": "patch_embed.",
    _AS_TOWER_QUERY: "self_attn.q_proj",
}


def is_hub_name(name: str | Path) -> bool:
    """Whether this reads as OWNER/NAME, and not as a mistyped path under a local folder."""
    return bool(_HUB_NAME.fullmatch(str(name))) and not Path(name).parent.exists()


def is_setting(file: Path) -> bool:
    """Whether a file of an export decides what the model computes, and holds no weights."""
    return file.suffix in (".json", ".jinja", ".model", ".py")


def download(name: str) -> Path:
    """Fetch a model from the Hub, but not the weights of one that would then be refused."""
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # The client raises its HTTP library's errors as well.
            raise UserError(
                f"{name} is no folder, and the Hub did not give it "
                f"({str(error).strip().partition(chr(10))[0]}). Check the path or the name."
            ) from error

    settings = read_json(fetch(["config.json"]) / "config.json")
    _read_config(Fields(settings, f"{name}/config.json"))
    return fetch(_DOWNLOADED)


def _read_config(whole: Fields) -> tuple[Family, ModelConfig, Scheme | None, tuple[int, int]]:
    """The family, the model, how four-bit weights are packed, and the size of FP8's blocks."""
    fields = text_model(whole)
    family, scheme = family_of(whole), None
    owner = whole if whole.get("quantization_config") else fields
    quantization = owner.section("quantization_config")
    if (method := quantization.get("quant_method", default="fp8")) == compressed.METHOD:
        scheme = compressed.read_scheme(quantization)
    elif method != "fp8":
        quantization.refuse("quant_method", f"kimijax reads only fp8 and {compressed.METHOD}")
    quantization.expect(fmt="e4m3")
    match quantization.get("weight_block_size", default=[128, 128]):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return family, family.read(whole), scheme, (rows, columns)
    quantization.refuse("weight_block_size", "it must be two positive whole numbers")


class SavedHuggingFace(SavedModel):
    """Every tensor's presence, shape and type is checked before any is read."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        whole = Fields(read_json(folder / "config.json"), folder / "config.json")
        fields = text_model(whole)
        self._family, self.config, self._scheme, self._block = _read_config(whole)
        self.origin: Origin = self._read_origin(fields, whole)
        self.seq_len = min(self.origin.max_positions, _MODEST_LENGTH)
        if (folder / EXPORT_RECORD).is_file():
            self._recall_export()
        stored = list_tensors(folder)
        self._stored = {self._canonical(name): at for name, at in stored.items()}
        self._permuted = {at for name, at in stored.items() if _AS_TOWER_QUERY in name}
        if self.config.vision:
            self.config = with_processor(self.config, folder)
        elif fields is not whole:
            self._skip_vision()
        self._skip_prediction_layers(fields)
        self._settle_tie()
        self._settle_format()
        tensors = self._family.tensors(self.config)
        self._drop_padding(tensors)
        self._check(tensors)
        self._own = {(tensor.path, tensor.index): tensor for tensor in tensors}

    def _read_origin(self, fields: Fields, whole: Fields) -> Origin:
        file = self.folder / "generation_config.json"
        token_ids = {name: fields.get(name) for name in TOKEN_IDS}
        length = fields.size("max_position_embeddings", "model_max_length", default=2048)
        generation = read_json(file) if file.exists() else token_ids
        placeholders = {name: whole.raw[name] for name in PLACEHOLDER_IDS if name in whole.raw}
        return Origin(self.name, length, token_ids | placeholders, generation)

    def _recall_export(self) -> None:
        """Take back the settings that config.json has no words for, unless it was edited since."""
        record = read_record(self.folder / EXPORT_RECORD, version=FORMAT_VERSION)
        for name, was in record.get("files", {}).items():
            if (file := self.folder / name).is_file() and file_checksum(file) != was:
                logger.warning("warning: %s has been edited or damaged since its export.", file)
        with contextlib.suppress(UserError, KeyError):
            recorded = validate(ModelConfig, record["model"])
            if self._family.computes(recorded):
                as_exported = self._family.read(Fields(self._family.write(recorded), self.folder))
                if as_exported == self.config:
                    self.config, self.seq_len = recorded, record["seq_len"]

    @staticmethod
    def _canonical(name: str) -> str:
        """Kimi Linear's dense layer is saved under either name, and Kimi K3 adds a prefix."""
        for resaved, official in _RESAVED.items():
            name = name.replace(resaved, official)
        return name.removeprefix("language_model.").replace(".block_sparse_moe.", ".mlp.")

    def _skip_vision(self) -> None:
        text = {name: at for name, at in self._stored.items() if not name.startswith(VISION)}
        if skipped := len(self._stored) - len(text):
            logger.warning(
                "note: %s: skipping %d vision tensors. Only the text model is read.",
                self.name,
                skipped,
            )
        self._stored = text

    def _skip_prediction_layers(self, fields: Fields) -> None:
        """DeepSeek-V3's multi-token prediction follows the last layer, and changes no logit."""
        declared = fields.get("num_nextn_predict_layers", "num_mtp_layers")
        count = max(declared if isinstance(declared, int) else 0, 1)
        for number in range(self.config.layers, self.config.layers + min(count, LAYERS.most)):
            layer = f"model.layers.{number}."
            names = [name.removeprefix(layer) for name in self._stored if name.startswith(layer)]
            if names and (declared or "eh_proj.weight" in names):
                for name in names:
                    del self._stored[layer + name]
                listed = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names))
                message = "note: %s: skipping the multi-token prediction in %s*: %s"
                logger.warning(message, self.name, layer, listed)

    def _drop_padding(self, tensors: list[Tensor]) -> None:
        """Kimi K3 fills `A_log` up with zeros. Any other excess is left for `_check` to refuse."""
        for tensor in tensors:
            stored = self._stored.get(tensor.name) if tensor.name.endswith("A_log") else None
            if stored and stored.dtype and len(stored.shape) == 1:
                [heads], [length] = tensor.plain_shape, stored.shape
                if length > heads and not stored.read(stored.shape, slice(heads, length)).any():
                    self._stored[tensor.name] = dataclasses.replace(stored, shape=(heads,))

    def _settle_tie(self) -> None:
        """A tied model may store its head all the same. One that differs is not tied."""
        head, embedding = self._stored.get(HEAD), self._stored.get(EMBEDDING)
        if not self.config.tie_embeddings or not head:
            return
        if not embedding:
            self._stored[EMBEDDING] = self._stored.pop(HEAD)
            return
        bands = self._family.tensors(self.config)[0].bands()
        shape = (self.config.vocabulary, self.config.width)
        if head.shape == embedding.shape == shape and head.dtype and embedding.dtype:
            pairs = ((head.read(shape, rows), embedding.read(shape, rows)) for rows in bands)
            if all(np.array_equal(*pair) for pair in pairs):
                del self._stored[HEAD]
                return
        self.config = self.config.override({"tie_embeddings": False})

    def _settle_format(self) -> None:
        """The model stays quantised if all its routed experts are. Others are just unpacked."""
        name = self._scheme.name if self._scheme else None
        experts = [key for key in self._stored if ".experts." in key]
        is_packed = not any(key.endswith(".weight") for key in experts)
        self.config = compressed.with_experts_in(self.config, name if is_packed else None)

    def _check(self, tensors: list[Tensor]) -> None:
        advice = "config.json and the weights do not belong together. Download the model again."
        left = dict(self._stored)
        if any(name.endswith("experts.gate_up_proj") for name in left):
            advice = "its experts are fused. Save it again with save_original_format=True."

        def take(name: str, *shapes: tuple[int, ...], integers: Sequence[str] = ()) -> Stored:
            if (stored := left.pop(self._canonical(name), None)) is None:
                raise UserError(f"{self.folder} lacks the tensor {name}: {advice}")
            if (stored.code not in integers) if integers else (stored.dtype is None):
                raise UserError(
                    f"{stored.file}: {name} has type {stored.code}, which kimijax cannot read. "
                    "Use a release in float32, bfloat16, float16, block-scaled FP8, or "
                    "compressed-tensors' INT4 or MXFP4."
                )
            if stored.shape not in shapes:
                raise UserError(
                    f"{stored.file}: {name} has shape {list(stored.shape)}, not "
                    f"{list(shapes[0])}: {advice}"
                )
            return stored

        def take_packed(tensor: Tensor, scheme: Scheme) -> None:
            if tensor.shape[1] % scheme.group:
                raise UserError(
                    f"{self.folder}: {tensor.name} has {tensor.shape[1]} inputs, so its groups of "
                    f"{scheme.group} are not whole. Use a release that is not quantised."
                )
            for ending, (dtype, shape) in scheme.layout(tensor, "float32").items():
                codes = [CODES[dtype]] if dtype.kind in "iu" else []
                take(tensor.name + ending, shape, integers=codes + ["I64"] * (ending == SHAPE))

        for tensor in tensors:
            if len(tensor.shape) == 2 and (scheme := self._packing(tensor.name)):
                take_packed(tensor, scheme)
            elif take(tensor.name, tensor.shape, tensor.plain_shape).code == "F8_E4M3":
                sizes = zip(tensor.plain_shape, self._block, strict=False)
                take(
                    tensor.name + _FP8_SCALES,
                    tuple(math.ceil(size / block) for size, block in sizes),
                )
        empty = self._family.empty_tensors(self.config)
        for name in empty:
            if self._canonical(name) in left:
                take(name, empty[name])
        # Rotary frequencies follow from the config.
        if unknown := [name for name in left if not name.endswith("rotary_emb.inv_freq")]:
            raise UserError(
                f"{left[unknown[0]].file} holds {unknown[0]}, one of {len(unknown)} tensor(s) that "
                "have no place in the model that config.json describes. Leaving them out could "
                "change the model, so it cannot be imported."
            )

    def _packing(self, name: str) -> Scheme | None:
        return self._scheme if self._canonical(name) + WORDS in self._stored else None

    def _name(self, tensor: Tensor) -> str:
        """The tensor may be spelled as another family does."""
        return self._own[tensor.path, tensor.index].name

    def _find(self, tensor: Tensor, suffix: str = "") -> Stored:
        return self._stored[self._canonical(self._name(tensor)) + suffix]

    def _tensors(self) -> list[Tensor]:
        return self._family.tensors(self.config)

    def dtype(self, tensor: Tensor) -> np.dtype:
        scheme = self._packing(self._name(tensor))
        return np.dtype(scheme.exact_dtype if scheme else self._find(tensor).dtype)

    def _band(self, tensor: Tensor, rows: slice, scheme: Scheme) -> compressed.Band:
        parts = self._find(tensor, WORDS), self._find(tensor, SCALES)
        return scheme.read(*(part.read(part.shape, rows) for part in parts))

    def read_packed(self, tensor: Tensor, rows: slice) -> compressed.Band:
        if (scheme := self._packing(self._name(tensor))) and scheme.name == tensor.format:
            words, scales = self._band(tensor, rows, scheme)
            return words, self._finite(scales, tensor)
        return super().read_packed(tensor, rows)

    def _read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        if scheme := self._packing(self._name(tensor)):
            return compressed.unpack(scheme.name, self._band(tensor, rows, scheme))
        stored = self._find(tensor)
        if stored in self._permuted and self.config.vision:  # as if for the tower's RoPE
            whole = stored.read(stored.shape, slice(0, stored.shape[0]))
            pairs = whole.reshape(self.config.vision.heads, -1, 2, whole.shape[1])
            return pairs.swapaxes(1, 2).reshape(whole.shape)[rows]
        values = stored.read(tensor.plain_shape, rows)
        if stored.code != "F8_E4M3":
            return values
        # Despite their name, the scales multiply. Blocks at the edges may be partial.
        scales = self._find(tensor, _FP8_SCALES)
        grid = scales.read(scales.shape, slice(0, scales.shape[0])).astype(np.float32)
        indices = [np.arange(rows.start, rows.stop), *map(np.arange, values.shape[1:])]
        blocks = [index // size for index, size in zip(indices, self._block, strict=False)]
        return values.astype(np.float32) * grid[np.ix_(*blocks)]

    def tokenizer(self) -> Tokenizer | None:
        is_there = any((self.folder / name).is_file() for name in _VOCABULARIES)
        if not is_there:
            return None
        return without_video_token(load_tokenizer(self.folder), self.config.vocabulary)

    def model(self, mesh: Mesh | None = None) -> LanguageModel:
        return assemble(self._outline(mesh), self._own.values(), self.read)
