"""Orbax checkpoints: one folder per step, holding `weights`, `optimizer` and `progress`.

Weights and optimizer state are stored by dotted path, so reading them needs no class of ours, and
they restore onto any mesh. A step's folder gets its name only once it is complete.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from kimijax import hosts
from kimijax.errors import UserError
from kimijax.params import by_path

_CHUNK_BYTES = 2**25


def steps_in(folder: Path) -> list[int]:
    """The steps that have a complete checkpoint, oldest first."""
    return sorted(int(entry.name) for entry in folder.glob("*") if entry.name.isdigit())


def restore(folder: Path, item: str, outline: Any) -> Any:
    """Read one item of a step's folder into a tree of `ShapeDtypeStruct`s, placed as they say."""
    wanted = by_path(outline)
    if not wanted:
        return outline
    path = (folder / item).resolve()
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
        try:
            found = reader.restore(path, args=ocp.args.StandardRestore(wanted))
        except Exception as error:  # Orbax reports damage as a bare Exception, too
            raise UserError(
                f"{path} is damaged, or belongs to a model of another shape: {str(error)[:300]}\n"
                "Use the config it was trained with, or move this step's folder away."
            ) from error
    return jax.tree.unflatten(jax.tree.structure(outline), [found[name] for name in wanted])


def restore_progress(folder: Path) -> dict[str, Any]:
    with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
        return dict(reader.restore((folder / "progress").resolve()))


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """Store a large array matrix by matrix, in small chunks, so that export can read part of it."""
    if array.nbytes <= _CHUNK_BYTES:
        return ocp.SaveArgs()
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)))


class Writer:
    """Saves in the background while training goes on. Only one may work in a folder.

    With several processes, each makes every call, and writes the shards that it holds.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        hosts.by_first(self._clear_up)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def _clear_up(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for unfinished in (*self._folder.glob("*-tmp*"), *self._folder.glob("*.discarded")):
            shutil.rmtree(unfinished)

    def save(self, step: int, progress: dict[str, Any], **trees: Any) -> None:
        items = {name: by_path(tree) for name, tree in trees.items()}
        arrays = {
            name: ocp.args.StandardSave(item, save_args=jax.tree.map(_chunking, item))
            for name, item in items.items()
            if item
        }
        args = ocp.args.Composite(progress=ocp.args.JsonSave(progress), **arrays)
        self._orbax.save(self._folder / str(step), args=args)

    def finished_steps(self) -> list[int]:
        """Waits for a save in progress."""
        self._orbax.wait_until_finished()
        return hosts.by_first(lambda: steps_in(self._folder))

    def keep_only(self, steps: Collection[int]) -> None:
        unwanted = set(self.finished_steps()) - set(steps)
        hosts.by_first(lambda: self._discard(unwanted))

    def _discard(self, steps: Collection[int]) -> None:
        for step in steps:
            # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
            shutil.rmtree((self._folder / str(step)).rename(self._folder / f"{step}.discarded"))

    def close(self) -> None:
        self._orbax.close()
