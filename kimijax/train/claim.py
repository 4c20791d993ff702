"""The checks that keep one run from writing into, or building on, a different one."""

import logging
from pathlib import Path

from kimijax.config import Raw, leaves
from kimijax.data import Corpus
from kimijax.errors import UserError
from kimijax.files import is_vacant
from kimijax.train.config import Fork, RunConfig
from kimijax.train.folder import RunFolder

logger = logging.getLogger(__name__)


def check_same_run(folder: RunFolder, config: RunConfig, corpus: Corpus) -> None:
    """Refuse a folder that holds anything but this very run."""
    advice = "Choose another folder with --out."
    if (record := folder.record()) is None:
        if not is_vacant(folder.path):
            raise UserError(f"{folder.path} is not empty, and is not a run folder. {advice}")
    elif record.status == "imported":
        raise UserError(f"{folder.path} holds an imported model. {advice}")
    elif (folder.path / "config.yaml").exists() and (changes := _changes(folder, config, corpus)):
        raise UserError(
            f"{folder.path} holds a different run: {'; '.join(changes.values())}. "
            f"{advice} To resume, restore the settings."
        )


def fork_point(fork: Fork, config: RunConfig, corpus: Corpus) -> Path:
    """The checkpoint to fork from, if this run would have reached that very state by itself."""
    trunk = RunFolder(fork.run)
    changes = _changes(trunk, config, corpus)
    for free in ("train.steps", "optimizer.schedule.cooldown"):
        changes.pop(free, None)
    if changes:
        raise UserError(
            f"train.fork: {fork.run} is a different run: {'; '.join(changes.values())}. "
            "To start from its weights alone, use `init`."
        )
    if fork.step >= config.train.steps or _rates(trunk.config(), fork) != _rates(config, fork):
        raise UserError(
            f"train.fork: the two runs part before step {fork.step}. Fork before either cools down."
        )
    if fork.step not in trunk.checkpoint_steps():
        raise UserError(
            f"train.fork: {fork.run} has checkpoints at {trunk.checkpoint_steps()}, not at "
            f"{fork.step}. Choose one of those; train.keep_steps keeps more."
        )
    return trunk.checkpoints / str(fork.step)


def init_point(init: str, corpus: Corpus) -> Path:
    """The checkpoint to take starting weights from, if they know this corpus's tokens."""
    source = RunFolder(init)
    if source.record() is None:
        raise UserError(
            f"init: {init} is not a run folder. Convert a Hugging Face model with `kimijax import`."
        )
    tokenizer = source.tokenizer()
    if tokenizer is None:
        logger.warning("warning: %s has no tokenizer. Check that data.tokenizer is its own.", init)
    elif tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        raise UserError(
            f"init: {init} uses another tokenizer than the data. "
            f"Set data.tokenizer={source.path / 'tokenizer'}"
        )
    return source.latest_checkpoint()


def _rates(config: RunConfig, fork: Fork) -> list[float]:
    return [config.optimizer.schedule.factor(i, config.train.steps) for i in range(fork.step)]


def _changes(folder: RunFolder, config: RunConfig, corpus: Corpus) -> dict[str, str]:
    """How a config differs from a stored one, by dotted path. Data counts by content alone."""
    try:
        stored = folder.config()
    except UserError:
        if not folder.raw_config()["plugins"]:
            raise
        return {"plugins": "the code of its plugins was different"}
    old, new = (dict(leaves(_without_data(run.identity()))) for run in (stored, config))
    changes = {
        key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    record = folder.record()
    if record and record.data_fingerprint != corpus.fingerprint:
        changes["data"] = "its text, mixture or tokenizer was different"
    return changes


def _without_data(identity: Raw) -> Raw:
    return {key: value for key, value in identity.items() if key != "data"}
