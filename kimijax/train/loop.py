"""The training loop. Its whole state is a checkpoint, so it can be killed at any moment."""

import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from kimijax import checkpoint, hosts, params, sharding
from kimijax.data import Batch, Corpus, open_corpus
from kimijax.files import absolute, as_path
from kimijax.models import LanguageModel
from kimijax.train import claim, diagnostics, metrics, process
from kimijax.train.config import RunConfig
from kimijax.train.evaluate import Score, evaluate
from kimijax.train.feed import own_rows, to_devices
from kimijax.train.folder import RunFolder, RunRecord
from kimijax.train.layout import Layout, Machine, choose
from kimijax.train.planning import plan
from kimijax.train.step import Report, State, Stepper

logger = logging.getLogger(__name__)


def train(config: RunConfig, out: str | Path) -> RunRecord:
    """Run or resume a run in the folder `out`. One that has ended is returned as it is.

    A stop signal saves a checkpoint, then raises KeyboardInterrupt. After
    `jax.distributed.initialize`, every process makes this call, and they train together.
    """
    process.use_compile_cache()
    with hosts.together():
        corpus = open_corpus(config.data_for_init())
        config = config.fitted_to(corpus.tokenizer)
        if config.init:
            config = config.override({"init": str(absolute(as_path(config.init)))})
        folder = RunFolder(out)
    layout = choose(config, Machine.of(jax.devices()))
    mesh = layout.mesh.build()
    claim.check_same_everywhere(config, corpus, mesh)
    with jax.set_mesh(mesh):
        trainer = _Trainer(config, layout, corpus, folder)
        with claim.held(folder, config, corpus) as ended:
            return ended or trainer.run()


class _Outcome(NamedTuple):
    """A step that the devices have finished. `stop` is whether any process was asked to."""

    report: Report
    lr: float
    stop: bool
    ended_at: float


def _await_step(results: tuple[Report, jax.Array], lr: float) -> _Outcome:
    report, stops = jax.device_get(results)
    return _Outcome(report, lr, bool(stops.any()), time.perf_counter())


class _DivergedError(Exception):
    """Its arguments are the reason, and the first step whose weights cannot be trusted."""


class _Trainer:
    def __init__(
        self, config: RunConfig, layout: Layout, corpus: Corpus, folder: RunFolder
    ) -> None:
        self.config, self.corpus, self.folder = config, corpus, folder
        self.rows = config.train.batch_size // layout.microbatches
        if jax.device_count() > 1 or layout.microbatches > 1:
            logger.info("Training with %s", layout.flags())
        self.model = LanguageModel.outline(config.model, jax.sharding.get_mesh())
        self.stepper = Stepper(config, self.model)
        self.plan = plan(config)
        self.step, self.seconds = 0, 0.0
        profile = config.train.profile
        self.profiled = range(profile.start, profile.start + profile.steps) if profile else range(0)
        if profile and profile.start >= config.train.steps:
            logger.warning("warning: nothing is profiled, as the run ends before profile.start.")

    def run(self) -> RunRecord:
        # All that bad input can break comes before the first write.
        hosts.by_first(lambda: metrics.check_installed(self.config.train.trackers))
        self.state, rows = self._restore()
        with hosts.together():
            self._compile()
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(process.deferred_stop())
            self._record("running")
            hosts.by_first(lambda: self.folder.write_setup(self.config, self.corpus.tokenizer))
            self.journal = stack.enter_context(metrics.Journal(self.folder, self.config))
            hosts.by_first(lambda: self.journal.open(self.step, rows))
            self.writer = checkpoint.Writer(self.folder.checkpoints)
            stack.callback(self.writer.close)
            try:
                score = self._train(stop)
            except _DivergedError as error:
                reason, first_bad = error.args
                return self._end("diverged", range(first_bad), reason=reason)
            kept = {self.step, *self.config.train.keep_steps}
            scores = {name: getattr(score, name) for name in ("loss", "bits_per_byte", "accuracy")}
            return self._end("finished", kept, **scores)

    def _restore(self) -> tuple[State, list[dict[str, Any]]]:
        """The state to go on from, and the rows of metrics that led to it."""
        config, outline = self.config, self.stepper.outline()
        start = hosts.by_first(lambda: claim.starting_point(self.folder, config, self.corpus))
        if start is None:
            model = LanguageModel.create(config.model, config.seed, jax.sharding.get_mesh())
            return self.stepper.start(params.arrays(model)), []
        source, resumes = as_path(start[0]), start[1]
        if not resumes:
            return self.stepper.start(checkpoint.restore(source, "weights", outline.weights)), []
        self.step, self.seconds = int(source.name), checkpoint.restore_progress(source)["seconds"]
        logger.info("Going on from %s", source)
        state = State(*(checkpoint.restore(source, *item) for item in outline._asdict().items()))
        with hosts.together():
            rows = RunFolder(source.parent.parent).metrics() if hosts.is_first() else []
        # An evaluation follows its step's checkpoint, so it is done again.
        return state, [row for row in rows if row["step"] + ("eval_loss" in row) <= self.step]

    def _compile(self) -> None:
        logger.info("%s parameters; compiling the step", f"{self.plan.params_total:,}")
        if (epochs := self.corpus.epochs(self.plan.tokens)) > 1:
            logger.warning(
                "warning: this run repeats its data (%.3g passes), which flatters the training "
                "loss and bends a scaling law. Add text with --data, or train less.",
                epochs,
            )
        self.batches = self._batches()
        self.batch = next(self.batches)
        step = self.stepper.step.lower(self.state, self.batch, np.float32(0))
        self.compiled_step = step.compile()

    def _batches(self) -> Iterator[Batch]:
        settings = self.config.train
        microbatches = settings.batch_size // self.rows
        batches = self.corpus.train_batches(
            seed=self.config.seed,
            batch_size=settings.batch_size,
            seq_len=settings.seq_len,
            start_step=self.step,
            rows=own_rows(settings.batch_size, microbatches),
        )
        return (to_devices(batch, microbatches) for batch in batches)

    def _train(self, stop: threading.Event) -> Score:
        settings = self.config.train
        self.logged = self.step, self.seconds
        tracing, traced = contextlib.ExitStack(), False
        with tracing, process.progress_bar(self.step, settings.steps) as show:
            while self.step < settings.steps:
                if self.step and self.step % settings.eval_every == 0:
                    self._evaluate()
                if self.step in self.profiled and not traced:
                    tracing.enter_context(self.journal.trace())
                    traced = True
                stopping = self._run_steps(self._next_pause(), stop, show)
                if self.step not in self.profiled:
                    tracing.close()
                keeping = self.step in settings.keep_steps
                if stopping or keeping or self._due(settings.checkpoint_every):
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
            return self._evaluate()

    def _next_pause(self) -> int:
        """The next step after which there is more to do than to log it."""
        settings = self.config.train
        cadences = settings.eval_every, settings.checkpoint_every
        pauses = [(self.step // every + 1) * every for every in cadences]
        pauses += [settings.steps, *settings.keep_steps, self.profiled.start, self.profiled.stop]
        return min(step for step in pauses if step > self.step)

    def _run_steps(
        self, until: int, stop: threading.Event, show: Callable[[int, float], None]
    ) -> bool:
        """Train up to a step, or until a process is asked to stop, which gives True.

        The devices never wait for the host: each step is queued before the last one is reviewed.
        A thread waits for the results meanwhile, so that steps are timed by when they end.
        """
        settings, optimizer = self.config.train, self.config.optimizer
        queued: collections.deque[Future[_Outcome]] = collections.deque()
        stopping, clock = False, time.perf_counter()
        # Gloo, which joins CPU processes, hangs if collectives start in different orders.
        ahead = 1 if hosts.count() > 1 and sharding.on_cpu() else 2
        with ThreadPoolExecutor(1) as waiter:
            while True:
                while (
                    len(queued) < ahead
                    and (step := self.step + len(queued)) < until
                    and not stopping
                ):
                    lr = optimizer.lr * optimizer.schedule.factor(step, settings.steps)
                    self.state, report = self.compiled_step(self.state, self.batch, np.float32(lr))
                    results = hosts.whole((report, hosts.flags(stop.is_set())))
                    queued.append(waiter.submit(_await_step, results, lr))
                    self.batch = next(self.batches)
                if not queued:
                    return stopping
                outcome = queued.popleft().result()
                self.step, self.seconds = self.step + 1, self.seconds + outcome.ended_at - clock
                stopping, clock = stopping or outcome.stop, outcome.ended_at
                self._review(outcome.report, outcome.lr)
                show(self.step, float(outcome.report.loss))

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.train.steps

    def _review(self, report: Report, lr: float) -> None:
        """Log the step if it is due, and stop if it has diverged."""
        limit = self.config.train.max_loss or 3 * math.log(self.config.model.vocabulary)
        norm = diagnostics.grad_norm(report)
        healthy = report.loss <= limit and math.isfinite(norm)
        if self._due(self.config.train.log_every) or self.step == 1 or not healthy:
            tokens_per_step = self.plan.tokens // self.config.train.steps
            speed = tokens_per_step * (self.step - self.logged[0]) / (self.seconds - self.logged[1])
            self.logged = self.step, self.seconds
            self.journal.write(
                self.step,
                **diagnostics.summarise(report, self.config),
                lr=lr,
                tokens=tokens_per_step * self.step,
                **diagnostics.speeds(speed, self.plan.flops_per_token, jax.sharding.get_mesh()),
            )
        if not healthy:
            reason = f"loss {report.loss:.4g} (limit {limit:.4g}), gradient norm {norm:.4g}"
            raise _DivergedError(reason, self.step - 1)

    def _evaluate(self) -> Score:
        settings = self.config.train
        batches = self.corpus.eval_batches(
            batch_size=self.rows, seq_len=settings.seq_len, max_tokens=settings.eval_tokens
        )
        model = params.with_arrays(self.model, self.state.weights)
        on_task = self.corpus.task is not None
        score = evaluate(model, batches, self.corpus.tokenizer.token_bytes, accuracy=on_task)
        row = {"eval_loss": score.loss, "bits_per_byte": score.bits_per_byte}
        self.journal.write(self.step, **row, **{"eval_accuracy": score.accuracy} if on_task else {})
        if not math.isfinite(score.loss):
            raise _DivergedError(f"held-out loss {score.loss}", self.step)
        by_depth = diagnostics.by_depth(score.stats, self.config.model)
        hosts.by_first(lambda: self.folder.write_diagnostics({"step": self.step, **by_depth}))
        return score

    def _save(self) -> None:
        # The previous checkpoint stays until a later step has shown that this one is sound.
        self.writer.keep_only({*self.writer.finished_steps()[-1:], *self.config.train.keep_steps})
        hosts.by_first(self.journal.sync)
        self.writer.save(self.step, {"seconds": self.seconds}, **self.state._asdict())
        self._record("running")

    def _end(self, status: str, kept: Collection[int], **outcome: Any) -> RunRecord:
        """The record comes last, because nothing is mended in a run that has ended."""
        self.writer.keep_only(kept)
        self.writer.finished_steps()
        hosts.by_first(self.journal.sync)
        return self._record(status, **outcome)

    def _record(self, status: Any, **outcome: Any) -> RunRecord:
        devices = jax.sharding.get_mesh().devices
        record = RunRecord(
            status=status,
            params=self.plan.params_total,
            params_active=self.plan.params_active,
            flops_per_token=self.plan.flops_per_token,
            step=self.step,
            steps=self.config.train.steps,
            tokens=self.plan.tokens,
            flops=self.plan.flops,
            epochs=self.corpus.epochs(self.plan.tokens),
            seconds=self.seconds,
            data_fingerprint=self.corpus.fingerprint,
            device=f"{devices.size} x {devices.flat[0].device_kind}",
            **outcome,
        )
        hosts.by_first(lambda: self.folder.write_record(record))
        return record
