"""The training loop. Its whole state is a checkpoint, so it can be killed at any moment."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kimijax import checkpoint, params, sharding
from kimijax.data import Batch, Corpus, open_corpus
from kimijax.files import exclusive
from kimijax.models import LanguageModel
from kimijax.train import claim, diagnostics, metrics, process
from kimijax.train.config import RunConfig
from kimijax.train.evaluate import Score, evaluate
from kimijax.train.feed import to_devices
from kimijax.train.folder import RunFolder, RunRecord
from kimijax.train.planning import plan
from kimijax.train.step import Report, State, Stepper

logger = logging.getLogger(__name__)


def train(config: RunConfig, out: str | Path) -> RunRecord:
    """Run or resume a run in the folder `out`. One that has ended is returned as it is.

    A stop signal saves a checkpoint, then raises KeyboardInterrupt.
    """
    process.use_compile_cache()
    mesh = config.mesh.build()
    corpus = open_corpus(config.data_for_init())
    config = config.fitted_to(corpus.tokenizer)
    if config.init:
        config = config.override({"init": str(Path(config.init).expanduser().resolve())})
    folder = RunFolder(out)
    claim.check_same_run(folder, config, corpus)
    with jax.set_mesh(mesh):
        trainer = _Trainer(config, corpus, folder)
        with exclusive(folder.path):
            claim.check_same_run(folder, config, corpus)  # another process may have come first
            record = folder.record()
            return record if record and record.status != "running" else trainer.run()


class _DivergedError(Exception):
    """Its arguments are the reason, and the first step whose weights cannot be trusted."""


class _Trainer:
    def __init__(self, config: RunConfig, corpus: Corpus, folder: RunFolder) -> None:
        self.config, self.corpus, self.folder = config, corpus, folder
        self.rows = config.train.batch_size // config.train.microbatches
        sharding.check_divisible("train.batch_size / train.microbatches", [self.rows], "batch")
        sharding.check_divisible("train.seq_len", [config.train.seq_len], "time")
        for tracker in config.train.trackers:
            metrics.library(tracker)
        self.model = LanguageModel.outline(config.model, jax.sharding.get_mesh())
        self.stepper = Stepper(config, self.model)
        self.plan = plan(config)
        self.step, self.seconds = 0, 0.0

    def run(self) -> RunRecord:
        # All that bad input can break comes before the first write.
        self.state, rows = self._restore()
        self._compile()
        with contextlib.ExitStack() as stack:
            self._record("running")
            self.folder.write_setup(self.config, self.corpus.tokenizer)
            self.log = metrics.JsonLines(self.folder.metrics_file, rows)
            self.trackers: list[metrics.Tracker] = [self.log]
            for name in self.config.train.trackers:
                self.trackers.append(
                    metrics.TRACKERS[name](self.folder.path, self.config, self.step)
                )
            self.writer = checkpoint.Writer(self.folder.checkpoints)
            stack.callback(self.writer.close)
            for tracker in self.trackers:
                stack.callback(tracker.close)
            try:
                score = self._train()
            except _DivergedError as error:
                reason, first_bad = error.args
                self.writer.keep_only(range(first_bad))
                return self._record("diverged", reason=reason)
            self.writer.keep_only({self.step, *self.config.train.keep_steps})
            return self._record("finished", loss=score.loss, bits_per_byte=score.bits_per_byte)

    def _restore(self) -> tuple[State, list[dict[str, Any]]]:
        """The state to go on from, and the rows of metrics that led to it."""
        config, outline = self.config, self.stepper.outline()
        if self.folder.checkpoint_steps():
            source = self.folder.latest_checkpoint()
        elif config.train.fork:
            source = claim.fork_point(config.train.fork, config, self.corpus)
        elif config.init:
            source = claim.init_point(config.init, self.corpus)
            return self.stepper.start(checkpoint.restore(source, "weights", outline.weights)), []
        else:
            model = LanguageModel.create(config.model, config.seed, jax.sharding.get_mesh())
            return self.stepper.start(params.arrays(model)), []
        self.step, self.seconds = int(source.name), checkpoint.restore_progress(source)["seconds"]
        logger.info("Going on from %s", source)
        state = State(*(checkpoint.restore(source, *item) for item in outline._asdict().items()))
        rows = RunFolder(source.parents[1]).metrics()
        # An evaluation follows its step's checkpoint, so it is done again.
        return state, [row for row in rows if row["step"] + ("eval_loss" in row) <= self.step]

    def _compile(self) -> None:
        settings = self.config.train
        logger.info("%s parameters; compiling the step", f"{self.plan.params_total:,}")
        if (epochs := self.corpus.epochs(self.plan.tokens)) > 1:
            logger.warning(
                "warning: this run repeats its data (%.3g passes), which flatters the training "
                "loss and bends a scaling law. Add text with --data, or train less.",
                epochs,
            )
        batch = to_devices(next(self._batches()), settings.microbatches)
        self.compiled_step = self.stepper.step.lower(self.state, batch, np.float32(0)).compile()

    def _batches(self) -> Iterator[Batch]:
        settings = self.config.train
        return self.corpus.train_batches(
            seed=self.config.seed,
            batch_size=settings.batch_size,
            seq_len=settings.seq_len,
            start_step=self.step,
        )

    def _train(self) -> Score:
        settings, optimizer = self.config.train, self.config.optimizer
        batches = (to_devices(batch, settings.microbatches) for batch in self._batches())
        batch = next(batches)
        self.logged = self.step, self.seconds
        with (
            process.deferred_stop() as stop,
            process.progress_bar(self.step, settings.steps) as show,
        ):
            while self.step < settings.steps:
                if self.step and self.step % settings.eval_every == 0:
                    self._evaluate()
                lr = optimizer.lr * optimizer.schedule.factor(self.step, settings.steps)
                began = time.perf_counter()
                self.state, report = self.compiled_step(self.state, batch, np.float32(lr))
                batch = next(batches)  # while the devices work
                report = jax.device_get(report)
                self.step, self.seconds = self.step + 1, self.seconds + time.perf_counter() - began
                self._review(report, lr)
                show(self.step, float(report.loss))
                stopping = stop.is_set()
                keeping = self.step in settings.keep_steps
                if stopping or keeping or self._due(settings.checkpoint_every):
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
        return self._evaluate()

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
            self._write(
                **diagnostics.summarise(report, self.config),
                lr=lr,
                tokens=tokens_per_step * self.step,
                tokens_per_second=speed,
                flops_per_second=speed * self.plan.flops_per_token,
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
        score = evaluate(model, batches, self.corpus.tokenizer.token_bytes)
        self._write(eval_loss=score.loss, bits_per_byte=score.bits_per_byte)
        if not math.isfinite(score.loss):
            raise _DivergedError(f"held-out loss {score.loss}", self.step)
        by_depth = diagnostics.by_depth(score.stats, self.config.model)
        self.folder.write_diagnostics({"step": self.step, **by_depth})
        return score

    def _write(self, **values: Any) -> None:
        for tracker in self.trackers:
            tracker.write(self.step, values)

    def _save(self) -> None:
        # The previous checkpoint stays until a later step has shown that this one is sound.
        self.writer.keep_only({*self.writer.finished_steps()[-1:], *self.config.train.keep_steps})
        self.log.sync()
        self.writer.save(self.step, {"seconds": self.seconds}, **self.state._asdict())
        self._record("running")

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
        self.folder.write_record(record)
        return record
