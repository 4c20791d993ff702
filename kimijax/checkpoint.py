"""Orbax checkpoints: one folder per step, holding `weights`, `optimizer` and `progress`.

Weights and optimizer state are stored by dotted path, so reading them needs no class of ours, and
they restore onto any mesh. A step's folder gets its name only once it is complete. A bucket
cannot rename folders, so there Orbax marks a complete one with a file.
"""

import re
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from kimijax import buckets, hosts
from kimijax.errors import UserError
from kimijax.files import absolute, is_remote
from kimijax.params import by_path

_CHUNK_BYTES = 2**25
_COMMIT = "commit_success.txt"


def steps_in(folder: Path) -> list[int]:
    """The steps that have a complete checkpoint, oldest first."""
    return sorted(int(entry.name) for entry in folder.glob("*") if _is_complete(entry))


def _is_complete(step: Path) -> bool:
    """Step 0 is an imported model, for which the run's record vouches."""
    if not step.name.isdigit():
        return False
    return not is_remote(step) or step.name == "0" or (step / _COMMIT).exists()


def _invalidate(step: Path) -> Path:
    """Done before removal, so that a kill cannot leave half a checkpoint that looks whole."""
    if not is_remote(step):
        return step.rename(step.with_suffix(".discarded"))
    (step / _COMMIT).unlink()
    return step


def restore(folder: Path, item: str, outline: Any) -> Any:
    """Read one item of a step's folder into a tree of `ShapeDtypeStruct`s, placed as they say."""
    wanted = by_path(outline)
    if not wanted:
        return outline
    path = absolute(folder / item)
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
        return dict(reader.restore(absolute(folder / "progress")))


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """Store a large array matrix by matrix, in small chunks, so that export can read part of it."""
    if array.nbytes <= _CHUNK_BYTES:
        return ocp.SaveArgs()
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)))


class Writer:
    """Saves and removes in the background while training goes on. Only one may work in a folder.

    With several processes, each makes every call, and writes the shards that it holds.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = absolute(folder)
        self._remover = ThreadPoolExecutor(1)
        self._removals: list[Future[None]] = []
        hosts.by_first(self._clear_up)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def _clear_up(self) -> None:
        if not is_remote(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for entry in list(self._folder.glob("*")):
            if re.fullmatch(r"\d+(.*-tmp.*|\.discarded)?", entry.name) and not _is_complete(entry):
                buckets.remove_tree(entry)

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
        """Waits for any save or removal in progress."""
        self._orbax.wait_until_finished()

        def listing() -> list[int]:
            while self._removals:
                self._removals.pop().result()
            return steps_in(self._folder)

        return hosts.by_first(listing)

    def keep_only(self, steps: Collection[int]) -> None:
        unwanted = set(self.finished_steps()) - set(steps)

        def discard() -> None:
            for step in unwanted:
                remains = _invalidate(self._folder / str(step))
                self._removals.append(self._remover.submit(buckets.remove_tree, remains))

        hosts.by_first(discard)

    def close(self) -> None:
        self._orbax.close()
        self._remover.shutdown()
