"""The state that a run starts from: it resumes, forks, takes its `init`, or begins afresh."""

import logging
from pathlib import Path
from typing import NamedTuple

import jax

from kimijax import checkpoint, params
from kimijax.config.base import Raw
from kimijax.errors import DamagedError
from kimijax.models import LanguageModel
from kimijax.runs.folder import RunFolder
from kimijax.runs.schema import InitReport, RunRecord
from kimijax.runtime import distributed
from kimijax.storage.files import as_path
from kimijax.storage.integrity import read_progress
from kimijax.train import identity
from kimijax.train.pipeline import Pipeline
from kimijax.train.setup import RunSetup, StageSetup
from kimijax.train.step import TrainState, Weights
from kimijax.train.transfer import load_matching

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """Where training begins. The rest is of the run that led there, if there was one."""

    pipeline: Pipeline
    step: int = 0
    seconds: float = 0.0
    metrics: tuple[Raw, ...] = ()
    record: RunRecord | None = None
    init: InitReport | None = None


def start_or_resume(run: RunSetup) -> Start:
    found = distributed.on_primary(
        lambda: identity.starting_point(run.folder, run.config, run.corpora)
    )
    source, resumes = (as_path(found[0]), found[1]) if found else (None, False)
    if source and resumes:
        older = distributed.on_primary(run.folder.checkpoint_steps)[:-1]
        return _resume(run, [source, *(source.parent / str(step) for step in reversed(older))])
    with jax.set_mesh((setup := run.setups[0]).mesh):
        weights, report = _initial_weights(setup, source)
        state = setup.step.initial_state(weights)
    return Start(Pipeline(setup, state, 0, None), init=report)


def _resume(run: RunSetup, sources: list[Path]) -> Start:
    """Resume from the first of these checkpoints that is not damaged."""
    for source in sources:
        setup = run.setup_at(step := int(source.name))
        try:
            with distributed.sync_errors():
                progress = read_progress(source)
            state = _restore_state(setup, source, with_optimizer=True)
            break
        except DamagedError:
            if source == sources[-1]:
                raise
            logger.warning("warning: %s is damaged, so the one before it is taken.", source)
    logger.info("Going on from %s", source)
    saved = progress.get("objective") if step > setup.stage.start else None
    pipeline = Pipeline(setup, state, step, saved)
    with distributed.sync_errors():
        earlier = RunFolder(source.parent.parent)
        rows, record = earlier.metrics() if distributed.is_primary() else [], earlier.record()
    # An evaluation follows its step's checkpoint, so it is repeated.
    rows = [row for row in rows if row["step"] + ("eval_loss" in row) <= step]
    return Start(pipeline, step, progress["seconds"], tuple(rows), record)


def next_stage(run: RunSetup, previous: Pipeline) -> Pipeline:
    """Begin the next stage from the checkpoint of the last, so that its mesh may be another."""
    step = previous.setup.stage.stop
    setup = run.setup_at(step + 1)
    kinds = {
        (s.stage.config.optimizer.kind, s.objective.on_policy) for s in (setup, previous.setup)
    }
    keeps_optimizer = len(kinds) == 1 and setup.frozen == previous.setup.frozen
    previous.close()
    state = _restore_state(
        setup, run.folder.checkpoints / str(step), with_optimizer=keeps_optimizer
    )
    return Pipeline(setup, state, step, None)


def _restore_state(setup: StageSetup, source: Path, *, with_optimizer: bool) -> TrainState:
    with jax.set_mesh(setup.mesh):
        abstract = setup.step.abstract_state()
        weights = checkpoint.restore(source, "weights", abstract.weights)
        if not with_optimizer:
            return setup.step.initial_state(weights)
        optimizer = checkpoint.restore(source, "optimizer", abstract.optimizer)
        return setup.step.state_of(weights, optimizer)


def _initial_weights(setup: StageSetup, init: Path | None) -> tuple[Weights, InitReport | None]:
    config, report = setup.stage.config, None
    if init is None:
        model = LanguageModel.create(config.model, config.seed, setup.mesh)
    else:
        model, report = load_matching(
            init, config.model, config.init_match, config.seed, setup.mesh
        )
    return params.arrays(model), report
