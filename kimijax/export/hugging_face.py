"""Reading a Hugging Face folder. Only JSON and safetensors are opened; no code in it runs."""

import contextlib
import dataclasses
import logging
import math
import re
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from kimijax.config import validate
from kimijax.data import Tokenizer, load_tokenizer
from kimijax.errors import UserError
from kimijax.export.assemble import assemble
from kimijax.export.families import Family, family_of, text_model
from kimijax.export.fields import Fields, read_json
from kimijax.export.saved import FORMAT_VERSION, Origin, SavedModel
from kimijax.export.shards import Stored, list_tensors
from kimijax.export.tensors import EMBEDDING, HEAD, Tensor
from kimijax.files import read_record
from kimijax.models import LanguageModel, ModelConfig

logger = logging.getLogger(__name__)

EXPORT_RECORD = "kimijax.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

_MODEST_LENGTH = 1024
_VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_DOWNLOADED = ["*.json", "*.jinja", "model*.safetensors", "tiktoken.model"]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SCALES = "_scale_inv"
_VISION = ("vision_tower.", "mm_projector.")


def is_hub_name(name: str | Path) -> bool:
    """Whether this reads as OWNER/NAME, and not as a mistyped path under a local folder."""
    return bool(_HUB_NAME.fullmatch(str(name))) and not Path(name).parent.exists()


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
    _read_config(text_model(Fields(settings, f"{name}/config.json")))
    return fetch(_DOWNLOADED)


def _read_config(fields: Fields) -> tuple[Family, ModelConfig, tuple[int, int]]:
    """The family, the model, and the size of the blocks that FP8 weights are scaled in."""
    family = family_of(fields)
    quantization = fields.section("quantization_config")
    quantization.expect(quant_method="fp8", fmt="e4m3")
    match quantization.get("weight_block_size", default=[128, 128]):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return family, family.read(fields), (rows, columns)
    quantization.refuse("weight_block_size", "it must be two positive whole numbers")


class SavedHuggingFace(SavedModel):
    """Every tensor's presence, shape and type is checked before any is read."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        whole = Fields(read_json(folder / "config.json"), folder / "config.json")
        fields = text_model(whole)
        self._family, self.config, self._block = _read_config(fields)
        self.origin: Origin = self._read_origin(fields)
        self.seq_len = min(self.origin.max_positions, _MODEST_LENGTH)
        if (folder / EXPORT_RECORD).is_file():
            self._recall_export()
        self._stored = {self._canonical(name): at for name, at in list_tensors(folder).items()}
        if fields is not whole:
            self._skip_vision()
        self._settle_tie()
        tensors = self._family.tensors(self.config)
        self._drop_padding(tensors)
        self._check(tensors)
        self._own = {(tensor.path, tensor.index): tensor for tensor in tensors}

    def _read_origin(self, fields: Fields) -> Origin:
        file = self.folder / "generation_config.json"
        token_ids = {name: fields.get(name) for name in TOKEN_IDS}
        length = fields.size("max_position_embeddings", "model_max_length", default=2048)
        return Origin(self.name, length, token_ids, read_json(file) if file.exists() else token_ids)

    def _recall_export(self) -> None:
        """Take back the settings that config.json has no words for, unless it was edited since."""
        record = read_record(self.folder / EXPORT_RECORD, version=FORMAT_VERSION)
        with contextlib.suppress(UserError, KeyError):
            recorded = validate(ModelConfig, record["model"])
            if self._family.computes(recorded):
                as_exported = self._family.read(Fields(self._family.write(recorded), self.folder))
                if as_exported == self.config:
                    self.config, self.seq_len = recorded, record["seq_len"]

    @staticmethod
    def _canonical(name: str) -> str:
        """Kimi Linear's dense layer is saved under either name, and Kimi K3 adds a prefix."""
        return name.removeprefix("language_model.").replace(".block_sparse_moe.", ".mlp.")

    def _skip_vision(self) -> None:
        text = {name: at for name, at in self._stored.items() if not name.startswith(_VISION)}
        if skipped := len(self._stored) - len(text):
            logger.warning(
                "note: %s: skipping %d vision tensors. Only the text model is read.",
                self.name,
                skipped,
            )
        self._stored = text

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

    def _check(self, tensors: list[Tensor]) -> None:
        advice = "config.json and the weights do not belong together. Download the model again."
        left = dict(self._stored)
        if any(name.endswith("experts.gate_up_proj") for name in left):
            advice = "its experts are fused. Save it again with save_original_format=True."

        def take(name: str, *shapes: tuple[int, ...]) -> Stored:
            if (stored := left.pop(self._canonical(name), None)) is None:
                raise UserError(f"{self.folder} lacks the tensor {name}: {advice}")
            if stored.dtype is None:
                raise UserError(
                    f"{stored.file}: {name} has type {stored.code}, which kimijax cannot read. "
                    "Use a release in float32, bfloat16, float16 or block-scaled FP8."
                )
            if stored.shape not in shapes:
                raise UserError(
                    f"{stored.file}: {name} has shape {list(stored.shape)}, not "
                    f"{list(shapes[0])}: {advice}"
                )
            return stored

        for tensor in tensors:
            if take(tensor.name, tensor.shape, tensor.plain_shape).code == "F8_E4M3":
                sizes = zip(tensor.plain_shape, self._block, strict=False)
                take(tensor.name + _SCALES, tuple(math.ceil(size / block) for size, block in sizes))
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

    def _find(self, tensor: Tensor, suffix: str = "") -> Stored:
        """The tensor may be spelled as another family does."""
        return self._stored[self._canonical(self._own[tensor.path, tensor.index].name) + suffix]

    def dtype(self, tensor: Tensor) -> np.dtype:
        return np.dtype(self._find(tensor).dtype)

    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        stored = self._find(tensor)
        values = stored.read(tensor.plain_shape, rows)
        if stored.code != "F8_E4M3":
            return values
        # Despite their name, the scales multiply. Blocks at the edges may be partial.
        scales = self._find(tensor, _SCALES)
        grid = scales.read(scales.shape, slice(0, scales.shape[0])).astype(np.float32)
        indices = [np.arange(rows.start, rows.stop), *map(np.arange, values.shape[1:])]
        blocks = [index // size for index, size in zip(indices, self._block, strict=False)]
        return values.astype(np.float32) * grid[np.ix_(*blocks)]

    def tokenizer(self) -> Tokenizer | None:
        is_there = any((self.folder / name).is_file() for name in _VOCABULARIES)
        return load_tokenizer(self.folder) if is_there else None

    def model(self, mesh: Mesh | None = None) -> LanguageModel:
        return assemble(self._outline(mesh), self._own.values(), self.read)
