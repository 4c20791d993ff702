"""Run folders for weights that were trained elsewhere: in the user's own loop, or by others."""

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from kimijax import checkpoint, params
from kimijax.config.base import Component, parts, validate
from kimijax.config.code_digest import is_users
from kimijax.config.plugins import Plugin, plugin_of, plugins_of
from kimijax.config.sources import source_of
from kimijax.data import Tokenizer, load_tokenizer
from kimijax.display.formatting import abridged
from kimijax.errors import UserError
from kimijax.export.load import SavedModel, SavedRun
from kimijax.models import LanguageModel, ModelConfig
from kimijax.plan.counts import plan
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import ORIGIN, WITHOUT_CODE, RunFolder
from kimijax.runs.schema import Origin, RunRecord
from kimijax.runtime import distributed
from kimijax.storage import gcs
from kimijax.storage.files import as_path

logger = logging.getLogger(__name__)

# Gentle enough for trained weights. The default recipe is made for pre-training.
_FURTHER_TRAINING = {"kind": "adamw", "lr": 5e-5}
_SEQ_LEN = 1024


def further_training(
    model: ModelConfig, seq_len: int, plugins: Sequence[str] = (), start_token: int | None = None
) -> RunConfig:
    """Return the config of a folder's run, which trains the folder's own weights further."""
    settings = {"train": {"seq_len": seq_len}, "data": {"start_token": start_token}}
    settings |= {"init": ".", "plugins": plugins, "model": model, "optimizer": _FURTHER_TRAINING}
    return validate(RunConfig, settings)


def write_as_run(
    folder: RunFolder, config: RunConfig, tokenizer: Tokenizer | None, origin: Origin | None
) -> RunRecord:
    """Write all but the weights, which belong in checkpoint 0. The record comes last."""
    size = plan(config)
    record = RunRecord("imported", size.params_total, size.params_active, size.flops_per_token)
    if origin:
        origin.write(folder.path / ORIGIN)
    folder.write_setup(config, tokenizer)
    folder.write_record(record)
    return record


def save_model(
    model: LanguageModel,
    path: str | Path,
    tokenizer: Tokenizer | str | Path | None,
    seq_len: int | None,
    start_token: int | None,
    like: SavedModel | None,
) -> Path:
    """Write a folder that appears only when whole. Each process writes the shards that it holds."""
    with contextlib.ExitStack() as stack:
        with distributed.sync_errors():
            _check_whole(model)
            out, settings = as_path(path), _without_spare_mixers(model.config)
            if isinstance(tokenizer, str | Path):
                tokenizer = load_tokenizer(tokenizer)
            if like:
                tokenizer = tokenizer or like.tokenizer()
                seq_len = like.seq_len if seq_len is None else seq_len
            if isinstance(like, SavedRun) and start_token is None:
                start_token = like.run.data.start_token
            copies = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            plugins = enumerate(_plugins_of(settings))
            files = [str(copies / plugin.copy_to(copies, str(n))) for n, plugin in plugins]
            length = _SEQ_LEN if seq_len is None else seq_len
            config = further_training(settings, length, files, start_token)
            _check_tokens(settings.vocabulary, tokenizer, start_token)

        def finish() -> None:
            write_as_run(folder, config, tokenizer, like.origin if like else None)
            stack.close()

        scratch = distributed.on_primary(lambda: str(stack.enter_context(gcs.new_folder(out))))
        folder = RunFolder(scratch)
        with contextlib.closing(checkpoint.Writer(folder.checkpoints)) as writer:
            writer.save(0, {"seconds": 0.0}, weights=params.arrays(model))
            writer.wait()
        distributed.on_primary(finish)
    return out


def _check_whole(model: LanguageModel) -> None:
    """A folder's model is built again from its config, so it has to be what that config builds."""
    if not isinstance(model, LanguageModel):
        raise UserError(
            f"save takes a LanguageModel and then a path, but got {type(model).__name__}. "
            "Save a Flax model of your own with Orbax."
        )
    declared, weights = LanguageModel(model.config), params.arrays(model)
    shapes = {path: spec.shape for path, spec in params.specs(declared).items()}
    found = {path: np.shape(weight) for path, weight in weights.items()}
    if changed := [path for path in shapes | found if shapes.get(path) != found.get(path)]:
        raise UserError(
            f"The model's weights are not those that its config declares: {abridged(changed, 4)}. "
            "Change layers through the config, and save the model from before `for_decoding`."
        )
    for path, weight in weights.items():
        if isinstance(weight, jax.core.Tracer) or not isinstance(weight, jax.Array | np.ndarray):
            raise UserError(f"{path} has no values. Save a created model, and outside jax.jit.")
    built, held = (_classes(each) for each in (declared, model))
    if others := [name for path, name in held.items() if built.get(path) != name]:
        logger.warning(
            "warning: the model's config does not build %s, so the saved model lacks that code.",
            abridged(others, 4),
        )


def _classes(model: LanguageModel) -> dict[str, str]:
    return {path: type(part).__name__ for path, part in ({"": model} | model.parts()).items()}


def _check_tokens(vocabulary: int, tokenizer: Tokenizer | None, start_token: int | None) -> None:
    if start_token is not None and start_token >= vocabulary:
        raise UserError(f"start_token is {start_token}, but the model has {vocabulary} tokens.")
    if tokenizer is None:
        logger.warning("warning: the model is saved without a `tokenizer`, so it takes no text.")
    elif tokenizer.vocab_size > vocabulary:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the model only {vocabulary}. "
            "Pass the one that it was trained with."
        )


def _without_spare_mixers(config: ModelConfig) -> ModelConfig:
    """A plugin's mixer that no layer uses would only ask the folder's reader for trust."""
    used = {*config.pattern, config.last_mixer}
    mixers = {name: m for name, m in config.mixers.items() if name in used or m.is_built_in}
    return config.model_copy(update={"mixers": mixers})


def _plugins_of(config: ModelConfig) -> list[Plugin]:
    """Return the code of the model's own kinds as it ran, and say what cannot be kept."""
    found = [p for p in parts(config) if isinstance(p, Component) and not p.is_built_in]
    own, plugins = {type(part): part.kind for part in found}, plugins_of(found)
    if lost := [k for cls, k in own.items() if not (plugin_of(cls.__module__) or source_of(cls))]:
        logger.warning(
            "warning: the code for %s is not saved, since it is in a notebook, a function or the "
            "script itself. %s",
            *(", ".join(lost), WITHOUT_CODE),
        )
    outside = {name for plugin in plugins for name in plugin.other_imports() if is_users(name)}
    if outside:
        logger.warning(
            "warning: the model's code imports %s from another folder. That is not saved, so it "
            "has to be importable wherever the model is loaded.",
            ", ".join(sorted(outside)),
        )
    return plugins
