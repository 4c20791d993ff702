"""A model on disk, in either format, and what is known about it besides its weights."""

import abc
import dataclasses
import functools
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kimijax import checkpoint, params
from kimijax.config.base import Raw, parts
from kimijax.config.ffn import FormatName
from kimijax.data import Tokenizer
from kimijax.errors import UserError
from kimijax.export import compressed
from kimijax.export.assemble import assemble
from kimijax.export.families import family_for
from kimijax.export.slices import SliceReader
from kimijax.export.tensors import Precision, Tensor, formats_of, weight_shapes
from kimijax.models import LanguageModel, ModelConfig
from kimijax.runs.folder import ORIGIN, RunFolder
from kimijax.runs.inputs import inputs_of, read_inputs
from kimijax.storage.files import absolute
from kimijax.storage.integrity import read_record, write_record

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
"""Of an imported run's origin.json and an export's kimijax.json."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a Hugging Face folder said about using its model, kept for the way back."""

    name: str
    max_positions: int
    token_ids: Raw
    generation: Raw

    def save(self, run: Path) -> None:
        write_record(run / ORIGIN, dataclasses.asdict(self), version=FORMAT_VERSION)


class SavedModel(abc.ABC):
    name: str
    config: ModelConfig
    seq_len: int
    """The length it was trained at, or else a modest one."""
    origin: Origin | None
    """None for a model that kimijax trained from scratch."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abc.abstractmethod
    def model(self, mesh: Mesh | None = None) -> LanguageModel:
        """The model, with float32 weights. On a mesh, a process reads only its devices' shards."""

    @abc.abstractmethod
    def _read(self, tensor: Tensor, rows: slice) -> np.ndarray: ...

    @abc.abstractmethod
    def dtype(self, tensor: Tensor) -> np.dtype: ...

    @abc.abstractmethod
    def _tensors(self) -> list[Tensor]:
        """Pieces that `read` can give, and that make up the whole model."""

    @property
    def start_token(self) -> int | None:
        """What comes before a document, if not eos."""
        bos = self.origin.token_ids.get("bos_token_id") if self.origin else None
        return bos if isinstance(bos, int) else None

    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        """Some rows of one tensor, in PyTorch's layout."""
        return self._finite(self._read(tensor, rows), tensor)

    def _finite(self, values: np.ndarray, tensor: Tensor) -> np.ndarray:
        if not np.isfinite(values).all():
            raise self._not_finite(tensor.name)
        return values

    def _not_finite(self, name: str) -> UserError:
        return UserError(
            f"{self.name}: {name} holds NaN or infinity, so the model computes nothing. "
            "Take a checkpoint from before it diverged."
        )

    def for_decoding(self, mesh: Mesh | None = None) -> LanguageModel:
        """`model`, but quantised experts are read packed. They then have no gradient."""
        if not formats_of(self.config):
            return self.model(mesh)
        return assemble(self._outline(mesh), self._tensors(), self.read, self.read_packed)

    def read_packed(self, tensor: Tensor, rows: slice) -> compressed.Band:
        assert tensor.format
        return compressed.pack(tensor.format, self.read(tensor, rows))

    def quantize(self, name: FormatName) -> None:
        """From here on, give the routed experts rounded. Nothing changes on disk."""
        self.config = compressed.with_experts_in(self.config, name)
        if not formats_of(self.config):
            raise UserError(f"{self.name} has no routed experts to round. Leave out --quantize.")

    @property
    def reach(self) -> int:
        """The length that it was trained at, or that its positions are stretched to."""
        ropes = [getattr(spec.mixer, "rope", None) for spec in self.config.layer_specs()]
        stretched = [r.factor * r.original_length for r in ropes if r and hasattr(r, "factor")]
        return round(max([self.seq_len, *stretched]))

    def _outline(self, mesh: Mesh | None) -> LanguageModel:
        """A CPU computes in float32, even for a model that was trained in bfloat16."""
        dtype = "float32" if self.config.dtype == "float32" else "auto"
        return LanguageModel.outline(self.config.override({"dtype": dtype}), mesh)

    def exact_precision(self) -> Precision:
        """The smaller of the two precisions, if it loses nothing."""
        tensors = family_for(self.config).tensors(self.config)
        fits = all(self.dtype(t) in ("bfloat16", t.dtype("bfloat16")) for t in tensors)
        return "bfloat16" if fits else "float32"


class SavedRun(SavedModel):
    """A run folder's checkpoint: by default, its latest."""

    def __init__(self, folder: RunFolder, trust_plugins: bool, step: int | None = None) -> None:
        self.folder = folder
        self.checkpoint = folder.checkpoint_at(step)
        self.stages = folder.stages_to(self.checkpoint, trust_plugins=trust_plugins)
        self.run = self.stages[-1].config
        self.name = absolute(folder.path).name
        self.config, self.seq_len = self.run.model, self.run.train.seq_len
        self.origin = _find_origin(folder)
        stored = read_inputs(folder.path) or {}
        for kind, code in inputs_of(None, (), parts(self.config)).items():
            if stored.get(kind, code) != code:
                logger.warning(
                    "warning: %s was trained with other code for its %s", self.name, kind
                )

    @functools.cached_property
    def _slices(self) -> SliceReader:
        return SliceReader(self.checkpoint / "weights", weight_shapes(self.config))

    def tokenizer(self) -> Tokenizer | None:
        return self.folder.tokenizer()

    def model(self, mesh: Mesh | None = None) -> LanguageModel:
        model = self._outline(mesh)
        weights = checkpoint.restore(self.checkpoint, "weights", params.arrays(model))
        for path, is_finite in jax.device_get(_are_finite(weights)).items():
            if not is_finite:
                raise self._not_finite(path)
        return params.with_arrays(model, weights)

    @property
    def start_token(self) -> int | None:
        stated = self.run.data.start_token
        return super().start_token if stated is None else stated

    def _read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        return self._slices.read(tensor, rows)

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self._slices.dtype(tensor)

    def _tensors(self) -> list[Tensor]:
        """Named by their paths, as a plugin's weights have no names in PyTorch."""
        formats, tensors = formats_of(self.config), []
        for path, shape in weight_shapes(self.config).items():
            if format := formats.get(path):
                stack, matrix = np.ndindex(shape[:-2]), (shape[-1], shape[-2])
                tensors += [Tensor(path, path, index, matrix, True, format) for index in stack]
            else:
                tensors.append(Tensor(path, path, (), shape, False))
        return tensors


@jax.jit
def _are_finite(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {path: jnp.isfinite(weight).all() for path, weight in weights.items()}


def _find_origin(folder: RunFolder) -> Origin | None:
    """Follow `init` back to an imported model, as far as those folders still exist.

    Its token ids mean nothing to a run that brought a tokenizer where it had none.
    """
    seen = set()
    has_tokenizer = (folder.path / "tokenizer").is_dir()
    while (path := absolute(folder.path)) not in seen and folder.record():
        if (path / ORIGIN).is_file() and (path / "tokenizer").is_dir() == has_tokenizer:
            return Origin(**read_record(path / ORIGIN, version=FORMAT_VERSION))
        seen.add(path)
        folder = RunFolder(folder.raw_config().get("init") or path)
    return None
