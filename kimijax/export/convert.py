"""The two conversions. Each streams in bounded memory, and its folder appears only when whole."""

import dataclasses
import itertools
import logging
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kimijax.buckets import new_folder
from kimijax.config import Raw, validate
from kimijax.data import Tokenizer
from kimijax.data.tokenizer import ByteTokenizer
from kimijax.errors import UserError
from kimijax.export import shards
from kimijax.export.card import model_card
from kimijax.export.families import Family, family_for
from kimijax.export.fields import read_json
from kimijax.export.hugging_face import EXPORT_RECORD, SavedHuggingFace
from kimijax.export.locate import open_model
from kimijax.export.saved import FORMAT_VERSION, Origin, SavedModel
from kimijax.export.slices import SliceWriter
from kimijax.export.tensors import Precision, Tensor, in_storage_order, weight_shapes
from kimijax.export.verify import Verification, verify
from kimijax.files import (
    as_path,
    atomic_folder,
    is_remote,
    local_path,
    to_json,
    write_atomic,
    write_record,
)
from kimijax.train import RunConfig, RunFolder, RunRecord, plan

logger = logging.getLogger(__name__)

# Gentle enough for trained weights. The default recipe is made for pre-training.
_FURTHER_TRAINING = {"kind": "adamw", "lr": 5e-5}


@dataclasses.dataclass(frozen=True)
class Exported:
    out: Path
    model_type: str
    remote_code: bool
    dtype: Precision
    verification: Verification


@dataclasses.dataclass(frozen=True)
class Imported:
    out: Path
    params: int
    dtype: Precision
    has_tokenizer: bool


def export_model(
    path: str | Path,
    out: str | Path,
    *,
    dtype: Precision | None = None,
    verified: bool = True,
    trust_plugins: bool = False,
) -> Exported:
    """Write a Hugging Face folder, by default in the precision that loses nothing.

    If PyTorch disagrees with JAX, the folder is set aside under another name and this raises.
    """
    out = local_path(out, "an export")
    saved = open_model(path, trust_plugins=trust_plugins)
    family, tokenizer = family_for(saved.config), saved.tokenizer()
    precision = dtype or saved.exact_precision()
    with atomic_folder(out) as folder:
        _write_weights(folder, saved, family, precision)
        _write_settings(folder, saved, family, precision, tokenizer)
        verification = Verification("not verified", "verification was turned off")
        if verified:
            verification = verify(saved, folder, precision)
        record = {
            "verification": dataclasses.asdict(verification),
            "seq_len": saved.seq_len,
            "model": saved.config.to_raw(),
        }
        write_record(folder / EXPORT_RECORD, record, version=FORMAT_VERSION)
        card = model_card(saved, family, precision, verification, tokenizer is not None)
        write_atomic(folder / "README.md", card)
        if verification.status == "failed":
            names = (
                folder.with_name(f"{out.resolve().name}-failed-{n}") for n in itertools.count(1)
            )
            kept = folder.rename(next(name for name in names if not name.exists()))
            raise UserError(
                f"{verification.summary()}. Nothing was written to {out}. Do not use the folder "
                f"kept in {kept}. Unless the weights have diverged, please report this as a bug."
            )
    return Exported(out, family.model_type, bool(family.code), precision, verification)


def import_model(path: str | Path, out: str | Path, *, dtype: Precision | None = None) -> Imported:
    """Write a run folder whose config.yaml trains the model further."""
    out = as_path(out)
    if RunFolder(path).record():
        raise UserError(f"{path} is a run folder already. To train from it, set init={path}")
    saved = open_model(path)
    assert isinstance(saved, SavedHuggingFace)
    precision, tokenizer = dtype or saved.exact_precision(), saved.tokenizer()
    if tokenizer is None:
        logger.warning("warning: %s has no tokenizer.json or tiktoken.model to import.", path)
    settings = {"optimizer": _FURTHER_TRAINING, "train": {"seq_len": saved.seq_len}}
    config = validate(RunConfig, {"init": ".", "model": saved.config.to_raw(), **settings})
    size = plan(config)
    tensors = family_for(saved.config).tensors(saved.config)
    with new_folder(out) as scratch:
        folder = RunFolder(scratch)
        item = folder.checkpoints / "0" / "weights"
        _check_room(scratch, tensors, precision)
        writer = SliceWriter(item, weight_shapes(saved.config), tensors, precision)
        for band in _stream(saved, tensors):
            writer.write(*band)
        saved.origin.save(scratch)
        folder.write_setup(config, tokenizer)
        folder.write_record(
            RunRecord("imported", size.params_total, size.params_active, size.flops_per_token)
        )
    return Imported(out, size.params_total, precision, tokenizer is not None)


def _stream(saved: SavedModel, tensors: list[Tensor]) -> Iterator[tuple[Tensor, slice, np.ndarray]]:
    logged_at = time.monotonic()
    for done, tensor in enumerate(tensors):
        if time.monotonic() - logged_at > 10:
            logger.info("tensor %d of %d", done, len(tensors))
            logged_at = time.monotonic()
        for rows in tensor.bands():
            yield tensor, rows, saved.read(tensor, rows)


def _check_room(folder: Path, tensors: list[Tensor], precision: Precision) -> None:
    """A conversion can take hours, so a disk that is too small should be known at once."""
    needed = sum(math.prod(t.shape) * t.dtype(precision).itemsize for t in tensors)
    if not is_remote(folder) and needed > (free := shutil.disk_usage(folder).free) > 0:
        raise UserError(
            f"The weights take {needed / 1e9:.1f} GB in {precision}, but {folder.parent} has "
            f"{free / 1e9:.1f} GB free. Choose another --out, or --dtype bfloat16."
        )


def _write_weights(folder: Path, saved: SavedModel, family: Family, precision: Precision) -> None:
    tensors = family.tensors(saved.config)
    _check_room(folder, tensors, precision)
    layout = {tensor.name: (tensor.dtype(precision), tensor.shape) for tensor in tensors}
    for name, shape in family.empty_tensors(saved.config).items():
        layout[name] = (tensors[0].dtype(precision), shape)
    placed = shards.lay_out(folder, layout)
    for tensor, rows, values in _stream(saved, in_storage_order(tensors)):
        placed[tensor.name].write(values, rows.start)
    shards.sync(placed)


def _write_settings(
    folder: Path,
    saved: SavedModel,
    family: Family,
    precision: Precision,
    tokenizer: Tokenizer | None,
) -> None:
    if tokenizer:
        tokenizer.save(folder)
        if saved.origin is None or isinstance(tokenizer, ByteTokenizer):
            _begin_with_eos(folder)
    origin = saved.origin or _own_origin(saved, tokenizer)
    for file in family.code:
        shutil.copyfile(file, folder / file.name)
    usage = {
        "max_position_embeddings": origin.max_positions,
        **origin.token_ids,
        "dtype": precision,
    }
    _write_json(folder / "generation_config.json", origin.generation)
    _write_json(folder / "config.json", family.write(saved.config) | usage)


def _own_origin(saved: SavedModel, tokenizer: Tokenizer | None) -> Origin:
    """In kimijax's training text, eos both begins and ends a document."""
    eos = tokenizer.eos_id if tokenizer else None
    ids = {"bos_token_id": eos, "eos_token_id": eos}
    ropes = [getattr(spec.mixer, "rope", None) for spec in saved.config.layer_specs()]
    stretched = [r.factor * r.original_length for r in ropes if r and hasattr(r, "factor")]
    length = round(max([saved.seq_len, *stretched]))
    # A pad token in config.json would freeze its embedding in fine-tuning.
    return Origin(saved.name, length, ids | {"pad_token_id": None}, ids | {"pad_token_id": eos})


def _begin_with_eos(folder: Path) -> None:
    """Fit a saved tokenizer to a model that never saw a bos token, and let it pad batches."""
    settings = read_json(folder / "tokenizer_config.json")
    settings |= {
        "bos_token": settings["eos_token"],
        "pad_token": settings["eos_token"],
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for name in ("add_bos_token", "add_eos_token"):
        settings.pop(name, None)
    _write_json(folder / "tokenizer_config.json", settings)
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    pipeline = read_json(folder / "tokenizer.json") | {"post_processor": None}
    write_atomic(folder / "tokenizer.json", to_json(pipeline))


def _write_json(path: Path, content: Raw) -> None:
    write_atomic(path, to_json(content, indent=2) + "\n")
