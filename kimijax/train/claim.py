"""The checks that keep one run from writing into, or building on, a different one."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from jax.sharding import Mesh

from kimijax import buckets, hosts
from kimijax.config import Raw, leaves
from kimijax.data import Corpus
from kimijax.errors import UserError
from kimijax.files import LOCK, is_vacant
from kimijax.train.config import Fork, RunConfig
from kimijax.train.folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)


def check_same_everywhere(config: RunConfig, corpus: Corpus, mesh: Mesh) -> None:
    """Refuse processes that were started differently: they would wait for each other for ever."""
    hosts.check_all_used(mesh)
    settings = config.to_raw() | {"plugins": config.identity()["plugins"]}
    first, *others = hosts.gather(dict(leaves(settings | {"data": corpus.fingerprint})))
    for index, other in enumerate(others, 1):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise UserError(
                    f"{key} is {first.get(key)!r} in process 0 and {other.get(key)!r} in process "
                    f"{index}. Give every process the same config and the same text."
                )


@contextlib.contextmanager
def held(folder: RunFolder, config: RunConfig, corpus: Corpus) -> Iterator[RunRecord | None]:
    """Hold the folder for this run. Yields its record, if the run has already ended."""
    with contextlib.ExitStack() as stack:

        def take() -> Raw | None:
            _check_same_run(folder, config, corpus)
            stack.enter_context(buckets.exclusive(folder.path))
            _check_same_run(folder, config, corpus)  # another run may have come first
            record = folder.record()
            return dataclasses.asdict(record) if record and record.status != "running" else None

        ended = hosts.by_first(take)
        with hosts.together():
            if not (folder.path / LOCK).exists():
                raise UserError(
                    f"{folder.path} is not the folder that process 0 writes to. Give every process "
                    "the same --out, on a shared file system or in a bucket."
                )
        yield RunRecord(**ended) if ended else None


def starting_point(folder: RunFolder, config: RunConfig, corpus: Corpus) -> tuple[str, bool] | None:
    """The checkpoint to start from, if any, and whether to take more than its weights."""
    if folder.checkpoint_steps():
        return str(folder.latest_checkpoint()), True
    if config.train.fork:
        return str(_fork_point(config.train.fork, config, corpus)), True
    return (str(_init_point(config.init, corpus)), False) if config.init else None


def _check_same_run(folder: RunFolder, config: RunConfig, corpus: Corpus) -> None:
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


def _fork_point(fork: Fork, config: RunConfig, corpus: Corpus) -> Path:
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


def _init_point(init: str, corpus: Corpus) -> Path:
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
