"""The checks that keep one run from writing into, or building on, a different one."""

import contextlib
import dataclasses
import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from kimijax.config.base import Raw, leaves
from kimijax.config.plugins import check_unedited, plugin_at
from kimijax.data import Corpus, DataConfig, load_tokenizer
from kimijax.data.tokenizer.kimi import with_chat
from kimijax.errors import UserError
from kimijax.evaluate.sets import EvalSets
from kimijax.runs import inputs
from kimijax.runs.config import Fork, RunConfig
from kimijax.runs.corpora import fingerprint
from kimijax.runs.folder import RunFolder
from kimijax.runs.inputs import Inputs
from kimijax.runs.schema import RunRecord
from kimijax.runs.stages import history
from kimijax.runtime import distributed
from kimijax.storage import gcs
from kimijax.storage.files import LOCK, absolute, is_vacant

logger = logging.getLogger(__name__)

Corpora = Sequence[Corpus]
"""There is one for each stage."""

_OTHER_PLUGINS = "the code of its plugins was different"
_OTHER_DATA = "its text, mixture or tokenizer was different"


def check_same_everywhere(config: RunConfig, corpora: Corpora, sets: EvalSets) -> None:
    """Refuse processes that were started differently: they would wait for each other for ever."""
    settings = config.to_raw() | {"plugins": [plugin_at(file).digest for file in config.plugins]}
    settings["data"] = fingerprint(corpora)
    settings |= {f"data.eval.{name}": each.fingerprint for name, each in sets.items()}
    first, *others = distributed.all_gather(dict(leaves(settings)))
    for index, other in enumerate(others, 1):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise UserError(
                    f"{key} is {first.get(key)!r} in process 0 and {other.get(key)!r} in process "
                    f"{index}. Give every process the same config and the same text."
                )


@contextlib.contextmanager
def lock(folder: RunFolder, config: RunConfig, corpora: Corpora) -> Iterator[RunRecord | None]:
    """Lock the folder for this run. It yields its record, if the run has already ended."""
    with contextlib.ExitStack() as stack:

        def take() -> Raw | None:
            check_unedited(config.plugins)
            _check_same_run(folder, config, corpora)
            stack.enter_context(gcs.exclusive(folder.path))
            _check_same_run(folder, config, corpora)  # another run may have come first
            if (record := folder.record()) and (folder.path / "config.yaml").exists():
                _note_inputs(folder, config)
            return dataclasses.asdict(record) if record and record.status != "running" else None

        ended = distributed.on_primary(take)
        with distributed.sync_errors():
            if not (folder.path / LOCK).exists():
                raise UserError(
                    f"{folder.path} is not the folder that process 0 writes to. Give every process "
                    "the same --out, on a shared file system or in a bucket."
                )
        yield RunRecord(**ended) if ended else None


def starting_point(
    folder: RunFolder, config: RunConfig, corpora: Corpora
) -> tuple[str, bool] | None:
    """Return the checkpoint to start from, if any, and whether to take more than its weights."""
    if folder.checkpoint_steps():
        return str(folder.latest_checkpoint()), True
    if config.train.fork:
        return str(_fork_point(config.train.fork, config, corpora)), True
    return (str(_init_point(config.init, corpora[0])), False) if config.init else None


def _check_same_run(folder: RunFolder, config: RunConfig, corpora: Corpora) -> None:
    """Refuse a folder that holds anything but this very run."""
    advice = "Choose another folder with --out."
    if (record := folder.record()) is None:
        if not is_vacant(absolute(folder.path)):
            raise UserError(f"{folder.path} is not empty, and is not a run folder. {advice}")
    elif record.status == "imported":
        raise UserError(f"{folder.path} holds an imported model. {advice}")
    elif (folder.path / "config.yaml").exists() and (changes := _changes(folder, config, corpora)):
        if fork := _last_shared(folder, config, corpora):
            setting = shlex.quote(f"train.fork={json.dumps(fork.to_raw(), ensure_ascii=False)}")
            advice += f" Both runs begin alike: --set {setting} saves {fork.step} steps."
        raise UserError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            f"{advice} To resume, restore the settings."
        )


def _note_inputs(folder: RunFolder, config: RunConfig) -> None:
    """A run of the first release is taken to have had today's, so that later changes show."""
    stored = inputs.read_inputs(folder.path)
    outgrown = _outgrown(stored or {}, config).items() - config.inputs.items()
    if stored is None and config.inputs:
        inputs.write_inputs(folder.path, config.inputs)
        logger.info(
            "%s does not say which weights and modules it began with, so today's are taken for "
            "them. If they are not, remove its %s once you have put the right ones back.",
            *(folder.path, inputs.FILE),
        )
    elif folder.checkpoint_steps() and outgrown:
        logger.info("The run keeps the starting weights that it took from %s.", config.init)


def _inputs_to_compare(folder: RunFolder, config: RunConfig) -> tuple[Inputs, Inputs]:
    """Return the stored run's and this one's. Weights that are gone stand for what they were."""
    if (stored := inputs.read_inputs(folder.path)) is None:
        return {}, {}
    return stored, inputs.weights_among(stored) | config.inputs


def _outgrown(stored: Inputs, config: RunConfig) -> Inputs:
    """An `init` that was still training has since replaced the checkpoint that was taken."""
    key = f"init: {config.init}"
    return {key: stored[key]} if stored.get(key, "").startswith(inputs.UNFINISHED) else {}


def _last_shared(folder: RunFolder, config: RunConfig, corpora: Corpora) -> Fork | None:
    """Find the latest of another run's checkpoints that this one could fork from."""
    shared = None
    with contextlib.suppress(UserError):
        for step in folder.checkpoint_steps():
            fork = Fork(run=str(folder.path), step=step)
            _fork_point(fork, config, corpora)
            shared = fork
    return shared


def _fork_point(fork: Fork, config: RunConfig, corpora: Corpora) -> Path:
    """Return the checkpoint to fork from, if this run would itself have reached that state."""
    trunk = RunFolder(fork.run)
    changes, parted = [_OTHER_PLUGINS], False
    if stored := _stored(trunk):
        record = trunk.record()
        was, now = _inputs_to_compare(trunk, config)
        old = history(stored, record.fingerprints() if record else [], was, fork.step)
        new = history(config, [corpus.fingerprint for corpus in corpora], now, fork.step)
        parted = old.pop("rates") != new.pop("rates")
        changes = _differences(old, new)
    if changes:
        raise UserError(
            f"train.fork: {fork.run} is a different run: {'; '.join(changes)}. "
            "To start from its weights alone, use `init`."
        )
    if fork.step >= config.train.steps or parted:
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
    """Return the checkpoint to take starting weights from, if they know these tokens."""
    source = RunFolder(init)
    if source.record() is None:
        raise UserError(
            f"init: {init} is not a run folder. Convert a Hugging Face model with `kimijax import`."
        )
    tokenizer, wanted = source.tokenizer(), corpus.tokenizer
    if tokenizer is None:
        is_default = wanted.fingerprint == load_tokenizer(DataConfig().tokenizer).fingerprint
        if is_default and source.raw_config()["model"]["vocab_size"] != wanted.vocab_size:
            raise UserError(
                f"init: {init} has no tokenizer, and its tokens are not bytes. "
                "Set data.tokenizer to the one that it was trained with."
            )
    elif tokenizer.fingerprint != wanted.fingerprint != with_chat(tokenizer).fingerprint:
        raise UserError(
            f"init: {init} uses another tokenizer than the data. "
            f"Set data.tokenizer={source.path / 'tokenizer'}"
        )
    return source.latest_checkpoint()


def _stored(folder: RunFolder) -> RunConfig | None:
    """Read a folder's config, or return None if it needs plugins that are not this run's."""
    try:
        return folder.config()
    except UserError:
        if not folder.raw_config()["plugins"]:
            raise
        return None


def _changes(folder: RunFolder, config: RunConfig, corpora: Corpora) -> list[str]:
    """List how a config differs from a stored one. Data counts by content alone."""
    if (stored := _stored(folder)) is None:
        return [_OTHER_PLUGINS]
    record, (was, now) = folder.record(), _inputs_to_compare(folder, config)
    if record and record.status == "running":
        now |= _outgrown(was, config)
    changes = _differences(_settings(stored, was), _settings(config, now))
    if record and record.data_fingerprint != fingerprint(corpora):
        changes.append(_OTHER_DATA)
    return changes


def _differences(old: Raw, new: Raw) -> list[str]:
    def describe(key: str) -> str:
        if key.startswith("data"):
            return _OTHER_DATA
        if key.startswith("plugins"):
            return _OTHER_PLUGINS
        # A stage lists only the settings in which it departs from the run.
        of_run = key.split(".", 2)[-1] if key.startswith("stages.") else key
        was, now = (side.get(key, side.get(of_run)) for side in (old, new))
        return f"{key} was {was!r} and is now {now!r}"

    return list(dict.fromkeys(describe(key) for key in old | new if old.get(key) != new.get(key)))


def _settings(config: RunConfig, its_inputs: Inputs) -> Raw:
    identity = {key: value for key, value in config.identity().items() if key != "data"}
    return dict(leaves(inputs.resolved(identity, its_inputs)))
