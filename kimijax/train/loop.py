"""The training loop. Its whole state is a checkpoint, so it can be killed at any moment."""

import collections
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from kimijax import checkpoint, params, sharding
from kimijax.config.base import Raw
from kimijax.data import Corpus
from kimijax.errors import DamagedError, UserError
from kimijax.evaluate.perplexity import Score
from kimijax.evaluate.sets import EvalSets, columns, eval_sets
from kimijax.evaluate.windows import Scorer
from kimijax.models import LanguageModel
from kimijax.plan.counts import plan
from kimijax.plan.mesh_search import Machine, check_room, choose_for_stage
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder, RunRecord, Scores
from kimijax.runs.inherited import with_routing_of_init, with_start_token, with_stored_split
from kimijax.runs.stages import stages_of, tokens_up_to, up_to
from kimijax.runtime import distributed, process
from kimijax.storage.files import absolute, as_path
from kimijax.train import diagnostics, loggers, resume
from kimijax.train.objective import Objective, epochs, fingerprint, objectives_of, open_corpora
from kimijax.train.provenance import Provenance
from kimijax.train.rl_objective import reinforced
from kimijax.train.step import StepMetrics, TrainState, TrainStep
from kimijax.train.vision import new_tower
from kimijax.train.vocabulary import restore_grown

logger = logging.getLogger(__name__)


def train(config: RunConfig, out: str | Path) -> RunRecord:
    """Run or resume a run in the folder `out`. One that has ended is returned as it is.

    A finished run is first scored on any evaluation set that it has no score for.
    A stop signal saves a checkpoint, then raises KeyboardInterrupt. After
    `jax.distributed.initialize`, every process makes this call, and they train together.
    """
    process.use_compile_cache()
    with distributed.sync_errors():
        folder = RunFolder(out)
        config = with_start_token(with_routing_of_init(with_stored_split(config, folder)))
        corpora = open_corpora(config)
        config = config.fitted_to(corpora[0].tokenizer)
        if others := corpora[0].config.also_held_out:  # to which the stages may have added
            config = config.override({"data.also_held_out": [each.to_raw() for each in others]})
        if config.init:
            config = config.override({"init": str(absolute(as_path(config.init)))})
        sets = eval_sets(config)
    trainer = _Trainer(config, corpora, sets, folder)
    resume.check_same_everywhere(config, corpora, sets)
    with resume.held(folder, config, corpora) as ended, trainer.on_mesh:
        if ended and ended.status == "finished":
            trainer.add_scores()
        return ended or trainer.run()


class _Outcome(NamedTuple):
    """A step that the devices have finished. `stop` is whether any process was asked to."""

    report: StepMetrics
    lr: float
    stop: bool
    ended_at: float


def _await_step(results: tuple[StepMetrics, jax.Array], lr: float) -> _Outcome:
    report, stops = jax.device_get(results)
    return _Outcome(report, lr, bool(stops.any()), time.perf_counter())


class _DivergedError(Exception):
    """Its arguments are the reason, and the first step whose weights cannot be trusted."""


class _Setup:
    """How one stage is carried out on this machine. Nothing is compiled or allocated."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.stage = objective, objective.stage
        config = self.stage.config
        self.layout = choose_for_stage(self.stage, machine := Machine.here())
        with distributed.sync_errors():
            check_room(config, self.layout, machine)
        self.mesh = self.layout.mesh.build()
        distributed.check_all_used(self.mesh)
        with jax.set_mesh(self.mesh):
            self.model = LanguageModel.outline(config.model, self.mesh)
            self.frozen = self.stage.frozen(self.model)
            self.stepper = TrainStep(config, self.model, objective.loss, self.frozen)

    def carries_on_from(self, earlier: "_Setup") -> bool:
        """Whether it can use the state that the other's optimizer has left."""
        kinds = {(s.stage.config.optimizer.kind, s.objective.on_policy) for s in (self, earlier)}
        return len(kinds) == 1 and self.frozen == earlier.frozen


class _Trainer:
    def __init__(
        self, config: RunConfig, corpora: Sequence[Corpus], sets: EvalSets, folder: RunFolder
    ) -> None:
        self.config, self.corpora, self.sets, self.folder = config, corpora, sets, folder
        self.plan, self.stages = plan(config), stages_of(config)
        self.setups = [_Setup(reinforced(each)) for each in objectives_of(self.stages, corpora)]
        for each in sets.values():
            each.check(self.stages[-1].config.model, corpora[-1].tokenizer)
        self.epochs = epochs(corpora, [s.data_rows * s.config.train.seq_len for s in self.stages])
        self.kept = {*config.train.keep_steps, *(stage.stop for stage in self.stages)}
        self.on_mesh = contextlib.ExitStack()
        self.step, self.seconds = 0, 0.0
        self.provenance = Provenance.here()

    def run(self) -> RunRecord:
        # All that bad input can break comes before the first write.
        distributed.on_primary(lambda: loggers.check_installed(self.config.train.trackers))
        logger.info("%s parameters", f"{self.plan.params_total:,}")
        if self.epochs > 1:
            logger.warning(
                "warning: this run repeats its data (%.3g passes), which flatters the training "
                "loss and bends a scaling law. Add text with --data, or train less.",
                self.epochs,
            )
        rows = self._restore()
        self.profiled = range(*distributed.on_primary(self._profile_window))
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(process.deferred_stop())
            self._record("running")
            distributed.on_primary(
                lambda: self.folder.write_setup(self.config, self.corpora[0].tokenizer)
            )
            self.journal = stack.enter_context(loggers.MetricsLogger(self.folder, self.config))
            distributed.on_primary(lambda: self.journal.open(self.step, rows))
            self.writer = checkpoint.Writer(self.folder.checkpoints)
            stack.callback(self.writer.close)
            self.writer.keep_only(range(self.step + 1))  # any later one is damaged
            try:
                score = self._train(stop)
            except _DivergedError as error:
                reason, first_bad = error.args
                return self._end("diverged", range(first_bad), reason=reason)
            scores = {name: getattr(score, name) for name in ("loss", "bits_per_byte", "accuracy")}
            return self._end("finished", self.kept, **scores)

    def _profile_window(self) -> tuple[int, int]:
        """It counts from here in a run that has passed it unseen, and moves up in a short one."""
        if not (profile := self.config.train.profile):
            return 0, 0
        start = profile.start
        if self.step >= start + profile.steps and not (self.folder.path / "profile").exists():
            start += self.step
        start = max(min(start, self.config.train.steps - profile.steps), 0)
        return start, start + profile.steps

    def add_scores(self) -> None:
        """Score a finished run on the sets that are new to it."""
        known = distributed.on_primary(lambda: list(self.folder.scores()))
        if not (new := {n: s for n, s in self.sets.items() if s.fingerprint not in known}):
            return
        self.step = self.config.train.steps
        if self.step not in self.folder.checkpoint_steps():
            raise UserError(
                f"{self.folder.path} has lost its last checkpoint, so it cannot be scored on "
                f"{', '.join(new)}. Restore the checkpoint, or train again with another --out."
            )
        logger.info("Scoring the finished run on %s", ", ".join(new))
        self._enter_mesh(self.setups[-1])
        source, outline = self.folder.latest_checkpoint(), self.setup.stepper.outline()
        weights = checkpoint.restore(source, "weights", outline.weights)
        self._score_sets(params.with_arrays(self.setup.model, weights), new)

    def _restore(self) -> list[dict[str, Any]]:
        """Take up the state to go on from, and give the rows of metrics that led to it."""
        start = distributed.on_primary(
            lambda: resume.starting_point(self.folder, self.config, self.corpora)
        )
        source, resumes = (as_path(start[0]), start[1]) if start else (None, False)
        if not (source and resumes):
            self._load(self.setups[0], source, with_optimizer=False)
            self._begin()
            return []
        own = distributed.on_primary(self.folder.checkpoint_steps)
        self._resume([source, *(source.parent / str(step) for step in reversed(own[:-1]))])
        with distributed.sync_errors():
            earlier = RunFolder(source.parent.parent)
            rows = earlier.metrics() if distributed.is_primary() else []
            self.provenance = self.provenance.after(earlier.record())
        # An evaluation follows its step's checkpoint, so it is done again.
        rows = [row for row in rows if row["step"] + ("eval_loss" in row) <= self.step]
        return [self._with_stage(row) for row in rows]

    def _resume(self, sources: Sequence[Path]) -> None:
        """From the first of these checkpoints that is sound."""
        for source in sources:
            self.step = int(source.name)
            try:
                progress = checkpoint.restore_progress(source)
                self._load(self._setup_at(self.step), source, with_optimizer=True)
                break
            except DamagedError:
                if source == sources[-1]:
                    raise
                logger.warning("warning: %s is damaged, so the one before it is taken.", source)
        logger.info("Going on from %s", source)
        self.seconds = progress["seconds"]
        self._begin(progress.get("objective") if self.step > self.stage.start else None)

    def _setup_at(self, step: int) -> _Setup:
        return self.setups[len(up_to(self.stages, step)) - 1]

    def _enter_mesh(self, setup: _Setup) -> None:
        self.setup, self.stage, self.settings = setup, setup.stage, setup.stage.config.train
        self.on_mesh.close()
        self.on_mesh.enter_context(jax.set_mesh(setup.mesh))

    def _load(self, setup: _Setup, source: Path | None, *, with_optimizer: bool) -> None:
        """Take up a stage, with the state of a checkpoint or else fresh weights."""
        self._enter_mesh(setup)
        outline = setup.stepper.outline()
        if source is None:
            model = LanguageModel.create(self.stage.config.model, self.config.seed, setup.mesh)
            weights = params.arrays(model)
        else:
            weights = {} if self.step else new_tower(self.stage.config, source, setup.mesh)
            stored = {path: x for path, x in outline.weights.items() if path not in weights}
            restore = checkpoint.restore if self.step else restore_grown
            weights |= restore(source, "weights", stored)
        if source and with_optimizer:
            self.state = TrainState(
                weights, checkpoint.restore(source, "optimizer", outline.optimizer)
            )
        else:
            self.state = setup.stepper.start(weights)

    def _begin(self, saved: Raw | None = None) -> None:
        """`saved` is the objective's state, if the stage is under way."""
        self.setup.objective.enter(self._model, saved)
        self.logged = self.step, self.seconds
        if self.step < self.stage.stop:
            with distributed.sync_errors():
                self._compile()

    def _model(self) -> LanguageModel:
        return params.with_arrays(self.setup.model, self.state.weights)

    def _compile(self) -> None:
        stage, layout = self.stage, self.setup.layout
        if stage.name:
            logger.info("Stage %s: steps %d to %d", stage.name, stage.start + 1, stage.stop)
        if jax.device_count() > 1 or layout.microbatches > 1:
            logger.info("Training with %s", layout.flags())
        logger.info("Compiling the step")
        batches = self.setup.objective.batches(self.step, layout.microbatches)
        self.batches = itertools.chain([first := next(batches)], batches)
        step = self.setup.stepper.step.lower(self.state, first, np.float32(0))
        self.compiled_step = step.compile()

    def _next_stage(self) -> None:
        """It starts from a checkpoint, just as if it were resumed, so its mesh may be another."""
        if self.step not in self.writer.finished_steps():  # as in a run that was forked here
            self._save()
            self.writer.finished_steps()
        del self.state
        self.setup.objective.leave()
        setup, source = self._setup_at(self.step + 1), self.folder.checkpoints / str(self.step)
        self._load(setup, source, with_optimizer=setup.carries_on_from(self.setup))
        self._begin()

    def _train(self, stop: threading.Event) -> Score:
        steps = self.config.train.steps
        tracing, traced = contextlib.ExitStack(), False
        with tracing, process.progress_bar(self.step, steps) as show:
            while self.step < steps:
                if self.step and self._due(self.settings.eval_every):
                    self._evaluate()
                if self.step == self.stage.stop:
                    self._next_stage()
                if self.step == self.stage.start and self.setup.objective.on_policy:
                    self._evaluate()  # what RL starts from
                if self.step in self.profiled and not traced:
                    tracing.enter_context(self.journal.trace())
                    traced = True
                stopping = self._run_steps(self._next_pause(), stop, show)
                if self.step not in self.profiled:
                    tracing.close()
                if stopping or self.step in self.kept or self._due(self.settings.checkpoint_every):
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
            return self._evaluate()

    def _next_pause(self) -> int:
        """The next step after which there is more to do than to log it."""
        cadences = self.settings.eval_every, self.settings.checkpoint_every
        pauses = [(self.step // every + 1) * every for every in cadences]
        pauses += [*self.kept, self.profiled.start, self.profiled.stop]
        return min(step for step in pauses if step > self.step)

    def _run_steps(
        self, until: int, stop: threading.Event, show: Callable[[int, float], None]
    ) -> bool:
        """Train up to a step, or until a process is asked to stop, which gives True.

        The devices never wait for the host: each step is queued before the last one is reviewed.
        A thread waits for the results meanwhile, so that steps are timed by when they end.
        """
        queued: collections.deque[Future[_Outcome]] = collections.deque()
        stopping, clock = False, time.perf_counter()
        # Gloo, which joins CPU processes, hangs if collectives start in different orders.
        in_turn = distributed.process_count() > 1 and sharding.on_cpu()
        ahead = 1 if in_turn or self.setup.objective.on_policy else 2
        with ThreadPoolExecutor(1) as waiter:
            while True:
                while (
                    len(queued) < ahead
                    and (step := self.step + len(queued)) < until
                    and not stopping
                ):
                    lr, batch = self.stage.rate(step), next(self.batches)
                    self.state, report = self.compiled_step(self.state, batch, np.float32(lr))
                    results = distributed.replicate((report, distributed.flags(stop.is_set())))
                    queued.append(waiter.submit(_await_step, results, lr))
                if not queued:
                    return stopping
                outcome = queued.popleft().result()
                self.step, self.seconds = self.step + 1, self.seconds + outcome.ended_at - clock
                stopping, clock = stopping or outcome.stop, outcome.ended_at
                self._review(outcome.report, outcome.lr)
                show(self.step, float(outcome.report.loss))

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.stage.stop

    def _with_stage(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row that was inherited from another run may have had another stage, or none."""
        name = self._setup_at(row["step"]).stage.name
        rest = {key: value for key, value in row.items() if key != "stage"}
        return {"step": row["step"], "stage": name, **rest} if name else rest

    def _write(self, **values: Any) -> None:
        self.journal.write(**self._with_stage({"step": self.step, **values}))

    def _review(self, report: StepMetrics, lr: float) -> None:
        """Log the step if it is due, and stop if it has diverged."""
        stage = self.stage
        limit = self.settings.max_loss or self.setup.objective.max_loss()
        norm = diagnostics.grad_norm(report)
        healthy = report.loss <= limit and math.isfinite(norm)
        if self._due(self.settings.log_every) or self.step == stage.start + 1 or not healthy:
            pace = (self.step - self.logged[0]) / (self.seconds - self.logged[1])
            speed = pace * stage.tokens_per_step
            self.logged = self.step, self.seconds
            self._write(
                **diagnostics.summarise(report, stage.config),
                **self.setup.objective.figures(report.stats),
                lr=lr,
                tokens=tokens_up_to(self.stages, self.step),
                **diagnostics.speeds(speed, stage.flops_per_token, self.setup.mesh),
            )
        if not healthy:
            reason = f"loss {report.loss:.4g} (limit {limit:.4g}), gradient norm {norm:.4g}"
            raise _DivergedError(reason, self.step - 1)

    def _evaluate(self) -> Score:
        model = self._model()
        score = self.setup.objective.score(model, self.setup.layout.microbatches)
        others = {"eval_accuracy": score.accuracy, "eval_vision_loss": score.vision_loss}
        others = {name: value for name, value in others.items() if value is not None}
        others |= {f"eval_{name}": value for name, value in score.others.items()}
        if math.isfinite(score.loss):
            others |= columns(self._score_sets(model, self.sets))
        if score.transcripts:
            distributed.on_primary(
                lambda: self.folder.write_transcripts(self.step, score.transcripts)
            )
        self._write(eval_loss=score.loss, bits_per_byte=score.bits_per_byte, **others)
        if not math.isfinite(score.loss):
            raise _DivergedError(f"held-out loss {score.loss}", self.step)
        by_depth = diagnostics.by_depth(score.stats, model.config)
        distributed.on_primary(
            lambda: self.folder.write_diagnostics({"step": self.step, **by_depth})
        )
        return score

    def _score_sets(self, model: LanguageModel, sets: EvalSets) -> Scores:
        """Tasks take long, so they wait for the end. Only the scores at the end are stored."""
        is_last, tokenizer = self.step == self.config.train.steps, self.corpora[-1].tokenizer
        rows = self.settings.batch_size // self.setup.layout.microbatches
        scorer = Scorer(model, tokenizer, rows, self.settings.seq_len, self.config.data.start_token)
        scores = {name: s.score(scorer) for name, s in sets.items() if is_last or s.is_text}
        if is_last and scores:
            stored = {sets[name].fingerprint: each for name, each in scores.items()}
            distributed.on_primary(lambda: self.folder.write_scores(stored))
        return scores

    def _save(self) -> None:
        # The previous checkpoint stays until a later step has shown that this one is sound.
        self.writer.keep_only({*self.writer.finished_steps()[-1:], *self.kept})
        distributed.on_primary(self.journal.sync)
        progress = {"seconds": self.seconds, "objective": self.setup.objective.state()}
        self.writer.save(self.step, progress, **self.state._asdict())
        self._record("running")

    def _end(self, status: str, kept: Collection[int], **outcome: Any) -> RunRecord:
        """The record comes last, because nothing is mended in a run that has ended."""
        self.writer.keep_only(kept)
        self.writer.finished_steps()
        distributed.on_primary(self.journal.sync)
        return self._record(status, **outcome)

    def _record(self, status: Any, **outcome: Any) -> RunRecord:
        devices = self.setup.mesh.devices
        record = RunRecord(
            status=status,
            params=self.plan.params_total,
            params_active=self.plan.params_active,
            flops_per_token=self.plan.flops_per_token,
            step=self.step,
            steps=self.config.train.steps,
            tokens=self.plan.tokens,
            flops=self.plan.flops,
            epochs=self.epochs,
            seconds=self.seconds,
            data_fingerprint=fingerprint(self.corpora),
            device=f"{devices.size} x {devices.flat[0].device_kind}",
            **self.provenance._asdict(),
            **outcome,
        )
        distributed.on_primary(lambda: self.folder.write_record(record))
        return record
