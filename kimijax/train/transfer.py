"""Starting a model from the weights of another, which may have other layers and other tokens."""

import functools
import logging
import math
import typing
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import tensorstore
from jax.sharding import Mesh
from more_itertools import map_reduce
from tensorstore import TensorStore

from kimijax import checkpoint, params, sharding
from kimijax.display.formatting import abridged
from kimijax.errors import UserError, suggest
from kimijax.models import LanguageModel, ModelConfig, materialize
from kimijax.params import ParamSpec
from kimijax.runs.config import InitMatch
from kimijax.runs.folder import RunFolder
from kimijax.runs.schema import InitReport
from kimijax.runtime import distributed
from kimijax.storage.files import absolute, as_path
from kimijax.storage.integrity import reading
from kimijax.train import matching
from kimijax.train.matching import Shape, Slot

logger = logging.getLogger(__name__)

Index = tuple[slice, ...]

_CACHE = {"cache_pool": {"total_bytes_limit": 2**28}}  # Several shards may need one chunk.
_READERS = 8
_MOST_NAMED = 8
_VISION = ("vision", "projector")


def checkpoint_in(path: str | Path) -> Path:
    """Return a run's latest checkpoint, or the one that the path names."""
    folder = as_path(path)
    if RunFolder(folder).record():
        return RunFolder(folder).latest_checkpoint()
    run = RunFolder(folder.parent.parent)
    if folder.parent == run.checkpoints and folder.name.isdecimal() and run.record():
        return run.checkpoint_at(int(folder.name))
    raise UserError(
        f"{path} is not a run folder. Convert a Hugging Face model with `kimijax import`."
    )


def load_matching(
    step: Path, config: ModelConfig, match: InitMatch, seed: int, mesh: Mesh | None
) -> tuple[LanguageModel, InitReport]:
    """Load what fits from a checkpoint, and draw the rest as `LanguageModel.create` would.

    With several processes, each reads its own shards, and all fail if one does.
    """
    if match not in (choices := typing.get_args(InitMatch)):
        raise UserError(f"match: there is no {match!r}. {suggest(str(match), choices)}")
    with distributed.sync_errors():
        item = absolute(step / "weights")
        stored = checkpoint.stored_arrays(item, tensorstore.Context(_CACHE))
        if config.vocab_size is None:
            config = config.model_copy(update={"vocab_size": stored["embedding"].shape[0]})
        transfer = _Transfer(RunFolder(step.parent.parent), stored, config, match)
        if match == "exact":
            transfer.check_exact()
        transfer.log()
        model = materialize.abstract(transfer.declared, mesh or sharding.single_device())
        shapes, fill = params.arrays(model), functools.partial(transfer.array, item, seed)
        with ThreadPoolExecutor(_READERS) as readers:
            weights = dict(zip(shapes, readers.map(fill, shapes, shapes.values()), strict=True))
    return params.with_arrays(model, weights), transfer.report


class _Transfer:
    """Where each tensor of a model comes from.

    Attributes:
        slots: the model's tensors, by name.
        sources: the stored tensors that are loaded, by the same names. Nothing is read yet.
    """

    def __init__(
        self,
        folder: RunFolder,
        stored: Mapping[str, TensorStore],
        config: ModelConfig,
        match: InitMatch,
    ) -> None:
        self.folder, self.declared = folder, LanguageModel(config)
        self.specs = params.specs(self.declared)
        self.vocabularies = stored["embedding"].shape[0], config.vocabulary
        ours, theirs = _shapes(self.specs), _shapes(stored)
        by_sublayer = matching.rows_by_sublayer(ours, theirs)
        self.slots = matching.slots(ours, by_sublayer)
        self.by_path = map_reduce(self.slots, lambda name: self.slots[name].path)
        places = matching.slots(theirs, by_sublayer)
        self.offered = {name: stored[slot.path][slot.index] for name, slot in places.items()}

        adapted = {}
        if match != "exact" and "head" in ours and "head" not in theirs:
            self.offered["head"], adapted["head"] = stored["embedding"].T, "is the tied embedding"
        fitted = _shapes(self.offered)
        for name in self._tables(config):
            fitted[name] = self.slots[name].shape
            adapted[name] = "has {} tokens there and {} here".format(*self.vocabularies)

        kinds = matching.stored_kinds(folder.raw_config(), folder.ancestry())
        unrelated = matching.unrelated_parts(matching.kinds_of(config), kinds)
        fresh = matching.misfits(
            _shapes(self.slots), fitted, () if match == "by_name" else unrelated
        )
        self.sources = {name: self.offered[name] for name in self.slots if name not in fresh}
        self.report = InitReport(
            loaded=list(self.sources),
            adapted={name: how for name, how in adapted.items() if name in self.sources},
            fresh=fresh,
            unused=[name for name in places if name not in self.sources],
        )

    def _tables(self, config: ModelConfig) -> list[str]:
        """Name the tensors that differ only by the vocabulary, a plugin's among them."""
        if (known := self.vocabularies[0]) == config.vocabulary:
            return []
        as_known = LanguageModel(config.model_copy(update={"vocab_size": known}))
        return [
            name
            for name, slot in matching.slots(_shapes(params.specs(as_known))).items()
            if name in self.offered and self.offered[name].shape == slot.shape
            if {(a, b) for a, b in zip(slot.shape, self.slots[name].shape, strict=True) if a != b}
            == {self.vocabularies}
        ]

    def check_exact(self) -> None:
        """The model may gain a vision tower and some tokens, and nothing else."""
        report, (known, wanted) = self.report, self.vocabularies
        new = () if any(matching.part_of(name) in _VISION for name in self.offered) else _VISION
        faults = {k: why for k, why in report.fresh.items() if matching.part_of(k) not in new}
        faults |= {name: "is absent here" for name in report.unused if name not in self.slots}
        faults |= report.adapted if wanted < known else {}
        if lines := [f"\n  {name} {why}" for name, why in faults.items()]:
            rest = len(lines) - _MOST_NAMED
            listing = "".join(lines[:_MOST_NAMED]) + f"\n  and {rest} more" * (rest > 0)
            raise UserError(
                f"init: {self.folder.path} holds a model of another shape:{listing}\n"
                "Take the `model` settings from its config.yaml. Or set init_match=partial, which "
                "loads the tensors that match and draws the rest."
            )

    def log(self) -> None:
        report, (known, wanted) = self.report, self.vocabularies
        if known < wanted:
            logger.info("Adding %d tokens to the %d of the starting weights", wanted - known, known)
        elif known > wanted:
            logger.info("Keeping the first %d of the starting weights' %d tokens", wanted, known)
        if not (report.fresh or report.unused):
            return
        sizes = {name: math.prod(slot.shape) for name, slot in self.slots.items()}
        share = sum(sizes[name] for name in report.loaded) / sum(sizes.values())
        counts = len(report.loaded), len(sizes), math.floor(100 * share), self.folder.path
        logger.info("Loading %d of %d tensors, which hold %d%% of the weights, from %s", *counts)
        for what, names in ("Drawn afresh", report.fresh), ("Left unused", report.unused):
            if parts := list(dict.fromkeys(map(matching.part_of, names))):
                logger.info("%s: %d in %s", what, len(names), abridged(parts, _MOST_NAMED))
        if alike := [name for name, why in report.fresh.items() if why == matching.UNRELATED]:
            logger.info(
                "Unrelated kinds there have the same %s. init_match=by_name would load those too.",
                abridged(alike, 4),
            )

    def array(self, item: Path, seed: int, path: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        """Fill one array of the model, shard by shard."""
        names = self.by_path[path]

        def block(name: str, index: Index) -> np.ndarray:
            slot = self.slots[name]
            if name in self.sources:
                return _read(item, self.sources[name], slot.shape, index)
            rows = tuple(slice(row, row + 1) for row in slot.index)
            return materialize.draw_shard(self.specs[path], path, seed, rows + index)[
                (0,) * len(rows)
            ]

        @functools.cache  # for replicas
        def shard(*ranges: range) -> np.ndarray:
            index = tuple(slice(part.start, part.stop) for part in ranges)
            if not self.slots[names[0]].index:
                return np.asarray(block(names[0], index))
            return np.stack([block(name, index[1:]) for name in names[index[0]]])

        def at(index: Index | None) -> np.ndarray:
            parts = zip(index or (), like.shape, strict=True)
            return shard(*(range(size)[part] for part, size in parts))

        return jax.make_array_from_callback(like.shape, like.sharding, at)


def _shapes(tensors: Mapping[str, Slot | ParamSpec | TensorStore]) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _read(item: Path, source: TensorStore, shape: Shape, index: Index) -> np.ndarray:
    """A new token starts as the mean of the old ones, which hardly changes what is predicted."""
    resized = [axis for axis, size in enumerate(shape) if size != source.shape[axis]]
    region = tuple(slice(None) if axis in resized else part for axis, part in enumerate(index))
    with reading(item):
        values = source[region].read().result().astype(np.float32, copy=False)
    for axis in resized:
        mean = values.mean(axis, np.float64, keepdims=True).astype(np.float32)
        tokens = np.minimum(np.arange(shape[axis])[index[axis]], source.shape[axis])
        values = np.concatenate([values, mean], axis).take(tokens, axis)
    return values
