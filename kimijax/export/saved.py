"""A model on disk, in either format, and what is known about it besides its weights."""

import abc
import dataclasses
import functools
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from kimijax import checkpoint, params
from kimijax.config import Raw
from kimijax.data import Tokenizer
from kimijax.export.families import family_for
from kimijax.export.slices import SliceReader
from kimijax.export.tensors import Precision, Tensor, weight_shapes
from kimijax.files import absolute, read_record, write_record
from kimijax.models import LanguageModel, ModelConfig
from kimijax.train import RunFolder

FORMAT_VERSION = 1
"""Of an imported run's origin.json and an export's kimijax.json."""

_ORIGIN = "origin.json"


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a Hugging Face folder said about using its model, kept for the way back."""

    name: str
    max_positions: int
    token_ids: Raw
    generation: Raw

    def save(self, run: Path) -> None:
        write_record(run / _ORIGIN, dataclasses.asdict(self), version=FORMAT_VERSION)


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
    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        """Some rows of one tensor, in PyTorch's layout."""

    @abc.abstractmethod
    def dtype(self, tensor: Tensor) -> np.dtype: ...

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
    """A run folder's latest checkpoint."""

    def __init__(self, folder: RunFolder, trust_plugins: bool) -> None:
        self.folder = folder
        self.run = folder.config(trust_plugins=trust_plugins)
        self.checkpoint = folder.latest_checkpoint()
        self.name = absolute(folder.path).name
        self.config, self.seq_len = self.run.model, self.run.train.seq_len
        self.origin = _find_origin(folder)

    @functools.cached_property
    def _slices(self) -> SliceReader:
        return SliceReader(self.checkpoint / "weights", weight_shapes(self.config))

    def tokenizer(self) -> Tokenizer | None:
        return self.folder.tokenizer()

    def model(self, mesh: Mesh | None = None) -> LanguageModel:
        model = self._outline(mesh)
        weights = checkpoint.restore(self.checkpoint, "weights", params.arrays(model))
        return params.with_arrays(model, weights)

    def read(self, tensor: Tensor, rows: slice) -> np.ndarray:
        return self._slices.read(tensor, rows)

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self._slices.dtype(tensor)


def _find_origin(folder: RunFolder) -> Origin | None:
    """Follow `init` back to an imported model, as far as those folders still exist.

    Its token ids mean nothing to a run that brought a tokenizer where it had none.
    """
    seen = set()
    has_tokenizer = (folder.path / "tokenizer").is_dir()
    while (path := absolute(folder.path)) not in seen and folder.record():
        if (path / _ORIGIN).is_file() and (path / "tokenizer").is_dir() == has_tokenizer:
            return Origin(**read_record(path / _ORIGIN, version=FORMAT_VERSION))
        seen.add(path)
        folder = RunFolder(folder.raw_config().get("init") or path)
    return None
