"""Studies that go through the real `run_study` and fit, with invented runs in place of training."""

import functools
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kimijax.config.base import digest
from kimijax.config.loading import to_yaml
from kimijax.data import open_corpus
from kimijax.launch import trainer
from kimijax.launch.base import Launcher
from kimijax.launch.slurm.queue import Queue
from kimijax.storage.files import to_json
from kimijax.sweeps import load_study, run_study
from kimijax.train import RunConfig, RunFolder, RunRecord, load_run_config, plan

KIMI = {
    "model.pattern": ["kda", "mla"],
    "model.residual.kind": "block_attnres",
    "optimizer.kind": "muon_clip",
}
_BASE = {
    "model": {
        "width": 32,
        "layers": 4,
        "pattern": ["mla"],
        "mixers": {
            "kda": {"heads": 2, "head_dim": 16},
            "mla": {"heads": 2, "kv_rank": 16, "content_dim": 16, "shared_dim": 8, "value_dim": 16},
        },
        "dense_layers": 1,
        "mlp": {"hidden": 64},
        "moe": {"experts": 8, "top_k": 2, "hidden": 16},
    },
    "optimizer": {"kind": "adamw", "lr": 0.004},
    "train": {"batch_size": 4, "seq_len": 32},
}
_LOGGED_ROWS = 200
_size = functools.cache(plan)


def simulate(
    out: Path, study: Mapping[str, Any], fate: Callable[[RunConfig], str | None] = lambda _: None
) -> Path:
    """Write a study's folder. `fate` may make a run "diverged" or "failed"."""
    inputs = out.with_name(f"{out.name}-inputs")
    inputs.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": f"document {number} " * 50}) for number in range(200))
    (inputs / "text.jsonl").write_text("\n".join(lines))
    base = _BASE | {"data": {"sources": [str(inputs / "text.jsonl")]}}
    settings = {"name": out.name, "base": base, **study}
    (inputs / "study.yaml").write_text(to_yaml(settings), encoding="utf-8")
    run_study(load_study(inputs / "study.yaml"), out, _Launcher(out, fate))
    return out


@dataclass(frozen=True)
class _Ended:
    log: Path

    def poll(self) -> str:
        return trainer.explain(1, self.log, "")

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class _Launcher(Launcher):
    workers, speed = 10_000, 1e10

    def __init__(self, out: Path, fate: Callable[[RunConfig], str | None]) -> None:
        super().__init__(Queue(out))
        self.fate = fate

    def start(self, ready: Mapping[Path, object], most: int) -> Iterator[tuple[Path, _Ended]]:
        for run in ready:
            config = load_run_config(trainer.config_file(run))
            if self.fate(config) == "failed":
                trainer.log_file(run).write_text("RuntimeError: out of memory\n")
            else:
                _write_run(config, RunFolder(run), self.fate(config) == "diverged")
            yield run, _Ended(trainer.log_file(run))


def _worth(config: RunConfig) -> float:
    """The compute multiplier that this run's choices earn."""
    worth = 1.25 if config.optimizer.kind != "adamw" else 1
    worth *= 1.15 if config.model.residual.kind != "plain" else 1
    worth *= 1.08 if "kda" in config.model.pattern else 1
    return worth * (config.optimizer.weight_decay / 0.1) ** 0.3


def _loss(config: RunConfig, params: float, tokens: float) -> float:
    worth = math.sqrt(_worth(config))
    best_rate = 0.004 * (params / 60_000) ** -0.25
    mistuning = 0.02 * math.log(config.optimizer.lr / best_rate) ** 2
    return 1 + 20 / (worth * params) ** 0.3 + 50 / (worth * tokens) ** 0.3 + mistuning


def _write_run(config: RunConfig, folder: RunFolder, diverged: bool) -> None:
    rng = np.random.default_rng(
        random.Random(digest(config.identity() | {"data": None})).getrandbits(32)
    )
    one_step = {"train.steps": 1, "train.keep_steps": [], "train.fork": None}
    size = _size(config.override({"seed": 0, "optimizer": {"kind": "adamw", "lr": 1}, **one_step}))
    steps, corpus = config.train.steps, open_corpus(config.data)
    loss = _loss(config, size.params_active, size.tokens * steps) + rng.normal(0, 0.005)
    rows = _metrics(config, loss, rng)
    ending: dict[str, Any] = {
        "status": "finished",
        "loss": loss,
        "bits_per_byte": loss / math.log(2),
    }
    if diverged:
        rows = rows[: len(rows) // 3]
        rows[-2]["loss"], rows[-1]["loss"] = 9.0, math.nan
        ending = {"status": "diverged", "reason": "loss nan (limit 16.65), gradient norm nan"}
    folder.write_setup(config, None)
    folder.metrics_file.write_text("".join(to_json(row) + "\n" for row in rows))
    if not diverged:
        folder.write_diagnostics(_diagnostics(config, rng))
    record = RunRecord(
        params=size.params_total,
        params_active=size.params_active,
        flops_per_token=size.flops_per_token,
        step=rows[-1]["step"],
        steps=steps,
        tokens=size.tokens * steps,
        flops=size.flops * steps,
        seconds=size.flops * rows[-1]["step"] / (8e9 if "kda" in config.model.pattern else 1e10),
        data_fingerprint=corpus.fingerprint,
        device="simulated",
        **ending,
    )
    folder.write_record(record)


def _metrics(config: RunConfig, loss: float, rng: np.random.Generator) -> list[dict[str, Any]]:
    steps, layers = config.train.steps, config.model.layers
    threshold = getattr(config.optimizer, "threshold", None)
    rows: list[dict[str, Any]] = []
    for step in np.unique(np.linspace(1, steps, _LOGGED_ROWS).astype(int)).tolist():
        done = step / steps
        logit = 130 * math.sin(2.4 * done) + rng.normal(0, 2)
        row = {
            "step": step,
            "loss": min(loss * done**-0.15, 5.5) + rng.normal(0, 0.04),
            "grad_norm": done**-0.3 * rng.lognormal(0, 0.1),
            "max_logit": min(logit, threshold or math.inf),
            "expert_load": 1.2 + 2 * math.exp(-5 * done) + rng.normal(0, 0.03),
            "layer_grad_norms": (rng.lognormal(0, 0.1, layers) / np.arange(1, layers + 1)).round(3),
            "lr": config.optimizer.lr * config.optimizer.schedule.factor(step - 1, steps),
            "tokens_per_second": rng.normal(6000, 100),
        }
        rows.append(row | ({"clipped_heads": int(logit > threshold)} if threshold else {}))
    return [*rows, {"step": steps, "eval_loss": loss, "bits_per_byte": loss / math.log(2)}]


def _diagnostics(config: RunConfig, rng: np.random.Generator) -> dict[str, Any]:
    layers = config.model.layers

    def read(index: int) -> dict[str, Any]:
        if config.model.residual.kind == "plain":
            return {"stream_size": 0.2 * math.sqrt(1 + index)}
        sources = 1 + math.ceil(index / 2)
        weights = np.pad(rng.dirichlet([3] * sources), (0, 1 + layers - sources))
        return {"stream_size": rng.uniform(0.15, 0.25), "source_weights": weights}

    sublayers = []
    for layer, spec in enumerate(config.model.layer_specs()):
        for part, own in spec._asdict().items():
            load = {"expert_load": rng.integers(600, 1400, 8)} if own.kind == "moe" else {}
            place = {"layer": layer, "part": part, "kind": own.kind}
            sublayers.append(place | load | read(len(sublayers)))
    return {"step": config.train.steps, "sublayers": sublayers, "output": read(2 * layers)}
