"""The training loop. Its whole state is a checkpoint, so it can be killed at any moment."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from kimijax import checkpoint, params
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import Score, Scorer
from kimijax.evaluate.sets import EvalSets, columns
from kimijax.models import LanguageModel
from kimijax.runs.config import RunConfig
from kimijax.runs.corpora import epochs, fingerprint
from kimijax.runs.folder import INIT_REPORT, Scores
from kimijax.runs.schema import RunRecord
from kimijax.runs.stages import Stage, tokens_up_to
from kimijax.runtime import distributed, process
from kimijax.train import diagnostics, identity, layer_stats, loggers, resume
from kimijax.train.pipeline import StepResult
from kimijax.train.provenance import with_provenance
from kimijax.train.setup import RunSetup, StageSetup
from kimijax.train.worker import Worker

logger = logging.getLogger(__name__)


def train(config: RunConfig, out: str | Path, *, worker: Worker | None = None) -> RunRecord:
    """Run or resume a run in the folder `out`. One that has ended is returned as it is.

    A finished run is first scored on any evaluation set that it has no score for.
    A stop signal saves a checkpoint, then raises KeyboardInterrupt. After
    `jax.distributed.initialize`, every process makes this call, and they train together.
    Successive calls with one `worker` compile once for runs of one shape.
    """
    process.use_compile_cache()
    run = RunSetup.of(config, out)
    identity.check_same_everywhere(run.config, run.corpora, run.sets)
    (worker := worker or Worker()).take(run)
    with identity.lock(run.folder, run.config, run.corpora) as ended:
        if ended is None:
            with contextlib.ExitStack() as resources:
                return Trainer(run, worker, resources).train()
        if ended.status == "finished":
            _score_new_sets(run, worker)
        return ended


class DivergedError(Exception):
    """Its arguments are the reason, and the first step whose weights cannot be trusted."""


class Trainer:
    """One trainer for pre-training, SFT and RL. Each stage's `Objective` is all that differs."""

    def __init__(self, run: RunSetup, worker: Worker, resources: contextlib.ExitStack) -> None:
        """Restore and compile, and only then write, so that bad input leaves no trace."""
        self.run, self.worker, config = run, worker, run.config
        self.kept = {*config.train.keep_steps, *(stage.stop for stage in run.stages)}
        distributed.on_primary(lambda: loggers.check_installed(config.train.trackers))
        record = _planned_record(run)
        with worker.preparing(threading.Event()):
            start = resume.start_or_resume(run)
            self.pipeline, self.step, self.seconds, rows, earlier, init = start
            worker.compile_ahead(self.pipeline)
        self.record = with_provenance(record, earlier)
        self.last_logged = self.step, self.seconds
        self.stop = resources.enter_context(process.deferred_stop())
        self._write_record("running")
        distributed.on_primary(lambda: run.folder.write_setup(config, run.corpora[0].tokenizer))
        if init:
            distributed.on_primary(lambda: init.write(run.folder.path / INIT_REPORT))
        self.metrics = resources.enter_context(loggers.MetricsLogger(run.folder, config))
        self.metrics.open(self.step, rows)
        self.checkpoints = checkpoint.Writer(run.folder.checkpoints)
        resources.callback(self.checkpoints.close)
        self.checkpoints.keep_only(range(self.step + 1))  # Any later one is damaged.
        self.show = resources.enter_context(process.progress_bar(self.step, config.train.steps))

    @property
    def stage(self) -> Stage:
        return self.pipeline.setup.stage

    def train(self) -> RunRecord:
        try:
            score = self.train_stage()
            while self.step < self.run.config.train.steps:
                if self.step not in self.checkpoints.wait():  # The run was forked here.
                    self.save()
                    self.checkpoints.wait()
                with self.worker.preparing(self.stop):
                    self.pipeline = resume.next_stage(self.run, self.pipeline)
                    self.worker.compile_ahead(self.pipeline)
                score = self.train_stage()
        except DivergedError as error:
            reason, first_bad_step = error.args
            return self._end("diverged", range(first_bad_step), reason=reason)
        scores = {name: getattr(score, name) for name in ("loss", "bits_per_byte", "accuracy")}
        return self._end("finished", self.kept, **scores)

    def train_stage(self) -> Score | None:
        """Step, log, save and evaluate, to the end of the stage. Return its last score."""
        setup, settings = self.pipeline.setup, self.stage.config.train
        with jax.set_mesh(setup.mesh), self.worker.stepping(setup, self.stop) as count:
            # RL is scored where it starts. A resumed run repeats its checkpoint's evaluation.
            is_new = self.step == self.stage.start
            is_due = setup.objective.on_policy if is_new else self._due(settings.eval_every)
            score = self.evaluate() if is_due else None
            steps = self.pipeline.steps(self._pauses, self.stop)
            for result in self.metrics.profiled(steps, self.step, self.stage):
                self.step, self.seconds = self.step + 1, self.seconds + count(result.seconds)
                self.log(result)
                if result.stopping or self._saves(self.step):
                    self.save()
                if result.stopping:
                    raise KeyboardInterrupt
                if self._due(settings.eval_every):
                    score = self.evaluate()
        return score

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.stage.stop

    def _saves(self, step: int) -> bool:
        return step in self.kept or step % self.stage.config.train.checkpoint_every == 0

    def _pauses(self, step: int) -> bool:
        """Whether more than logging follows this step, so that the next one has to wait."""
        evaluates = step % self.stage.config.train.eval_every == 0
        return evaluates or self._saves(step) or step in self.metrics.profile_bounds

    def log(self, result: StepResult) -> None:
        """Log the step if it is due, and stop if it has diverged."""
        setup, stage, metrics = self.pipeline.setup, self.stage, result.metrics
        limit = stage.config.train.max_loss or setup.objective.max_loss()
        norm = diagnostics.grad_norm(metrics)
        healthy = metrics.loss <= limit and math.isfinite(norm)
        if self._due(stage.config.train.log_every) or self.step == stage.start + 1 or not healthy:
            pace = (self.step - self.last_logged[0]) / (self.seconds - self.last_logged[1])
            self.last_logged = self.step, self.seconds
            self.metrics.write(
                self.step,
                **diagnostics.summarise(metrics, stage.config, setup.step.clipped),
                **setup.objective.metrics(metrics.stats),
                lr=stage.learning_rate(self.step - 1),
                tokens=tokens_up_to(self.run.stages, self.step),
                **diagnostics.speeds(
                    pace * stage.tokens_per_step, stage.flops_per_token, setup.mesh
                ),
            )
        if not healthy:
            reason = f"loss {metrics.loss:.4g} (limit {limit:.4g}), gradient norm {norm:.4g}"
            raise DivergedError(reason, self.step - 1)
        self.show(self.step, float(metrics.loss))

    def save(self) -> None:
        # The previous checkpoint stays until a later step has shown that this one is sound.
        self.checkpoints.keep_only({*self.checkpoints.wait()[-1:], *self.kept})
        self.metrics.sync()
        progress = {"seconds": self.seconds, "objective": self.pipeline.setup.objective.state()}
        weights, optimizer, _ = self.pipeline.state
        self.checkpoints.save(self.step, progress, weights=weights, optimizer=optimizer)
        self._write_record("running")

    def evaluate(self) -> Score:
        setup, model, folder = self.pipeline.setup, self.pipeline.model(), self.run.folder
        score = setup.objective.evaluate(model, setup.parallelism.microbatches)
        optional = {"accuracy": score.accuracy, "vision_loss": score.vision_loss}
        row = {f"eval_{name}": x for name, x in optional.items() if x is not None}
        row |= {f"eval_{name}": x for name, x in score.others.items()}
        if math.isfinite(score.loss):
            row |= columns(_score_sets(self.run, setup, self.run.sets, model, self.step))
        reported = layer_stats.readings(score.stats, model.config)
        row |= layer_stats.columns((r for r in reported if r.stat.probe), model.config.layers)
        if score.transcripts:
            distributed.on_primary(lambda: folder.write_transcripts(self.step, score.transcripts))
        self.metrics.write(
            self.step, eval_loss=score.loss, bits_per_byte=score.bits_per_byte, **row
        )
        if not math.isfinite(score.loss):
            raise DivergedError(f"held-out loss {score.loss}", self.step)
        by_depth = layer_stats.by_depth(reported, model.config)
        distributed.on_primary(lambda: folder.write_diagnostics({"step": self.step, **by_depth}))
        return score

    def _end(self, status: str, kept: Collection[int], **outcome: Any) -> RunRecord:
        """The record comes last, because nothing is repaired in a run that has ended."""
        self.checkpoints.keep_only(kept)
        self.checkpoints.wait()
        self.metrics.sync()
        return self._write_record(status, **outcome)

    def _write_record(self, status: Any, **outcome: Any) -> RunRecord:
        devices = self.pipeline.setup.mesh.devices
        outcome["device"] = f"{devices.size} x {devices.flat[0].device_kind}"
        record = dataclasses.replace(
            self.record, status=status, step=self.step, seconds=self.seconds, **outcome
        )
        distributed.on_primary(lambda: self.run.folder.write_record(record))
        return record


def _planned_record(run: RunSetup) -> RunRecord:
    plan = run.plan
    logger.info("%s parameters", f"{plan.params_total:,}")
    passes = epochs(run.corpora, [s.data_rows * s.config.train.seq_len for s in run.stages])
    if passes > 1:
        logger.warning(
            "warning: this run repeats its data (%.3g passes), which flatters the training "
            "loss and bends a scaling law. Add text with --data, or train less.",
            passes,
        )
    return RunRecord(
        status="running",
        params=plan.params_total,
        params_active=plan.params_active,
        flops_per_token=plan.flops_per_token,
        steps=run.config.train.steps,
        tokens=plan.tokens,
        flops=plan.flops,
        epochs=passes,
        data_fingerprint=fingerprint(run.corpora),
    )


def _score_sets(
    run: RunSetup, setup: StageSetup, sets: EvalSets, model: LanguageModel, step: int
) -> Scores:
    """Tasks take long, so they wait for the last step, whose scores alone are stored."""
    is_last = step == run.config.train.steps
    settings, tokenizer = setup.stage.config.train, run.corpora[-1].tokenizer
    size = settings.batch_size // setup.parallelism.microbatches
    scorer = Scorer(model, tokenizer, size, settings.seq_len, run.config.data.start_token)
    scores = {name: s.score(scorer) for name, s in sets.items() if is_last or s.is_text}
    if is_last and scores:
        stored = {sets[name].fingerprint: each for name, each in scores.items()}
        distributed.on_primary(lambda: run.folder.write_scores(stored))
    return scores


def _score_new_sets(run: RunSetup, worker: Worker) -> None:
    """Score a finished run on the evaluation sets that are new to it."""
    known = distributed.on_primary(lambda: list(run.folder.scores()))
    if not (new := {name: s for name, s in run.sets.items() if s.fingerprint not in known}):
        return
    if (step := run.config.train.steps) not in run.folder.checkpoint_steps():
        raise UserError(
            f"{run.folder.path} has lost its last checkpoint, so it cannot be scored on "
            f"{', '.join(new)}. Restore the checkpoint, or train again with another --out."
        )
    logger.info("Scoring the finished run on %s", ", ".join(new))
    with worker.aside(threading.Event()), jax.set_mesh((setup := run.setups[-1]).mesh):
        source = run.folder.latest_checkpoint()
        weights = checkpoint.restore(source, "weights", params.arrays(setup.model))
        _score_sets(run, setup, new, params.with_arrays(setup.model, weights), step)
