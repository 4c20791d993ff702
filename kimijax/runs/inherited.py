"""The settings that a run takes from what it builds on, where its config leaves them open."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

FIRST_SPLIT: Raw = {"data.split_version": 1}
KEEPS_FIRST_SPLIT = "%s keeps the split of text that it began with. A new --out gets today's."


def with_start_token(config: RunConfig) -> RunConfig:
    """Documents begin as they did when the starting weights were trained."""
    data = config.data
    if not config.init or data.start_token is not None or data.split_version == 1 or data.task:
        return config
    start = RunFolder(config.init).start_token()
    return config if start is None else config.override({"data.start_token": start})


def with_routing_of_init(config: RunConfig) -> RunConfig:
    """Starting weights whose lone expert had the whole weight keep their logits."""
    if not config.init or not (names := config.model.lone_routers()):
        return config
    if not (source := RunFolder(config.init)).record():
        return config
    model, is_first = source.raw_config()["model"], source.split_version() == 1
    lone = {name: part for name in names if (part := model.get(name)) and part.get("top_k") == 1}
    kept = [name for name, part in lone.items() if part.get("normalize", is_first)]
    return config.override({f"model.{name}.normalize": True for name in kept})


def with_stored_split(config: RunConfig, folder: RunFolder) -> RunConfig:
    """A run goes on with the text that it began with, and a fork with that of its trunk."""
    fork = config.train.fork
    begun = RunFolder(fork.run) if fork and not folder.record() else folder
    if config.data.split_version == 1 or not _has_first_split(begun):
        return config
    logger.info(KEEPS_FIRST_SPLIT, begun.path)
    return config.override(FIRST_SPLIT)


def first_split_fingerprints(runs: Iterable[Path]) -> set[str]:
    """Return the data fingerprints of the runs that have the first split."""
    records = (folder.record() for folder in map(RunFolder, runs) if _has_first_split(folder))
    return {record.data_fingerprint for record in records if record and record.data_fingerprint}


def _has_first_split(folder: RunFolder) -> bool:
    """Damage is left for whoever goes on to read the run."""
    with contextlib.suppress(UserError):
        return folder.split_version() == 1
    return False
