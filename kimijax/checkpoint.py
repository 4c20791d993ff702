"""Orbax checkpoints: one folder per step, holding `weights`, `optimizer` and `progress`.

Weights and optimizer state are stored by dotted path, so reading them needs no class of ours, and
they restore onto any mesh. A step's folder gets its name only once it is complete. A bucket
cannot rename folders, so there Orbax marks a complete one with a file.

Each chunk of an array ends in a CRC-32C, which TensorStore checks whenever it reads that chunk.
The small files that describe the arrays are sealed.
"""

import asyncio
import contextlib
import errno
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization.types import NoCompression

from kimijax.errors import UserError
from kimijax.params import by_path
from kimijax.runtime import distributed
from kimijax.storage import gcs, integrity
from kimijax.storage.files import absolute, is_remote
from kimijax.storage.integrity import COMMIT_MARKER, is_complete, reading, steps_in, verify_item

CRC = {"name": "crc32c"}
"""Zarr's codec that ends a chunk in its checksum."""

_CHUNK_BYTES = 2**25
_BYTES_IN_FLIGHT = 96 * 10**9  # as Orbax's standard handler allows
_DESCRIPTIONS = ("progress/metadata", "*/_METADATA", "*/*/zarr.json")
_MOST_NAMED = 8


def seal_step(step: Path) -> None:
    """Cover the files that have no checksum of their own."""
    found = (file for pattern in _DESCRIPTIONS for file in step.glob(pattern))
    integrity.seal(step, [file.relative_to(step).as_posix() for file in found])


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failure to write, which Orbax and TensorStore report in several ways."""
    logging.getLogger("absl").addFilter(_is_news)
    try:
        yield
    except (OSError, ValueError) as error:
        logging.getLogger("asyncio").addFilter(_is_not_abandoned)
        number = re.search(r"os_error_code='(\d+)'", str(error))
        code = int(number[1]) if number else getattr(error, "errno", None) or 0
        raise UserError(
            f"{folder}: a checkpoint could not be written: "
            f"{os.strerror(code) if code in errno.errorcode else str(error)[:300]}. "
            "Any earlier one is kept. Check the free space and the access, and repeat the command."
        ) from error


class _Checksummed(NoCompression):
    """Orbax has no public way to name a codec. Compression would save a twelfth of float32."""

    def zarr3_codec(self) -> Any:
        return CRC


class _SealedStep(ocp.CompositeCheckpointHandler):
    def finalize(self, directory: Any) -> None:
        """The primary process calls this, once all have written and before the step counts."""
        super().finalize(directory)
        seal_step(directory)


@ocp.args.register_with_handler(_SealedStep, for_save=True, for_restore=True)
class _StepItems(ocp.args.Composite):
    pass


def _checkpointer() -> ocp.AsyncCheckpointer:
    arrays = ocp.BasePyTreeCheckpointHandler(
        use_zarr3=True, compression_spec=_Checksummed(), save_concurrent_bytes=_BYTES_IN_FLIGHT
    )
    handlers = ocp.DefaultCheckpointHandlerRegistry()
    handlers.add("progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
    handlers.add(None, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(handler_impl=arrays))
    # Were a folder made in the background, the writers would wait for it in vain on a full disk.
    options = ocp.AsyncOptions(
        timeout_secs=distributed.PATIENCE_SECONDS, create_directories_asynchronously=False
    )
    step = _SealedStep(
        handler_registry=handlers, composite_options=ocp.CompositeOptions(async_options=options)
    )
    return ocp.AsyncCheckpointer(step, async_options=options)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs the traceback of an error that it then raises, and notes any plain checkpoint."""
    is_raised = record.exc_info and "orbax" in record.pathname
    return not (is_raised or "Skipping merge of OCDBT" in record.getMessage())


def _is_not_abandoned(record: logging.LogRecord) -> bool:
    """The other writes of a failed save are logged whenever they are collected."""
    return "exception was never retrieved" not in record.getMessage()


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
        distributed.on_primary(self._clear_up)
        self._orbax = _checkpointer()

    def _clear_up(self) -> None:
        if not is_remote(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for entry in list(self._folder.glob("*")):
            if re.fullmatch(r"\d+(.*-tmp.*|\.discarded)?", entry.name) and not is_complete(entry):
                gcs.remove_tree(entry)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Half a checkpoint must not keep the disk full."""
        try:
            with writing(self._folder):
                yield
        except UserError:
            if distributed.is_primary():
                with contextlib.suppress(OSError):
                    self._clear_up()
            raise

    def save(self, step: int, progress: dict[str, Any], **trees: Any) -> None:
        items = {name: by_path(tree) for name, tree in trees.items()}
        arrays = {
            name: ocp.args.PyTreeSave(item, save_args=jax.tree.map(_chunking, item))
            for name, item in items.items()
            if item
        }
        args = _StepItems(progress=ocp.args.JsonSave(progress), **arrays)
        with self._saving():
            self._orbax.save(self._folder / str(step), args=args)

    def wait(self) -> list[int]:
        """Wait for any save or removal in progress, and return the complete steps."""
        with self._saving():
            self._orbax.wait_until_finished()

        def listing() -> list[int]:
            while self._removals:
                self._removals.pop().result()
            return steps_in(self._folder)

        return distributed.on_primary(listing)

    def keep_only(self, steps: Collection[int]) -> None:
        unwanted = set(self.wait()) - set(steps)

        def discard() -> None:
            for step in (self._folder / str(number) for number in unwanted):
                # It is invalidated first, so that a kill cannot leave half of it looking whole.
                if is_remote(step):
                    (step / COMMIT_MARKER).unlink()
                else:
                    step = step.rename(step.with_suffix(".discarded"))
                self._removals.append(self._remover.submit(gcs.remove_tree, step))

        distributed.on_primary(discard)

    def close(self) -> None:
        try:
            with self._saving():
                self._orbax.close()
        finally:
            self._remover.shutdown()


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


def restore(folder: Path, item: str, abstract: Any) -> Any:
    """Read one item of a step's folder into a tree of `ShapeDtypeStruct`s, placed as they say.

    With several processes, each reads its own shards, and all fail if one does.
    """
    wanted = by_path(abstract)
    if not wanted:
        return abstract
    path = absolute(folder / item)
    arrays = _TidyArrays(array_metadata_store=array_metadata_store.Store())
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    args = ocp.args.PyTreeRestore(wanted, ocp.checkpoint_utils.construct_restore_args(wanted))
    reader = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    with distributed.sync_errors(), reading(path), contextlib.closing(reader):
        verify_item(path)
        try:
            found = reader.restore(epath.Path(path), args=args)
        except Exception:
            open_arrays(path, {name: array.shape for name, array in wanted.items()})
            raise
    return jax.tree.unflatten(jax.tree.structure(abstract), [found[name] for name in wanted])


def stored_arrays(
    item: Path, context: tensorstore.Context | None = None
) -> dict[str, tensorstore.TensorStore]:
    """Open an item's arrays for reading in part."""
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
        return {
            path: tensorstore.open(spec | {"path": path}, read=True, context=context).result()
            for path in paths
        }


def open_arrays(
    item: Path, wanted: Mapping[str, tuple[int, ...]], context: tensorstore.Context | None = None
) -> dict[str, tensorstore.TensorStore]:
    """Return `stored_arrays`, if the item holds just those of these shapes."""
    arrays = stored_arrays(item, context)
    stored = {path: array.shape for path, array in arrays.items()}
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
    return arrays
