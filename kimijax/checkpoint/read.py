"""Reading a checkpoint, and telling damage from a model of another shape."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from orbax.checkpoint._src.metadata import array_metadata_store

from kimijax.errors import UserError
from kimijax.params import by_path
from kimijax.runtime import distributed
from kimijax.storage import gcs
from kimijax.storage.checkpoints import reading, verify_item
from kimijax.storage.files import absolute

Shapes = Mapping[str, tuple[int, ...]]

_MOST_NAMED = 8


class _TidyArrays(ocp.type_handlers.ArrayHandler):
    """When one read fails, Orbax abandons the others, which hold memory and print tracebacks."""

    async def deserialize(self, *arguments: Any, **options: Any) -> Any:
        callers = asyncio.all_tasks()
        try:
            return await super().deserialize(*arguments, **options)
        except Exception:
            while reads := asyncio.all_tasks() - callers:
                await asyncio.gather(*reads, return_exceptions=True)
            raise


def _read(item: Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    arrays = _TidyArrays(array_metadata_store=array_metadata_store.Store())
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    placements = ocp.checkpoint_utils.construct_restore_args(wanted)
    with contextlib.closing(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as reader:
        return reader.restore(epath.Path(item), args=ocp.args.PyTreeRestore(wanted, placements))


def restore(folder: Path, item: str, abstract: Any) -> Any:
    """Read one item of a step's folder into a tree of `ShapeDtypeStruct`s, placed as they say.

    With several processes, each reads its own shards, and all fail if one does.
    """
    wanted = by_path(abstract)
    if not wanted:
        return abstract
    path = absolute(folder / item)
    with distributed.sync_errors(), reading(path):
        verify_item(path)
        try:
            found = _read(path, wanted)
        except Exception:
            open_arrays(path, {name: array.shape for name, array in wanted.items()})
            raise
    return jax.tree.unflatten(jax.tree.structure(abstract), [found[name] for name in wanted])


def open_arrays(
    item: Path, shapes: Shapes, context: tensorstore.Context | None = None
) -> dict[str, tensorstore.TensorStore]:
    """Open an item's arrays for reading in part, if it holds just those of these shapes."""
    with reading(item):
        verify_item(item)
        metadata = json.loads((item / "_METADATA").read_bytes())
        store: Any = gcs.kvstore(item)
        if (item / "manifest.ocdbt").exists():  # as Orbax tells; older metadata does not say
            store = {"driver": "ocdbt", "base": store}
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            "recheck_cached_data": False,
            "fill_missing_data_reads": False,  # a lost chunk is an error, not zeros
        }
        paths = [entry["key_metadata"][0]["key"] for entry in metadata["tree_metadata"].values()]
        arrays = {
            path: tensorstore.open(spec | {"path": path}, read=True, context=context).result()
            for path in paths
        }
    _check_shapes(item, {path: array.shape for path, array in arrays.items()}, shapes)
    return arrays


def _check_shapes(item: Path, stored: Shapes, wanted: Shapes) -> None:
    differences = [
        f"\n  {path} is {stored.get(path, 'absent')} there and {wanted.get(path, 'absent')} here"
        for path in {**wanted, **stored}
        if stored.get(path) != wanted.get(path)
    ]
    if differences:
        rest = len(differences) - _MOST_NAMED
        listing = "".join(differences[:_MOST_NAMED]) + f"\n  and {rest} more" * (rest > 0)
        raise UserError(
            f"{item} belongs to a model of another shape:{listing}\n"
            "Take the `model` settings from the config.yaml of that run."
        )
